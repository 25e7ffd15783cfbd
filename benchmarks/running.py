"""Real services for the benchmarks, started as the tests start them."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.services import faults, specs
from tests.services.postgres import Postgres
from tests.services.serving import Server, list_descendants, wait_until

__all__ = [
    "Postgres",
    "Server",
    "faults",
    "iterate_databases",
    "list_descendants",
    "specs",
    "start_warm_service",
    "wait_until",
]


def iterate_databases() -> Iterator[tuple[str, Path, str | None, Postgres | None]]:
    """Yield (name, empty home, database URL, server) for SQLite and for PostgreSQL."""
    with tempfile.TemporaryDirectory() as home:
        yield "SQLite", Path(home), None, None
    with tempfile.TemporaryDirectory() as home, closing(Postgres()) as postgres:
        yield "PostgreSQL", Path(home), postgres.create_database(), postgres


@contextmanager
def start_warm_service(**settings) -> Iterator[Server]:
    """Start a service with an empty cache, both of whose workers have run a job."""
    with (
        tempfile.TemporaryDirectory() as home,
        Server(home, "--no-dashboard", **settings) as server,
    ):
        wait_until(lambda: 'kenian_workers{state="idle"} 2.0' in server.http.get("/metrics").text)
        server.client.run(specs.create_benchmark(), progress=False)
        yield server
