"""Jobs, trials, results, uploads in use, and schedulers."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

    def make_required(kind: type[sa.types.TypeEngine[Any]], names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names.split()]

    def make_optional(kind: type[sa.types.TypeEngine[Any]], names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind) for name in names.split()]

    def make_job_reference() -> sa.ForeignKeyConstraint:
        return sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], ondelete="CASCADE")

    # Long documents come last, where SQLite need not read past them.
    op.create_table(
        "jobs",
        sa.Column("number", serial, primary_key=True),
        *make_required(sa.Integer, "trials_done trials_total priority ranks changes planned"),
        *make_required(sa.Double, "fraction created_at cpus spent_seconds"),
        *make_optional(sa.Double, "started_at finished_at gpus time_limit"),
        *make_required(sa.Text, "id kind name status stage queue request_hash"),
        *make_optional(sa.Text, "headline error idempotency_key dashboard_url"),
        *make_required(sa.Text, "warnings spec"),
        sa.UniqueConstraint("id"),
        sa.UniqueConstraint("idempotency_key"),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')",
            name="jobs_status",
        ),
        sa.Index("jobs_by_status", "status", "number"),
        sa.Index("jobs_by_kind", "kind", "number"),
    )
    op.create_table(
        "trials",
        sa.Column("id", serial, primary_key=True),
        *make_required(sa.Integer, "size attempt faults"),
        *make_required(sa.Double, "progress"),
        *make_required(sa.Boolean, "cached"),
        *make_optional(sa.Double, "lease_expires"),
        *make_optional(sa.Text, "fingerprint"),
        *make_required(sa.Text, "job_id key status task"),
        *make_optional(sa.Text, "outcome"),
        make_job_reference(),
        sa.UniqueConstraint("job_id", "key", name="trials_once"),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'done', 'dropped')", name="trials_status"
        ),
        sa.CheckConstraint("(status = 'done') = (outcome IS NOT NULL)", name="trials_outcome"),
        sa.Index("trials_by_status", "status", "job_id", "id"),
        sa.Index("trials_by_fingerprint", "fingerprint"),
    )
    op.create_table(
        "results",
        *make_required(sa.Text, "job_id document"),
        sa.PrimaryKeyConstraint("job_id"),
        make_job_reference(),
    )
    op.create_table(
        "job_artifacts",
        *make_required(sa.Text, "job_id artifact_id"),
        sa.PrimaryKeyConstraint("job_id", "artifact_id"),
        make_job_reference(),
        sa.Index("job_artifacts_by_artifact", "artifact_id"),
    )
    op.create_table(
        "schedulers",
        *make_required(sa.Double, "seen_at"),
        *make_required(sa.Integer, "workers busy_workers"),
        *make_required(sa.Text, "id queue catalog"),
        sa.PrimaryKeyConstraint("id"),
    )
