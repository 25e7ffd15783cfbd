"""Small models that together cover every rule. Each builder returns (model, loss_fn, batch)."""

import torch
from torch import nn
from torch.nn import functional as F

from kenian_workers.models import GPT, ViT

SAMPLES = 5
ZOO = {}


class FnModule(nn.Module):
    """A model from a function `forward(self, x)` and attributes; a tuple is a parameter's shape."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            value = nn.Parameter(torch.ones(member)) if isinstance(member, tuple) else member
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def build_case(name):
    torch.manual_seed(0)
    model, loss_fn, batch = ZOO[name]()
    model.double()
    with torch.no_grad():  # no special values, such as unit scales or zero biases
        for parameter in model.parameters():
            parameter.normal_(0, 0.6)
    return model, loss_fn, batch


def register_case(builder):
    ZOO[builder.__name__.removeprefix("build_")] = builder
    return builder


def draw_normal(*shape):
    return torch.randn(SAMPLES, *shape, dtype=torch.float64)


def create_classification(model, *shape):
    return model, F.cross_entropy, (draw_normal(*shape), torch.randint(3, (SAMPLES,)))


def compute_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def create_lm_case(model, vocabulary=6, length=4):
    inputs, targets = torch.randint(vocabulary, (2, SAMPLES, length))
    targets[0, 1:] = targets[3, 2] = -100
    return model, compute_token_loss, (inputs, targets)


@register_case
def build_vit():
    return create_classification(ViT((1, 4, 4), 3, patch=2, width=4, depth=1, heads=2), 1, 4, 4)


@register_case
def build_tied_gpt():
    return create_lm_case(GPT(6, context=5, width=4, depth=1, heads=2))


@register_case
def build_dropout_gpt():
    return create_lm_case(GPT(6, context=4, width=4, depth=1, heads=1, dropout=0.3))


@register_case
def build_convolutions():
    layers = nn.Sequential(
        nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2)),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2, padding_mode="reflect"),
        nn.BatchNorm2d(4).eval(),
        nn.ReLU(inplace=True),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 2, bias=False),
        nn.InstanceNorm1d(2, affine=True),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(6, 3),
    )
    return create_classification(layers, 2, 4, 4)


@register_case
def build_volumes_and_frames():
    def forward(self, x):
        frames = self.frame(self.volume(x).tanh().flatten(0, 1))
        return self.head(F.max_pool2d(F.mish(frames), 2).reshape(len(x), -1))

    members = {"volume": nn.Conv3d(1, 2, 2), "frame": nn.Conv2d(1, 2, 1), "head": nn.Linear(4, 3)}
    return create_classification(FnModule(forward, **members), 1, 2, 3, 3)


@register_case
def build_torch_encoder_with_class_token():
    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return self.head(self.layer(tokens + self.positions[:, : tokens.shape[1]])[:, 0])

    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True).eval()
    members = {"token": (1, 1, 4), "positions": (1, 6, 4), "layer": layer, "head": nn.Linear(4, 3)}
    # With the class token, the token count equals the sample count.
    return create_classification(FnModule(forward, **members), SAMPLES - 1, 4)


@register_case
def build_cross_attention_tokens_first():
    def forward(self, x):
        x = x.transpose(0, 1)
        hidden = self.self_attention(x[:1], x, x, need_weights=False)[0]
        return self.head(self.other(hidden, x[..., :3], x[..., :2])[0][0])

    self_attention = nn.MultiheadAttention(4, 2, dropout=0.2)
    other = nn.MultiheadAttention(4, 1, kdim=3, vdim=2, add_bias_kv=True)
    return create_classification(
        FnModule(forward, self_attention=self_attention, other=other, head=nn.Linear(4, 3)), 3, 4
    )


@register_case
def build_masked_attention():
    def forward(self, x):
        query, key, value = self.qkv(x)[:, None].chunk(3, -1)
        mask = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0]], dtype=torch.bool)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=0.9)
        return self.head(mixed.flatten(1))

    return create_classification(FnModule(forward, qkv=nn.Linear(4, 6), head=nn.Linear(6, 3)), 3, 4)


@register_case
def build_shared_positions_and_transposed_head():
    def forward(self, ids):
        x = self.words(ids)
        x += self.positions(torch.arange(ids.shape[1]))
        return self.norm(F.gelu(x.cumsum(1))) @ self.words.weight.T

    members = {"words": nn.Embedding(6, 3), "positions": nn.Embedding(9, 3), "norm": nn.RMSNorm(3)}
    return create_lm_case(FnModule(forward, **members), length=SAMPLES)


@register_case
def build_embedding_used_three_times():
    def forward(self, ids):
        words = self.words(ids)
        return F.linear((words * self.words(ids.flip(1))).tanh(), self.words.weight)

    return create_lm_case(FnModule(forward, words=nn.Embedding(6, 3)))


@register_case
def build_padded_embedding():
    layers = nn.Embedding(6, 3, padding_idx=2), nn.Softplus(), nn.Linear(3, 6)
    return create_lm_case(nn.Sequential(*layers))


@register_case
def build_recurrence():
    def forward(self, x):
        for _ in range(3):
            x = self.norm(self.cell(x).tanh()) * self.gain
        return x

    return create_classification(
        FnModule(forward, cell=nn.Linear(3, 3), norm=nn.LayerNorm(3), gain=(3,)), 3
    )


@register_case
def build_repeated_convolution():
    def forward(self, x):
        return self.conv(self.conv(x).sigmoid()).mean(2)

    return create_classification(FnModule(forward, conv=nn.Conv1d(3, 3, 2)), 3, 4)


@register_case
def build_bare_parameters():
    def forward(self, x):
        hidden = torch.sin(self.scale * (x @ self.matrix) - self.shift) / self.temperature
        flat = torch.addmm(self.bias, hidden.view(-1, 4), self.conv1d)
        return flat.view(len(x), -1, 3).mean(1) * (hidden @ self.vector).sum(1, keepdim=True)

    shapes = {"matrix": (3, 4), "conv1d": (4, 3), "bias": (3,), "vector": (4,)}
    return create_classification(
        FnModule(forward, scale=(4,), shift=(2, 1), temperature=(), **shapes), 2, 3
    )


@register_case
def build_frozen_and_unused():
    members = {name: nn.Linear(3, 3) for name in ["first", "frozen", "last", "unused"]}
    members["frozen"].requires_grad_(False)
    members["last"].weight.requires_grad_(False)
    return create_classification(
        FnModule(lambda m, x: m.last(m.frozen(m.first(x).tanh()).tanh()), **members), 3
    )


@register_case
def build_residual_mlp():
    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden.tanh()) + hidden

    return create_classification(
        FnModule(forward, first=nn.Linear(2, 3), second=nn.Linear(3, 3)), 2
    )


@register_case
def build_normalized_mlp():
    norm = nn.LayerNorm(4, elementwise_affine=False)
    return create_classification(
        nn.Sequential(nn.Linear(2, 4), norm, nn.ReLU(True), nn.Linear(4, 3)), 2
    )


@register_case
def build_functions_of_parameters():
    def forward(self, x):
        x = F.rms_norm(self.first(x), (3,), 1 + self.gain) * (1.0 + self.gain.clone())
        decay = (-F.softplus(self.rate) * self.step.exp()).to(x.dtype)[:, None]
        shifted = self.shift * 2
        retained = shifted.tanh()
        shifted += 1  # must not change the formula of `retained`
        x = F.prelu(torch.sin(x * decay + retained), self.slope)
        return x.mean(1) * self.step.sigmoid().clamp(0.1, 0.9).expand(len(x), 3)

    shapes = {"gain": (3,), "rate": (2,), "step": (), "shift": (1, 3), "slope": (2,)}
    return create_classification(FnModule(forward, first=nn.Linear(2, 3), **shapes), 2, 2)


@register_case
def build_position_bias_and_grouped_queries():
    def forward(self, x):
        positions = torch.arange(3)
        bias = self.buckets((positions[:, None] - positions).abs()).permute(2, 0, 1)[None]
        causal = torch.where(positions[:, None] >= positions, bias, -1e30).contiguous()
        query, key, value = self.qkv(x).unflatten(2, (4, 2)).transpose(1, 2).split([2, 1, 1], 1)
        for mask in (bias, causal):
            query = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return ((query @ key.mT + (bias + 1)).softmax(-1) @ value).flatten(1)[:, -3:]

    return create_classification(
        FnModule(forward, buckets=nn.Embedding(4, 2), qkv=nn.Linear(2, 8)), 3, 2
    )


@register_case
def build_transposed_convolutions():
    layers = nn.Sequential(
        nn.ConvTranspose2d(4, 2, (2, 3), stride=(2, 1), padding=(0, 1), output_padding=(1, 0)),
        nn.Tanh(),
        nn.Flatten(2),
        nn.ConvTranspose1d(2, 2, 2, dilation=3, output_padding=2, padding=2, groups=2),
        nn.Softplus(),
        nn.AdaptiveAvgPool1d(2),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    return create_classification(layers, 4, 1, 2)


@register_case
def build_routed_experts():
    def forward(self, ids):
        x = self.words(ids).flatten(0, 1)
        weights, selected = self.router(x).softmax(1).topk(2)
        mixed = torch.zeros_like(x)
        for expert in range(3):
            rows, slots = torch.where(selected == expert)
            hidden = self.down[expert](F.linear(x[rows], self.up[expert]).tanh())
            mixed.index_add_(0, rows, hidden * weights[rows, slots, None])
        order = selected[:, 0].argsort()
        mixed = mixed.index_add(0, order, self.biases[selected[order, 0]])
        return self.head(mixed.tanh()).view(*ids.shape, -1)

    down = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
    members = {"words": nn.Embedding(6, 2), "router": nn.Linear(2, 3), "head": nn.Linear(2, 6)}
    return create_lm_case(FnModule(forward, up=(3, 3, 2), down=down, biases=(3, 2), **members))


@register_case
def build_stacked_and_left_weights():
    def forward(self, x):
        mixed = (self.mixer @ x).tanh().flatten(0, 1)
        expert_outputs = torch.bmm(mixed.expand(2, -1, -1), self.experts).tanh()
        return expert_outputs.prod(0).view(len(x), -1, 3).mean(1)

    return create_classification(FnModule(forward, mixer=(2, 4), experts=(2, 2, 3)), 4, 2)


@register_case
def build_table_of_encoder_decoder_and_head():
    def forward(self, ids):
        context = self.words(ids[:, :2]).tanh().mean(1, keepdim=True)
        positions = self.positions(ids[:, 1:2]) * self.positions(ids).sin()
        return (self.words(ids.flip(1)) * context + positions).tanh() @ self.words.weight.T

    return create_lm_case(FnModule(forward, words=nn.Embedding(6, 5), positions=nn.Embedding(6, 5)))


@register_case
def build_leftover_layers():
    def forward(self, ids):
        x = self.rnn(self.words(ids))[0] + self.shared(torch.eye(4, 2).double()).tanh()
        return self.head(self.norm(x) * self.head.bias.norm())

    members = {"rnn": nn.RNN(3, 3, batch_first=True), "shared": nn.Linear(2, 3)}
    members |= {"words": nn.Embedding(6, 3), "norm": nn.LayerNorm(3), "head": nn.Linear(3, 6)}
    return create_lm_case(FnModule(forward, **members))


@register_case
def build_leftover_before_a_mixing_of_samples():
    def forward(self, x):
        return self.last(F.batch_norm(self.first(x).tanh(), None, None, training=True))

    return create_classification(FnModule(forward, first=nn.Linear(2, 3), last=nn.Linear(3, 3)), 2)


@register_case
def build_written_out_rms_norms():
    def forward(self, x):
        x = self.first(x)
        for power, dim in [(2, -1), (4, -1), (2, (1, 2))]:  # only the first is that norm
            scale = torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 0.1)
            x = (self.gain * (x * scale)).sin()
        return (x.flip(2) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)).mean(1)

    return create_classification(FnModule(forward, first=nn.Linear(2, 3), gain=(3,)), 2, 2)
