"""A job's cost before it runs, and its state while it runs."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel

Stage: TypeAlias = Literal[
    "loading",  # inspecting the workloads
    "timing",  # timing a training step of each arm
    "checking",  # a two-step run of each candidate, and the repeatability of a training function
    "tuning",  # the shared search, or the per-seed searches of `tuning.shared: false`
    "evaluating",  # the verdict seeds
    "retuning",  # per-seed searches for the comparisons that the shared search left undecided
    "speedup",  # the baseline at other step counts
    "sweeping",  # the values of an arm's `sweep`
    "tracing",
    "done",
]


class CostPlan(BaseModel):
    """The lower and upper bound of a job's cost, before any reuse from the cache.

    A run is one training at its arm's full step count, so a speed-up run with twice the steps
    counts as two. Worker hours are estimates, and null until the workloads have been timed.
    """

    min_runs: int
    max_runs: int
    min_worker_hours: float | None = None
    max_worker_hours: float | None = None
    summary: str


class ArmProgress(BaseModel):
    """An arm's finished runs, and the best validation value of the job's metric among them."""

    workload: str
    label: str
    runs: int
    best_value: float | None


@dataclass(frozen=True)
class TaskLabel:
    """A task's workload, arm and stage. `arm` is None if the task is shared by all arms."""

    workload: str
    arm: str | None
    stage: Stage
