"""Job specs. Their structure is validated here, and names and settings against the catalog."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    model_validator,
)

from kenian_schemas import limits
from kenian_schemas.sections import (
    JobOptions,
    Name,
    Section,
    Seed,
    Seeds,
    Value,
    WorkloadSpec,
    get_shape_tag,
)
from kenian_schemas.trace_specs import TraceSpec


class Range(Section):
    """An interval to search, on a linear scale or, with `log`, a logarithmic one."""

    low: float
    high: float
    log: bool = False
    bounded: bool = True
    """If false, this is only the initial range, which the search may extend."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be less than high ({self.high:g})")
        if not self.bounded and self.low < 0:
            raise ValueError(f"low must be at least 0 if bounded is false, not {self.low:g}")
        if not math.isfinite(self.high - self.low):
            raise ValueError(f"high ({self.high:g}) minus low ({self.low:g}) overflows a float")
        if self.log and self.low <= 0:
            raise ValueError(f"low must be above 0 if log is true, not {self.low:g}")
        return self


Axis: TypeAlias = Annotated[
    Annotated[list[Value], Field(min_length=1, max_length=limits.TUNING_TRIALS), Tag("<list>")]
    | Annotated[Range, Tag("<other>")],
    Discriminator(get_shape_tag),
]


class ArmSettings(Section):
    params: dict[str, Value] = {}
    """Settings that are fixed."""
    search: dict[str, Axis] = {}
    """Settings that are tuned, each over a list or a range. A list for `lr` only sets the
    initial range. Unless `lr` is fixed, the weight decay, both betas and the optimizer's declared
    axes are added."""
    steps: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    """Steps for this arm, in place of the workload's."""


class Arm(ArmSettings):
    """An optimizer with its settings. A string is short for `{"optimizer": ...}`."""

    optimizer: Name = "adamw"
    label: Name | None = None
    """The name shown in results; by default `optimizer`."""
    by_workload: dict[str, ArmSettings] = {}
    """Settings for one workload of a suite, by its label. They override the arm's own."""
    against: Name | None = None
    """The label of the reference arm, for example in an ablation; by default the baseline."""
    sweep: dict[
        str, Annotated[list[Value], Field(min_length=1, max_length=limits.SWEEP_VALUES)]
    ] = {}
    """Values to try for one setting at a time, with the others at their tuned values. Sweeps do
    not affect verdicts."""

    @model_validator(mode="before")
    @classmethod
    def _expand_optimizer(cls, data: Any) -> Any:
        return {"optimizer": data} if isinstance(data, str) else data

    @property
    def title(self) -> str:
        return self.label or self.optimizer

    def select_workload(self, workload: str) -> ArmSettings:
        """Return the arm's settings on one workload."""
        if (overrides := self.by_workload.get(workload)) is None:
            return self
        return ArmSettings(
            params={k: v for k, v in self.params.items() if k not in overrides.search}
            | overrides.params,
            search={k: v for k, v in self.search.items() if k not in overrides.params}
            | overrides.search,
            steps=overrides.steps or self.steps,
        )


class Tuning(Section):
    shared: bool | None = None
    """True: one search for each arm, with a tuning allowance. False: a search for each seed. Null:
    a shared search, then a search for each seed for the comparisons that remain undecided."""
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    """The number of seeds for each trial of the shared search. They are never verdict seeds."""
    trials: Annotated[int, Field(ge=1, le=limits.TUNING_TRIALS)] | None = None
    """The number of trials in an arm's search; by default 24."""
    widenings: Annotated[int, Field(ge=0, le=8)] = 3
    """The maximum number of rounds added to a search whose best trial is at the edge of its range.
    0 keeps the search within its initial range."""


class Budget(Section):
    """An upper bound on a job's cost. Runs that come from the cache count too, so that a result
    does not depend on what ran before it."""

    runs: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """Full-length training runs."""
    worker_hours: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Hours summed over the workers, converted to runs by a short timing."""

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if self.runs is None and self.worker_hours is None:
            raise ValueError("give 'runs' or 'worker_hours'")
        return self


class BenchmarkSpec(JobOptions):
    """Tune every arm on validation data, then compare their test values seed by seed."""

    kind: Literal["benchmark"]
    workload: WorkloadSpec | None = None
    workloads: (
        Annotated[list[WorkloadSpec], Field(min_length=1, max_length=limits.WORKLOADS)] | None
    ) = None
    seeds: Seeds | None = None
    """A count or a list of seeds. Null: the minimum that can decide the job's comparisons, and then
    more while any is undecided."""
    first_seed: Seed = 0
    """The seed from which `seeds` counts, unless it is a list. Change it to replicate a job."""
    budget: Budget | None = None
    baseline: Arm = Arm()
    candidates: Annotated[list[Arm], Field(min_length=1, max_length=limits.CANDIDATES)] = [
        Arm(optimizer="kenian")
    ]
    tuning: Tuning = Tuning()
    metric: Name = "loss"
    """The metric for tuning and verdicts: `loss`, `accuracy`, or one that the workload defines."""
    checkpoint: Literal["final", "best"] = "final"
    """With `best`, a run's test value is taken at the step of its best validation value."""
    speedup: bool = False
    """Whether to measure the multiple of its steps that the baseline needs to match a candidate."""
    flatness: bool = False
    """Whether to compare the Hessian's trace and top eigenvalue at the end of each seed's run."""
    save_weights: bool = False
    """Whether to keep each verdict run's evaluated weights, as safetensors."""
    track_curvature: bool = False
    """Whether to record sharpness at each evaluation of the verdict runs."""
    equal: Literal["steps", "cost"] = "steps"
    """With `cost`, cheaper arms get more steps, so that all train for the same time."""
    margin: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The fraction of the baseline's value within which arms count as equivalent."""
    packs: bool = True
    """Whether trials may train together as one batched model."""

    @model_validator(mode="after")
    def _check_workloads(self) -> Self:
        if (self.workload is None) == (self.workloads is None):
            raise ValueError("give either 'workload' or a list of 'workloads'")
        return self

    @property
    def suite(self) -> list[WorkloadSpec]:
        return [self.workload] if self.workload else self.workloads or []

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *self.candidates]

    @property
    def comparison_count(self) -> int:
        return len(self.suite) * len(self.candidates)

    @property
    def reference_indices(self) -> list[int]:
        """For each candidate of a resolved spec, the index in `arms` of its reference arm."""
        labels = [arm.title for arm in self.arms]
        return [labels.index(arm.against) if arm.against else 0 for arm in self.candidates]


JobSpec: TypeAlias = Annotated[BenchmarkSpec | TraceSpec, Field(discriminator="kind")]
JOB_SPEC: TypeAdapter[JobSpec] = TypeAdapter(JobSpec)
