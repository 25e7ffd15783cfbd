"""Common and unusual layers, each from (batch, 4) to (batch, 4), and losses for them."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


class Swish(torch.autograd.Function):
    """Saves an intermediate, which nested autograd treats as a constant."""

    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, gradient):
        x, gate = ctx.saved_tensors
        return gradient * gate * (1 + x * (1 - gate))


class CustomCheckpoint(torch.autograd.Function):
    """A custom activation checkpoint, as in diffusion code bases and DeepSpeed."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.block(x).backward(gradient)
        return None, x.grad


MASK = torch.tensor([True, False, False, True])
swish = Swish.apply  # bound before any probe, as a model's module would


class Component(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def build_block():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())


def build_hooked_block():
    layer = build_block()
    layer.register_full_backward_hook(lambda *_: None)
    return layer


def build_compiled_block():
    layer = build_block()
    layer.compile(backend="eager")
    return layer


def route_tokens(layer, x):
    weights, selected = layer(x).softmax(-1).topk(2)
    return x * x.new_zeros(x.shape).scatter(1, selected, weights) + x.sin()


def compute_input_gradient(layer, x):
    return torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)[0]


COMPONENTS = {
    "linear": lambda: nn.Linear(4, 4),
    "gelu": nn.GELU,
    "relu": lambda: Component(lambda x: x.clone().relu_() + x.sin()),
    "elu": nn.ELU,
    "hardsigmoid": nn.Hardsigmoid,
    "hardswish": lambda: nn.Sequential(nn.Linear(4, 4), nn.Hardswish(inplace=True)),
    "prelu": nn.PReLU,
    "dropout": lambda: nn.Dropout(0.2),
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "frozen": lambda: build_block().requires_grad_(False),
    "lstm": lambda: Component(lambda layer, x: layer(x)[0], nn.LSTM(4, 4)),
    "attention": lambda: Component(lambda layer, x: layer(x, x, x)[0], nn.MultiheadAttention(4, 2)),
    "max pool": lambda: Component(lambda x: F.max_pool1d(x, 3, 1, 1) + x),
    "masked top": lambda: Component(
        lambda x: x * x.masked_fill(MASK, -torch.inf).topk(1).values.sin()
    ),
    "spectrum": lambda: Component(lambda x: torch.fft.fft(x).add(9).abs().sin()),
    "routed": lambda: Component(route_tokens, nn.Linear(4, 4)),
    "custom function": lambda: Component(swish),
    "backward hook": build_hooked_block,
    "checkpoint": lambda: Component(
        lambda f, x: checkpoint(f, x, use_reentrant=False), build_block()
    ),
    "reentrant": lambda: Component(
        lambda f, x: checkpoint(f, x, use_reentrant=True), build_block()
    ),
    "own checkpoint": lambda: Component(CustomCheckpoint.apply, build_block()),
    "compiled": build_compiled_block,
    "no rule": lambda: Component(torch.special.i0e),
    "input gradient": lambda: Component(compute_input_gradient, nn.Linear(4, 4)),
    "vmap": lambda: Component(lambda f, x: torch.vmap(f)(x), build_block()),
    "jacobian": lambda: Component(
        lambda f, x: torch.vmap(torch.func.jacfwd(f))(x).sum(1), build_block()
    ),
}


def compute_ctc_loss(outputs, _):
    steps = outputs.log_softmax(-1)[:, None]
    return F.ctc_loss(steps, torch.tensor([[1]]), [len(outputs)], [1])


LOSSES = {
    "cross-entropy": F.cross_entropy,
    "huber": lambda outputs, targets: F.huber_loss(outputs.sin()[:, 0], targets.to(outputs)),
    "ctc": compute_ctc_loss,
}
