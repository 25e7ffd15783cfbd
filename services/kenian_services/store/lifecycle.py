"""Lock, update and end a job within the caller's transaction."""

import time

import sqlalchemy as sa

from kenian_schemas.jobs import ACTIVE, Status
from kenian_services.store.documents import sanitize_text
from kenian_services.store.tables import jobs, results, tasks

IS_ACTIVE = jobs.c.status.in_([sa.literal_column(f"'{status}'") for status in ACTIVE])
IS_JOB = jobs.c.id == sa.bindparam("job")

_LOCK_ACTIVE = sa.select(jobs.c.id).where(IS_JOB, IS_ACTIVE).with_for_update()


def lock_active_job(connection: sa.Connection, job_id: str) -> bool:
    """Lock the job's row for the transaction. Return False if it has ended or is deleted."""
    return connection.scalar(_LOCK_ACTIVE, {"job": job_id}) is not None


def update_job(connection: sa.Connection, job_id: str, **values: object) -> None:
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(**values))


def save_result(connection: sa.Connection, job_id: str, document: str) -> None:
    connection.execute(results.delete().where(results.c.job_id == job_id))
    connection.execute(results.insert(), {"job_id": job_id, "document": document})


def end_job(
    connection: sa.Connection, job_id: str, status: Status, error: str | None = None
) -> bool:
    """End an active job and drop its unfinished tasks, whose leases then fail to renew."""
    if not lock_active_job(connection, job_id):
        return False
    update_job(
        connection,
        job_id,
        status=status,
        stage=status,
        error=error and sanitize_text(error),
        finished_at=time.time(),
        needs_summary=status != "succeeded",
        planned=jobs.c.changes,
        queued_tasks=0,
        running_tasks=0,
    )
    connection.execute(
        tasks.update()
        .where(tasks.c.status.in_(("queued", "running")), tasks.c.job_id == job_id)
        .values(status="dropped")
    )
    return True
