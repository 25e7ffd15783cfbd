import math
from dataclasses import replace

import pytest

from kenian_schemas.display.comparison_page import build_detail_tables
from kenian_schemas.results import Run
from kenian_schemas.tasks import Calibration, Training
from kenian_services.planning.job_state import JobError
from kenian_services.planning.planner import compute_partial_result, plan_tasks
from kenian_services.planning.run_costs import summarize_costs
from tests.services.planning.simulation import (
    Simulation,
    build_outcome,
    build_surface,
    compute_parabola,
    join_notes,
    resolve_document,
)

FIXED_LR = {"params": {"lr": 0.01}}
SHORT_TUNING = {"trials": 4, "widenings": 0, "shared": True}


def test_the_result_does_not_depend_on_the_order_of_finishing():
    spec = resolve_document(
        workloads=[{"name": "friedman-mlp"}, {"name": "digits-mlp"}],
        candidates=[{"optimizer": "sgd"}, {"optimizer": "kenian"}],
        tuning={"trials": 6},
        seeds=3,
    )
    first, second = (Simulation(shuffle_seed=seed).run(spec) for seed in (1, 2))
    assert first == second
    assert [(c.workload, c.candidate) for c in first.comparisons] == [
        (workload, candidate)
        for workload in ("friedman-mlp", "digits-mlp")
        for candidate in ("sgd", "kenian")
    ]


def test_a_suite_is_corrected_for_its_comparisons():
    spec = resolve_document(
        workloads=[{"name": "friedman-mlp"}, {"name": "digits-mlp"}], seeds=6, baseline=FIXED_LR
    )
    simulation = Simulation(
        lambda name, s: compute_parabola(s["lr"], 0.01) - (name == "kenian") / 2
    )
    result = simulation.run(spec)
    for comparison in result.comparisons:
        assert (comparison.unadjusted_p_value, comparison.p_value) == (1 / 32, 1 / 16)
        assert (comparison.adjusted_p_value, comparison.interval) == (1 / 16, None)
        assert comparison.verdict == "inconclusive"
    assert "6 seeds are too few" in join_notes(result)


@pytest.mark.parametrize(
    "unpackable", [{"optimizer": "sgd"}, {"optimizer": "adamw", "params": {"trace_penalty": 0.1}}]
)
def test_both_arms_of_a_comparison_use_the_same_execution_path(unpackable):
    result = Simulation().run(
        resolve_document(candidates=[unpackable, {"optimizer": "kenian"}], tuning=SHORT_TUNING)
    )
    paths = [
        (result.arms[c.baseline_arm].packed, result.arms[c.candidate_arm].packed)
        for c in result.comparisons
    ]
    assert paths == [(False, False), (True, True)]


def test_equal_arms_get_equal_packs_of_even_size():
    simulation = Simulation()
    simulation.run(resolve_document(seeds=20, baseline=FIXED_LR))
    baseline, candidate = (
        sorted(
            [t.seed for t in task.trials] for task in simulation.list_trainings("evaluating", name)
        )
        for name in ("adamw", "kenian")
    )
    assert baseline == candidate
    assert [len(pack) for pack in baseline] == [10, 10]


def test_equal_cost_gives_the_cheaper_arm_more_steps_and_records_them():
    simulation = Simulation(step_seconds={"adamw": 1.0, "kenian": 1.5})
    result = simulation.run(
        resolve_document(
            equal="cost", tuning=SHORT_TUNING, workload={"name": "friedman-mlp", "steps": 200}
        )
    )
    assert [arm.steps for arm in result.arms] == [300, 200]
    tuned_steps = {
        t.workload.settings["steps"] for t in simulation.list_trainings("tuning", "adamw")
    }
    assert tuned_steps == {300}

    rerun = Simulation()
    assert rerun.run(resolve_document(**result.spec.model_dump())).arms == result.arms
    assert not any(isinstance(finished.task, Calibration) for finished in rerun.finished.values())


def test_time_to_a_target_is_its_first_crossing():
    def summarize_runs(*curve):
        return summarize_costs([Run(seed=0, cached=False, outcome=build_outcome(*curve))], 400, 0.5)

    crossing = summarize_runs([0.9, 0.45, 0.6, 0.3], [10, 20, 30, 40])
    assert (crossing.seconds_to_target, crossing.steps_to_target) == (20, 200)
    assert summarize_runs([0.9, 0.6]).seconds_to_target is None


@pytest.mark.parametrize(("candidate_best", "has_note"), [(1.0, True), (0.8, False)])
def test_a_win_caused_by_overfitting_gets_a_note(candidate_best, has_note):
    curves = {"adamw": [2.0, 1.0, 1.5], "kenian": [2.0, candidate_best, 1.3]}
    result = Simulation(lambda name, _: curves[name]).run(resolve_document(baseline=FIXED_LR))
    assert result.comparisons[0].verdict == "better"
    assert ("only after overfitting" in join_notes(result)) == has_note


def test_a_win_absent_from_validation_is_not_attributed_to_overfitting():
    class BiasedTestLoss(Simulation):
        def train(self, task, trial):
            return build_outcome([2.0, 1.0, 1.5], test_noise=-0.2 * (task.optimizer == "kenian"))

    result = BiasedTestLoss().run(resolve_document(baseline=FIXED_LR))
    assert result.comparisons[0].verdict == "better"
    assert "overfitting" not in join_notes(result)


@pytest.mark.parametrize(
    ("cached", "has_times"), [((), 1), (("adamw",), 0), (("adamw", "kenian"), 1)]
)
def test_times_from_the_cache_are_not_compared_with_fresh_ones(cached, has_times):
    result = Simulation(cached_optimizers=cached).run(resolve_document(baseline=FIXED_LR))
    tables = build_detail_tables(result, result.comparisons[0])
    cells = [cell for table in tables for row in table.rows for cell in row]
    assert any(cell.endswith(" s") for cell in cells) == has_times
    assert ("not compared" in join_notes(result)) != has_times


def test_times_of_a_fused_and_an_unfused_pack_are_not_compared():
    fields = {"baseline": FIXED_LR, "candidates": [{"optimizer": "soap"}]}
    result = Simulation().run(resolve_document(**fields))
    assert (result.arms[1].packed, result.comparisons[0].times_compare) == (True, False)
    for timed in ({"equal": "cost"}, {"speedup": True}):
        result = Simulation(step_seconds={"adamw": 1, "soap": 1}).run(
            resolve_document(**fields, **timed)
        )
        assert (result.arms[1].packed, result.comparisons[0].times_compare) == (False, True)


def test_settings_that_differ_and_were_not_tuned_are_shown():
    candidate = {"optimizer": "soap", "params": {"weight_decay": 0.3}}
    result = Simulation().run(resolve_document(candidates=[candidate], tuning=SHORT_TUNING))
    _, settings, _ = build_detail_tables(result, result.comparisons[0])
    rows = {name: cells for name, *cells in settings.rows}
    assert "betas" not in rows  # beta1 and beta2 were tuned
    assert rows["precondition_frequency"] == ["-", "10, fixed"]
    assert " to " in rows["lr"][0]
    assert "eps" not in rows
    assert "weight_decay (0.3 against tuned)" in join_notes(result)


@pytest.mark.parametrize("unmeasured", [[3], range(8)])
def test_missing_flatness_on_a_seed_removes_no_pair_from_the_verdict(unmeasured):
    class FlatnessSimulation(Simulation):
        def train(self, task, trial):
            value = 1 + trial.seed + (task.optimizer == "adamw")
            is_measured = task.optimizer == "adamw" or trial.seed not in unmeasured
            flatness = {"trace": value, "top_eigenvalue": value} if is_measured else {}
            return replace(super().train(task, trial), flatness=flatness)

    result = FlatnessSimulation().run(resolve_document(baseline=FIXED_LR, flatness=True, seeds=8))
    (comparison,) = result.comparisons
    assert comparison.ties == 8
    assert f"missing on {len(unmeasured)} of 8 seeds" in join_notes(result)
    wins = [paired.wins for paired in comparison.flatness.values()]
    assert wins == ([7, 7] if len(unmeasured) == 1 else [])


def test_a_metric_that_the_workload_lacks_fails_before_any_training():
    simulation = Simulation()
    with pytest.raises(JobError, match="does not measure 'f1'; it has loss, accuracy"):
        simulation.run(resolve_document(metric="f1"))
    assert len(simulation.finished) == 1


def test_the_count_of_trials_is_known_from_the_first_round():
    simulation = Simulation()
    result = simulation.run(resolve_document(tuning={"widenings": 0, "shared": False}, seeds=8))
    assert simulation.plans[1].trials_total == 2 * 8 * 24
    assert result.provenance.trials == len(simulation.list_trials()) == 2 * 8 * 24 + 1  # one check


def test_progress_gives_each_arms_runs_and_best_validation_value():
    simulation = Simulation(build_surface(gain=0.3))
    result = simulation.run(resolve_document(candidates=["soap"]))
    stages = [*dict.fromkeys(plan.stage for plan in simulation.plans)]
    assert stages == ["loading", "checking", "tuning", "evaluating"]
    final_plan = plan_tasks(result.spec, simulation.finished)
    for progress, arm in zip(final_plan.arms, result.arms, strict=True):
        values = [point.validation_value or math.inf for point in arm.tuning]
        assert progress.best_value == min(values + [r.outcome.validation_value for r in arm.runs])
        assert progress.runs == len(simulation.list_trials(arm=arm.label))


def test_a_candidate_that_raises_in_its_check_fails_the_job_before_the_baseline_trains():
    simulation = Simulation(lambda name, s: compute_parabola(s["lr"], 0.01) / (name == "adamw"))
    with pytest.raises(JobError, match=r"kenian raised .* first trial .*ZeroDivisionError"):
        simulation.run(resolve_document())
    assert simulation.list_trials(arm="adamw") == []


def test_an_error_that_only_a_short_run_raises_does_not_fail_the_job():
    simulation = Simulation(lambda _, s: compute_parabola(s["lr"], 0.01) / (s["steps"] > 2))
    result = simulation.run(resolve_document(tuning=SHORT_TUNING))
    assert result.comparisons[0].verdict == "equivalent"


def test_fallbacks_become_notes():
    class FallbackSimulation(Simulation):
        def train(self, task, trial):
            fallbacks = ["It ran eagerly."] * (task.optimizer == "kenian" and trial.seed < 2)
            return replace(super().train(task, trial), fallbacks=fallbacks)

    result = FallbackSimulation().run(resolve_document(baseline=FIXED_LR))
    assert "In 2 of 6 runs of kenian: It ran eagerly." in result.comparisons[0].notes


@pytest.mark.parametrize("shared", [True, False])
def test_only_verdict_runs_save_weights_and_track_curvature(shared):
    simulation = Simulation(build_surface())
    tuning = SHORT_TUNING | {"shared": shared}
    fields = {"save_weights": True, "track_curvature": True, "tuning": tuning}
    baseline, _ = simulation.run(resolve_document(seeds=3, **fields)).arms
    measured = [
        (trial.seed, trial.settings["lr"])
        for task in simulation.list_trainings(arm="adamw")
        if task.save_weights and task.track_curvature
        for trial in task.trials
    ]
    assert measured == [(run.seed, run.tuned["lr"]) for run in baseline.runs]


def test_a_pass_of_a_huge_job_requests_a_bounded_number_of_trials():
    candidates = [{"optimizer": "soap", "params": {"eps": 10.0**-n}} for n in range(15)]
    for shared in (None, False):
        spec = resolve_document(
            seeds=1000, candidates=candidates, tuning={"trials": 5, "shared": shared}
        )
        simulation = Simulation()
        for _ in range(3):  # the inspection, the checks and the first round
            requested = plan_tasks(spec, simulation.finished).requests
            simulation.finished |= {k: simulation.finish(r) for k, r in requested.items()}
        assert 16 * 4 <= sum(request.trial_count for request in requested.values()) < 5000


def test_task_keys_of_earlier_versions_are_ignored():
    simulation, spec = Simulation(), resolve_document(tuning=SHORT_TUNING)
    expected = simulation.run(spec)
    stale = next(f for f in simulation.finished.values() if isinstance(f.task, Training))
    keys = (f"friedman-mlp | adamw | {name} | pack 1 of 1" for name in ("round 1", "verdict"))
    finished = dict.fromkeys(keys, stale)
    assert compute_partial_result(spec, finished) is None
    assert Simulation(finished=finished).run(spec) == expected


def test_a_failed_job_keeps_its_finished_comparisons_and_their_correction():
    def compute_loss(optimizer, _):
        return {"adamw": 1.0, "kenian": 0.5}.get(optimizer) or 1 / 0

    simulation = Simulation(compute_loss)
    spec = resolve_document(
        baseline=FIXED_LR, candidates=[{"optimizer": "sam"}, {"optimizer": "kenian"}], seeds=8
    )
    assert compute_partial_result(spec, {}) is None
    with pytest.raises(JobError, match="sam raised an exception in all 8 of its trials"):
        simulation.run(spec)
    result = compute_partial_result(spec, simulation.finished)
    (comparison,) = result.comparisons
    assert (comparison.candidate, comparison.adjusted_p_value) == ("kenian", 2 * 2 / 2**8)
    assert result.summary.endswith("1 better, 1 unfinished.")
