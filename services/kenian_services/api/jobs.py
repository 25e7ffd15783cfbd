"""Submit, extend, list, follow, cancel, resume, read and delete jobs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Body, Depends, Header, HTTPException, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.models import Example
from fastapi.sse import EventSourceResponse

from kenian_schemas import limits
from kenian_schemas.catalog import Catalog
from kenian_schemas.jobs import Extension, Job, JobPage, JobSummary, Kind, Status
from kenian_schemas.results import Result
from kenian_schemas.sections import Name
from kenian_schemas.specs import JobSpec
from kenian_services.api.backend import Backend, UsesBackend
from kenian_services.api.extension import extend_spec
from kenian_services.api.job_validation import validate_job
from kenian_services.api.problems import describe_errors
from kenian_services.api.strict_route import StrictRoute
from kenian_services.store import StoreUnavailableError
from kenian_services.store.jobs import KeyReusedError

log = logging.getLogger(__name__)
router = APIRouter(tags=["jobs"], route_class=StrictRoute)

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.25
SPEC_EXAMPLES = {
    "benchmark": Example(
        summary="Is Kenian better than a tuned AdamW?",
        value={
            "kind": "benchmark",
            "workload": {"name": "digits-mlp"},
            "candidates": [{"optimizer": "kenian"}],
        },
    ),
    "trace": Example(
        summary="The trace of a trained model's Hessian",
        value={"kind": "trace", "workload": {"name": "digits-mlp"}},
    ),
}


def _build_not_found(job_id: str) -> HTTPException:
    return HTTPException(404, f"there is no job {job_id[:80]!r}")


async def _validate_job_id(id: Annotated[str, Path()]) -> str:
    if not id.isalnum():
        raise _build_not_found(id)
    return id


JobId = Annotated[str, Depends(_validate_job_id)]


def _load_summary(job_id: JobId, backend: UsesBackend) -> JobSummary:
    if (job := backend.store.jobs.get_summary(job_id)) is None:
        raise _build_not_found(job_id)
    return job


ExistingJob = Annotated[JobSummary, Depends(_load_summary)]


IdempotencyKey = Annotated[str | None, Header(max_length=200, pattern=r"^[ -~]*$")]


@router.post("/jobs", status_code=202, responses=describe_errors(409, 413, 429))
async def submit_job(
    spec: Annotated[JobSpec, Body(openapi_examples=SPEC_EXAMPLES)],
    backend: UsesBackend,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Store a job. A repeated `Idempotency-Key` returns the job that it first created."""
    return await _submit_job(spec, spec, backend, response, idempotency_key)


@router.post("/jobs/{id}/extend", status_code=202, responses=describe_errors(404, 409, 413, 429))
async def extend_job(
    job_id: JobId,
    extension: Extension,
    backend: UsesBackend,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Create a job with more seeds, candidates or budget. It reuses this job's finished trials."""
    job = await run_in_threadpool(get_job, job_id, backend)
    if not job.finished:
        detail = f"job {job_id} is {job.status}; wait for it or cancel it, so no trial runs twice"
        raise HTTPException(409, detail)
    result = await run_in_threadpool(backend.store.jobs.get_result, job_id)
    spec, submitted = await run_in_threadpool(extend_spec, job, result, extension)
    return await _submit_job(spec, submitted, backend, response, idempotency_key)


async def _submit_job(
    spec: JobSpec, submitted: JobSpec, backend: Backend, response: Response, key: str | None
) -> Job:
    catalog = await backend.wait_for_catalog()
    jobs, key = backend.store.jobs, key or None

    def store_job() -> Job:
        if existing_job := jobs.find_by_key(key, submitted):
            return existing_job
        submission = validate_job(spec, catalog, backend)
        submission = replace(submission, submitted=submitted, idempotency_key=key)
        job = jobs.submit(submission, backend.settings.max_active_jobs)
        backend.wake_scheduler()
        log.info("job accepted", extra={"job": job.id})
        return job

    try:
        job = await to_thread.run_sync(store_job, limiter=backend.submit_limiter)
    except KeyReusedError as error:
        detail = f"this Idempotency-Key was used with another spec, for job {error}"
        raise HTTPException(409, detail) from None
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/jobs")
async def list_jobs(
    backend: UsesBackend,
    status: Status | None = None,
    kind: Kind | None = None,
    name: Annotated[
        Name | None,
        Query(description="Words of the name, id or file names, in any order, case and accents."),
    ] = None,
    limit: Annotated[int, Query(ge=1, le=limits.PAGE)] = 50,
    before: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
) -> JobPage:
    return await to_thread.run_sync(
        backend.store.jobs.list_page,
        limit,
        before,
        status,
        kind,
        name,
        limiter=backend.list_limiter,
    )


@router.get("/jobs/{id}", responses=describe_errors(404))
def get_job(job_id: JobId, backend: UsesBackend) -> Job:
    if (job := backend.store.jobs.get(job_id)) is None:
        raise _build_not_found(job_id)
    return job


def load_result(job: JobSummary, backend: Backend, *, partial: bool = True) -> str:
    """Return the JSON of a job's result. With `partial`, accept a failed or cancelled job's."""
    is_available = job.status == "succeeded" or (job.finished and partial)
    if not is_available or (document := backend.store.jobs.get_result(job.id)) is None:
        cause = f": {job.error}" if job.error else ""
        raise HTTPException(409, f"job {job.id} has no results: its status is {job.status}{cause}")
    return document


@router.get("/jobs/{id}/results", response_model=Result, responses=describe_errors(404, 409))
def get_results(
    job: ExistingJob,
    backend: UsesBackend,
    partial: Annotated[
        bool, Query(description="Accept the finished comparisons of a failed or cancelled job.")
    ] = False,
) -> Response:
    return Response(load_result(job, backend, partial=partial), media_type="application/json")


def iterate_poll_delays() -> Iterator[float]:
    """Yield exponentially growing delays in seconds, small relative to the time elapsed."""
    delay = _MIN_POLL_SECONDS
    while True:
        yield delay
        delay = min(delay * 1.03, _MAX_POLL_SECONDS)


@router.get("/jobs/{id}/events", response_class=EventSourceResponse, responses=describe_errors(404))
async def follow_job(job: ExistingJob, backend: UsesBackend) -> AsyncIterator[JobSummary]:
    """Stream the job's state now and at each change, until the job ends or the server stops."""
    yield job
    delays = iterate_poll_delays()
    while not job.finished and not backend.is_closing:
        await asyncio.sleep(next(delays))
        try:
            latest = await run_in_threadpool(backend.store.jobs.get_summary, job.id)
        except StoreUnavailableError:
            continue
        if latest is None:
            return
        if latest != job.model_copy(update={"duration_seconds": latest.duration_seconds}):
            job = latest
            yield job


@router.post("/jobs/{id}/cancel", responses=describe_errors(404, 409))
def cancel_job(job_id: JobId, backend: UsesBackend) -> Job:
    """Stop a job. This is idempotent."""
    if backend.store.jobs.end_job(job_id, "cancelled"):
        log.info("job cancelled", extra={"job": job_id})
    job = get_job(job_id, backend)
    if job.status != "cancelled":
        raise HTTPException(409, f"job {job_id} has already {job.status}")
    return job


@router.post("/jobs/{id}/resume", responses=describe_errors(404, 409, 429))
async def resume_job(job_id: JobId, backend: UsesBackend) -> Job:
    """Queue a failed or cancelled job again. This is idempotent.

    Finished trials and timings are reused, unless their code, data or hardware has changed.
    """
    job = await run_in_threadpool(get_job, job_id, backend)
    return await run_in_threadpool(_resume_job, job, await backend.wait_for_catalog(), backend)


def _resume_job(job: Job, catalog: Catalog, backend: Backend) -> Job:
    if job.status == "succeeded":
        raise HTTPException(409, f"job {job.id} has already succeeded")
    validate_job(job.spec, catalog, backend)
    if not backend.store.jobs.resume(job, backend.queue, backend.settings.max_active_jobs):
        raise HTTPException(409, f"job {job.id} has not stopped; another process runs it")
    backend.wake_scheduler()
    log.info("job resumed", extra={"job": job.id})
    return get_job(job.id, backend)


@router.delete("/jobs/{id}", status_code=204, responses=describe_errors(404, 409))
def delete_job(job: ExistingJob, backend: UsesBackend) -> None:
    """Delete an ended job with its trials, output, result, and the artifacts only it uses."""
    if not job.finished:
        raise HTTPException(409, f"job {job.id} is {job.status}; cancel it first")
    backend.store.references.delete_job(job.id)
    backend.store.checkpoints.discard_job(job.id)
    log.info("job deleted", extra={"job": job.id})


@router.get("/catalog")
async def get_catalog(backend: UsesBackend) -> Catalog:
    """List the optimizers and workloads that this service can run, with their settings."""
    return await backend.wait_for_catalog()
