"""The whole protocol: placebos, real differences, and regression cases."""

import random
import statistics
from collections import Counter
from dataclasses import replace

import pytest

from kenian_services.planning.job_state import FinishedTask
from kenian_services.planning.protocol import Caps, build_design
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from tests.services.planning.simulation import (
    Simulation,
    build_surface,
    compute_surface,
    join_notes,
    resolve_document,
)

TINY_WORKLOAD = {"name": "friedman-mlp", "steps": 20, "width": 8, "depth": 1, "evaluations": 1}


class RealTraining(Simulation):
    def finish(self, request):
        return FinishedTask(request.task, run_task(request.task, Context()), request.fingerprint)


def run_rescaled_adamw(job_count, noise, gain=0, **fields):
    """Yield `job_count` results of AdamW against a copy with randomly rescaled settings."""
    generator = random.Random(noise)
    for job in range(job_count):
        loss = build_surface(*(2 ** generator.uniform(-n, n) for n in (3, 2, 2, 2)), gain)
        spec = resolve_document(first_seed=10_000 + 100 * job, candidates=["soap"], **fields)
        yield Simulation(loss, noise=noise).run(spec)


def assert_statistics_agree(comparison):
    is_different = comparison.verdict in ("better", "worse")
    low, high = comparison.interval
    assert is_different == (comparison.p_value < 0.05) == (not low <= 0 <= high)
    assert (comparison.verdict == "better") == (high < 0)


@pytest.mark.slow
def test_a_placebo_is_rarely_significant_though_its_raw_losses_differ():
    results = [r for noise in (1e-4, 0.005, 0.05) for r in run_rescaled_adamw(8, noise)]
    comparisons = [result.comparisons[0] for result in results]
    verdicts = Counter(comparison.verdict for comparison in comparisons)
    assert verdicts["better"] + verdicts["worse"] <= 3  # at a 5% error rate, P(more than 3) = 3%
    shared = [[arm for arm in r.all_arms if arm.protocol == "shared"] for r in results]
    one_sided = [
        len({a.outcome.test_value < b.outcome.test_value for a, b in pairs}) == 1
        for pairs in (zip(left.runs, right.runs, strict=True) for left, right in shared)
    ]
    assert sum(one_sided) >= 3  # without the allowance these would all be verdicts
    assert max(result.provenance.trials for result in results) <= 500
    for comparison in comparisons:
        assert_statistics_agree(comparison)


def test_a_large_gain_with_little_noise_is_found_in_100_runs():
    for result in run_rescaled_adamw(4, noise=0.005, gain=0.15):
        (comparison,) = result.comparisons
        assert (comparison.verdict, comparison.protocol) == ("better", "shared")
        assert comparison.interval[0] < -0.15 < comparison.interval[1]
        assert len(comparison.seeds) == 7
        assert result.provenance.trials <= 100 + 4 * sum(
            p.widening > 0 for a in result.arms for p in a.tuning[::4]
        )
        assert_statistics_agree(comparison)


def test_a_gain_that_noise_hides_from_the_shared_search_is_found_by_the_second_stage():
    comparisons = [r.comparisons[0] for r in run_rescaled_adamw(2, noise=0.05, gain=0.18)]
    assert [(c.verdict, c.protocol) for c in comparisons] == [("better", "independent")] * 2


def test_the_second_stage_keeps_the_shared_allowance_up_to_1_percent():
    (shared,), (retuned,) = (
        next(run_rescaled_adamw(1, noise=0.01, seeds=7, tuning=tuning)).comparisons
        for tuning in ({"shared": True}, {})
    )
    assert retuned.protocol == "independent"
    cap = 0.01 * statistics.median(retuned.baseline_values)
    for name, allowance in shared.tuning_allowance:
        assert getattr(retuned.tuning_allowance, name) >= min(allowance, cap) * (1 - 1e-9)
    assert max(dict(retuned.tuning_allowance).values()) < 3 * cap


@pytest.mark.parametrize("shared", [None, True, False])
@pytest.mark.parametrize("seeds", [None, 3, 6, 8])
@pytest.mark.parametrize("caps", [Caps(), Caps(9), Caps(0, 8)])
def test_the_looks_of_a_comparison_share_the_level(shared, seeds, caps):
    spec = resolve_document(seeds=seeds, tuning={"shared": shared})
    looks = build_design(spec, "friedman-mlp", caps).looks
    assert sum(look.weight for look in looks) == pytest.approx(1)
    assert seeds == 3 or all(2 / 2**look.seed_count < 0.05 * look.weight for look in looks)


def test_seeds_are_added_only_while_a_comparison_is_undecided():
    class SeedDependentGain(Simulation):
        def train(self, task, trial):  # sam wins every seed, and soap all but the first
            gain = {"adamw": 0, "sam": 0.3}.get(task.optimizer, 0.3 if trial.seed else -0.1)
            outcome = super().train(task, trial)
            return replace(outcome, test_value=outcome.test_value - gain)

    result = SeedDependentGain().run(
        resolve_document(baseline={"params": {"lr": 0.01}}, candidates=["sam", "soap"])
    )
    assert [(c.verdict, len(c.seeds)) for c in result.comparisons] == [
        ("better", 7),
        ("better", 11),
    ]
    for comparison in result.comparisons:
        assert_statistics_agree(comparison)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [None, False])
@pytest.mark.parametrize(
    ("params", "noise"), [({"weight_decay": 0.3}, 0.05), ({"betas": [0.8, 0.99]}, 0.003)]
)
def test_a_fixed_optimal_decay_or_betas_does_not_beat_the_baseline(params, noise, shared):
    spec = resolve_document(candidates=[{"params": params}], tuning={"shared": shared}, seeds=8)
    (comparison,) = Simulation(build_surface(), noise=noise).run(spec).comparisons
    assert comparison.verdict != "better"


def test_a_fixed_decay_is_within_1_percent_of_the_default_baseline():
    spec = resolve_document(candidates=[{"params": {"weight_decay": 0.3}}])
    (comparison,) = Simulation(build_surface(), noise=0.003).run(spec).comparisons
    assert comparison.verdict != "better"
    assert comparison.relative_difference > -0.01


def test_a_better_candidate_that_turns_its_penalty_off_keeps_its_own_rate():
    def compute_loss(_, s):  # the candidate's betas are better, and need an 8 times smaller lr
        loss = compute_surface(s, (8 if s["betas"][0] == 0.8 else 1, 1, 1, 1))
        return loss and loss + 30 * s["trace_penalty"]

    candidate = {"params": {"betas": [0.8, 0.99]}, "search": {"trace_penalty": [0, 0.01]}}
    spec = resolve_document(baseline={"params": {"betas": [0.95, 0.999]}}, candidates=[candidate])
    result = Simulation(compute_loss, noise=0.002).run(spec)
    assert result.arms[1].tuned["trace_penalty"] == 0
    assert result.comparisons[0].verdict == "better"


@pytest.mark.slow
def test_adamw_with_other_rounding_does_not_win_a_short_shared_search():
    candidate = {"params": {"eps": 1.0001e-8}, "search": {"lr": [0.004, 0.04]}}
    spec = resolve_document(
        workload=TINY_WORKLOAD,
        candidates=[candidate],
        seeds=8,
        tuning={"shared": True, "trials": 6},
    )
    (comparison,) = RealTraining().run(spec).comparisons
    assert comparison.verdict not in ("better", "worse")
    assert comparison.ties == 0


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_sgd_whose_best_rate_is_the_highest_tried_is_named_as_under_tuned(shared):
    spec = resolve_document(
        workload=TINY_WORKLOAD,
        baseline={"search": {"lr": [0.001, 0.01]}},
        candidates=["sgd"],
        seeds=6,
        tuning={"trials": 4, "widenings": 0, "shared": shared},
    )
    result = RealTraining().run(spec)
    assert "sgd" in result.comparisons[0].under_tuned
    assert "sgd may be under-tuned" in result.summary
    assert "sgd may be under-tuned: its best lr is the highest" in join_notes(result)
