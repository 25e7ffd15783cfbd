"""Whole jobs, through the API, SQL and Ray."""

import random

import pytest

from kenian_client import JobError
from tests.services.specs import create_benchmark, get_losses

DROPOUT = {"dropout": 0.2}


@pytest.fixture
def run_job(service):
    return lambda spec: service.client.run(spec, progress=False)


def has_fresh_runs(result):
    """Return whether no trial came from the cache, and every seed gave a loss of its own."""
    values = result.comparisons[0].baseline_values
    return result.provenance.cached_trials == 0 and len(set(values)) == len(values)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(
    "candidate",
    [{"optimizer": "adamw"}, {"optimizer": "kenian", "params": {"correction_cap": 0}}],
    ids=["adamw", "cap 0"],
)
def test_the_same_algorithm_ties_exactly(run_job, candidate, packs):
    baseline = {"search": {"lr": [0.003, 0.01]}}
    tuning = {"trials": 6, "widenings": 0}
    result = run_job(
        create_benchmark(baseline, candidate, packs=packs, tuning=tuning, workload=DROPOUT)
    )
    (comparison,) = result.comparisons
    assert has_fresh_runs(result)
    assert comparison.candidate_values == comparison.baseline_values
    assert (comparison.verdict, comparison.p_value) == ("equivalent", 1)


def test_an_optimizers_own_random_draws_do_not_break_the_pairing(run_job):
    result = run_job(create_benchmark("torch-adamw", "rng-consumer", workload=DROPOUT))
    ((baseline, candidate),) = get_losses(result)
    assert has_fresh_runs(result)
    assert baseline == candidate


def test_a_tie_caused_by_a_closed_gate_adds_a_note(run_job):
    def is_explained(candidate):
        (comparison,) = run_job(create_benchmark(candidate=candidate)).comparisons
        assert comparison.candidate_values == comparison.baseline_values
        return any('"gate": "none"' in note for note in comparison.notes)

    assert is_explained("kenian")
    assert not is_explained({"optimizer": "kenian", "params": {"lr": 0.01, "correction_cap": 0}})


def test_a_job_run_again_from_its_record_gives_the_same_losses(run_job):
    first = run_job(create_benchmark(steps=150, workload={"name": "digits-mlp"} | DROPOUT))
    second = run_job(first.spec)
    ((baseline, candidate),) = get_losses(first)
    assert has_fresh_runs(second)
    assert get_losses(second) == get_losses(first)
    assert baseline != candidate
    assert min(first.comparisons[0].baseline_accuracy) > 0.5
    for name in ("initial_weights_hash", "batch_order_hash"):
        baseline_hashes, candidate_hashes = (
            [getattr(r.outcome, name) for r in arm.runs] for arm in first.arms
        )
        assert baseline_hashes == candidate_hashes
        assert len(set(baseline_hashes)) == 3


def test_scaling_the_learning_rate_by_ten_does_not_win_after_tuning(run_job):
    baseline = {"optimizer": "torch-adamw", "search": {"lr": [1e-4, 3e-4, 1e-3]}}
    result = run_job(create_benchmark(baseline, {"optimizer": "tenfold"}, seeds=6))
    assert result.comparisons[0].verdict in ("equivalent", "inconclusive")
    assert 4 < result.arms[0].tuned["lr"] / result.arms[1].tuned["lr"] < 25
    assert any("widened" in note for note in result.comparisons[0].notes)


def test_a_candidate_tuned_to_zero_penalty_matches_the_baseline_with_a_note(run_job):
    candidate = {"optimizer": "adamw", "search": {"trace_penalty": [0, 100]}}
    baseline = {"search": {"lr": [0.003, 0.03]}}
    result = run_job(
        create_benchmark(baseline, candidate, seeds=2, tuning={"trials": 4, "widenings": 0})
    )
    ((baseline_values, candidate_values),) = get_losses(result)
    assert has_fresh_runs(result)
    assert [run.tuned["trace_penalty"] for run in result.arms[1].runs] == [0, 0]
    assert candidate_values == pytest.approx(baseline_values, rel=0.05)  # each has its own search
    assert any("chose trace_penalty=0" in note for note in result.comparisons[0].notes)


def test_accuracy_at_the_best_checkpoint_is_evaluated_on_each_seeds_split(run_job):
    fields = {"metric": "accuracy", "checkpoint": "best", "tuning": {"trials": 4, "widenings": 0}}
    slow = {"params": {"lr": 1e-4}}
    result = run_job(create_benchmark({}, slow, workload={"name": "digits-mlp"}, seeds=6, **fields))
    (comparison,) = result.comparisons
    assert comparison.verdict == "worse"
    assert comparison.baseline_values == comparison.baseline_accuracy
    assert "test accuracy at the best validation" in result.summary
    assert result.arms[0].value_by_trials[-1] == pytest.approx(comparison.baseline_mean, abs=0.01)


def test_a_trace_penalty_lowers_the_trace_and_flatness_matches_a_trace_job(run_job):
    penalized = {"params": {"lr": 0.01, "trace_penalty": 0.03}}
    workload = {"train_size": 200}  # under 256 rows, so both jobs take all of them
    (comparison,) = run_job(
        create_benchmark("adamw", penalized, seeds=6, flatness=True, workload=workload)
    ).comparisons
    trace, top = comparison.flatness["trace"], comparison.flatness["top_eigenvalue"]
    assert trace.verdict == "better"  # the penalty is on the trace alone
    assert min(top.baseline_values) > 0
    assert "ends flatter than adamw" in comparison.notes[0]
    spec = {"kind": "trace", "workload": {"name": "friedman-mlp", "steps": 30} | workload}
    tuning = {"shared": True, "trials": 1, "widenings": 0}  # a trace job has this search's split
    shared = run_job(
        create_benchmark({}, "adamw", seeds=1, flatness=True, workload=workload, tuning=tuning)
    )
    traced = run_job(spec | {"training": {"params": shared.arms[0].settings}, "eigenvalues": 1})
    measured = shared.arms[0].runs[0].outcome.flatness
    assert measured["trace"] == pytest.approx(traced.value, rel=1e-3)
    assert measured["top_eigenvalue"] == pytest.approx(traced.eigenvalues.values[0], rel=0.02)


def test_a_diverging_candidate_loses_every_pair(run_job):
    diverging = {"optimizer": "sgd", "params": {"lr": 1e9}}
    (comparison,) = run_job(
        create_benchmark("adamw", diverging, seeds=6, workload={"clip": None})
    ).comparisons
    assert (comparison.verdict, comparison.candidate_values) == ("worse", [None] * 6)


def test_a_second_candidate_costs_only_its_own_runs(run_job):
    spec = create_benchmark(steps=31, cache=True)
    first = run_job(spec)
    other = {"optimizer": "kenian", "params": {"correction_cap": 0.3}}
    second = run_job(spec | {"candidates": [other]})
    assert [[r.cached for r in arm.runs] for arm in second.arms] == [[True] * 3, [False] * 3]
    assert get_losses(second)[0][0] == get_losses(first)[0][0]
    assert run_job(spec).provenance.cached_trials == 6
    assert run_job(spec | {"cache": False}).provenance.cached_trials == 0


def test_equal_cost_gives_the_cheaper_arm_more_steps(service):
    job = service.client.submit(create_benchmark("sleeper", "sgd", steps=5, seeds=1, equal="cost"))
    baseline, candidate = service.client.wait(job.id, progress=False).arms
    assert baseline.steps == 5 < candidate.steps == candidate.runs[0].outcome.curve.steps[-1]
    stored = service.client.job(job.id).spec
    assert stored.candidates[0].select_workload("friedman-mlp").steps == candidate.steps


def test_a_local_table_is_uploaded_and_a_wrong_column_is_named(run_job, tmp_path):
    sample = random.Random(0).random
    rows = [(x := sample(), y := sample(), 3 * x - y) for _ in range(300)]
    table = tmp_path / "table.csv"
    table.write_text("x,y,price\n" + "".join(f"{x},{y},{z}\n" for x, y, z in rows))
    workload = {"name": "table-mlp", "data": str(table), "target": "price"}
    assert (
        run_job(create_benchmark(steps=100, workload=workload)).comparisons[0].baseline_mean < 0.05
    )
    with pytest.raises(JobError, match=r"prize.*price"):
        run_job(create_benchmark(workload=workload | {"target": "prize"}))


def test_a_failing_trial_fails_its_job_and_the_service_continues(run_job):
    with pytest.raises(JobError, match=r"broken raised an exception in all .* division by zero"):
        run_job(create_benchmark("adamw", "broken", seeds=1))
    assert has_fresh_runs(run_job(create_benchmark()))


def test_a_trace_interval_contains_the_exact_value(run_job):
    spec = {"kind": "trace", "workload": {"name": "digits-mlp", "steps": 20}, "samples": 32}
    exact = run_job(spec | {"checkpoints": 3})
    probed = run_job(spec | {"method": "hutchinson", "budget": 200})
    assert exact.stderr == 0 < probed.stderr
    assert abs(probed.value - exact.value) < 4 * probed.stderr
    assert sum(exact.per_parameter.values()) == pytest.approx(exact.value, rel=1e-5)
    assert [point.at for point in exact.along_training] == [0, 10, 20]


def test_methods_are_compared_at_equal_products_and_time(run_job):
    methods = [{"method": "hutchinson"}, {"method": "structured"}]
    workload = {"name": "friedman-mlp", "steps": 20}
    result = run_job(
        {"kind": "trace", "workload": workload, "compare": methods, "compare_seeds": 8}
    )
    assert [(m.runs.basis, m.verdict) for m in result.methods] == [
        (basis, verdict) for basis in ("products", "time") for verdict in (None, "better")
    ]
