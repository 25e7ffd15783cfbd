"""Connections and transactions that behave identically on SQLite and PostgreSQL."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from kenian_services.store.files import make_private
from kenian_services.store.tables import REVISION

_MIGRATION_LOCK = 0x6B656E69616E  # an arbitrary advisory lock id


class StoreUnavailableError(RuntimeError):
    """The database cannot be used. The message never contains the password."""


class Database:
    def __init__(self, location: str | Path) -> None:
        url = _parse_url(location)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        self.max_writers = 1 if self._is_sqlite else 3
        """The number of concurrent write transactions that saturates the database."""
        # A second SQLite writer would sleep and retry; a lock wakes it without that delay.
        self._write_lock: AbstractContextManager[object] = (
            threading.Lock() if self._is_sqlite else nullcontext()
        )
        try:
            self._engine = sa.create_engine(
                url,
                isolation_level="AUTOCOMMIT",
                pool_size=8,
                max_overflow=16,
                pool_pre_ping=not self._is_sqlite,
                hide_parameters=True,
                connect_args={"timeout": 30} if self._is_sqlite else {"connect_timeout": 5},
            )
        except ImportError as error:
            raise StoreUnavailableError(
                "PostgreSQL needs a driver: install Kenian with its 'postgres' extra"
            ) from error
        if self._is_sqlite:
            sa.event.listen(self._engine, "connect", _configure_sqlite)
            _restrict_access(str(url.database))
        # Two processes that switch a new SQLite file to WAL at once would not wait for each other.
        with FileLock(f"{url.database}.lock") if self._is_sqlite else nullcontext():
            self._migrate_schema()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip()
            raise StoreUnavailableError(f"the database is unavailable: {cause}") from error

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Open a transaction. Callers that change a job's tasks must lock the job's row first."""
        with self._write_lock, self.read() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                connection.invalidate()  # closing the connection rolls back from any state
                raise

    def close(self) -> None:
        self._engine.dispose()

    def _migrate_schema(self) -> None:
        with self.write() as connection:
            acquire_advisory_lock(connection, _MIGRATION_LOCK)
            if sa.inspect(connection).has_table("alembic_version"):
                revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
                if revision == REVISION:
                    return
                if revision > REVISION:
                    raise StoreUnavailableError(
                        f"the database has schema {revision}, from a newer Kenian; this version "
                        f"supports up to {REVISION}. Upgrade Kenian."
                    )
            from alembic import command, config  # slow to import, and needed once

            alembic = config.Config(attributes={"connection": connection})
            alembic.set_main_option("script_location", "kenian_services.store:migrations")
            command.upgrade(alembic, REVISION)


def acquire_advisory_lock(connection: sa.Connection, lock_id: int) -> None:
    """Hold `lock_id` until the transaction ends. SQLite's write transactions are serial anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock_id)))


def _parse_url(location: str | Path) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    try:
        url = sa.make_url(location)
    except sa.exc.ArgumentError, ValueError:
        raise StoreUnavailableError("KENIAN_DATABASE_URL is not a URL") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise StoreUnavailableError("KENIAN_DATABASE_URL must name a SQLite file or PostgreSQL")


def _restrict_access(database: str) -> None:
    """Limit the file's permissions to its owner. SQLite copies them to new journals."""
    with suppress(OSError):  # the connection attempt reports the cause
        Path(database).touch(0o600, exist_ok=False)
    make_private(*(Path(database + suffix) for suffix in ("", "-wal", "-shm")))


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")
