"""Speed-ups on simulated scaling laws, for which the true speed-up is known."""

from dataclasses import replace

import numpy as np
import pytest

from kenian_services.planning.speedup import find_match
from tests.services.planning.simulation import (
    Simulation,
    compute_parabola,
    resolve_document,
)

FIXED_LR = {"params": {"lr": 0.01}}


def compute_scaling_law(steps):
    return 1 + (steps / 1000) ** -0.5


def build_faster_loss(factor, gain=0):
    def simulate_loss(optimizer, s):
        steps = s["steps"] * (factor if optimizer == "kenian" else 1)
        loss = compute_parabola(s["lr"], 0.01) * compute_scaling_law(steps)
        return loss - gain * (optimizer == "kenian")

    return simulate_loss


@pytest.mark.slow
@pytest.mark.parametrize("expected", [0.7, 1, 1.5, 3])
def test_the_interval_covers_the_true_speedup(expected):
    noise, covered_count = np.random.default_rng(0).normal, 0
    for _ in range(200):
        candidate = compute_scaling_law(1000 * expected) + noise(0, 0.03, 8)
        deficits = {
            m: compute_scaling_law(1000 * m) + noise(0, 0.03, 8) - candidate
            for m in (0.25, 0.5, 1, 2, 4)
        }
        match = find_match(deficits, dict.fromkeys(deficits, (0, 0)))
        covered_count += match.low <= expected <= (match.high or np.inf)
    assert 182 <= covered_count <= 198


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expected", "lengths"),
    [(1, [500, 1000, 2000]), (1.5, [500, 1000, 1542, 2000]), (3, [500, 1000, 2000, 3084, 4000])],
)
def test_the_baseline_is_tuned_at_each_length_that_the_match_needs(expected, lengths):
    simulation = Simulation(build_faster_loss(expected))
    arm, tuning = {"params": {"betas": [0.9, 0.999]}}, {"trials": 12, "shared": False}
    arms = {"baseline": arm, "candidates": [arm | {"optimizer": "kenian"}]}
    spec = resolve_document(speedup=True, seeds=3, tuning=tuning, **arms)
    (comparison,) = simulation.run(spec).comparisons
    assert comparison.speedup == pytest.approx(expected, rel=0.03)
    assert [length.steps for length in comparison.baseline_lengths] == lengths
    tasks = simulation.list_trainings(arm="adamw")
    assert {task.workload.settings["steps"] for task in tasks} == set(lengths)


@pytest.mark.parametrize("expected", [1.5, 3])
def test_a_shared_search_finds_the_speedup_with_a_short_search_at_each_length(expected):
    simulation = Simulation(build_faster_loss(expected))
    (comparison,) = simulation.run(resolve_document(speedup=True, seeds=6)).comparisons
    low, high = comparison.speedup_interval
    assert 1 < low <= expected <= (high or np.inf)
    assert comparison.speedup == pytest.approx(expected, rel=0.1)
    scaled_count = len(comparison.baseline_lengths) - 1
    assert len(simulation.list_trials("speedup")) == scaled_count * (10 + 3 * 6)
    assert all(plan.max_trials >= len(simulation.list_trials()) for plan in simulation.plans)


def test_each_length_starts_from_its_neighbors_result():
    def compute_loss(_, s):  # the best lr is proportional to 1 / steps, outside the initial range
        return compute_parabola(s["lr"], 5e-2 / s["steps"]) * compute_scaling_law(s["steps"])

    spec = resolve_document(speedup=True, seeds=6)
    (comparison,) = Simulation(compute_loss).run(spec).comparisons
    for length in comparison.baseline_lengths:
        assert length.mean == pytest.approx(compute_scaling_law(length.steps), rel=0.02)


def test_a_sudden_loss_drop_between_two_lengths_does_not_bias_the_speedup():
    def simulate_loss(optimizer, s):  # the loss drops by almost 1 from 1,100 to 1,700 steps
        steps = s["steps"] * (1.5 if optimizer == "kenian" else 1)
        return compute_scaling_law(steps) + 1 / (1 + (steps / 1400) ** 8)

    spec = resolve_document(speedup=True, baseline=FIXED_LR)
    (comparison,) = Simulation(simulate_loss).run(spec).comparisons
    assert comparison.speedup == pytest.approx(1.5, rel=0.015)


def test_a_slower_step_counts_against_the_speedup_in_time():
    class SlowerCandidate(Simulation):
        def train(self, task, trial):
            seconds = 1 + (task.optimizer == "kenian")
            return replace(super().train(task, trial), train_seconds=seconds)

    spec, loss = resolve_document(speedup=True, baseline=FIXED_LR), build_faster_loss(1.5)
    (comparison,) = SlowerCandidate(loss).run(spec).comparisons
    assert comparison.time_speedup == pytest.approx(0.75, rel=0.03)
    (comparison,) = SlowerCandidate(loss, cached_optimizers=("adamw",)).run(spec).comparisons
    assert (comparison.time_speedup, comparison.time_speedup_interval) == (None, None)


@pytest.mark.parametrize(
    ("loss", "expected_text"),
    [
        (build_faster_loss(1, gain=3), "would never"),
        (build_faster_loss(8), "does not match kenian within 4×"),
        (build_faster_loss(0.1), "still ahead of kenian at 0.25×"),
        (lambda name, s: None if name == "kenian" else 1, "no speed-up"),
    ],
)
def test_a_speedup_outside_the_tried_lengths_is_not_extrapolated(loss, expected_text):
    spec = resolve_document(speedup=True, baseline=FIXED_LR)
    (comparison,) = Simulation(loss).run(spec).comparisons
    assert comparison.speedup is None
    assert expected_text in comparison.speedup_summary


def test_a_suite_has_one_summary_for_each_candidate():
    workloads = [{"name": "friedman-mlp", "steps": steps} for steps in (250, 1000)]
    spec = resolve_document(workloads=workloads, speedup=True, baseline=FIXED_LR)
    (summary,) = Simulation(build_faster_loss(1.5), noise=0.002).run(spec).suite
    expected = np.mean(
        [compute_scaling_law(1.5 * steps) / compute_scaling_law(steps) - 1 for steps in (250, 1000)]
    )
    assert summary.interval[0] < expected < summary.interval[1] < expected + 0.01
    assert summary.speedup == pytest.approx(1.5, rel=0.03)
