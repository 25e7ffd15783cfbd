"""Each trial's record: its settings, curve, output and traceback, while it runs and afterwards."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from kenian_schemas.tasks import Curve, Task, Training
from kenian_schemas.trace_tasks import Tracing
from kenian_schemas.trials import TrialPage, TrialRecord, TrialStatus
from kenian_services.store.database import Database
from kenian_services.store.documents import CURVE, TASK, TRIAL_OUTCOME, sanitize_text
from kenian_services.store.leases import UPDATE_RUN, Lease, update_leased_task
from kenian_services.store.lifecycle import update_job
from kenian_services.store.tables import jobs, runs, tasks

# In characters. Once a job has reached `MAX_JOB_OUTPUT`, each task still gets `MIN_TASK_OUTPUT`.
MAX_TASK_OUTPUT = 64_000
MAX_JOB_OUTPUT = 64_000_000
MIN_TASK_OUTPUT = 1_000

_STATUS = sa.case(
    (runs.c.status.is_not(None), runs.c.status),
    (tasks.c.status == "done", "succeeded"),
    (tasks.c.error.is_not(None), "failed"),
    (tasks.c.status == "dropped", "cancelled"),
    else_=tasks.c.status,
)
_VISIBLE_RUNS = (
    sa.select()
    .select_from(runs.join(tasks, tasks.c.id == runs.c.task_id))
    .where(~tasks.c.set_aside)
    .where((tasks.c.size > 0) | tasks.c.output.is_not(None) | tasks.c.error.is_not(None))
)
_RUN_COLUMNS = (
    *runs.c["id", "task_id", "trial_index", "cached", "duplicate_of", "curve", "outcome"],
    _STATUS.label("status"),
)
_TASK_COLUMNS = tasks.c["id", "workload", "arm", "stage", "progress", "cached", "error", "task"]


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(
        self, lease: Lease, output: str = "", curves: Mapping[int, Curve] | None = None
    ) -> bool:
        """Append `output` to the task's, and replace the curves of the leased task's trials.

        `curves` is keyed by the index in the leased task. Return False if the lease is lost.
        """
        curve_rows = [
            {"run_id": run_id, "curve": CURVE.dump_json(curves[index]).decode()}
            for index, run_ids in enumerate(lease.run_ids)
            if curves and index in curves
            for run_id in run_ids
        ]
        with self._database.write() as connection:
            if not update_leased_task(connection, lease, status="running"):
                return False
            if curve_rows:
                connection.execute(UPDATE_RUN, curve_rows)
            if output:
                _append_output(connection, lease, output)
        return True

    def list_page(
        self,
        job_id: str,
        limit: int,
        after: int | None = None,
        *,
        workload: str | None = None,
        arm: str | None = None,
        status: TrialStatus | None = None,
        details: bool = True,
    ) -> TrialPage:
        """Return up to `limit` of the job's trials with ids above `after`, oldest first."""
        query = _VISIBLE_RUNS.where(runs.c.job_id == job_id)
        for column, value in ((tasks.c.workload, workload), (tasks.c.arm, arm), (_STATUS, status)):
            if value is not None:
                query = query.where(column == value)
        page_query = query.add_columns(*_RUN_COLUMNS).where(runs.c.id > (after or 0))
        with self._database.read() as connection:
            total = connection.scalars(query.add_columns(sa.func.count())).one()
            rows = connection.execute(page_query.order_by(runs.c.id).limit(limit + 1)).all()
            records = _load_records(connection, list(rows[:limit]), details=details)
        next_id = rows[limit - 1].id if len(rows) > limit else None
        return TrialPage(trials=records, next=next_id, total=total)

    def get(self, job_id: str, trial_id: int) -> TrialRecord | None:
        query = _VISIBLE_RUNS.where(runs.c.id == trial_id, runs.c.job_id == job_id)
        with self._database.read() as connection:
            rows = connection.execute(query.add_columns(*_RUN_COLUMNS)).all()
            return next(iter(_load_records(connection, list(rows), details=True)), None)


def _append_output(connection: sa.Connection, lease: Lease, text: str) -> None:
    is_task = tasks.c.id == lease.task_id
    query = sa.select(tasks.c.output, jobs.c.output_length).join(jobs).where(is_task)
    stored_output, job_length = connection.execute(query).one()
    stored_output = stored_output or ""
    available = MAX_JOB_OUTPUT - job_length + len(stored_output)
    max_length = max(min(MAX_TASK_OUTPUT, available), len(stored_output), MIN_TASK_OUTPUT)
    output = sanitize_text(stored_output + text, max_length)
    connection.execute(tasks.update().where(is_task).values(output=output))
    update_job(
        connection, lease.job_id, output_length=job_length + len(output) - len(stored_output)
    )


def _load_records(
    connection: sa.Connection, run_rows: list[sa.Row[Any]], *, details: bool
) -> list[TrialRecord]:
    """Return a record for each row, reading and parsing each task only once."""
    query = sa.select(*_TASK_COLUMNS, *(tasks.c["output", "traceback"] if details else ()))
    task_rows = connection.execute(query.where(tasks.c.id.in_({run.task_id for run in run_rows})))
    tasks_by_id = {row.id: (row, TASK.validate_json(row.task)) for row in task_rows}
    return [
        _build_record(run, *tasks_by_id[run.task_id], details=details)
        for run in run_rows
        if run.task_id in tasks_by_id  # else it was deleted between the two queries
    ]


def _build_record(
    run: sa.Row[Any], task_row: sa.Row[Any], task: Task, *, details: bool
) -> TrialRecord:
    outcome = TRIAL_OUTCOME.validate_json(run.outcome) if run.outcome else None
    steps = task.workload.settings.get("steps")
    record = TrialRecord(
        id=run.id,
        kind=task.kind,
        workload=task_row.workload or task.workload.name,
        arm=task_row.arm,
        stage=task_row.stage,
        steps=steps if isinstance(steps, int) else None,
        status=run.status,
        progress=1 if outcome or run.status == "succeeded" else task_row.progress,
        cached=run.cached or task_row.cached,
        duplicate_of=run.duplicate_of,
        error=outcome.error if outcome else task_row.error,
    )
    if isinstance(task, Training):
        trial = task.trials[run.trial_index]
        record.optimizer, record.seed, record.settings = task.optimizer, trial.seed, trial.settings
    elif isinstance(task, Tracing):
        optimizer = task.optimizer
        record.optimizer, record.settings = optimizer.name, optimizer.settings
        record.seed = task.seed
    if outcome:
        record.validation_value, record.test_value = outcome.validation_value, outcome.test_value
    if details:
        record.outcome = outcome
        record.curve = outcome.curve if outcome else run.curve and CURVE.validate_json(run.curve)
        record.traceback = outcome.traceback if outcome else task_row.traceback
        if not record.cached and record.duplicate_of is None:
            record.output = task_row.output or ""
    return record
