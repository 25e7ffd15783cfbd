"""Which parameters Muon orthogonalizes, and the exemption from weight decay."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kenian_schemas.catalog import Choice
from kenian_workers.models import CNN, GPT, Llama
from kenian_workers.optimizers import routing
from kenian_workers.optimizers.building import build_optimizer
from kenian_workers.optimizers.built_in import build_muon, build_pack
from kenian_workers.plugins.parameter_roles import declare_parameter_roles
from kenian_workers.plugins.registry import OPTIMIZERS
from tests.workloads.building import build_workload


class VisionTransformer(nn.Module):
    """Has timm's names, and registers its head first."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.zeros(5, 8))
        self.patches = nn.Conv2d(3, 8, 2, stride=2)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, images):
        patches = self.patches(images).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.block(tokens + self.pos_embed)[:, 0])


class ReversedNetwork(nn.Module):
    """Has two heads, and no name or registration order that identifies a layer."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 2), nn.Linear(6, 1), nn.Linear(4, 6)
        self.d, self.e = nn.Conv2d(4, 4, 1), nn.Conv2d(3, 4, 1)
        self.f = nn.Parameter(torch.zeros(4, 4))
        self.normalization = nn.BatchNorm2d(4)

    def forward(self, images):
        features = self.c(self.d(self.normalization(self.e(images) + self.f)).mean((2, 3))).tanh()
        return {"classes": self.a(features), "value": self.b(features)}


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 4, 6))
        self.idle = nn.Linear(6, 4, bias=False)
        self.head = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.head(torch.einsum("eoi,bi->bo", self.experts, inputs))


def get_hidden_names(model):
    hidden = routing.find_hidden_weights(model)
    return {name for name, parameter in model.named_parameters() if parameter in hidden}


def set_example_inputs(monkeypatch, inputs):
    get_inputs = None if inputs is None else lambda: inputs
    roles = SimpleNamespace(embeddings=None, head=None, get_example_inputs=get_inputs)
    monkeypatch.setattr(routing, "get_parameter_roles", lambda _: roles)


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    ("build_model", "inputs", "expected"),
    [
        (
            VisionTransformer,
            torch.ones(2, 3, 4, 4),
            "block.self_attn.in_proj_weight block.self_attn.out_proj.weight "
            "block.linear1.weight block.linear2.weight",
        ),
        (lambda: CNN((1, 8, 8), 3), torch.ones(2, 1, 8, 8), "stages.2.weight hidden.weight"),
        (MixtureOfExperts, torch.ones(2, 6), "experts idle.weight"),
        (
            lambda: GPT(11, context=4, width=8, depth=1),
            torch.ones(2, 4, dtype=torch.long),
            "blocks.0.attention.qkv.weight blocks.0.attention.out.weight blocks.0.up.weight "
            "blocks.0.down.weight",
        ),
    ],
)
def test_embeddings_the_head_and_the_first_convolution_are_not_hidden(
    build_model, inputs, expected, has_example, monkeypatch
):
    set_example_inputs(monkeypatch, inputs if has_example else None)
    assert get_hidden_names(build_model()) == set(expected.split())


def test_detection_uses_execution_order_and_changes_no_state(monkeypatch):
    model = ReversedNetwork()
    set_example_inputs(monkeypatch, torch.randn(2, 3, 4, 4))
    random_state = torch.get_rng_state()
    assert get_hidden_names(model) == {"c.weight", "d.weight"}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.normalization.training
    assert model.normalization.num_batches_tracked == 0


def test_declared_roles_replace_detection():
    model = ReversedNetwork()
    workload = replace(build_workload("digits-mlp"), embeddings=["d"], head=["c"])
    declare_parameter_roles(model, workload)
    assert get_hidden_names(model) == {"a.weight", "b.weight", "e.weight", "f"}


def test_each_stacked_expert_is_updated_like_a_separate_matrix():
    torch.manual_seed(0)
    stacked = MixtureOfExperts()
    separate = nn.Sequential(*(nn.Linear(6, 4, bias=False) for _ in range(3)), nn.Linear(4, 2))
    for layer, expert in zip(separate, stacked.experts.detach(), strict=False):
        layer.weight.data.copy_(expert)
    optimizers = [build_muon(model, lr=0.1) for model in (stacked, separate)]
    for _ in range(3):
        stacked.experts.grad = torch.randn(3, 4, 6) * torch.tensor([1, 100, 0.01]).view(3, 1, 1)
        for layer, gradient in zip(separate, stacked.experts.grad, strict=False):
            layer.weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(stacked.experts, torch.stack([layer.weight for layer in separate[:3]]))


@pytest.mark.parametrize(("adamw_lr", "expected"), [(None, 0.1), (0.003, 0.003)])
def test_adamw_lr_applies_only_to_the_adamw_group(adamw_lr, expected):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    before = model[1].weight.detach().clone()
    model(torch.ones(1, 4)).sum().backward()
    optimizer = build_muon(model, lr=0.1, weight_decay=0.0, adamw_lr=adamw_lr)
    optimizer.step()
    assert_close((model[1].weight - before).abs(), torch.full((2, 4), expected), rtol=1e-3, atol=0)
    assert optimizer.param_groups[0]["lr"] == 0.1


def make_declared_llama():
    model = Llama(16, context=4, width=8, depth=1)
    declare_parameter_roles(model, build_workload("llama-lm"))
    return model


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon", "plug-in"])
def test_norm_gains_are_exempt_from_weight_decay(name, monkeypatch):
    def build_plug_in(model, lr, weight_decay, **_):
        return torch.optim.AdamW(model.named_parameters(), lr, weight_decay=weight_decay)

    monkeypatch.setitem(
        OPTIMIZERS.items, "plug-in", replace(OPTIMIZERS["adamw"], build=build_plug_in)
    )
    model = make_declared_llama()
    expected = [p.detach() * (0.75 if p.ndim == 2 else 1) for p in model.parameters()]
    optimizer = build_optimizer(model, Choice(name=name, settings={"lr": 0.5, "weight_decay": 0.5}))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert_close(list(model.parameters()), expected)


def test_norm_gains_are_exempt_from_weight_decay_in_a_pack():
    model = make_declared_llama()
    stacked = {name: parameter.detach()[None] for name, parameter in model.named_parameters()}
    expected = {name: p * (0.75 if p.ndim == 3 else 1) for name, p in stacked.items()}
    pack = build_pack(model, stacked, [{"lr": 0.5, "weight_decay": 0.5}])
    pack.step({name: torch.zeros_like(parameter) for name, parameter in stacked.items()})
    assert_close(stacked, expected)
