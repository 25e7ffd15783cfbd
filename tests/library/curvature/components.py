"""Common and unusual layers of width 3, each with an equivalent reference implementation."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH = 3


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, inputs):
        return self.call(self.inner, inputs)


class SavedSwish(torch.autograd.Function):
    """Double backward treats the saved sigmoid as a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx, slope):
        x, gate = ctx.saved_tensors
        return slope * gate * (1 + x * (1 - gate))


class OnceCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, slope):
        return 3 * ctx.saved_tensors[0] ** 2 * slope


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, slope):
        return torch.from_numpy(
            slope.detach().numpy() * ctx.saved_tensors[0].detach().cos().numpy()
        )


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return -slope


def create_case_after_linear(function, reference_model=None):
    def build_component(inner):
        return Wrapped(inner, lambda layer, x: function(layer(x)))

    def build_reference(inner):
        return Wrapped(inner, lambda layer, x: (reference_model or function)(layer(x)))

    return build_linear, build_component, build_reference


def create_wrapped_case(make, call, reference_model=None):
    return (
        make,
        lambda inner: Wrapped(inner, call),
        lambda inner: Wrapped(inner, reference_model or call),
    )


def build_linear():
    return nn.Linear(WIDTH, WIDTH)


def call_directly(layer, x):
    return layer(x).tanh()


def add_hook():
    layer = build_linear()
    layer.weight.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3).detach())
    return layer


def apply_attention(layer, x):
    tokens = torch.stack([x, layer(x)], 1)[:, None]
    return functional.scaled_dot_product_attention(tokens, tokens, tokens).sum((1, 2))


def create_checkpointed_call(reentrant):
    def call_layer(layer, x):
        return checkpoint(call_directly, layer, x.requires_grad_(), use_reentrant=reentrant)

    return call_layer


# For each component: its parameters, the layer that uses them, and the reference layer.
COMPONENTS = {
    "gelu": create_case_after_linear(functional.gelu),
    "relu": create_case_after_linear(nn.ReLU(inplace=True)),
    "hardsigmoid": create_case_after_linear(nn.Hardsigmoid(inplace=True)),
    "hardswish": create_case_after_linear(functional.hardswish),
    "softmax": create_case_after_linear(lambda x: x.softmax(-1)),
    "float32 cast": create_case_after_linear(lambda x: x.float().tanh().to(x.dtype), torch.tanh),
    "saved swish": create_case_after_linear(SavedSwish.apply, functional.silu),
    "once differentiable": create_case_after_linear(OnceCube.apply, lambda x: x**3),
    "numpy": create_case_after_linear(NumpySine.apply, torch.sin),
    "distances": create_case_after_linear(lambda x: torch.cdist(x, torch.eye(WIDTH).to(x))),
    "layer norm": create_wrapped_case(lambda: nn.LayerNorm(WIDTH), call_directly),
    "batch norm": create_wrapped_case(lambda: nn.BatchNorm1d(WIDTH), call_directly),
    "convolution": create_wrapped_case(
        lambda: nn.Conv1d(1, 2, 3, padding=1), lambda conv, x: conv(x[:, None]).sin().sum(1)
    ),
    "weight norm": create_wrapped_case(
        lambda: nn.utils.parametrizations.weight_norm(build_linear()), call_directly
    ),
    "gru": create_wrapped_case(lambda: nn.GRU(1, WIDTH), lambda gru, x: gru(x.T[..., None])[0][-1]),
    "attention": create_wrapped_case(build_linear, apply_attention),
    "shared": create_wrapped_case(build_linear, lambda layer, x: layer(call_directly(layer, x))),
    "gradient hook": create_wrapped_case(add_hook, call_directly),
    "reentrant checkpoint": create_wrapped_case(
        build_linear, create_checkpointed_call(True), call_directly
    ),
    "checkpoint": create_wrapped_case(build_linear, create_checkpointed_call(False), call_directly),
}


def compose_model(names):
    """Return a float64 model of the components `names`, and a reference with its parameters."""
    layers = [(nn.Linear(WIDTH, WIDTH),) * 2]
    for make, build, build_reference in map(COMPONENTS.get, names):
        layers.append((build(inner := make()), build_reference(inner)))
    return [nn.Sequential(*side).double() for side in zip(*layers, strict=True)]
