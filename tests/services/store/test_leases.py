"""Leasing, the dispatch order and progress."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from kenian_schemas.plans import ArmProgress
from kenian_services.settings import SHARED_QUEUE
from kenian_services.store import plans, tables
from tests.services.store.scripted_jobs import (
    CODE,
    apply_plan,
    claim_lease,
    make_outcome,
    make_request,
    plan_job,
    run_queued_tasks,
    set_clock,
    submit_job,
)

OUTCOME = make_outcome(0)


def list_waiting_ids(store):
    return [job.id for job in store.leases.list_waiting(SHARED_QUEUE)]


@pytest.mark.slow
def test_competing_schedulers_claim_and_record_each_task_once(store, open_store):
    job_id = plan_job(store, 200)

    def drain_queue(scheduler_store):
        task_ids = []
        while lease := claim_lease(scheduler_store, job_id):
            assert scheduler_store.leases.finish(lease, OUTCOME, None)
            task_ids.append(lease.task_id)
        return task_ids

    with ThreadPoolExecutor(4) as pool:
        stores = [open_store() for _ in range(4)]
        claimed = [task_id for task_ids in pool.map(drain_queue, stores) for task_id in task_ids]
    assert len(claimed) == len(set(claimed)) == store.jobs.get(job_id).progress.trials_done == 200


def test_an_expired_lease_cannot_write(store, monkeypatch):
    job_id = plan_job(store)
    stale = claim_lease(store, job_id)
    assert store.leases.expire(SHARED_QUEUE) == []
    set_clock(monkeypatch, time.time() + 31)
    assert store.leases.expire("another queue") == store.leases.expire(SHARED_QUEUE, [stale]) == []
    assert len(store.leases.expire(SHARED_QUEUE)) == 1
    current = claim_lease(store, job_id)

    assert not store.leases.renew(stale, 0.5)
    assert not store.trials.record(stale, "too late")
    assert not store.leases.finish(stale, OUTCOME, None)
    store.leases.fail(stale, "too late")
    assert store.leases.finish(current, OUTCOME, None)
    assert not store.leases.finish(current, OUTCOME, None)
    job = store.jobs.get(job_id)
    assert (job.status, job.progress.trials_done) == ("running", 1)


def test_faults_are_bounded_unless_the_task_saves_checkpoints(store):
    job_id = plan_job(store)
    for _ in range(3):
        lease = claim_lease(store, job_id)
        store.leases.renew(lease, 0.1, checkpointed=True)
        store.leases.retry(lease, "lost")
    assert store.jobs.get(job_id).status == "running"
    store.leases.retry(claim_lease(store, job_id), "the node died")
    job, (trial,) = store.jobs.get(job_id), store.trials.list_page(job_id, 9).trials
    assert job.status == trial.status == "failed"
    assert "the node died" in job.error
    assert "the node died" in trial.error


def test_a_task_error_fails_the_job_without_a_retry_and_is_sanitized(store):
    job_id = plan_job(store, 2)
    first, second = claim_lease(store, job_id), claim_lease(store, job_id)
    store.leases.fail(first, "bad \0 \udcff" + "x" * 10**6 + " (mine.py, line 3)", "Traceback\0")
    job = store.jobs.get(job_id)
    assert job.error.startswith("bad   ?x")
    assert job.error.endswith("(mine.py, line 3)")
    assert (len(job.error), job.traceback) == (8000, "Traceback ")
    assert not store.leases.renew(second, 0.5)


def test_applying_a_plan_twice_adds_nothing(store):
    job_id = submit_job(store)
    assert store.plans.list_due(SHARED_QUEUE) == [job_id]
    for _ in range(2):
        apply_plan(store, job_id, {"a": make_request(0)})
    assert store.plans.list_due(SHARED_QUEUE) == []
    assert [job.queued for job in store.leases.list_waiting(SHARED_QUEUE)] == [1]


def test_a_plan_in_several_transactions_is_completed_after_an_interruption(store, monkeypatch):
    def raise_interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(plans, "_BATCH_TRIALS", 4)
    job_id, requests = submit_job(store), {str(n): make_request(2 * n, 2 * n + 1) for n in range(5)}
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            apply_plan(store, job_id, requests)
    assert [job.queued for job in store.leases.list_waiting(SHARED_QUEUE)] == [2]
    set_clock(monkeypatch, time.time() + 10**6)
    assert store.plans.list_due(SHARED_QUEUE) == [job_id]
    apply_plan(store, job_id, requests)
    assert store.plans.list_due(SHARED_QUEUE) == []
    assert run_queued_tasks(store, job_id) == list(range(10))


def test_a_job_with_a_long_queue_is_planned_again_to_refresh_its_arms(store, monkeypatch):
    set_clock(monkeypatch, 1000)
    job_id = plan_job(store, 3)
    store.leases.finish(claim_lease(store, job_id), OUTCOME, None)
    set_clock(monkeypatch, 5000)
    assert store.plans.list_due(SHARED_QUEUE) == [job_id]
    arms = [ArmProgress(workload="w", label="adamw", runs=1, best_value=0.5)]
    apply_plan(store, job_id, {}, arms=arms)
    assert store.jobs.get_summary(job_id).progress.arms == arms
    assert store.plans.list_due(SHARED_QUEUE) == []


def test_jobs_are_ordered_by_priority_and_then_by_running_tasks(store):
    large, small, urgent = plan_job(store, 9), plan_job(store), plan_job(store, priority=5)
    plan_job(store, queue="another")
    claim_lease(store, large)
    assert list_waiting_ids(store) == [urgent, small, large]


def test_a_job_that_has_used_more_worker_time_is_dispatched_later(store):
    older, newer = plan_job(store, 3), plan_job(store)
    for seconds, expected in ((1, [older, newer]), (10, [newer, older])):
        lease = claim_lease(store, older)
        object.__setattr__(lease, "started_at", time.monotonic() - seconds)
        store.leases.finish(lease, OUTCOME, None)
        assert list_waiting_ids(store) == expected


def test_a_job_with_a_retried_task_is_dispatched_last_within_its_priority(store):
    older, newer, lower = plan_job(store, 2), plan_job(store), plan_job(store, priority=-1)
    store.leases.release(claim_lease(store, older))
    assert list_waiting_ids(store) == [older, newer, lower]
    store.leases.retry(claim_lease(store, older), "it made no step")
    assert list_waiting_ids(store) == [newer, older, lower]


@pytest.mark.slow
def test_the_dispatch_counters_equal_the_task_rows_after_any_operations(store):
    generator, leases = random.Random(0), []
    requests = {f"task {seed}": make_request(seed, seed + 1) for seed in range(12)}
    job_ids = [submit_job(store, cache=cache) for cache in (True, True, False)]
    query = sa.select(*tables.tasks.c["job_id", "status"])
    for _ in range(150):
        job_id = generator.choice(job_ids)
        match generator.choice(["plan", "claim", "claim", "end", "end", "end", "cancel"]):
            case "plan":
                store.jobs.resume(store.jobs.get(job_id), SHARED_QUEUE, 9)
                apply_plan(store, job_id, requests)
            case "claim":
                leases += filter(None, [claim_lease(store, job_id)])
            case "cancel" if generator.random() < 0.3:
                store.jobs.end_job(job_id, "cancelled")
            case "end" if leases:
                lease = leases.pop(generator.randrange(len(leases)))
                outcome = make_outcome(*range(len(lease.run_ids)))
                operation, *arguments = generator.choice(
                    [("finish", outcome, lease.fingerprint)] * 3 + [("release",), ("retry", "lost")]
                )
                getattr(store.leases, operation)(lease, *arguments)
        with store.database.read() as connection:
            counts = Counter(map(tuple, connection.execute(query)))
        assert {j.id: (j.queued, j.running) for j in store.leases.list_waiting(SHARED_QUEUE)} == {
            j: (counts[j, "queued"], counts[j, "running"]) for j in job_ids if counts[j, "queued"]
        }
    assert any(status == "done" for _, status in counts)


def test_a_job_keeps_its_plug_ins_and_never_runs_on_two_versions_of_kenian(store):
    job_id = plan_job(store, 3)
    expected = {"Kenian": "1", "workload w": "1", "optimizer adamw": "1"}
    assert claim_lease(store, job_id).code == expected
    assert claim_lease(store, job_id, {"Kenian": "1", "optimizer adamw": "2"}).code == expected
    assert claim_lease(store, job_id, CODE | {"Kenian": "2"}) is None
    assert "Kenian changed" in store.jobs.get(job_id).error

    unpinned_id = plan_job(store)
    assert claim_lease(store, unpinned_id, {"Kenian": "1", "workload w": "1"}) is None
    assert "has no optimizer adamw" in store.jobs.get(unpinned_id).error


def test_the_fraction_counts_running_trials_and_never_decreases(store):
    job_id = plan_job(store, 4)
    store.leases.finish(claim_lease(store, job_id), OUTCOME, None)
    lease = claim_lease(store, job_id)
    for progress in (0.5, 0.1):
        store.leases.renew(lease, progress)
        assert store.jobs.get_summary(job_id).progress.fraction == 1.5 / 4


@pytest.mark.parametrize(("max_trials", "expected"), [(10, 0.1), (None, 0.99)])
def test_the_fraction_is_below_one_while_more_trials_may_follow(store, max_trials, expected):
    job_id = submit_job(store)
    apply_plan(store, job_id, {"a": make_request(0)}, max_trials=max_trials)
    store.leases.finish(claim_lease(store, job_id), OUTCOME, None)
    assert store.jobs.get_summary(job_id).progress.fraction == expected


def test_the_time_left_uses_the_throughput_of_uncached_trials(store, monkeypatch):
    cached = claim_lease(store, plan_job(store))
    store.leases.finish(cached, OUTCOME, cached.fingerprint)
    job_id = submit_job(store)
    apply_plan(store, job_id, {str(seed): make_request(seed) for seed in range(6)}, max_trials=16)
    set_clock(monkeypatch, 1000)
    lease = claim_lease(store, job_id)
    assert store.jobs.get_summary(job_id).progress.seconds_left is None
    set_clock(monkeypatch, 1005)
    store.leases.renew(lease, 0.25)  # 20 s a trial; of 6, one is cached and a quarter is done
    progress = store.jobs.get_summary(job_id).progress
    assert (progress.seconds_left, progress.max_seconds_left) == (95, 295)
    store.jobs.end_job(job_id, "cancelled")
    assert store.jobs.get_summary(job_id).progress.seconds_left is None


def test_the_duration_is_summed_over_resumes_without_the_pauses(store, monkeypatch):
    job_id = submit_job(store)
    assert store.jobs.get_summary(job_id).duration_seconds is None
    for start, seconds, expected in ((1000, 30, 30), (5000, 12, 42), (9000, 8, 50)):
        store.jobs.resume(store.jobs.get(job_id), SHARED_QUEUE, 9)
        apply_plan(store, job_id, {"a": make_request(0)})
        set_clock(monkeypatch, start)
        claim_lease(store, job_id)
        set_clock(monkeypatch, start + seconds)
        assert store.jobs.get_summary(job_id).duration_seconds == expected
        store.jobs.end_job(job_id, "cancelled")
        set_clock(monkeypatch, start + 500)
        assert store.jobs.get_summary(job_id).duration_seconds == expected
