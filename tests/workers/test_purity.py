"""A trial's outcome depends only on its own inputs, which the per-trial cache relies on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers.training.batched import packs
from kenian_workers.training.batched.model import StackedModel
from tests.workers.toys import (
    build_mlp,
    get_active_settings,
    register_toy,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")
DIVERGING = {"lr": 1e30, "weight_decay": 1.0}
ODD_SHAPES = {"steps": 6, "batch_size": 7, "evaluations": 3}
OTHER_SETTINGS = [{"lr": 0.003}, {"lr": 1e30}, {"warmup": 0.5}, {"trace_penalty": 0.1}]


@pytest.fixture(autouse=True)
def _always_shrink_packs(monkeypatch):
    monkeypatch.setattr(packs, "REBUILD_COST_RATIO", 0)


def build_transcendental_mlp():
    """These kernels round differently in the body and in the tail of a SIMD loop."""
    return build_mlp(nn.Linear(8, 13), nn.SiLU(), nn.Dropout(0.1), nn.Linear(13, 8), nn.Sigmoid())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload_name", "optimizer"),
    [("toy", "adamw"), ("toy", "kenian"), ("toy", "sam"), ("friedman-mlp", "kenian")],
)
def test_a_trial_is_independent_of_its_pack_slot_and_phase(workload_name, optimizer):
    workload = Choice(name=workload_name, settings=ODD_SHAPES | {"width": 13})
    if workload_name == "toy":
        workload = register_toy(build_transcendental_mlp, ODD_SHAPES)
    trial = (3, {"lr": 0.02} | get_active_settings(optimizer), 3)
    expected = strip_timing(run_trials(workload, optimizer, [trial], True)[0])
    assert not expected.diverged
    assert expected.fallbacks == []
    other_trials = st.tuples(st.integers(0, 3), st.sampled_from(OTHER_SETTINGS), st.integers(0, 1))

    @settings(max_examples=3)
    @given(st.lists(other_trials, min_size=1, max_size=9), st.integers(0, 9), st.booleans())
    def check_pack(trials, index, is_tuning):
        trials = [*trials[:index], trial, *trials[index:]]
        phase = "tuning" if is_tuning else "evaluation"
        outcomes = run_trials(workload, optimizer, trials, True, phase)
        assert strip_timing(outcomes[trials.index(trial)]) == expected

    check_pack()


@pytest.mark.parametrize("packed", [False, True])
def test_the_phase_changes_nothing_in_a_trial_that_is_not_stopped(packed):
    # Each evaluation moves a schedule-free optimizer's weights, and 70 steps have stop checks.
    task = register_toy(settings={"steps": 70}), "schedule-free-adamw", [(0, {})], packed
    [tuning], [evaluation] = (run_trials(*task, phase) for phase in ("tuning", "evaluation"))
    assert strip_timing(tuning) == strip_timing(evaluation)
    assert tuning.curve.steps == [23, 46, 70]
    assert None not in [*tuning.curve.validation_loss, tuning.peak_memory_bytes]


def test_a_diverged_trial_is_unaffected_by_a_member_that_continues():
    workload, trial = register_toy(settings={"steps": 60, "evaluations": 1}), (0, {"lr": 1e30})
    standalone, in_pack = (
        run_trials(workload, "adamw", x, True) for x in ([trial], [trial, (1, {})])
    )
    assert standalone[0].diverged
    assert strip_timing(standalone[0]) == strip_timing(in_pack[0])


def record_widths(monkeypatch, perturb_gradient=lambda gradient: None):
    """Return the list of each step's slot count, with `perturb_gradient` as a faulty kernel."""
    widths, compute_gradients = [], StackedModel.compute_gradients

    def compute_and_record(stack, step):
        losses, gradients = compute_gradients(stack, step)
        widths.append(len(losses))
        perturb_gradient(gradients["0.weight"])
        return losses, gradients

    monkeypatch.setattr(StackedModel, "compute_gradients", compute_and_record)
    return widths


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_diverged_members_are_removed_from_the_pack(optimizer, monkeypatch):
    trials = [(0, DIVERGING), (1, {}), (2, DIVERGING), (3, {})]
    task = register_toy(lambda: build_mlp(nn.Dropout(0.1))), optimizer
    expected = run_trials(*task, trials[1::2], True)
    widths = record_widths(monkeypatch)
    outcomes = run_trials(*task, trials, True)
    assert widths[-24:] == [4] * 8 + [2] * 16
    assert [*map(strip_timing, outcomes[1::2])] == [*map(strip_timing, expected)]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_pack_is_padded_to_a_width_with_the_reference_rounding(optimizer, monkeypatch):
    widths = record_widths(monkeypatch, lambda x: x.mul_(1 + 1e-6 * (len(x) < 4)))
    task, trials = (register_toy(), optimizer), [(seed, {}) for seed in range(5)]
    expected = run_trials(*task, trials, True)[1]
    assert strip_timing(run_trials(*task, trials[1:2], True)[0]) == strip_timing(expected)
    assert widths[-1] == 4


def test_trials_run_as_packs_of_one_if_the_rounding_depends_on_the_slot(monkeypatch):
    widths = record_widths(monkeypatch, lambda x: x[1:].mul_(1 + 1e-6))
    first, second = run_trials(register_toy(), "adamw", [(0, {}), (0, {})], True)
    assert strip_timing(first) == strip_timing(second)
    assert widths[-48:] == [1] * 48
    assert "pack of 1" in first.fallbacks[0]
