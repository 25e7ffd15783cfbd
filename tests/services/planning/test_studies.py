"""Ablations, sweeps, rankings, trends and the rows of `to_dataframe`."""

import statistics
from collections import Counter

import pytest
from scipy import stats

from tests.services.planning.simulation import (
    Simulation,
    build_surface,
    compute_parabola,
    resolve_document,
)

FIXED_LR = {"params": {"lr": 0.01}}


def compute_loss(optimizer, s):
    """Return 1 for AdamW and SGD, 0.8 for SOAP, and 0.8 + |rho - 0.1| for SAM."""
    level = {"soap": 0.8, "sam": 0.8 + abs(s.get("rho", 0) - 0.1)}.get(optimizer, 1)
    return level * compute_parabola(s["lr"], 0.01) + 1e-9 * len(optimizer)  # decorrelates the noise


def test_an_ablation_is_compared_with_its_reference_arm():
    full = {"optimizer": "sam", "label": "full", "params": {"rho": 0.1}}
    ablation = {"optimizer": "sam", "label": "no rho", "params": {"rho": 0}, "against": "full"}
    result = Simulation(compute_loss).run(
        resolve_document(baseline=FIXED_LR, candidates=[ablation, full])
    )
    rows = [(c.candidate, c.baseline, c.verdict, c.mean_difference) for c in result.comparisons]
    assert rows == [
        ("no rho", "full", "worse", pytest.approx(0.1)),
        ("full", "adamw", "better", pytest.approx(-0.2)),
    ]
    assert [result.arms[c.baseline_arm].label for c in result.comparisons] == ["full", "adamw"]


def test_a_sweep_varies_one_setting_from_the_tuned_values_and_changes_no_verdict():
    arm, sweep = {"optimizer": "sam"}, {"sweep": {"rho": [0.0, 0.1, 0.4]}}
    unswept, swept = (
        Simulation(compute_loss, noise=0.002).run(
            resolve_document(candidates=[arm | extra], seeds=6)
        )
        for extra in ({}, sweep)
    )
    assert unswept.comparisons == swept.comparisons
    (curve,) = swept.arms[1].sweeps
    assert [point.mean for point in curve.points] == pytest.approx([0.9, 0.8, 1.1], abs=0.02)
    for point in curve.points:
        assert point.interval == pytest.approx(
            stats.ttest_1samp(point.test_values, 0).confidence_interval()
        )


def test_the_ranking_marks_the_best_arm_and_those_not_significantly_worse():
    candidates = ["sgd", "soap", {"optimizer": "sam", "params": {"rho": 0.1001}}]
    spec = resolve_document(baseline=FIXED_LR, candidates=candidates, seeds=10)
    result = Simulation(compute_loss, noise=0.01).run(spec)
    (ranking,) = result.rankings
    marks = {arm.label: arm.best + 2 * arm.tied_with_best for arm in ranking.arms}
    assert (marks["adamw"], marks["sgd"], marks["soap"] + marks["sam"]) == (0, 0, 3)
    for arm in ranking.arms:
        values = [run.outcome.test_value for run in result.all_arms[arm.arm].runs]
        assert (arm.mean, arm.standard_error) == pytest.approx(
            (statistics.fmean(values), stats.sem(values))
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([{"batch_size": 64}, {"batch_size": 16}], ("batch_size", [16, 64], True)),
        ([{"batch_size": 64}, {"batch_size": 16, "steps": 9}], ("batch_size", [16, 64], False)),
        ([{"steps": 10}, {"steps": 20}], ("steps", [10, 20], False)),
        ([{"width": 8}, {"depth": 1}], None),
    ],
)
def test_a_suite_that_varies_one_setting_has_a_trend(settings, expected):
    workloads = [{"name": "friedman-mlp"} | fields for fields in settings]
    spec = resolve_document(workloads=workloads, baseline=FIXED_LR, seeds=1)
    trend = Simulation().run(spec).trend
    assert (trend and (trend.setting, trend.values, trend.equal_samples)) == expected


def test_the_rows_list_each_trial_once():
    simulation = Simulation(build_surface(rate=2), noise=0.05)
    candidate = {"optimizer": "soap", "sweep": {"eps": [1e-6]}}
    frame = simulation.run(resolve_document(candidates=[candidate], seeds=7)).to_dataframe()
    assert set(frame.role) == {"search", "neighbor", "verdict", "auxiliary", "sweep"}
    for label in ("adamw", "soap"):
        checked = simulation.list_trials("checking", label)
        trials = [trial for trial in simulation.list_trials(arm=label) if trial not in checked]
        listed = frame[frame.arm == label][["settings.lr", "settings.eps"]].itertuples(index=False)
        assert Counter(map(tuple, listed)) == Counter(
            (t.settings["lr"], t.settings["eps"]) for t in trials
        )
