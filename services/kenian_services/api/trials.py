"""A job's trials, while it runs and afterwards."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query

from kenian_schemas import limits
from kenian_schemas.sections import Name
from kenian_schemas.trials import TrialPage, TrialRecord, TrialStatus
from kenian_services.api.backend import UsesBackend
from kenian_services.api.jobs import ExistingJob
from kenian_services.api.problems import describe_errors

router = APIRouter(prefix="/jobs/{id}/trials", tags=["jobs"], responses=describe_errors(404))


@router.get("")
def list_trials(
    job: ExistingJob,
    backend: UsesBackend,
    workload: Annotated[Name | None, Query(description="A workload's label.")] = None,
    arm: Annotated[Name | None, Query(description="An arm's label.")] = None,
    status: TrialStatus | None = None,
    details: Annotated[
        bool, Query(description="Include each trial's outcome, curve, output and traceback.")
    ] = True,
    limit: Annotated[int, Query(ge=1, le=limits.PAGE)] = 100,
    after: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
) -> TrialPage:
    """List the job's trials, oldest first, including queued and running ones."""
    return backend.store.trials.list_page(
        job.id, limit, after, workload=workload, arm=arm, status=status, details=details
    )


@router.get("/{trial_id}")
def get_trial(
    job: ExistingJob, trial_id: Annotated[int, Path(ge=0, lt=2**53)], backend: UsesBackend
) -> TrialRecord:
    if (record := backend.store.trials.get(job.id, trial_id)) is None:
        raise HTTPException(404, f"job {job.id} has no trial {trial_id}")
    return record
