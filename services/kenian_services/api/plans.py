"""The cost of a spec before it is submitted."""

import asyncio
import time
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request
from fastapi.concurrency import run_in_threadpool

from kenian_schemas.jobs import JobPlan
from kenian_schemas.plans import CostPlan
from kenian_schemas.specs import JobSpec
from kenian_services.api.backend import Backend, UsesBackend
from kenian_services.api.job_validation import validate_job
from kenian_services.api.jobs import SPEC_EXAMPLES, iterate_poll_delays
from kenian_services.api.problems import describe_errors
from kenian_services.api.strict_route import StrictRoute
from kenian_services.planning.checks import SpecError
from kenian_services.store.jobs import MAX_ESTIMATE_SECONDS, Submission

router = APIRouter(tags=["jobs"], route_class=StrictRoute)


@router.post("/plans", responses=describe_errors(413, 429))
async def plan_job(
    spec: Annotated[JobSpec, Body(openapi_examples=SPEC_EXAMPLES)],
    backend: UsesBackend,
    request: Request,
    timing: Annotated[
        bool, Query(description="Time a few steps on a worker, to give worker hours.")
    ] = True,
    timeout: Annotated[
        float,
        Query(ge=0, le=MAX_ESTIMATE_SECONDS, description="Seconds to wait for the timing."),
    ] = 60,
) -> JobPlan:
    """Return the minimum and maximum cost of a spec, and the resolved spec.

    Worker hours are null without `timing`, or if the timing does not finish within `timeout`. A
    spec whose job would fail while it loads its workloads, or for its budget, gets a 422.
    """
    catalog = await backend.wait_for_catalog()
    submission = await run_in_threadpool(validate_job, spec, catalog, backend)
    cost, warnings = submission.cost, submission.warnings
    if timing:
        if timed_cost := await _run_estimate(submission, backend, request, timeout):
            cost = timed_cost
        else:
            warning = f"The timing did not finish within {timeout:g} s, so hours are unknown."
            warnings = [*warnings, warning]
    assert cost
    return JobPlan(**dict(cost), name=submission.name, spec=submission.spec, warnings=warnings)


async def _run_estimate(
    submission: Submission, backend: Backend, request: Request, timeout: float
) -> CostPlan | None:
    """Time the spec as an unlisted job. Return its cost, or None if it does not finish in time."""
    jobs, deadline = backend.store.jobs, time.monotonic() + timeout
    estimate = replace(submission, is_estimate=True)
    job_id = (await run_in_threadpool(jobs.submit, estimate, backend.settings.max_active_jobs)).id
    try:
        backend.wake_scheduler()
        delays = iterate_poll_delays()
        while await run_in_threadpool(jobs.is_active, job_id):
            if time.monotonic() > deadline or backend.is_closing or await request.is_disconnected():
                return None
            await asyncio.sleep(next(delays))
        job = await run_in_threadpool(jobs.get, job_id)
    finally:
        await run_in_threadpool(jobs.delete_estimate, job_id)
    if job and job.status == "failed":
        raise SpecError("", job.error or "the timing failed")
    return job.cost if job and job.status == "succeeded" else None
