"""Add the planner's tasks to a job, queueing only the trials that have no cached outcome."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from kenian_schemas.fingerprints import compute_trial_key
from kenian_schemas.tasks import Training
from kenian_services.planning.job_state import RequestedTask
from kenian_services.store.cache import KEYS_PER_QUERY, NO_OUTCOME, RunRequest, TrialCache
from kenian_services.store.documents import EMPTY_TRAINING_OUTCOME, TASK
from kenian_services.store.tables import runs, tasks

_EXISTING_TASKS = sa.select(
    *tasks.c["id", "key", "status", "attempt", "fingerprint", "set_aside", "input_record"]
).where(
    tasks.c.job_id == sa.bindparam("job"), tasks.c.key.in_(sa.bindparam("keys", expanding=True))
)
_IS_TASK = tasks.c.id == sa.bindparam("task_id")


@dataclass
class AddedTasks:
    """The numbers of tasks that were queued or were already done, and of reused trials."""

    queued_count: int = 0
    done_count: int = 0
    reused_trial_count: int = 0


@dataclass
class _NewTask:
    columns: dict[str, Any]
    runs: list[dict[str, Any]] = field(default_factory=lambda: [NO_OUTCOME | {"key": None}])


def add_tasks(cache: TrialCache, requested: Mapping[str, RequestedTask]) -> AddedTasks:
    """Insert the requested tasks that the job lacks, and restore those from before a resume.

    A task with a trial that equals a queued or running one of the job is skipped. The planner
    requests it again after that trial has finished, and it is then a cache hit.
    """
    connection, added = cache.connection, AddedTasks()
    existing = {
        row.key: row
        for keys in itertools.batched(requested, KEYS_PER_QUERY, strict=False)
        for row in connection.execute(_EXISTING_TASKS, {"job": cache.job_id, "keys": keys})
    }
    missing = {}
    for key, request in requested.items():
        if key not in existing or (
            existing[key].set_aside and not _restore_task(cache, existing[key], request)
        ):
            missing[key] = request
        elif existing[key].set_aside:
            added.done_count += 1
            added.reused_trial_count += request.trial_count

    run_requests = {key: _list_run_requests(request) for key, request in missing.items()}
    run_keys = [run.key for task_runs in run_requests.values() for run in task_runs]
    cache.load_own_job(run_keys)
    if cache.use_other_jobs:
        has_weights = any(getattr(item.task, "save_weights", False) for item in missing.values())
        cache.load_other_jobs(run_keys, has_weights=has_weights)
    new_tasks = []
    for key, request in missing.items():
        if new_task := _build_task(cache, key, request, run_requests[key]):
            new_tasks.append(new_task)
            added.reused_trial_count += new_task.columns["reused"]
            added.queued_count += new_task.columns["status"] == "queued"
            added.done_count += new_task.columns["status"] == "done"
            if previous := existing.get(key):
                connection.execute(tasks.delete().where(_IS_TASK), {"task_id": previous.id})
                new_task.columns["attempt"] = previous.attempt  # its old leases stay invalid
                if previous.fingerprint == request.fingerprint:
                    new_task.columns["id"] = previous.id  # checkpoints are keyed by task id
    # Reused ids go first, since SQLite would give a free id to a new row.
    _insert_tasks(cache, [task for task in new_tasks if "id" in task.columns])
    _insert_tasks(cache, [task for task in new_tasks if "id" not in task.columns])
    return added


def _restore_task(cache: TrialCache, row: sa.Row[Any], request: RequestedTask) -> bool:
    """Clear `set_aside` if the task's whole outcome is still valid. Return whether it is."""
    if (
        row.status != "done"
        or request.fingerprint is None
        or row.fingerprint != request.fingerprint
    ):
        return False
    if isinstance(request.task, Training):
        query = sa.select(*runs.c["is_reusable", "input_record"]).where(runs.c.task_id == row.id)
        states = list(map(tuple, cache.connection.execute(query)))
    else:
        states = [(True, row.input_record)]
    if not all(is_reusable and cache.is_valid_record(record) for is_reusable, record in states):
        return False
    cache.connection.execute(tasks.update().where(tasks.c.id == row.id).values(set_aside=False))
    return True


def _list_run_requests(request: RequestedTask) -> list[RunRequest]:
    task = request.task
    if not isinstance(task, Training) or request.fingerprint is None:
        return []
    arm = (request.label.workload, request.label.arm) if request.label else ("", None)
    keys = (compute_trial_key(request.fingerprint, trial) for trial in task.trials)
    return [RunRequest(key, task.phase, arm) for key in keys]


def _build_task(
    cache: TrialCache, key: str, request: RequestedTask, run_requests: list[RunRequest]
) -> _NewTask | None:
    """Return a task's rows with the cached outcomes, or None if an equal trial is pending."""
    task, label, size = request.task, request.label, request.trial_count
    columns: dict[str, Any] = {
        "job_id": cache.job_id,
        "key": key,
        "size": size,
        "workload": label.workload if label else "",
        "arm": label.arm if label else None,
        "stage": label.stage if label else "",
        "fingerprint": request.fingerprint,
        "attempt": 0,
        "reused": 0,
        "cached": False,
        "outcome": None,
        "input_record": None,
    }
    new_task = _NewTask(columns)
    if run_requests:
        outcomes = [cache.find_outcome(run) for run in run_requests]
        to_train = [run for run, outcome in zip(run_requests, outcomes, strict=True) if not outcome]
        if any(map(cache.is_pending, to_train)):
            return None
        for run in to_train:
            cache.mark_pending(run)
        new_task.runs = [
            (outcome or NO_OUTCOME) | {"key": run.key}
            for run, outcome in zip(run_requests, outcomes, strict=True)
        ]
        columns["reused"] = len(run_requests) - len(to_train)
        columns["outcome"] = None if to_train else EMPTY_TRAINING_OUTCOME
    elif isinstance(task, Training):
        new_task.runs *= len(task.trials)
    elif size and cache.use_other_jobs and (source := _find_task(cache, request.fingerprint)):
        # A `Calibration` has size 0 and is never reused, since timings vary by machine and time.
        columns |= source._asdict() | {"cached": True, "reused": size}
    columns["status"] = "done" if columns["outcome"] else "queued"
    columns["task"] = TASK.dump_json(task).decode()
    return new_task


def _find_task(cache: TrialCache, fingerprint: str | None) -> sa.Row[Any] | None:
    if fingerprint is None:
        return None
    first_ids = (
        sa.select(sa.func.min(tasks.c.id))
        .where(tasks.c.fingerprint == fingerprint, tasks.c.outcome.is_not(None))
        .group_by(tasks.c.input_record)
        .correlate(None)
    )
    query = sa.select(*tasks.c["outcome", "input_record"]).where(tasks.c.id.in_(first_ids))
    rows = cache.connection.execute(query.order_by(tasks.c.id)).all()
    return next((row for row in rows if cache.is_valid_record(row.input_record)), None)


def _insert_tasks(cache: TrialCache, new_tasks: list[_NewTask]) -> None:
    if not new_tasks:
        return
    statement = tasks.insert().returning(*tasks.c["key", "id"])
    inserted = cache.connection.execute(statement, [task.columns for task in new_tasks])
    task_ids = {row.key: row.id for row in inserted}
    run_rows = [
        run | {"job_id": cache.job_id, "task_id": task_ids[task.columns["key"]], "trial_index": i}
        for task in new_tasks
        for i, run in enumerate(task.runs)
    ]
    cache.connection.execute(runs.insert(), run_rows)
    cache.reference_weights(run_rows)
