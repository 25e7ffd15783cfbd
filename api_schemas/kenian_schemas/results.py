"""The result of a benchmark job."""

from importlib import import_module
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field, TypeAdapter

from kenian_schemas.catalog import Settings, Value
from kenian_schemas.result_parts import Displayable, Provenance, Verdict
from kenian_schemas.specs import BenchmarkSpec
from kenian_schemas.tasks import TrialOutcome
from kenian_schemas.trace_results import TraceResult


class PairedResult(Displayable):
    """Two arms on the same seeds. Differences are candidate - baseline; a diverged run is null."""

    workload: str | None
    baseline: str
    candidate: str
    summary: str
    verdict: Verdict
    notes: list[str]
    seeds: list[int] | list[str]
    baseline_values: list[float | None]
    candidate_values: list[float | None]
    baseline_mean: float | None
    candidate_mean: float | None
    mean_difference: float | None
    relative_difference: float | None
    interval: tuple[float, float] | None
    test: Literal["sign-flip", "sign"]
    p_value: float
    adjusted_p_value: float
    wins: int
    losses: int
    ties: int
    detectable_effect: float | None
    seeds_needed: int | None


class Costs(BaseModel):
    """One arm's medians over the seeds. A run that never reaches the target counts as infinite,
    so a median to the target is null unless most runs reach it."""

    steps: int
    train_seconds: float
    gradient_evaluations: float
    peak_memory_bytes: int | None
    best_validation_loss: float | None
    final_validation_loss: float | None
    reached_target: int
    steps_to_target: float | None
    seconds_to_target: float | None


class Length(BaseModel):
    """The baseline's values when it is tuned and fully trained for `steps` steps."""

    steps: int
    values: list[float | None]
    mean: float | None


OpenInterval: TypeAlias = tuple[float | None, float | None]
Protocol: TypeAlias = Literal["shared", "independent"]


class TuningAllowance(BaseModel):
    """The gain from further tuning that each arm is credited with, in the metric's units."""

    baseline: float
    candidate: float


class Comparison(PairedResult):
    """Values are those of `metric`. `baseline_arm` and `candidate_arm` are indices into `arms`.

    `p_value` and `interval` account for the tuning allowance, for every interim test and for the
    job's other comparisons. So the verdict is `better` or `worse` exactly if `p_value` is under
    0.05, and exactly if `interval` excludes 0. `interval` is null if the seeds are too few for one.

    `speedup` is the multiple of its steps that the baseline needs to match the candidate, and
    `time_speedup` is that training time divided by the candidate's. An estimate, or a bound of its
    95% interval, that lies outside the tried step counts is null.
    """

    workload: str
    metric: str = "test loss"
    lower_is_better: bool = True
    seeds: list[int]
    baseline_accuracy: list[float | None] | None
    candidate_accuracy: list[float | None] | None
    target_loss: float | None
    baseline_costs: Costs
    candidate_costs: Costs
    times_compare: bool = True  # whether the arms' times are comparable; if not, a note says why
    baseline_arm: int
    candidate_arm: int
    protocol: Protocol | None = None  # null in results of earlier versions
    unadjusted_p_value: float | None = None  # includes the allowance, but no other correction
    tuning_allowance: TuningAllowance | None = None  # null if neither arm is tuned
    tuning_summary: str | None = None
    under_tuned: list[str] = []  # arm labels; `notes` says why
    speedup: float | None = None
    speedup_interval: OpenInterval | None = None
    time_speedup: float | None = None
    time_speedup_interval: OpenInterval | None = None
    speedup_summary: str | None = None
    baseline_lengths: list[Length] = []
    flatness: dict[str, PairedResult] = {}  # by `trace` and `top_eigenvalue`; better is flatter


class SuiteSummary(BaseModel):
    """A candidate's mean relative difference and geometric mean speed-up over the workloads."""

    candidate: str
    summary: str
    relative_difference: float
    interval: tuple[float, float] | None
    speedup: float | None
    speedup_interval: OpenInterval | None


class TuningPoint(BaseModel):
    """The settings that a search tried in one trial. Values are null if it diverged or raised.

    In a shared search `seed` is null, and values are means over the tuning seeds. A `neighbor` ran
    on a verdict seed, one step from that seed's settings. `widening` is the added round, or 0.
    """

    seed: int | None = None
    settings: Settings
    validation_loss: float | None
    validation_value: float | None = None
    test_value: float | None = None
    error: str | None = None
    widening: int
    role: Literal["search", "neighbor"] = "search"


class Run(BaseModel):
    seed: int
    tuned: Settings = {}
    cached: bool
    outcome: TrialOutcome


class SweepPoint(BaseModel):
    """The test values at one value of a setting, with their mean and its 95% t interval."""

    value: Value
    test_values: list[float | None]
    mean: float | None
    interval: tuple[float, float] | None


class Sweep(BaseModel):
    """One setting varied, with each seed's other settings at their tuned values."""

    setting: str
    seeds: list[int]
    tuned: list[Settings] = []  # for each seed
    points: list[SweepPoint]


class ArmResult(BaseModel):
    """One arm on one workload. An arm is listed once for each protocol and execution path (packed
    or not) that a comparison uses, and may have more runs than a comparison has seeds.

    Each run has its own tuned settings; `tuned` and `settings` are the most typical run's.
    `value_by_trials[i]` is the mean test value of the best of the first i + 1 trials by validation.
    """

    workload: str
    label: str
    optimizer: str
    packed: bool
    steps: int
    settings: Settings
    tuned: Settings
    tuning: list[TuningPoint]
    value_by_trials: list[float | None] = []
    runs: list[Run]
    protocol: Protocol | None = None
    sweeps: list[Sweep] = []  # only in the first entry of an arm


class RankedArm(BaseModel):
    """A cell of the main table. `mean` is null if a run diverged."""

    label: str
    arm: int  # an index into `all_arms`
    mean: float | None
    standard_error: float | None
    best: bool
    tied_with_best: bool  # not the best, and not significantly worse than it
    under_tuned: bool


class Ranking(BaseModel):
    """All arms of one workload in the spec's order, under one protocol and on the same seeds."""

    workload: str
    protocol: Protocol
    seeds: list[int]
    arms: list[RankedArm]


class Trend(BaseModel):
    """The one setting in which a suite's workloads differ, apart from `steps`.

    The lists are parallel, and sorted by `values` if those are numbers. `samples` is steps times
    batch size, or null if the workload has no batch size.
    """

    setting: str
    workloads: list[str]
    values: list[Value]
    samples: list[int | None]
    equal_samples: bool


class BenchmarkResult(Displayable):
    """`auxiliary_arms` holds the runs that no verdict uses: a shared search that per-seed
    searches superseded, and the baseline at the other step counts of a speed-up."""

    kind: Literal["benchmark"] = "benchmark"
    summary: str
    comparisons: list[Comparison]
    suite: list[SuiteSummary] = []
    notes: list[str]
    arms: list[ArmResult]
    spec: BenchmarkSpec
    provenance: Provenance
    auxiliary_arms: list[ArmResult] = []
    rankings: list[Ranking] = []
    trend: Trend | None = None

    @property
    def all_arms(self) -> list[ArmResult]:
        return [*self.arms, *self.auxiliary_arms]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one row for each trial, all with the same keys.

        Returns:
            Rows with the workload, arm, protocol, `role` (`search`, `neighbor`, `verdict`,
            `auxiliary` or `sweep`), seed, steps, values and error, and a `settings.NAME` column
            for each optimizer setting. Unrecorded values are None.
        """
        rows = [row for arm in self.arms for row in _list_rows(arm, "verdict")]
        rows += [row for arm in self.auxiliary_arms for row in _list_rows(arm, "auxiliary")]
        columns = dict.fromkeys([*_ROW_COLUMNS, *(name for row in rows for name in row)])
        return [columns | row for row in rows]

    def to_dataframe(self) -> Any:
        """Return `to_rows()` as a `pandas.DataFrame`.

        Raises:
            ModuleNotFoundError: If pandas is not installed.
        """
        return import_module("pandas").DataFrame(self.to_rows())


_ARM_COLUMNS = ("workload", "optimizer", "protocol", "steps")
_POINT_COLUMNS = ("validation_loss", "validation_value", "test_value", "error")
_RUN_COLUMNS = (*_POINT_COLUMNS, "test_loss", "test_accuracy", "train_seconds")
_ROW_COLUMNS = ("workload", "arm", *_ARM_COLUMNS, "role", "seed", "diverged", *_RUN_COLUMNS)


def _list_rows(arm: ArmResult, run_role: str) -> list[dict[str, Any]]:
    def build_row(role: str, seed: int | None, tuned: Settings, **values: Any) -> dict[str, Any]:
        return (
            {name: getattr(arm, name) for name in _ARM_COLUMNS}
            | {"arm": arm.label, "role": role, "seed": seed, **values}
            | {f"settings.{name}": value for name, value in (arm.settings | tuned).items()}
        )

    tuned_by_seed: dict[int | None, Settings] = {run.seed: run.tuned for run in arm.runs}
    rows = [
        build_row(
            point.role,
            point.seed,
            point.settings,
            diverged=point.validation_loss is None,
            **{name: getattr(point, name) for name in _POINT_COLUMNS},
        )
        for point in arm.tuning
        if point.settings != tuned_by_seed.get(point.seed)  # the chosen trial is listed as a run
    ]
    rows += [
        build_row(
            run_role,
            run.seed,
            run.tuned,
            diverged=run.outcome.diverged,
            **{name: getattr(run.outcome, name) for name in _RUN_COLUMNS},
        )
        for run in arm.runs
    ]
    rows += [
        build_row(
            "sweep",
            seed,
            tuned | {sweep.setting: point.value},
            diverged=test_value is None,
            test_value=test_value,
        )
        for sweep in arm.sweeps
        for point in sweep.points
        for seed, tuned, test_value in zip(
            sweep.seeds, sweep.tuned, point.test_values, strict=False
        )
    ]
    return rows


Result: TypeAlias = Annotated[BenchmarkResult | TraceResult, Field(discriminator="kind")]
RESULT: TypeAdapter[Result] = TypeAdapter(Result)
