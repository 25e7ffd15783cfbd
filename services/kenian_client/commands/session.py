"""Connect a command to a service, and print a job's outcome."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kenian_client.errors import JobError, KenianError, RequestError

if TYPE_CHECKING:
    from kenian_client.client import Client
    from kenian_schemas.jobs import Job
    from kenian_schemas.results import Result


def connect_client(url: str | None, token: str | None = None) -> Client:
    from kenian_client.client import Client

    return Client(url, token)


def _should_use_service(url: str | None, client: Client) -> bool:
    """Return whether `url` or `KENIAN_URL` is set, or a service is up at the default address."""
    return bool(url or os.environ.get("KENIAN_URL") or client.is_up())


@contextmanager
def connect_for_reading(url: str | None) -> Iterator[Client]:
    """Yield a client of the service or, without one, of the jobs in `KENIAN_HOME`."""
    with connect_client(url) as client:
        if _should_use_service(url, client):
            yield client
            return
    from kenian_client.local_service import start_embedded

    with (
        start_embedded(scheduler=False) as service,
        connect_client(service.url, service.token) as client,
    ):
        yield client


@contextmanager
def connect_for_running(
    url: str | None, plugins: Sequence[Path] | None, in_process: bool
) -> Iterator[Client]:
    """Yield a client of the service, or of a local one if none is up or the options need one."""
    is_local = bool(plugins or in_process)
    if is_local and url:
        raise KenianError("--plugin and --in-process run on this machine, so they exclude --url")
    with connect_client(url) as client:
        if not is_local and _should_use_service(url, client):
            yield client
            return
    with client.embedded(plugins or [], in_process=in_process) as local_client:
        yield local_client


def print_job_heading(job: Job) -> None:
    print(f"Job {job.id}: {job.name}", file=sys.stderr)


def follow_job(client: Client, job: Job, as_json: bool) -> None:
    """Wait for a job that this command has started, and print its result."""
    print_job_heading(job)
    with suppress(JobError):
        return print_result_document(client.wait(job.id), as_json)
    return print_stored_result(client, job.id, as_json)


def print_stored_result(client: Client, job_id: str, as_json: bool) -> None:
    """Print a job's result. If it failed or was cancelled, print its partial result and raise."""
    job = client.job(job_id)
    if job.status not in ("failed", "cancelled"):
        return print_result_document(client.results(job_id), as_json)
    if not as_json:
        with suppress(RequestError):
            print_result_document(client.results(job_id, partial=True), as_json)
    raise build_job_error(job)


def build_job_error(job: Job) -> JobError:
    return JobError.from_job(job, f"`kenian resume {job.id}` continues from its finished trials.")


def print_result_document(result: Result, as_json: bool) -> None:
    if as_json:
        print(result.model_dump_json(), flush=True)
    else:
        from kenian_client.terminal import open_console, print_result

        print_result(open_console(), result)
