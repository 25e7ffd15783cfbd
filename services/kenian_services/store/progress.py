"""A job's progress: the fraction done, the time left and the duration."""

import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from kenian_services.store.documents import ARMS
from kenian_services.store.lifecycle import IS_JOB
from kenian_services.store.tables import jobs, tasks

PROGRESS_COLUMNS = (
    *jobs.c["stage", "fraction", "trials_done", "trials_total", "max_trials", "arms"],
    *jobs.c["training_started_at", "trials_trained", "partial_trials", "progress_at"],
    jobs.c.earlier_seconds,
)
_MAX_ACTIVE_FRACTION = 0.99

_PARTIAL_TRIALS = sa.select(
    sa.func.coalesce(sa.func.sum((tasks.c.size - tasks.c.reused) * tasks.c.progress), 0.0)
).where(tasks.c.status == "running", tasks.c.job_id == sa.bindparam("job"))
_COUNTS = sa.select(
    *jobs.c["fraction", "trials_done", "max_trials"], _PARTIAL_TRIALS.scalar_subquery()
).where(IS_JOB)
_UPDATE = jobs.update().where(IS_JOB)


def update_progress(connection: sa.Connection, job_id: str) -> None:
    """Recompute the fraction from the job's counts and its running tasks. It never decreases."""
    fraction, done, max_trials, partial = list(connection.execute(_COUNTS, {"job": job_id}).one())
    if max_trials:
        fraction = max(fraction, min((done + partial) / max_trials, _MAX_ACTIVE_FRACTION))
    values = {"fraction": fraction, "partial_trials": partial, "progress_at": time.time()}
    connection.execute(_UPDATE, {"job": job_id} | values)


def build_progress(job: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Progress` from a row with `PROGRESS_COLUMNS`.

    The time left assumes that the job keeps its rate so far, in trials per second of wall time.
    That rate reflects its share of the workers; reused trials do not count towards it.
    """
    progress = {name: job[name] for name in ("stage", "fraction", "trials_done", "trials_total")}
    progress["arms"] = ARMS.validate_json(job["arms"]) if job["arms"] else []
    trained = job["trials_trained"] + job["partial_trials"]
    if job["status"] == "running" and job["training_started_at"] and trained:
        seconds_per_trial = max(job["progress_at"] - job["training_started_at"], 0) / trained
        done = job["trials_done"] + job["partial_trials"]
        for name, total in (("seconds_left", "trials_total"), ("max_seconds_left", "max_trials")):
            progress[name] = round(seconds_per_trial * max(job[total] - done, 0), 1)
    return progress


def compute_duration(job: Mapping[str, Any]) -> float | None:
    """Return the job's running time in seconds, summed over resumes; None if it never started."""
    earlier_seconds: float = job["earlier_seconds"]
    if job["started_at"] is None:
        return earlier_seconds or None
    return earlier_seconds + float((job["finished_at"] or time.time()) - job["started_at"])
