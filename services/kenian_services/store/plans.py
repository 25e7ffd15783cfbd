"""Load the planner's input, and store its output. Applying a plan is idempotent."""

import itertools
import json
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from kenian_schemas.results import Result
from kenian_schemas.specs import JOB_SPEC, JobSpec
from kenian_schemas.tasks import InspectionOutcome, Training, TrainingOutcome
from kenian_services.planning import planner
from kenian_services.planning.job_state import FinishedTask, Plan, RequestedTask
from kenian_services.store.cache import TrialCache
from kenian_services.store.database import Database
from kenian_services.store.documents import ARMS, OUTCOME, TASK, TRIAL_OUTCOME
from kenian_services.store.lifecycle import (
    IS_JOB,
    end_job,
    lock_active_job,
    save_result,
    update_job,
)
from kenian_services.store.progress import update_progress
from kenian_services.store.tables import NEEDS_PLANNING, jobs, runs, tasks
from kenian_services.store.task_queue import add_tasks

# Queued tasks keep the workers busy, so the next pass only refreshes the job's progress. Its
# delay is `_REPLAN_FACTOR` times the last pass's duration, and at least `_MIN_REPLAN_SECONDS`.
_MIN_REPLAN_SECONDS = 3
_REPLAN_FACTOR = 50
_BATCH_TRIALS = 500
_BATCH_PAUSE_SECONDS = 0.02  # SQLite's waiting writers poll, so they need a gap to get the lock

_DUE_JOBS = (
    sa.select(jobs.c.id)
    .where(NEEDS_PLANNING, jobs.c.queue == sa.bindparam("queue"))
    .where((jobs.c.queued_tasks == 0) | (jobs.c.replan_at < sa.bindparam("now")))
    .order_by(jobs.c.priority.desc(), jobs.c.number)
    .limit(16)
)
_JOB = sa.select(*jobs.c["spec", "changes", "resumes", "is_estimate"]).where(IS_JOB)
_RESUMES = sa.select(jobs.c.resumes).where(IS_JOB)
# A single statement, for a consistent snapshot. Only a task's first row has the `task` column.
_FINISHED_RUNS = (
    sa.select(
        *tasks.c["key", "fingerprint", "cached", "outcome"],
        sa.case((runs.c.trial_index == 0, tasks.c.task)).label("task"),
        runs.c.outcome.label("run_outcome"),
        runs.c.cached.label("run_cached"),
    )
    .join(runs, runs.c.task_id == tasks.c.id)
    .where(tasks.c.status == "done", tasks.c.job_id == sa.bindparam("job"), ~tasks.c.set_aside)
    .order_by(tasks.c.id, runs.c.trial_index)
)


@dataclass(frozen=True)
class History:
    """A job's spec and finished tasks, as of `changes`."""

    job_id: str
    spec: JobSpec
    finished: dict[str, FinishedTask]
    changes: int
    resumes: int
    is_estimate: bool = False
    loaded_at: float = field(default_factory=time.time)

    @cached_property
    def valid_input_records(self) -> set[str]:
        """The ids of the earlier trials' file lists that still match the workers' disks."""
        return {
            record
            for finished in self.finished.values()
            if isinstance(finished.outcome, InspectionOutcome)
            for record in finished.outcome.valid_input_records
        }

    def compute_plan(self) -> Plan:
        """Run the planner. Raise `JobError` if the job cannot continue."""
        compute = planner.estimate_cost if self.is_estimate else planner.plan_tasks
        return compute(self.spec, self.finished)


class Plans:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_due(self, queue: str) -> list[str]:
        """Return the ids of the next jobs that need a planning pass."""
        with self._database.read() as connection:
            return list(connection.scalars(_DUE_JOBS, {"queue": queue, "now": time.time()}))

    def load_history(self, job_id: str) -> History | None:
        loaded_at = time.time()
        with self._database.read() as connection:
            # `changes` is read first, so a task that finishes in between causes another pass.
            if (job := connection.execute(_JOB, {"job": job_id}).first()) is None:
                return None
            rows = connection.execute(_FINISHED_RUNS, {"job": job_id}).all()
        finished = {
            key: _build_finished_task(list(task_rows))
            for key, task_rows in itertools.groupby(rows, lambda row: row.key)
        }
        spec = JOB_SPEC.validate_json(job.spec)
        return History(job_id, spec, finished, job.changes, job.resumes, job.is_estimate, loaded_at)

    def apply(self, history: History, plan: Plan) -> None:
        """Queue the plan's tasks, or end the job with its result.

        A large plan takes several transactions, so that it does not block other jobs' writes. The
        job counts as planned only after the last one.
        """
        job_id, batches = history.job_id, _split_requests(plan.requests)
        for number, batch in enumerate(batches, 1):
            with self._database.write() as connection:
                if not lock_active_job(connection, job_id):
                    return
                if connection.scalar(_RESUMES, {"job": job_id}) != history.resumes:
                    return  # the job was resumed meanwhile, so the history's tasks are set aside
                if number == 1:
                    _save_summaries(connection, job_id, plan)
                if plan.result:
                    _finish_job(connection, job_id, plan.result, plan.trials_total)
                elif history.is_estimate and not plan.requests:
                    end_job(connection, job_id, "succeeded")
                else:
                    _queue_tasks(connection, history, batch, is_last=number == len(batches))
            if number < len(batches):
                time.sleep(_BATCH_PAUSE_SECONDS)


def _build_finished_task(rows: list[sa.Row[*tuple[Any, ...]]]) -> FinishedTask:
    first = rows[0]
    task = TASK.validate_json(first.task)
    if not isinstance(task, Training):
        return FinishedTask(
            task, OUTCOME.validate_json(first.outcome), first.fingerprint, first.cached
        )
    outcome = TrainingOutcome(trials=[TRIAL_OUTCOME.validate_json(row.run_outcome) for row in rows])
    cached_trials = tuple(row.run_cached for row in rows)
    return FinishedTask(task, outcome, first.fingerprint, all(cached_trials), cached_trials)


def _split_requests(requests: dict[str, RequestedTask]) -> list[dict[str, RequestedTask]]:
    """Return at least one batch. Each but the last has at least `_BATCH_TRIALS` trials."""
    batches: list[dict[str, RequestedTask]] = [{}]
    trial_count = 0
    for key, request in requests.items():
        if trial_count >= _BATCH_TRIALS:
            batches.append({})
            trial_count = 0
        batches[-1][key] = request
        trial_count += request.trial_count
    return batches


def _save_summaries(connection: sa.Connection, job_id: str, plan: Plan) -> None:
    update_job(
        connection,
        job_id,
        stage=plan.stage,
        trials_total=plan.trials_total,
        max_trials=max(plan.max_trials or 0, plan.trials_total),
        arms=ARMS.dump_json(plan.arms).decode(),
        cost=plan.cost.model_dump_json() if plan.cost else jobs.c.cost,
    )


def _queue_tasks(
    connection: sa.Connection,
    history: History,
    requests: dict[str, RequestedTask],
    *,
    is_last: bool,
) -> None:
    input_records = history.valid_input_records
    cache = TrialCache(connection, history.job_id, input_records, history.spec.cache)
    added = add_tasks(cache, requests)
    now = time.time()
    update_job(
        connection,
        history.job_id,
        trials_done=jobs.c.trials_done + added.reused_trial_count,
        queued_tasks=jobs.c.queued_tasks + added.queued_count,
        changes=jobs.c.changes + added.done_count,
        planned=history.changes if is_last else jobs.c.planned,
        replan_at=now + max(_MIN_REPLAN_SECONDS, _REPLAN_FACTOR * (now - history.loaded_at)),
        input_records=json.dumps(sorted(input_records)) if history.spec.cache else None,
    )
    update_progress(connection, history.job_id)


def _finish_job(connection: sa.Connection, job_id: str, result: Result, trial_count: int) -> None:
    save_result(connection, job_id, result.model_dump_json())
    update_job(
        connection,
        job_id,
        spec=result.spec.model_dump_json(),
        headline=result.summary,
        fraction=1,
        trials_done=trial_count,
        trials_total=trial_count,
        started_at=sa.func.coalesce(jobs.c.started_at, time.time()),
    )
    end_job(connection, job_id, "succeeded")
