"""Contract tests for every built-in optimizer."""

import json
import math
from dataclasses import asdict

import pytest
import torch
from torch import nn

from kenian_workers import InputError
from kenian_workers.catalog import load_catalog
from kenian_workers.models import CNN, GPT
from kenian_workers.plugins.registry import OPTIMIZERS
from tests.workers.test_checkpoints import resume_trials, run_with_checkpoints
from tests.workers.toys import (
    BUILT_IN,
    build_mlp,
    build_noisy_mlp,
    get_active_settings,
    get_losses,
    register_plugin,
    register_toy,
    run_trial,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")
every_optimizer = pytest.mark.parametrize("name", BUILT_IN)


class PartlyTrained(nn.Module):
    """Has a frozen layer and one that is never called."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(3, 3)
        self.layers = build_mlp(nn.Linear(8, 8).requires_grad_(False))

    def forward(self, inputs):
        return self.layers(inputs)


def test_the_contract_covers_the_whole_catalog():
    assert sorted(load_catalog().optimizers) == sorted(BUILT_IN)


@pytest.mark.slow
@every_optimizer
@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16-mixed"])
def test_the_optimizer_reduces_the_test_loss(name, precision):
    workload = register_toy(PartlyTrained, {"precision": precision, "steps": 45})
    outcome = run_trial(workload, name, phase="evaluation", lr=0.2 if name == "sgd" else 0.05)
    assert outcome.test_loss < 0.6 * math.log(3)
    assert outcome.test_accuracy > 0.7
    assert outcome.gradient_evaluations >= 45
    json.dumps(asdict(outcome), allow_nan=False)


@pytest.mark.slow
@every_optimizer
def test_a_trial_is_a_pure_function_on_a_reused_worker(name):
    workload = register_toy(build_noisy_mlp)
    first = run_trial(workload, name, lr=0.01)
    other = run_trial(workload, name, seed=1, lr=0.01)
    torch.rand(7)
    assert strip_timing(run_trial(workload, name, lr=0.01)) == strip_timing(first)
    assert other.validation_loss != first.validation_loss


@pytest.mark.slow
@every_optimizer
def test_the_optimizer_gets_the_same_weights_batches_and_dropout_as_adamw(name):
    workload = register_toy(build_noisy_mlp, {"evaluations": 24})
    candidate, adamw = (run_trial(workload, optimizer, lr=1e-30) for optimizer in (name, "adamw"))
    assert candidate.curve.train_loss == pytest.approx(adamw.curve.train_loss, rel=1e-5)
    if name != "schedule-free-adamw":  # which recomputes BatchNorm's statistics
        assert candidate.validation_loss == pytest.approx(adamw.validation_loss, rel=1e-5)
    assert candidate.initial_weights_hash == adamw.initial_weights_hash
    assert candidate.batch_order_hash == adamw.batch_order_hash


@every_optimizer
def test_divergence_is_an_outcome(name):
    workload = register_toy(lambda: build_mlp(nn.Linear(8, 8)), {"clip": None})
    outcome = run_trial(workload, name, phase="evaluation", lr=1e30, weight_decay=1.0)
    assert outcome.diverged
    assert outcome.validation_loss is outcome.test_loss is outcome.curve.validation_loss[-1] is None
    assert outcome.curve.steps == [8, 16, 24]
    json.dumps(asdict(outcome), allow_nan=False)


@pytest.mark.slow
@every_optimizer
def test_the_optimizer_takes_a_trace_penalty_that_has_no_effect_at_zero(name):
    workload = register_toy(build_noisy_mlp, {"steps": 6})
    baseline = run_trial(workload, name)
    zero = run_trial(workload, name, trace_penalty=0.0, trace_penalty_method="coloring")
    penalised = run_trial(workload, name, trace_penalty=0.1)
    assert strip_timing(zero) == strip_timing(baseline)
    assert penalised.validation_loss != baseline.validation_loss
    assert penalised.gradient_evaluations > baseline.gradient_evaluations


@every_optimizer
def test_the_catalog_has_the_optimizers_description_and_typed_settings(name):
    entry = load_catalog().optimizers[name]
    assert entry.description
    assert entry.settings["lr"].at_least == entry.settings["trace_penalty"].default == 0
    assert all(
        setting.type != "any" and not setting.required for setting in entry.settings.values()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kenian", "layer-adaptive", "sam"])
def test_off_settings_reproduce_the_reduces_to_optimizer(name):
    workload, entry = register_toy(build_noisy_mlp), load_catalog().optimizers[name]
    expected = get_losses(run_trial(workload, entry.reduces_to, lr=0.02))
    assert get_losses(run_trial(workload, name, lr=0.02, **entry.off)) == expected
    assert get_losses(run_trial(workload, name, lr=0.02, **get_active_settings(name))) != expected


@pytest.mark.parametrize(
    ("name", "reference_class", "options"),
    [("adamw", torch.optim.AdamW, {}), ("sgd", torch.optim.SGD, {"momentum": 0.9})],
)
def test_the_optimizer_matches_pytorchs_own(name, reference_class, options):
    workload = register_toy(build_noisy_mlp, {"precision": "float64"})
    reference = register_plugin(
        lambda model: reference_class(model.parameters(), lr=0.02, **options)
    )
    expected = run_trial(workload, reference).validation_loss
    assert run_trial(workload, name, lr=0.02).validation_loss == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("adamw", {}, 24),
        ("sam", {}, 48),
        ("kenian", {"gate": "none"}, 24 + 3 * 13 / 3 / 4),
        ("kenian", {}, 24 + 16 / 3 / 4),  # with the gate closed, only the first probe runs
    ],
)
def test_gradient_evaluations_count_probes_and_second_passes(name, settings, expected):
    assert run_trial(register_toy(), name, **settings).gradient_evaluations == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("model", "adamw_matrix_count"), [(CNN((1, 8, 8), 3), 2), (GPT(11, context=4, width=8), 2)]
)
def test_muon_leaves_embeddings_and_the_head_to_adamw(model, adamw_matrix_count):
    muon, adamw_group = OPTIMIZERS["muon"].build(model).param_groups
    assert muon["use_muon"]
    assert all(parameter.ndim >= 2 for parameter in muon["params"])
    assert sum(parameter.ndim >= 2 for parameter in adamw_group["params"]) == adamw_matrix_count


def test_muon_orthogonalizes_in_float32_on_the_cpu():
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 1))
    weight = model[0].weight
    before, weight.grad = weight.detach().clone(), torch.randn(4, 6)
    left, _, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
    OPTIMIZERS["muon"].build(model, lr=1.0, weight_decay=0.0).step()
    step = left.T @ (before - weight.detach()).double() @ right.T
    assert (step - step.diag().diag()).abs().max() < 1e-4 * step.diag().min()  # bfloat16: 1e-2


def build_two_optimizers(model, lr=0.01):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [torch.optim.Adam(matrices, lr), torch.optim.Adam(vectors, lr)]


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_two_optimizers_are_one_arm(packed):
    workload, trials = register_toy(build_noisy_mlp), [(0, {})]
    single = register_plugin(lambda model: torch.optim.Adam(model.parameters(), 0.01))
    task = workload, register_plugin(build_two_optimizers), trials, packed
    [outcome], [checkpoint_path] = run_with_checkpoints(*task, save_steps=[9])
    assert get_losses(outcome) == get_losses(run_trials(workload, single, trials, packed)[0])
    assert resume_trials(*task, path=checkpoint_path) == ([outcome], pytest.approx(9 / 24))
    checkpoint_path.unlink()


def test_two_optimizers_of_one_parameter_are_rejected():
    with pytest.raises(InputError, match=r"both update '0\.weight'"):
        run_trial(register_toy(), register_plugin(lambda model: build_two_optimizers(model) * 2))
