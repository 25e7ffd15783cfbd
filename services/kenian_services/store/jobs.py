"""Submit, read, list, end and resume jobs."""

import json
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from kenian_schemas.jobs import ACTIVE, Job, JobPage, JobSummary, Kind, Status
from kenian_schemas.plans import CostPlan
from kenian_schemas.specs import JOB_SPEC, BenchmarkSpec, JobSpec
from kenian_services.store.database import Database
from kenian_services.store.documents import normalize_text, sanitize_text
from kenian_services.store.lifecycle import IS_ACTIVE, IS_JOB, end_job, lock_active_job, update_job
from kenian_services.store.plans import Plans
from kenian_services.store.progress import PROGRESS_COLUMNS, build_progress, compute_duration
from kenian_services.store.summaries import summarize_ended_job
from kenian_services.store.tables import IS_ESTIMATE, job_artifacts, jobs, results, tasks

MAX_ESTIMATE_SECONDS = 600

_SUMMARIES = sa.select(
    *jobs.c["number", "id", "kind", "name", "status", "headline", "error", "warnings"],
    *jobs.c["created_at", "started_at", "finished_at", "needs_summary"],
    *PROGRESS_COLUMNS,
)
_ONE_SUMMARY = _SUMMARIES.where(IS_JOB)
_ONE_JOB = _ONE_SUMMARY.add_columns(
    *jobs.c["spec", "submitted", "dashboard_url", "cost", "traceback"]
)
_ACTIVE_COUNT = sa.select(sa.func.count()).where(IS_ACTIVE)
_INITIAL_STATE: dict[str, Any] = {
    **dict.fromkeys(("status", "stage"), "queued"),
    **dict.fromkeys(("fraction", "trials_done", "trials_total", "max_trials"), 0),
    **dict.fromkeys(("trials_trained", "partial_trials"), 0),
    **dict.fromkeys(("headline", "error", "traceback", "dashboard_url", "code", "arms")),
    **dict.fromkeys(("started_at", "training_started_at", "finished_at")),
    **dict.fromkeys(("needs_summary", "is_retrying"), False),
}


class QueueFullError(Exception):
    def __init__(self, max_active: int) -> None:
        super().__init__(f"the queue is full: {max_active} jobs are waiting or running")


class KeyReusedError(Exception):
    """An idempotency key was reused with another spec. The argument is the first job's id."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A validated request. With `is_estimate`, its job is unlisted and ends once it has a cost."""

    spec: JobSpec
    submitted: JobSpec
    name: str
    queue: str
    warnings: list[str]
    artifacts: Collection[str] = ()
    idempotency_key: str | None = None
    cost: CostPlan | None = None
    is_estimate: bool = False


class Jobs:
    def __init__(self, database: Database, plans: Plans) -> None:
        self._database = database
        self._plans = plans

    def submit(self, submission: Submission, max_active: int) -> Job:
        """Store a new job, or return the one that was stored under the same idempotency key."""
        spec, job_id = submission.spec, secrets.token_hex(6)
        submitted = submission.submitted.model_dump(mode="json", exclude_unset=True)
        row = _INITIAL_STATE | {
            "id": job_id,
            "kind": spec.kind,
            "name": submission.name,
            "created_at": time.time(),
            "earlier_seconds": 0,
            "queue": submission.queue,
            "priority": spec.priority,
            "cpus": spec.resources.cpus,
            "gpus": spec.resources.gpus,
            "shares_gpu": _may_share_gpu(spec),
            "ranks": spec.workers_per_trial,
            "time_limit": spec.time_limit,
            "is_estimate": submission.is_estimate,
            "idempotency_key": submission.idempotency_key,
            "search": normalize_text(submission.name, job_id, *spec.file_names.values()),
            "submitted": json.dumps(submitted),
            "warnings": json.dumps(submission.warnings),
            "cost": submission.cost and submission.cost.model_dump_json(),
            "spec": spec.model_dump_json(),
        }
        uploads = [{"job_id": job_id, "artifact_id": id_} for id_ in set(submission.artifacts)]
        try:
            with self._database.write() as connection:
                if connection.scalars(_ACTIVE_COUNT).one() >= max_active:
                    raise QueueFullError(max_active)
                connection.execute(jobs.insert(), row)
                if uploads:
                    connection.execute(job_artifacts.insert(), uploads)
        except sa.exc.IntegrityError:
            if existing := self.find_by_key(submission.idempotency_key, submission.submitted):
                return existing
            raise
        documents = {"spec": spec, "submitted_spec": submitted, "cost": submission.cost}
        return Job.model_validate(_build_fields(row) | documents)

    def find_by_key(self, idempotency_key: str | None, submitted: JobSpec) -> Job | None:
        """Return the job with `idempotency_key`. Raise `KeyReusedError` if its spec differs."""
        if idempotency_key is None:
            return None
        query = sa.select(*jobs.c["id", "submitted"])
        with self._database.read() as connection:
            row = connection.execute(query.where(jobs.c.idempotency_key == idempotency_key)).first()
        original = JOB_SPEC.validate_json(row.submitted) if row and row.submitted else submitted
        if row and original.model_dump() != submitted.model_dump():
            raise KeyReusedError(row.id)
        return self.get(row.id) if row else None

    def get(self, job_id: str) -> Job | None:
        if not (rows := self._read_jobs(_ONE_JOB, {"job": job_id})):
            return None
        row = rows[0]
        documents = {
            "spec": JOB_SPEC.validate_json(row["spec"]),
            "submitted_spec": row["submitted"] and json.loads(row["submitted"]),
            "cost": row["cost"] and CostPlan.model_validate_json(row["cost"]),
        }
        return Job(**row | documents)

    def get_summary(self, job_id: str) -> JobSummary | None:
        rows = self._read_jobs(_ONE_SUMMARY, {"job": job_id})
        return JobSummary(**rows[0]) if rows else None

    def is_active(self, job_id: str) -> bool:
        """Return whether the job is queued or running. Unlike `get`, it never runs the planner."""
        with self._database.read() as connection:
            return bool(connection.scalar(_ACTIVE_COUNT.where(jobs.c.id == job_id)))

    def list_page(
        self,
        limit: int,
        before: int | None = None,
        status: Status | None = None,
        kind: Kind | None = None,
        name: str | None = None,
    ) -> JobPage:
        """Return jobs, newest first. Each word of `name` must occur in a name, id or file name."""
        query = _SUMMARIES.where(~jobs.c.is_estimate).order_by(jobs.c.number.desc())
        if before is not None:
            query = query.where(jobs.c.number < before)
        if status:
            query = query.where(jobs.c.status == status)
        if kind:
            query = query.where(jobs.c.kind == kind)
        for word in set(normalize_text(name or "").split()):
            query = query.where(jobs.c.search.contains(word, autoescape=True))
        rows = self._read_jobs(query.limit(limit + 1), {})
        next_number = rows[limit - 1]["number"] if len(rows) > limit else None
        return JobPage.model_validate({"jobs": rows[:limit], "next": next_number})

    def get_result(self, job_id: str) -> str | None:
        """Return the JSON of the result, or of the partial result of a job that ended early."""
        query = sa.select(results.c.document).where(results.c.job_id == job_id)
        with self._database.read() as connection:
            document: str | None = connection.scalar(query)
        return document

    def end_job(self, job_id: str, status: Status, error: str | None = None) -> bool:
        """Cancel or fail a job. Return False if it had already ended."""
        with self._database.write() as connection:
            return end_job(connection, job_id, status, error)

    def add_warning(self, job_id: str, warning: str) -> None:
        """Add `warning` to an active job, unless it is there already."""
        query = sa.select(jobs.c.warnings).where(jobs.c.id == job_id)
        with self._database.write() as connection:
            if lock_active_job(connection, job_id):
                warnings = [*json.loads(connection.scalars(query).one()), sanitize_text(warning)]
                update_job(connection, job_id, warnings=json.dumps(list(dict.fromkeys(warnings))))

    def resume(self, job: Job, queue: str, max_active: int) -> bool:
        """Queue a failed or cancelled job again. Return whether it is now active on `queue`.

        Its tasks are marked `set_aside`, and each is restored if the new plan requests it again.
        Its partial result, stored when `job` was read, is kept until a newer one replaces it.
        """
        query = sa.select(
            *jobs.c["status", "queue", "started_at", "finished_at", "earlier_seconds"]
        ).where(jobs.c.id == job.id)
        with self._database.write() as connection:
            row = connection.execute(query.with_for_update()).first()
            if row is None or row.status not in ("failed", "cancelled"):
                return row is not None and row.status in ACTIVE and row.queue == queue
            if connection.scalars(_ACTIVE_COUNT).one() >= max_active:
                raise QueueFullError(max_active)
            job_tasks = tasks.update().where(tasks.c.job_id == job.id)
            connection.execute(job_tasks.values(set_aside=True))
            update_job(
                connection,
                job.id,
                **_INITIAL_STATE,
                earlier_seconds=compute_duration(row._asdict()) or 0,
                queue=queue,
                gpus=job.spec.resources.gpus,
                changes=jobs.c.changes + 1,
                resumes=jobs.c.resumes + 1,
            )
        return True

    def delete_estimate(self, job_id: str) -> None:
        """Delete an estimate's job. Its uploads stay, for the submission that may follow."""
        with self._database.write() as connection:
            connection.execute(jobs.delete().where(jobs.c.id == job_id, jobs.c.is_estimate))

    def delete_expired_estimates(self) -> None:
        """Delete the estimates whose API process was killed while it waited for them."""
        deadline = time.time() - 2 * MAX_ESTIMATE_SECONDS
        query = sa.select(jobs.c.id).where(IS_ESTIMATE, jobs.c.created_at < deadline)
        with self._database.read() as connection:
            job_ids = connection.scalars(query).all()
        for job_id in job_ids:
            self.delete_estimate(job_id)

    def count_by_status(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the number of jobs by status, and of queued and running tasks."""
        job_query = sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)
        task_query = sa.select(
            *(sa.func.sum(column) for column in jobs.c["queued_tasks", "running_tasks"])
        ).where(IS_ACTIVE)
        with self._database.read() as connection:
            job_counts = dict(connection.execute(job_query).all())
            queued, running = list(connection.execute(task_query).one())
        return job_counts, {"queued": queued or 0, "running": running or 0}

    def _read_jobs(self, query: sa.Executable, parameters: dict[str, str]) -> list[dict[str, Any]]:
        """Return the fields of the query's jobs, after summarizing those that have just ended."""
        rows = self._read_rows(query, parameters)
        if ended_ids := [row["id"] for row in rows if row["needs_summary"]]:
            for job_id in ended_ids:
                summarize_ended_job(self._database, self._plans, job_id)
            rows = self._read_rows(query, parameters)
        return [_build_fields(row) for row in rows]

    def _read_rows(self, query: sa.Executable, parameters: dict[str, str]) -> list[dict[str, Any]]:
        with self._database.read() as connection:
            result = connection.execute(query, parameters)
            columns = tuple(result.keys())
            return [dict(zip(columns, row, strict=True)) for row in result.all()]


def _may_share_gpu(spec: JobSpec) -> bool:
    """Return whether the job may share a GPU: not with several ranks, or if it compares times."""
    is_timed = spec.equal == "cost" if isinstance(spec, BenchmarkSpec) else bool(spec.compare)
    return spec.resources.gpus is None and spec.workers_per_trial == 1 and not is_timed


def _build_fields(row: dict[str, Any]) -> dict[str, Any]:
    row["progress"] = build_progress(row)
    row["duration_seconds"] = compute_duration(row)
    row["warnings"] = json.loads(row["warnings"])
    return row
