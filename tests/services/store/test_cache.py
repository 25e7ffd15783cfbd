"""Which trials are trained, and which reuse a cached outcome."""

import random
from dataclasses import replace

import pytest

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Calibration, CalibrationOutcome, Inspection
from kenian_services.planning.job_state import Plan, RequestedTask
from kenian_services.settings import SHARED_QUEUE
from tests.services.store.scripted_jobs import (
    CODE,
    INSPECTED,
    WORKLOAD,
    apply_plan,
    claim_lease,
    make_outcome,
    make_request,
    run_queued_tasks,
    submit_job,
)

EDITED_CODE = replace(INSPECTED, optimizer_code_hashes={"adamw": "edited"})
TIMING = RequestedTask(
    Calibration(workload=WORKLOAD, optimizers=[], packed=False, width=1), "timing"
)
TIMING_OUTCOME = CalibrationOutcome(seconds_per_step=[1.0])


def run_job(store, *requests, job_id=None, cache=True, **worker):
    """Plan and train until all requests are finished; return the seeds that were trained."""
    job_id, trained_seeds = job_id or submit_job(store, cache=cache), []
    requests = {f"pack {index}": request for index, request in enumerate(requests)}
    while not requests.keys() <= store.plans.load_history(job_id).finished.keys():
        assert job_id in store.plans.list_due(SHARED_QUEUE)
        apply_plan(store, job_id, requests)
        trained_seeds += run_queued_tasks(store, job_id, **worker)
    finished = store.plans.load_history(job_id).finished
    for key, request in requests.items():
        assert finished[key].task == request.task
        losses = [trial.test_loss for trial in finished[key].outcome.trials]
        assert losses == [trial.seed for trial in request.task.trials]
    trial_count = sum(request.trial_count for request in requests.values())
    assert store.jobs.get(job_id).progress.trials_done == trial_count
    store.jobs.end_job(job_id, "cancelled")
    return trained_seeds


def inspect_workload(store, job_id, valid_input_records):
    apply_plan(
        store, job_id, {"loading": RequestedTask(Inspection(workload=WORKLOAD, optimizers=[]))}
    )
    outcome = replace(INSPECTED, valid_input_records=valid_input_records)
    store.leases.finish(claim_lease(store, job_id), outcome, None)
    return job_id


@pytest.mark.slow
def test_each_distinct_trial_runs_once_however_jobs_pack_it(store):
    generator, earlier_seeds = random.Random(0), set()
    for _ in range(12):
        packs = [generator.choices(range(60), k=generator.randint(1, 5)) for _ in range(3)]
        seeds = {seed for pack in packs for seed in pack}
        assert sorted(run_job(store, *(make_request(*pack) for pack in packs))) == sorted(
            seeds - earlier_seeds
        )
        earlier_seeds |= seeds


def test_the_history_marks_the_trials_reused_from_another_job(store):
    run_job(store, make_request(0, 1))
    job_id, requests = submit_job(store), [make_request(1, 2, 0), make_request(2), make_request(1)]
    assert run_job(store, *requests, job_id=job_id) == [2]
    finished = [store.plans.load_history(job_id).finished[f"pack {index}"] for index in range(3)]
    assert [task.cached_trials for task in finished] == [(True, False, True), (False,), (True,)]
    assert [task.fingerprint for task in finished] == [request.fingerprint for request in requests]


def test_a_cached_outcome_outlives_the_job_that_made_it(store):
    first = submit_job(store)
    run_job(store, make_request(0), job_id=first)
    assert run_job(store, make_request(0)) == []
    store.references.delete_job(first)
    assert run_job(store, make_request(0)) == []


def test_jobs_that_were_queued_together_share_their_trials(store):
    first, second = submit_job(store), submit_job(store)
    apply_plan(store, first, {"a": make_request(0, 1, 2)})
    apply_plan(store, second, {"a": make_request(0, 1), "b": make_request(3, 2)})
    assert run_queued_tasks(store, first) == [0, 1, 2]
    assert run_queued_tasks(store, second) == [3]
    finished = store.plans.load_history(second).finished
    assert [t.test_loss for task in finished.values() for t in task.outcome.trials] == [0, 1, 3, 2]
    assert store.jobs.get(second).progress.trials_done == 4


@pytest.mark.slow
def test_a_trial_with_any_other_setup_is_a_cache_miss(store):
    changes = [
        {},
        {"workload": Choice(name="w", settings={"steps": 11})},
        {"optimizer": "other"},
        {"packed": False},
        {"metric": "accuracy"},
        {"checkpoint": "best"},
        {"flatness": True},
        {"track_curvature": True},
        {"save_weights": True},
        {"threads": 2},
        {"ranks": 2},
    ]
    for change in changes:
        assert run_job(store, make_request(0, **change)) == [0], change
    gpu = replace(INSPECTED.environment, device="gpu")
    for change in ({"data_hash": "x"}, {"workload_code_hash": "x"}, {"environment": gpu}):
        assert run_job(store, make_request(0, inspected=replace(INSPECTED, **change))) == [0]
    assert run_job(store, make_request(0, inspected=EDITED_CODE)) == [0]


def test_only_a_full_tuning_run_is_reused_in_the_other_phase(store):
    run_job(store, make_request(0))
    run_job(store, make_request(1), stopped=True)
    run_job(store, make_request(2, phase="evaluation"))
    assert run_job(store, make_request(0, 1, 2, phase="evaluation")) == [1]
    job_id = submit_job(store)
    assert run_job(store, make_request(0, 1, 2), job_id=job_id) == [2]
    outcome = store.plans.load_history(job_id).finished["pack 0"].outcome
    assert [trial.stopped for trial in outcome.trials] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "worker",
    [{"inspected": EDITED_CODE}, {"inspected": None}, {"error": "out of memory"}],
    ids=["other code", "no fingerprint", "exception"],
)
def test_a_mismatched_or_failed_outcome_is_reused_only_within_its_job(store, worker):
    assert run_job(store, make_request(0), make_request(0, 1), **worker) == [0, 1]
    assert run_job(store, make_request(0, 1)) == [0, 1]


def test_a_trial_that_read_files_is_reused_while_they_are_unchanged(store):
    def run_with_files(valid_records, input_record):
        job_id = inspect_workload(store, submit_job(store), valid_records)
        requests = [make_request(0), make_request(0)]
        return run_job(store, *requests, job_id=job_id, input_record=input_record)

    assert run_with_files([], "first version") == [0]
    assert run_with_files(["first version"], None) == []
    assert run_with_files([], "second version") == [0]
    assert run_with_files(["second version"], None) == []


def test_without_the_cache_trials_are_reused_only_within_an_arm(store):
    run_job(store, make_request(0))
    requests = [make_request(0), make_request(0, phase="evaluation"), make_request(0, arm="twin")]
    assert run_job(store, *requests, cache=False) == [0, 0]


def test_a_request_without_a_fingerprint_always_trains_every_trial(store):
    for _ in range(2):
        assert run_job(store, replace(make_request(0, 0), fingerprint=None)) == [0, 0]


def test_a_timing_is_never_shared_between_jobs(store):
    for _ in range(2):
        job_id = submit_job(store)
        apply_plan(store, job_id, {"timing": TIMING})
        assert store.leases.finish(claim_lease(store, job_id), TIMING_OUTCOME, "timing")


def test_a_resumed_job_repeats_only_what_is_unfinished_stale_or_raised(store):
    job_id = submit_job(store, cache=False)
    names = ("kept", "stale", "raised", "open")
    requests = {"timing": TIMING} | {name: make_request(seed) for seed, name in enumerate(names)}
    apply_plan(store, job_id, requests)
    failed = make_outcome(2, error="disk full")
    for outcome in (TIMING_OUTCOME, make_outcome(0), make_outcome(1), failed):
        lease = claim_lease(store, job_id)
        store.leases.finish(lease, outcome, lease.fingerprint)
    interrupted, old_history = claim_lease(store, job_id), store.plans.load_history(job_id)
    store.jobs.end_job(job_id, "cancelled")
    for queue, is_accepted in (("here", True), ("here", True), ("there", False)):
        assert store.jobs.resume(store.jobs.get(job_id), queue, 9) == is_accepted
    store.plans.apply(old_history, Plan({"from the old plan": make_request(9)}, "tuning", 1))
    assert store.plans.list_due("here") == [job_id]

    apply_plan(store, job_id, requests | {"stale": make_request(1, inspected=EDITED_CODE)})
    assert store.plans.load_history(job_id).finished.keys() == {"timing", "kept"}
    assert store.jobs.get(job_id).progress.trials_done == 1
    leases = [claim_lease(store, job_id, CODE | {"Kenian": "2"}) for _ in range(4)]
    assert [lease and lease.key for lease in leases] == ["raised", "open", "stale", None]
    assert leases[1].task_id == interrupted.task_id  # so its checkpoint is found
    assert not store.leases.finish(interrupted, make_outcome(3), interrupted.fingerprint)
