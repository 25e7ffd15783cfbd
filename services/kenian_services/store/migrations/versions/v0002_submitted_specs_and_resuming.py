"""Specs as submitted, search text, the code that a job runs on, and trials set aside."""

import sqlalchemy as sa
from alembic import op

from kenian_services.store.documents import normalize_text

revision = "0002"
down_revision = "0001"

_ACTIVE = "status IN ('queued', 'running')"


def upgrade() -> None:
    def make_flag(name: str) -> sa.Column[bool]:
        return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())

    op.drop_column("jobs", "request_hash")
    op.add_column("jobs", make_flag("shares_gpu"))
    op.add_column("jobs", sa.Column("resumes", sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("search", sa.Text, nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("code", sa.Text))
    op.add_column("jobs", sa.Column("submitted", sa.Text))
    op.add_column("trials", make_flag("set_aside"))
    op.add_column("schedulers", sa.Column("problem", sa.Text))

    connection = op.get_bind()
    named = connection.execute(sa.text("SELECT id, name FROM jobs"))
    if rows := [{"id": job.id, "search": normalize_text(job.name, job.id)} for job in named]:
        connection.execute(sa.text("UPDATE jobs SET search = :search WHERE id = :id"), rows)

    # Trials of the old protocol and code serve no new plan, so open jobs start again.
    op.execute(f"DELETE FROM trials WHERE job_id IN (SELECT id FROM jobs WHERE {_ACTIVE})")
    op.execute(
        "UPDATE jobs SET status = 'queued', stage = 'queued', started_at = NULL, fraction = 0, "
        f"trials_done = 0, trials_total = 0, changes = 1, planned = 0 WHERE {_ACTIVE}"
    )
    op.execute("DELETE FROM schedulers")  # their catalogs describe the old workers
