"""The schedulers' heartbeats and catalogs.

Services share one queue. An embedded run has its own queue, because it has its own plug-ins and Ray
instance; its jobs are cancelled when it exits, since nothing else can run them. It holds a file
lock, because missing heartbeats do not distinguish an exited process from a suspended one.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from kenian_schemas.catalog import Catalog
from kenian_services.settings import SHARED_QUEUE
from kenian_services.store.database import Database
from kenian_services.store.documents import sanitize_text
from kenian_services.store.files import is_locked
from kenian_services.store.lifecycle import IS_ACTIVE, end_job
from kenian_services.store.tables import jobs, schedulers

_CATALOG = TypeAdapter(Catalog)
_STALE_AFTER_LEASES = 4  # long enough for a crashed scheduler to be restarted


class SchedulerState(NamedTuple):
    workers: int
    busy_workers: int
    problem: str | None = None


class Schedulers:
    def __init__(self, database: Database, lease_seconds: float, lock_directory: Path) -> None:
        self._database = database
        self._lease_seconds = lease_seconds
        self._lock_directory = lock_directory

    @contextmanager
    def lock_queue(self, queue: str) -> Iterator[None]:
        """Hold the file lock that marks the embedded run of `queue` as alive."""
        self._lock_directory.mkdir(mode=0o700, exist_ok=True)
        try:
            with (self._lock_directory / queue).open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        finally:
            (self._lock_directory / queue).unlink(missing_ok=True)

    def report_state(
        self, scheduler_id: str, queue: str, catalog: Catalog, state: SchedulerState
    ) -> None:
        document = _CATALOG.dump_json(catalog).decode()
        row = state._asdict() | {"seen_at": time.time(), "queue": queue, "catalog": document}
        row["problem"] = state.problem and sanitize_text(state.problem)
        with self._database.write() as connection:
            statement = schedulers.update().where(schedulers.c.id == scheduler_id)
            if not connection.execute(statement.values(row)).rowcount:
                connection.execute(schedulers.insert().values(id=scheduler_id, **row))

    def mark_stopped(self, scheduler_id: str) -> None:
        """Mark a scheduler as stopped. Its catalog stays, so that jobs are still accepted."""
        with self._database.write() as connection:
            connection.execute(
                schedulers.update().where(schedulers.c.id == scheduler_id).values(seen_at=0)
            )
        self.cancel_abandoned()

    def delete_stale(self) -> None:
        with self._database.write() as connection:
            connection.execute(
                schedulers.delete().where(~self._was_seen_within(_STALE_AFTER_LEASES))
            )
        self.cancel_abandoned()

    def get_catalog(self, queue: str, scheduler_id: str | None = None) -> Catalog | None:
        """Return the catalog of one scheduler, or else of the last one seen on `queue`."""
        query = sa.select(schedulers.c.catalog).where(schedulers.c.queue == queue)
        if scheduler_id:
            query = query.where(schedulers.c.id == scheduler_id)
        with self._database.read() as connection:
            document = connection.scalar(query.order_by(schedulers.c.seen_at.desc()).limit(1))
        return _parse_catalog(document) if document else None

    def list_states(self, queue: str) -> list[SchedulerState]:
        """Return the state of each live scheduler of `queue`."""
        query = sa.select(*schedulers.c[SchedulerState._fields])
        with self._database.read() as connection:
            rows = connection.execute(
                query.where(schedulers.c.queue == queue, self._was_seen_within(1))
            )
            return [SchedulerState(*row) for row in rows]

    def cancel_abandoned(self) -> None:
        """Cancel the active jobs of embedded runs that have ended."""
        live_queues = sa.select(schedulers.c.queue).where(
            self._was_seen_within(_STALE_AFTER_LEASES)
        )
        embedded = sa.select(jobs.c.id, jobs.c.queue, jobs.c.queue.in_(live_queues)).where(
            IS_ACTIVE, jobs.c.queue != SHARED_QUEUE
        )
        with self._database.read() as connection:
            rows = connection.execute(embedded).all()
        for job_id, queue in [row[:2] for row in rows if not self._is_alive(*row[1:])]:
            with self._database.write() as connection:
                end_job(connection, job_id, "cancelled", "the `kenian run` that ran it has ended")
            with suppress(OSError):
                (self._lock_directory / queue).unlink()

    def _is_alive(self, queue: str, was_seen: bool) -> bool:
        try:
            return is_locked(self._lock_directory / queue)
        except OSError:  # the run has exited, or uses another home directory
            return was_seen

    def _was_seen_within(self, lease_count: int) -> sa.ColumnElement[bool]:
        return schedulers.c.seen_at > time.time() - lease_count * self._lease_seconds


@lru_cache(maxsize=4)
def _parse_catalog(document: str) -> Catalog:
    return _CATALOG.validate_json(document)
