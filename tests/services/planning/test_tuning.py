"""The searches on simulated loss surfaces, whose best settings are known."""

import math
import statistics
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kenian_schemas.catalog import Setting
from kenian_schemas.specs import Range
from kenian_services.planning.allowance import estimate_allowance, get_neighbors
from kenian_services.planning.job_state import JobError
from kenian_services.planning.planner import plan_tasks
from kenian_services.planning.search import Search
from kenian_services.planning.space import build_space
from tests.services.planning.simulation import (
    Simulation,
    build_surface,
    compute_parabola,
    compute_surface,
    join_notes,
    resolve_document,
)

INDEPENDENT = {"shared": False}
BOTH_PROTOCOLS = pytest.mark.parametrize("tuning", [{"shared": True}, INDEPENDENT], ids=str)
UNTUNED = [{"params": {"lr": 1}}]


def test_each_seed_has_its_own_search_and_split_and_its_choice_is_not_run_again():
    simulation = Simulation(build_surface(), noise=0.01)
    baseline, _ = simulation.run(resolve_document(seeds=8, tuning=INDEPENDENT)).arms
    trials = simulation.list_trials(arm="adamw")
    assert {(trial.seed, trial.split) for trial in trials} == {(seed, seed) for seed in range(8)}
    assert len(trials) == len(baseline.tuning) == len({repr(trial) for trial in trials})
    assert len({run.tuned["lr"] for run in baseline.runs}) > 4
    best_values = []
    for run in baseline.runs:
        points = [point for point in baseline.tuning if point.seed == run.seed]
        assert (run.tuned, run.outcome.test_value) in [(p.settings, p.test_value) for p in points]
        best_values.append(min(points, key=lambda p: p.validation_loss or math.inf).test_value)
    assert baseline.value_by_trials[-1] == pytest.approx(statistics.fmean(best_values))
    assert baseline.value_by_trials[1] > baseline.value_by_trials[-1]


@BOTH_PROTOCOLS
def test_test_values_do_not_affect_tuning(tuning):
    class NegatedTestValues(Simulation):
        def train(self, task, trial):
            outcome = super().train(task, trial)
            return replace(outcome, test_value=outcome.test_value and -outcome.test_value)

    spec = resolve_document(seeds=5, tuning=tuning, candidates=UNTUNED)
    normal, negated = (cls(build_surface()).run(spec) for cls in (Simulation, NegatedTestValues))
    assert [run.tuned for run in normal.arms[0].runs] == [run.tuned for run in negated.arms[0].runs]


def test_a_shared_search_uses_other_seeds_and_one_split_and_reports_the_tuned_settings():
    simulation = Simulation(build_surface())
    result = simulation.run(
        resolve_document(seeds=8, tuning={"shared": True, "seeds": 2, "widenings": 0})
    )
    searched, evaluated = (simulation.list_trials(s, "adamw") for s in ("tuning", "evaluating"))
    assert len({trial.seed for trial in searched} - set(range(8))) == 2
    assert {trial.split for trial in searched + evaluated} == {None}
    assert Counter(trial.seed for trial in evaluated) == dict.fromkeys(range(8), 3)
    expected = f"adamw was tuned over lr, weight_decay, beta1 and beta2 in {2 * 24 + 3 * 8} runs"
    assert result.comparisons[0].tuning_summary.startswith(expected)


@pytest.mark.parametrize(
    "units", [(1, 1), (2**-12, 1), (2**10, 1), (1, 0.1), (8, 10), (1, 1, 4, 0.25), (1, 1, 0.25, 4)]
)
def test_the_search_reaches_the_best_settings_in_any_units(units):
    result = Simulation(build_surface(*units)).run(resolve_document(seeds=6, candidates=["soap"]))
    assert result.comparisons[0].candidate_mean < 1.03
    if not 0.01 < units[0] < 100:
        assert "soap was widened" in join_notes(result)


def test_a_best_decay_beyond_a_plateau_is_found():
    def compute_loss(_, s):  # a decay below 1 has no effect, and one of 3 lowers the loss by 0.2
        gain = 0.2 * max(0, 1 - abs(math.log(s["weight_decay"] / 3 + 1e-9, 3)))
        return compute_parabola(s["lr"], 0.01) - gain

    spec = resolve_document(candidates=UNTUNED, seeds=8, tuning=INDEPENDENT)
    result = Simulation(compute_loss, noise=0.005).run(spec)
    assert sum(1 < run.tuned["weight_decay"] < 9 for run in result.arms[0].runs) >= 7


@BOTH_PROTOCOLS
def test_equal_arms_tie_at_the_first_look_even_if_one_searches_a_no_op_setting(tuning):
    result = Simulation(build_surface(), noise=0.01).run(resolve_document(tuning=tuning))
    (comparison,) = result.comparisons
    assert "correction_cap" in result.arms[1].tuned
    assert (comparison.ties, comparison.verdict, comparison.interval) == (6, "equivalent", (0, 0))


def test_a_declared_setting_is_searched_to_its_best():
    def compute_loss(_, s):
        loss = compute_surface(s)
        return loss and loss + math.log2(s.get("rho", 0.1) / 0.1) ** 2 / 20

    result = Simulation(compute_loss).run(resolve_document(seeds=6, candidates=["sam"]))
    assert 0.06 < result.arms[1].tuned["rho"] < 0.17


def test_a_finished_round_is_read_from_its_stored_tasks(monkeypatch):
    simulation, spec = Simulation(build_surface()), resolve_document(seeds=2)
    result = simulation.run(spec)
    monkeypatch.setattr(Search, "propose", lambda *_: [{"lr": 1.0}])
    assert plan_tasks(spec, simulation.finished).result == result


@BOTH_PROTOCOLS
def test_a_diverged_setting_never_wins_tuning(tuning):
    losses = {0.1: None, 0.2: 0.7, 0.3: 0.4}
    baseline = {"params": {"lr": 0.1}, "search": {"eps": list(losses)}}
    spec = resolve_document(baseline=baseline, tuning=tuning, seeds=8)
    arm = Simulation(lambda _, s: losses[s["eps"]]).run(spec).arms[0]
    assert [run.tuned for run in arm.runs] == [{"eps": 0.3}] * 8
    assert sum(point.role == "search" for point in arm.tuning) == (3 if tuning["shared"] else 3 * 8)


@BOTH_PROTOCOLS
def test_a_range_bounds_the_search_and_a_choice_at_its_end_is_under_tuned(tuning):
    baseline = {"search": {"lr": {"low": 1e-5, "high": 1e-3, "log": True}}}
    result = Simulation(build_surface()).run(
        resolve_document(seeds=3, baseline=baseline, tuning=tuning)
    )
    assert all(1e-5 <= point.settings["lr"] <= 1e-3 for point in result.arms[0].tuning)
    assert "adamw may be under-tuned: its best lr is the highest" in join_notes(result)


def test_a_candidate_that_always_diverges_loses_every_pair():
    def compute_loss(optimizer, s):
        return None if optimizer == "kenian" else compute_parabola(s["lr"], 0.01)

    (comparison,) = Simulation(compute_loss).run(resolve_document()).comparisons
    assert (comparison.verdict, comparison.test, comparison.losses) == ("worse", "sign", 7)
    assert comparison.candidate_values == [None] * 7
    assert "kenian" in comparison.under_tuned


def test_a_setting_that_raises_counts_as_diverged_if_others_work():
    simulation = Simulation(lambda _, s: compute_parabola(s["lr"], 0.005) / (s["lr"] < 0.01))
    result = simulation.run(resolve_document(seeds=4))
    assert result.comparisons[0].baseline_mean < 1.01
    assert "and count as diverged. The first: ZeroDivisionError" in join_notes(result)


def test_an_arm_that_raises_late_in_every_run_fails_the_job_after_two_rounds():
    simulation = Simulation(lambda name, s: 1 / (name == "adamw" or s["steps"] == 2))
    with pytest.raises(JobError, match=r"kenian raised an exception in all 12 .*ZeroDivisionError"):
        simulation.run(resolve_document())


def test_a_candidate_whose_best_setting_is_off_is_not_called_different():
    def compute_loss(_, s):
        return compute_parabola(s["lr"], 0.016) + 100 * s.get("correction_cap", 0)

    candidate = {"optimizer": "kenian", "search": {"correction_cap": [0, 0.1]}}
    result = Simulation(compute_loss).run(resolve_document(candidates=[candidate]))
    assert result.comparisons[0].verdict in ("equivalent", "inconclusive")
    assert "tuning chose correction_cap=0 for kenian" in join_notes(result)


def test_accuracy_is_used_for_both_tuning_and_the_verdict():
    def compute_loss(optimizer, s):  # the accuracy is 1 at a loss of 2, which kenian never has
        return compute_parabola(s["lr"], 0.01) + 1.5 * (optimizer == "kenian")

    (comparison,) = Simulation(compute_loss).run(resolve_document(metric="accuracy")).comparisons
    assert (comparison.verdict, comparison.metric) == ("worse", "test accuracy")
    assert comparison.baseline_mean > 0.9 > comparison.candidate_mean
    assert comparison.interval[1] < 0


def test_the_allowance_of_an_isotropic_quadratic_is_a_multiple_of_its_regret():
    names = "abcd"
    search = dict.fromkeys(names, Range(low=0, high=8))  # so coordinates equal values
    space = build_space(search, dict.fromkeys(names, Setting(type="float")), can_widen=False)
    center = {"a": 4.3, "b": 3.8, "c": 4.1, "d": 4.0}
    lines = [[center, *get_neighbors(space, center, index)] for index in range(8)]
    costs = [
        [sum((value - 4) ** 2 for value in point.values()) for point in line] for line in lines
    ]
    assert estimate_allowance(space, costs) == pytest.approx(2.5 * (0.3**2 + 0.2**2 + 0.1**2))


AXES = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.lists(st.sampled_from([1e-4, 1e-3, 0.01, 0.1]), min_size=1, unique=True)
        | st.just({"low": 1e-4, "high": 0.1, "log": True})
        | st.just({"low": 0, "high": 0.1}),
        "weight_decay": st.just([0, 0.1]) | st.just({"low": 0, "high": 0.2}),
        "beta2": st.just({"low": 0.9, "high": 0.999}),
        "warmup": st.just({"low": 0, "high": 0.5}),
        "schedule": st.just(["cosine", "wsd"]),
    },
)


@settings(max_examples=15)
@given(AXES, AXES, st.sampled_from([1e-5, 0.003, 1.0]), st.integers(1, 30))
def test_arms_get_equal_trials_of_new_settings_within_their_axes(search, other, best, trials):
    spec = resolve_document(
        baseline={"search": search},
        candidates=[{"optimizer": "kenian", "search": other}],
        tuning={"trials": trials},
        seeds=3,
    )
    baseline, candidate = Simulation(lambda _, s: compute_parabola(s["lr"], best)).run(spec).arms
    for arm in (baseline, candidate):
        searched = [point for point in arm.tuning if point.role == "search"]
        assert sum(not point.widening for point in searched) == trials
        assert len({repr(point.settings) for point in searched}) == len(searched)
    for name, axis in search.items():
        values = [point.settings[name] for point in baseline.tuning]
        if isinstance(axis, dict):
            assert axis["low"] <= min(values) <= max(values) <= axis["high"]
        elif name != "lr":
            assert set(values) <= set(axis)
