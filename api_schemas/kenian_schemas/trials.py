"""One trial of a job, as `GET /v1/jobs/{id}/trials` returns it."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

from kenian_schemas.catalog import Settings
from kenian_schemas.tasks import Curve, TrialOutcome

TrialStatus: TypeAlias = Literal[
    "queued", "running", "succeeded", "diverged", "stopped", "failed", "cancelled"
]


class TrialRecord(BaseModel):
    """A training run, or a trace job's measurement.

    The loading or timing of a workload has a record only if it printed or raised; its `kind` is
    then `inspection` or `calibration`. `stopped` means early stopping during tuning.

    A trial did not run if it is `cached` (another job ran it) or has `duplicate_of` (the id of an
    equal trial of this job). `output` is the stdout and stderr of its task, which the trials of a
    pack share. `curve` grows while the trial runs. With `details=false`, `outcome`, `curve`,
    `output` and `traceback` are omitted.
    """

    id: int
    kind: Literal["training", "tracing", "inspection", "calibration"]
    workload: str
    arm: str | None
    optimizer: str | None = None
    stage: str
    seed: int | None = None
    settings: Settings = {}
    steps: int | None = None
    status: TrialStatus
    progress: float = 0
    cached: bool = False
    duplicate_of: int | None = None
    validation_value: float | None = None
    test_value: float | None = None
    outcome: TrialOutcome | None = None
    curve: Curve | None = None
    output: str = ""
    error: str | None = None
    traceback: str | None = None


class TrialPage(BaseModel):
    """Oldest first. Pass `next` as `after` for the following page. `total` counts all pages."""

    trials: list[TrialRecord]
    next: int | None
    total: int
