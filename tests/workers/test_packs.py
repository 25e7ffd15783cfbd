import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers import InputError, Split
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.models import CNN, GPT, ViT
from kenian_workers.training.batched.equivalence import choose_width
from tests.workers.toys import (
    Lambda,
    build_mlp,
    create_split,
    get_active_settings,
    get_losses,
    inspect_workload,
    register_toy,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")
FLOAT64 = {"precision": "float64", "clip": 0.5}
ADAMW_TRIALS = [
    (0, {"lr": 0.03}),
    (1, {"lr": 0.003, "weight_decay": 0.5, "betas": [0.8, 0.9], "schedule": "wsd"}, 1),
    (0, {"lr": 0.01, "eps": 1e-3, "warmup": 0.5, "beta2": 0.8}, 2),
]
KENIAN_TRIALS = [
    (0, {"lr": 0.03, "correction_cap": 0.3, "gate": "none"}),
    (1, {"lr": 0.01, "probe_interval": 3, "slice_beta": 0.5, "weight_decay": 0.5, "gate": "snr"}),
    (3, {"lr": 0.01} | get_active_settings("kenian")),
    (2, {"lr": 0.01, "correction_cap": 0.0}),
]


class IrregularModel(nn.Module):
    """Tied, frozen and unused weights, a random buffer, and an in-place operation."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.layers = build_mlp(
            nn.Linear(8, 8), nn.Linear(8, 8), nn.ELU(inplace=True), nn.LayerNorm(8)
        )
        self.layers[3].weight = self.layers[2].weight
        self.layers[0].bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, inputs):
        return self.layers(inputs + self.shift)


def create_image_fields():
    pixels = torch.randint(256, (30, 1, 8, 8), generator=torch.Generator().manual_seed(0))
    data = Split(pixels.byte(), pixels[:, 0, 0, :3].argmax(1))
    return dict.fromkeys(("train", "validation", "test"), data) | {
        "prepare": lambda inputs, targets: (inputs / 255, targets),
        "augment": lambda inputs, generator: inputs + torch.rand(inputs.shape, generator=generator),
    }


def create_token_fields():
    text = torch.randint(7, (30, 5), generator=torch.Generator().manual_seed(0))
    return dict.fromkeys(("train", "validation", "test"), Split(text[:, :-1], text[:, 1:])) | {
        "loss_fn": lambda logits, targets: nn.CrossEntropyLoss()(logits.mT, targets)
    }


WORKLOADS = {
    "friedman": lambda: Choice(
        name="friedman-mlp", settings=FLOAT64 | {"steps": 60, "evaluations": 3, "train_size": 500}
    ),
    "digits": lambda: Choice(name="digits-mlp", settings=FLOAT64 | {"steps": 60, "evaluations": 3}),
    "irregular": lambda: register_toy(IrregularModel, FLOAT64),
    "batch norm and dropout": lambda: register_toy(
        lambda: build_mlp(nn.Dropout(0.2), nn.BatchNorm1d(8), nn.Dropout(0.4, inplace=True)),
        FLOAT64,
    ),
    "cnn": lambda: register_toy(
        lambda: CNN((1, 8, 8), 3, width=4), FLOAT64, **create_image_fields()
    ),
    "vit": lambda: register_toy(
        lambda: ViT((1, 8, 8), 3, width=8, depth=1, heads=2), FLOAT64, **create_image_fields()
    ),
    "gpt": lambda: register_toy(
        lambda: GPT(7, context=4, width=8, depth=1, heads=2), FLOAT64, **create_token_fields()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_packed_trial_matches_the_unpacked_trial(name):
    workload = WORKLOADS[name]()
    for optimizer, trials in (("adamw", ADAMW_TRIALS), ("kenian", KENIAN_TRIALS)):
        packed, unpacked = (
            run_trials(workload, optimizer, trials, packed=packed) for packed in (True, False)
        )
        for member, single in zip(packed, unpacked, strict=True):
            assert member.curve.train_loss == pytest.approx(single.curve.train_loss, rel=2e-8)
            assert member.validation_loss == pytest.approx(single.validation_loss, rel=2e-8)
            assert member.gradient_evaluations == pytest.approx(single.gradient_evaluations)
            assert member.initial_weights_hash == single.initial_weights_hash
            assert member.batch_order_hash == single.batch_order_hash
            assert member.curve.diagnostics.keys() == single.curve.diagnostics.keys()
            for key, values in single.curve.diagnostics.items():
                assert member.curve.diagnostics[key] == pytest.approx(values, rel=1e-5)
    assert packed[2].curve.diagnostics["gate"][-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "gpt"])
def test_a_bfloat16_pack_matches_single_trials_to_its_precision(name):
    workload = replace(WORKLOADS[name](), settings={"precision": "bfloat16-mixed", "steps": 6})
    trials = [(seed, {"lr": 0.01, "gate": "none"}) for seed in range(2)]
    members, singles = (run_trials(workload, "kenian", trials, packed) for packed in (True, False))
    float32_outcomes = run_trials(replace(workload, settings={"steps": 6}), "kenian", trials, True)
    for member, single, reference in zip(members, singles, float32_outcomes, strict=True):
        assert member.curve.train_loss == pytest.approx(single.curve.train_loss, rel=0.02)
        assert member.curve.train_loss[0] != pytest.approx(reference.curve.train_loss[0], rel=1e-6)


def test_a_bfloat16_pack_keeps_its_width_for_any_member_count():
    choice = register_toy(settings={"precision": "bfloat16-mixed"}, pack_width=None)
    workload = load_workload(choice, Context())
    assert [choose_width(workload, "adamw", count) for count in (1, 3, 8)] == [8, 8, 8]


@pytest.mark.slow
def test_a_model_that_returns_its_loss_from_named_inputs_trains_in_a_pack():
    class OwnLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = build_mlp()

        def forward(self, features, labels):
            return nn.functional.cross_entropy(self.layers(features), labels)

    data = Split(dict(zip(("features", "labels"), create_split(50, 0), strict=True)), None)
    fields = dict.fromkeys(("train", "validation", "test"), data)
    workload = register_toy(OwnLoss, FLOAT64, loss_fn=None, classification=False, **fields)
    members, singles = (
        run_trials(workload, "kenian", KENIAN_TRIALS, packed) for packed in (True, False)
    )
    assert [x.test_loss for x in members] == pytest.approx([x.test_loss for x in singles], rel=1e-8)


@pytest.mark.slow
def test_a_pack_is_tested_and_profiled_as_single_trials_are():
    workload = register_toy(settings=FLOAT64)
    packed, unpacked = (
        run_trials(workload, "kenian", KENIAN_TRIALS, packed, "evaluation")
        for packed in (True, False)
    )
    for member, single in zip(packed, unpacked, strict=True):
        assert member.test_loss == pytest.approx(single.test_loss, rel=1e-9)
        assert member.test_accuracy == single.test_accuracy
        assert member.peak_memory_bytes == single.peak_memory_bytes


def test_adamw_and_kenian_without_a_correction_tie_exactly():
    workload = register_toy()
    off_trials = [(seed, settings | {"correction_cap": 0.0}) for seed, settings, *_ in ADAMW_TRIALS]
    adamw = list(map(get_losses, run_trials(workload, "adamw", ADAMW_TRIALS, packed=True)))
    assert list(map(get_losses, run_trials(workload, "kenian", off_trials, packed=True))) == adamw
    mixed = run_trials(
        workload,
        "kenian",
        [*off_trials[:2], (0, ADAMW_TRIALS[2][1] | {"gate": "none"})],
        packed=True,
    )
    assert [
        get_losses(outcome) == losses for outcome, losses in zip(mixed, adamw, strict=True)
    ] == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "kenian"])
def test_a_diverging_member_affects_no_other(optimizer):
    workload, diverging = register_toy(lambda: build_mlp(nn.BatchNorm1d(8))), (0, {"lr": 1e30})
    trials = [
        (seed, settings | get_active_settings(optimizer))
        for seed, settings, *_ in [*ADAMW_TRIALS, diverging]
    ]
    reference = run_trials(workload, optimizer, trials[:3], packed=True)
    first, second, third = run_trials(
        workload, optimizer, [trials[0], trials[3], trials[2]], packed=True
    )
    assert second.diverged
    assert second.validation_loss is None
    assert [strip_timing(first), strip_timing(third)] == [
        strip_timing(reference[0]),
        strip_timing(reference[2]),
    ]


@pytest.mark.slow
def test_a_members_result_does_not_depend_on_its_index():
    settings = {"steps": 12, "batch_size": 7, "width": 13}
    workload, trials = Choice(name="friedman-mlp", settings=settings), KENIAN_TRIALS + ADAMW_TRIALS
    forward = run_trials(workload, "kenian", trials, packed=True)
    backward = run_trials(workload, "kenian", trials[::-1], packed=True)
    assert list(map(strip_timing, forward)) == list(map(strip_timing, backward[::-1]))


def count_calls(layer, inputs):
    layer.call_count += 1
    return inputs * (layer.call_count < 1000)


def replace_buffer(layer, inputs):
    layer.mean = inputs.detach().mean()
    return inputs


UNPACKABLE = {
    "a branch on values": lambda _, inputs: inputs if inputs.sum() > 0 else -inputs,
    "a random tensor that is not a buffer": lambda layer, inputs: inputs * layer.scale,
    "Python's random numbers": lambda _, inputs: inputs * (random.random() < 0.9999),
    "a counter": count_calls,
    "a buffer that is replaced": replace_buffer,
    "noise": lambda _, inputs: inputs + torch.randn_like(inputs),
}


@pytest.mark.parametrize("fault", UNPACKABLE)
def test_a_model_that_a_pack_would_miscompute_is_not_packed(fault):
    workload = register_toy(lambda: build_mlp(Lambda(UNPACKABLE[fault])))
    assert inspect_workload(workload).pack_width == 1
    with pytest.raises(InputError, match="cannot train in a pack"):
        run_trials(workload, "adamw", ADAMW_TRIALS, packed=True)


def test_only_packable_workloads_keep_their_width():
    packable = register_toy(lambda: build_mlp(Lambda(lambda _, inputs: inputs)))
    assert inspect_workload(packable).pack_width == 8
    centered = register_toy(train=create_split(500, 0), prepare=lambda x, y: (x - x.mean(0), y))
    assert inspect_workload(centered).pack_width == 1


@pytest.mark.slow
def test_a_cold_worker_runs_the_default_arms_without_heavy_imports():
    script = """
import sys, kenian_workers
assert "torch" not in sys.modules
from tests.workers.toys import *
workload = Choice(name="friedman-mlp", settings={"steps": 2})
inspect_workload(workload)
for packed in (True, False):
    run_trials(workload, "kenian", [(0, {})], packed, "evaluation")
heavy = "torch._dynamo sympy pytorch_optimizer schedulefree sklearn ray pydantic sqlalchemy"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_large_batches_reduce_the_pack_width():
    choices = [{"train_size": 20_000, "batch_size": size} for size in (64, 2048, 20_000)]
    widths = [
        inspect_workload(Choice(name="friedman-mlp", settings=settings)).pack_width
        for settings in choices
    ]
    assert widths == [32, 2**20 // (2048 * 64), 1]
