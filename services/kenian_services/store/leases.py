"""The task queue. The attempt number is a fencing token, so a lost lease cannot write."""

import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from kenian_schemas.fingerprints import get_setup_hash
from kenian_schemas.tasks import Outcome, Task, Training, TrainingOutcome
from kenian_services.store.cache import RunRequest, TrialCache, build_outcome_columns
from kenian_services.store.database import Database
from kenian_services.store.documents import (
    EMPTY_TRAINING_OUTCOME,
    MAX_TRACEBACK_LENGTH,
    OUTCOME,
    TASK,
    sanitize_text,
)
from kenian_services.store.lifecycle import IS_ACTIVE, IS_JOB, end_job, lock_active_job, update_job
from kenian_services.store.pins import CodeMismatchError, WorkerCode, pin_code
from kenian_services.store.progress import update_progress
from kenian_services.store.tables import DISPATCH_ORDER, HAS_QUEUED_TASKS, jobs, runs, tasks

# Jobs with fewer worker seconds are dispatched first. Tiers keep the order of similar jobs stable.
USAGE_TIER_SECONDS = (10, 100, 1_000, 10_000, 100_000)


class WaitingJob(NamedTuple):
    """A job with queued tasks."""

    id: str
    priority: int
    cpus: float
    gpus: float | None
    shares_gpu: bool
    ranks: int
    spent_seconds: float
    queued: int
    running: int
    is_pinned: bool


@dataclass(frozen=True)
class Lease:
    """One attempt at a task. `code` holds the job's pinned hashes.

    `run_ids[i]` lists the rows of `runs` that receive the outcome of the leased task's trial i.
    """

    task_id: int
    attempt: int
    job_id: str
    key: str
    size: int
    fault_count: int
    arm: str | None = None
    code: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str | None = None
    uses_cache: bool = False
    phase: str | None = None
    run_ids: tuple[tuple[int, ...], ...] = ()
    started_at: float = field(default_factory=time.monotonic)


_WAITING_JOBS = (
    sa.select(*jobs.c["id", "priority", "cpus", "gpus", "shares_gpu", "ranks", "spent_seconds"])
    .add_columns(*jobs.c["queued_tasks", "running_tasks"], jobs.c.code.is_not(None))
    .where(HAS_QUEUED_TASKS, jobs.c.queue == sa.bindparam("queue"))
    .order_by(*DISPATCH_ORDER)
    .limit(256)
)
_LOCK_JOB = sa.select(*jobs.c["code", "input_records"]).where(IS_JOB, IS_ACTIVE).with_for_update()
# With `job_id = ...`, PostgreSQL may scan the primary key over all finished tasks instead.
_FIRST_QUEUED_TASK = (
    sa.select()
    .where(tasks.c.status == "queued")
    .where(tasks.c.job_id.between(sa.bindparam("job"), sa.bindparam("job")))
    .order_by(tasks.c.job_id, tasks.c.id)
    .limit(1)
)
_NEXT_TASK = _FIRST_QUEUED_TASK.add_columns(
    *tasks.c["id", "key", "size", "reused", "attempt", "faults", "workload", "arm"],
    *tasks.c["fingerprint", "task"],
)
_UNFINISHED_RUNS = (
    sa.select(*runs.c["id", "trial_index", "key"])
    .where(runs.c.task_id == sa.bindparam("task_id"), runs.c.status.is_(None))
    .order_by(runs.c.trial_index)
)
_UPDATE_TASK = tasks.update().where(tasks.c.id == sa.bindparam("task_id"))
UPDATE_RUN = runs.update().where(runs.c.id == sa.bindparam("run_id"))
_IS_LEASED = (
    tasks.c.id == sa.bindparam("task_id"),
    tasks.c.key == sa.bindparam("task_key"),  # SQLite reuses the id of a row that was replaced
    tasks.c.attempt == sa.bindparam("task_attempt"),
    tasks.c.job_id.concat("") == sa.bindparam("job"),  # `concat` forces the primary key index
    tasks.c.status.concat("") == "running",
)
_UPDATE_LEASED_TASK = tasks.update().where(*_IS_LEASED)

_SPENT_SECONDS = jobs.c.spent_seconds + sa.bindparam("seconds", type_=sa.Double)
_COUNTERS = ("queued_tasks", "running_tasks", "changes", "trials_done", "trials_trained")
_UPDATE_COUNTERS = (
    jobs.update()
    .where(IS_JOB)
    .values({name: jobs.c[name] + sa.bindparam(f"add_{name}") for name in _COUNTERS})
    .values(
        spent_seconds=_SPENT_SECONDS,
        usage_tier=sa.case(
            *((bound > _SPENT_SECONDS, tier) for tier, bound in enumerate(USAGE_TIER_SECONDS)),
            else_=len(USAGE_TIER_SECONDS),
        ),
        # A retried task may hang again with a doubled timeout, so jobs that otherwise tie go first.
        is_retrying=sa.func.coalesce(
            _FIRST_QUEUED_TASK.add_columns(tasks.c.faults > 0).scalar_subquery(), sa.false()
        ),
    )
)
_START_JOB = (
    jobs.update()
    .where(IS_JOB)
    .values(
        status="running",
        **{
            name: sa.func.coalesce(jobs.c[name], sa.bindparam(f"first_{name}", type_=sa.Double))
            for name in ("started_at", "training_started_at", "gpus")
        },
    )
)


class Leases:
    def __init__(self, database: Database, lease_seconds: float, retries: int) -> None:
        self._database = database
        self._lease_seconds = lease_seconds
        self._retries = retries

    def list_waiting(self, queue: str) -> list[WaitingJob]:
        """Return the jobs that have queued tasks, in dispatch order."""
        with self._database.read() as connection:
            return [WaitingJob(*row) for row in connection.execute(_WAITING_JOBS, {"queue": queue})]

    def claim(
        self, job_id: str, gpus: float, code: WorkerCode, dashboard_url: str | None = None
    ) -> tuple[Lease, Task] | None:
        """Lease the job's next task, reduced to the trials that have no outcome yet.

        The first lease sets the job's GPUs and pins its code. Return None if nothing is queued, or
        if another job has meanwhile finished all trials of the next task.
        """
        with self._database.write() as connection:
            if (job := connection.execute(_LOCK_JOB, {"job": job_id}).first()) is None:
                return None
            try:
                hashes = pin_code(connection, job_id, job.code, code)
            except CodeMismatchError as error:
                end_job(connection, job_id, "failed", str(error))
                return None
            if (row := connection.execute(_NEXT_TASK, {"job": job_id}).first()) is None:
                return None
            task = TASK.validate_json(row.task)
            lease = Lease(
                *(row.id, row.attempt + 1, job_id, row.key, row.size - row.reused, row.faults),
                *(row.arm, hashes, row.fingerprint, job.input_records is not None),
            )
            if isinstance(task, Training):
                lease, task = _select_unfinished_trials(
                    connection, lease, task, row, job.input_records
                )
                if not task.trials:
                    return None
            now = time.time()
            expiry = {"lease_expires": now + self._lease_seconds, "attempt": lease.attempt}
            connection.execute(_UPDATE_TASK, {"task_id": row.id, "status": "running"} | expiry)
            start = {"first_started_at": now, "first_gpus": gpus, "dashboard_url": dashboard_url}
            start["first_training_started_at"] = now if lease.size else None
            connection.execute(_START_JOB, {"job": job_id} | start)
            _update_counters(connection, job_id, queued_tasks=-1, running_tasks=1)
        return lease, task

    def renew(self, lease: Lease, progress: float, *, checkpointed: bool = False) -> bool:
        """Extend a lease, or return False if it is lost. A checkpoint resets the fault count."""
        values = {"lease_expires": time.time() + self._lease_seconds, "progress": progress}
        values |= {"faults": 0} if checkpointed else {}
        with self._database.write() as connection:
            if is_held := update_leased_task(connection, lease, **values):
                update_progress(connection, lease.job_id)
            return is_held

    def finish(
        self,
        lease: Lease,
        outcome: Outcome,
        fingerprint: str | None,
        input_record: str | None = None,
    ) -> bool:
        """Store `outcome` with the worker's `fingerprint`. Return False if `lease` is lost."""
        is_expected = bool(
            fingerprint
            and lease.fingerprint
            and get_setup_hash(fingerprint) == get_setup_hash(lease.fingerprint)
        )
        run_rows = []
        if isinstance(outcome, TrainingOutcome):
            document = EMPTY_TRAINING_OUTCOME
            for run_ids, trial_outcome in zip(lease.run_ids, outcome.trials, strict=True):
                columns = build_outcome_columns(
                    trial_outcome, lease.phase, is_reusable=is_expected, input_record=input_record
                )
                run_rows += [
                    columns | {"run_id": run_id, "duplicate_of": run_ids[0] if index else None}
                    for index, run_id in enumerate(run_ids)
                ]
        else:
            document = OUTCOME.dump_json(outcome).decode()
        values = {"status": "done", "outcome": document, "input_record": input_record}
        values["fingerprint"] = lease.fingerprint if is_expected else fingerprint
        with self._database.write() as connection:
            if not update_leased_task(connection, lease, **values):
                return False
            if run_rows:
                connection.execute(UPDATE_RUN, run_rows)
            counts = {"trials_done": lease.size, "trials_trained": lease.size, "changes": 1}
            _end_attempt(connection, lease, **counts)
            update_progress(connection, lease.job_id)
            return True

    def fail(self, lease: Lease, error: str, traceback: str | None = None) -> None:
        """Fail the job with an `error` that the task raised, which a retry would repeat."""
        traceback = traceback and sanitize_text(traceback, MAX_TRACEBACK_LENGTH)
        values = {"status": "dropped", "error": sanitize_text(error), "traceback": traceback}
        with self._database.write() as connection:
            if update_leased_task(connection, lease, **values):
                update_job(connection, lease.job_id, traceback=traceback)
                end_job(connection, lease.job_id, "failed", error)

    def release(self, lease: Lease) -> None:
        """Requeue the task without counting a fault."""
        with self._database.write() as connection:
            if update_leased_task(connection, lease, status="queued"):
                _end_attempt(connection, lease, queued_tasks=1)

    def retry(self, lease: Lease, fault: str) -> None:
        """Requeue the task after a worker fault. Fail the job after more than `retries` faults."""
        is_task = tasks.c.id == lease.task_id
        with self._database.write() as connection:
            if not update_leased_task(connection, lease, status="queued"):
                return
            increment = tasks.update().where(is_task).values(faults=tasks.c.faults + 1)
            fault_count = connection.scalars(increment.returning(tasks.c.faults)).one()
            _end_attempt(connection, lease, queued_tasks=1)
            if fault_count > self._retries:
                error = f"gave up after {fault_count} attempts. The last fault: {fault}"
                connection.execute(tasks.update().where(is_task).values(error=sanitize_text(error)))
                end_job(connection, lease.job_id, "failed", f"{lease.key}: {error}")

    def expire(self, queue: str, own_leases: Collection[Lease] = ()) -> list[Lease]:
        """Retry the tasks whose leases have expired, and fail the jobs past their time limits.

        The caller's `own_leases` are skipped, since they expire whenever it is suspended.
        """
        now, own_attempts = time.time(), {(lease.task_id, lease.attempt) for lease in own_leases}
        expired_query = (
            sa.select(*tasks.c["id", "attempt", "job_id", "key", "size", "faults"])
            .join(jobs)
            .where(tasks.c.status == "running", tasks.c.lease_expires < now)
            .where(jobs.c.queue == queue)
        )
        overdue_query = sa.select(*jobs.c["id", "time_limit"]).where(
            jobs.c.status == "running", jobs.c.started_at + jobs.c.time_limit < now
        )
        with self._database.read() as connection:
            expired_rows = connection.execute(expired_query)
            leases = [Lease(*row) for row in expired_rows if row[:2] not in own_attempts]
            overdue_jobs = connection.execute(overdue_query).all()
        for lease in leases:
            self.retry(lease, "its scheduler stopped renewing the lease")
        for job_id, limit in overdue_jobs:
            with self._database.write() as connection:
                end_job(connection, job_id, "failed", f"it ran past its time limit of {limit:g} s")
        return leases

    def stop_sharing_gpu(self, job_id: str) -> None:
        with self._database.write() as connection:
            update_job(connection, job_id, shares_gpu=False)

    def set_wait_reason(self, job_id: str, reason: str) -> None:
        """Show `reason` as the job's stage, until its next planning pass."""
        with self._database.write() as connection:
            if lock_active_job(connection, job_id):
                update_job(connection, job_id, stage=sanitize_text(reason))


def update_leased_task(connection: sa.Connection, lease: Lease, **values: object) -> bool:
    """Lock the job and update the task. Return False, with no change, if `lease` is lost."""
    identity = {"task_id": lease.task_id, "task_key": lease.key, "task_attempt": lease.attempt}
    parameters = values | identity | {"job": lease.job_id}
    return (
        lock_active_job(connection, lease.job_id)
        and connection.execute(_UPDATE_LEASED_TASK, parameters).rowcount == 1
    )


def _select_unfinished_trials(
    connection: sa.Connection,
    lease: Lease,
    task: Training,
    row: sa.Row[Any],
    input_records: str | None,
) -> tuple[Lease, Training]:
    """Return the lease and the task for the distinct trials that have no outcome."""
    unfinished = connection.execute(_UNFINISHED_RUNS, {"task_id": row.id}).all()
    # A retry keeps the first attempt's trials, so that they match its checkpoint.
    if input_records is not None and row.fingerprint and not row.attempt:
        cache = TrialCache(connection, lease.job_id, set(json.loads(input_records)), True)
        cache.load_other_jobs([run.key for run in unfinished], has_weights=task.save_weights)
        reused = {
            run.id: columns | {"run_id": run.id}
            for run in unfinished
            if (columns := cache.find_outcome(RunRequest(run.key, task.phase, ("", None))))
        }
        if reused:
            unfinished = [run for run in unfinished if run.id not in reused]
            connection.execute(UPDATE_RUN, list(reused.values()))
            cache.reference_weights(reused.values())
            values = {"task_id": row.id, "reused": row.reused + len(reused)}
            counts = {"trials_done": len(reused)}
            if not unfinished:
                values |= {"status": "done", "outcome": EMPTY_TRAINING_OUTCOME}
                counts |= {"queued_tasks": -1, "changes": 1}
            connection.execute(_UPDATE_TASK, values)
            _update_counters(connection, lease.job_id, **counts)
            update_progress(connection, lease.job_id)
    equal_runs: dict[object, list[sa.Row[Any]]] = {}
    for run in unfinished:
        equal_runs.setdefault(run.key or run.id, []).append(run)
    run_ids = tuple(tuple(run.id for run in group) for group in equal_runs.values())
    trials = [task.trials[group[0].trial_index] for group in equal_runs.values()]
    lease = replace(lease, size=len(unfinished), phase=task.phase, run_ids=run_ids)
    return lease, replace(task, trials=trials)


def _end_attempt(connection: sa.Connection, lease: Lease, **increments: int) -> None:
    seconds = time.monotonic() - lease.started_at
    _update_counters(connection, lease.job_id, seconds, running_tasks=-1, **increments)


def _update_counters(
    connection: sa.Connection, job_id: str, seconds: float = 0, /, **increments: int
) -> None:
    """Add `increments` and worker `seconds` to the job, and refresh its dispatch order."""
    parameters = {f"add_{name}": increments.get(name, 0) for name in _COUNTERS}
    connection.execute(_UPDATE_COUNTERS, {"job": job_id, "seconds": seconds, **parameters})
