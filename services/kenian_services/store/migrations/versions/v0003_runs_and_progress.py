"""A row for each trial, the dispatch order, progress, cost plans, output and artifact holds."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ACTIVE = "status IN ('queued', 'running')"
_EMPTY_TRAINING_OUTCOME = '{"kind":"training","trials":[]}'
_STAGES = {"inspection": "loading", "calibration": "timing", "tracing": "tracing"}
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _add_columns()
    runs = _create_tables()
    connection = op.get_bind()
    for job_id in connection.scalars(sa.text("SELECT id FROM jobs ORDER BY number")).all():
        _split_tasks(connection, job_id, runs)

    # The old keys did not cover all code and files, so no old outcome is reused.
    op.execute("UPDATE trials SET fingerprint = NULL")
    op.execute("UPDATE trials SET status = 'dropped' WHERE status IN ('queued', 'running')")
    op.execute(
        f"UPDATE trials SET set_aside = true WHERE job_id IN (SELECT id FROM jobs WHERE {_ACTIVE})"
    )
    op.execute(
        "UPDATE jobs SET status = 'queued', stage = 'queued', started_at = NULL, fraction = 0, "
        f"trials_done = 0, trials_total = 0, code = NULL, changes = 1, planned = 0 WHERE {_ACTIVE}"
    )
    op.execute(f"UPDATE jobs SET planned = changes WHERE NOT {_ACTIVE}")
    op.execute("UPDATE jobs SET needs_summary = true WHERE status IN ('failed', 'cancelled')")
    op.execute("DELETE FROM schedulers")  # their catalogs describe the old workers
    _create_partial_indexes()


def _make_columns(
    kind: type[sa.types.TypeEngine[Any]], names: str, default: Any = None
) -> list[sa.Column[Any]]:
    """Return nullable columns, or required ones if `default` is given."""
    return [
        sa.Column(name, kind, nullable=default is None, server_default=default)
        for name in names.split()
    ]


def _add_columns() -> None:
    columns = {
        "jobs": [
            *_make_columns(sa.Boolean, "is_estimate needs_summary is_retrying", sa.false()),
            *_make_columns(sa.Integer, "queued_tasks running_tasks usage_tier", "0"),
            *_make_columns(sa.Integer, "max_trials trials_trained output_length", "0"),
            *_make_columns(sa.Double, "replan_at partial_trials progress_at earlier_seconds", "0"),
            *_make_columns(sa.Double, "training_started_at"),
            *_make_columns(sa.Text, "cost arms input_records traceback"),
        ],
        "trials": [
            *_make_columns(sa.Integer, "reused", "0"),
            *_make_columns(sa.Text, "workload stage", ""),
            *_make_columns(sa.Text, "arm input_record error traceback output"),
        ],
        "job_artifacts": _make_columns(sa.Boolean, "is_output", sa.false()),
    }
    for table, table_columns in columns.items():
        for column in table_columns:
            op.add_column(table, column)


def _create_tables() -> sa.Table:
    op.create_table(
        "artifact_holds",
        sa.Column("artifact_id", sa.Text, primary_key=True),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    return op.create_table(
        "runs",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("job_id", sa.Text, nullable=False),
        sa.Column("task_id", _SERIAL, nullable=False),
        sa.Column("trial_index", sa.Integer, nullable=False),
        sa.Column("duplicate_of", _SERIAL),
        *_make_columns(sa.Boolean, "is_reusable cached", sa.false()),
        *_make_columns(sa.Text, "key status phase input_record weights curve outcome"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["task_id"], ["trials.id"], ondelete="CASCADE"),
        sa.Index("runs_by_job", "job_id", "id"),
        sa.Index("runs_by_task", "task_id", "trial_index"),
        sa.Index("runs_by_key", "key", "job_id"),
    )


def _create_partial_indexes() -> None:
    priority, usage = "queue, priority DESC", "running_tasks, usage_tier, is_retrying"
    for name, columns, condition in (
        ("jobs_to_dispatch", f"{priority}, {usage}, number", "queued_tasks > 0"),
        ("jobs_to_plan", f"{priority}, number", "planned < changes"),
        ("estimates", "created_at", "is_estimate"),
    ):
        op.execute(f"CREATE INDEX {name} ON jobs ({columns}) WHERE {condition}")


def _split_tasks(connection: sa.Connection, job_id: str, runs: sa.Table) -> None:
    """Label the job's tasks, and move each trial's outcome to a row of `runs`."""
    parameters = {"job": job_id}
    task_query = "SELECT id, key, cached, task, outcome FROM trials WHERE job_id = :job ORDER BY id"
    if not (task_rows := connection.execute(sa.text(task_query), parameters).all()):
        return
    spec_query = sa.text("SELECT spec FROM jobs WHERE id = :job")
    spec = json.loads(connection.scalars(spec_query, parameters).one())
    labels = [item["label"] or item["name"] for item in spec.get("workloads") or [spec["workload"]]]
    task_updates, run_rows = [], []
    for row in task_rows:
        task = json.loads(row.task)
        prefixes = (label for label in labels if row.key.startswith(f"{label} | "))
        workload = max(prefixes, key=len, default=labels[0])
        arm, stage, outcome = None, _STAGES.get(task["kind"]), row.outcome
        if task["kind"] == "training":  # its key is "workload | arm | round | pack 1 of 2"
            arm = row.key.removeprefix(f"{workload} | ").rsplit(" | ", 2)[0]
            stage = "tuning" if task["phase"] == "tuning" else "evaluating"
            outcome = row.outcome and _EMPTY_TRAINING_OUTCOME
        task_updates.append(
            {"id": row.id, "workload": workload, "arm": arm, "stage": stage, "outcome": outcome}
        )
        task_columns = {"job_id": job_id, "task_id": row.id, "cached": bool(row.cached)}
        run_rows += [task_columns | run for run in _iterate_runs(task, row.outcome)]
    assignments = "workload = :workload, arm = :arm, stage = :stage, outcome = :outcome"
    connection.execute(sa.text(f"UPDATE trials SET {assignments} WHERE id = :id"), task_updates)
    connection.execute(runs.insert(), run_rows)


def _iterate_runs(task: dict[str, Any], document: str | None) -> Iterator[dict[str, Any]]:
    outcomes = json.loads(document).get("trials") if document else None
    for index in range(len(task["trials"]) if task["kind"] == "training" else 1):
        if outcomes is None:
            yield {"trial_index": index, "status": None, "outcome": None}
            continue
        flags = {"error": "failed", "stopped": "stopped", "diverged": "diverged"}
        status = next((flags[name] for name in flags if outcomes[index].get(name)), "succeeded")
        yield {"trial_index": index, "status": status, "outcome": json.dumps(outcomes[index])}
