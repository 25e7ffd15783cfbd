"""A job's state, and the other small documents of the REST API."""

from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from kenian_schemas import limits
from kenian_schemas.plans import ArmProgress, CostPlan
from kenian_schemas.sections import Section, Seeds
from kenian_schemas.specs import Arm, Budget, JobSpec

Status: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind: TypeAlias = Literal["benchmark", "trace"]
ACTIVE: tuple[Status, ...] = ("queued", "running")


class Progress(BaseModel):
    """`trials_total` counts the trials planned so far, and grows while a comparison is undecided.

    `fraction` is the finished trials over the job's maximum trial count, so it never decreases, and
    it jumps to 1 when the job is decided early. `seconds_left` estimates the time for the planned
    trials, and `max_seconds_left` for that maximum; both are null until a trial has reported
    progress, and after the job has ended.
    """

    stage: str
    fraction: float
    trials_done: int
    trials_total: int
    seconds_left: float | None = None
    max_seconds_left: float | None = None
    arms: list[ArmProgress] = []


class JobSummary(BaseModel):
    """A job in a list, and the payload of each server-sent event.

    `headline` is the summary of the result, or of the comparisons that a failed or cancelled job
    has finished. `duration_seconds` is summed over resumes; `started_at` is the latest start.
    """

    id: str
    kind: Kind
    name: str
    status: Status
    progress: Progress
    headline: str | None
    error: str | None
    warnings: list[str] = []
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    duration_seconds: float | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ACTIVE


class Job(JobSummary):
    """`spec` is resolved: every default is filled in, and it can be submitted again.

    `submitted_spec` has only the fields that were given; it is null in jobs of schema 0001.
    `traceback` belongs to the exception that `error` reports, if a worker raised one.
    """

    spec: JobSpec
    submitted_spec: dict[str, Any] | None = None
    dashboard_url: str | None
    cost: CostPlan | None = None
    traceback: str | None = None


class JobPlan(CostPlan):
    """The cost of a spec, and the name, resolved spec and warnings that its job would have."""

    name: str
    spec: JobSpec
    warnings: list[str] = []


class Extension(Section):
    """The seeds, candidates or budget to add to a benchmark job that has ended."""

    seeds: Seeds | None = None
    """The new total count or list of seeds, including the job's existing seeds."""
    candidates: Annotated[list[Arm], Field(max_length=limits.CANDIDATES)] = []
    """Candidates to add to the job's existing ones."""
    budget: Budget | None = None
    """The new total budget. Reused runs count towards it."""


class JobPage(BaseModel):
    """Newest first. Pass `next` as `before` for the following page."""

    jobs: list[JobSummary]
    next: int | None


class Artifact(BaseModel):
    id: str
    size: int


class FieldError(BaseModel):
    field: str
    message: str


class Problem(BaseModel):
    """The body of every error response. `errors` lists the request's invalid fields."""

    detail: str
    errors: list[FieldError] = []
