"""The tasks that the scheduler sends to a worker, and their outcomes.

Settings in a task are complete: every default is filled in. Outcomes are stored as JSON, so a
number that is not finite is None.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from kenian_schemas.catalog import Choice, Direction, OptimizerEntry, Settings, SplitName
from kenian_schemas.trace_tasks import Tracing, TracingOutcome


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """Load a workload and report the properties that the planner needs."""

    kind: Literal["inspection"] = "inspection"
    workload: Choice
    optimizers: list[str]
    threads: int = 1


@dataclass(frozen=True, kw_only=True)
class Environment:
    device: str  # the model name of the CPU or GPU
    platform: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class InspectionOutcome:
    kind: Literal["inspection"] = "inspection"
    environment: Environment
    data_hash: str
    workload_code_hash: str  # Kenian's numerical code, and the plug-in that holds the workload
    optimizer_code_hashes: dict[str, str]
    optimizers: dict[str, OptimizerEntry]
    description: str = ""  # the first line of the workload's docstring
    parameter_count: int
    split_sizes: dict[SplitName, int]
    pack_width: int  # the maximum trials per pack; 1 if they cannot be packed
    packable: list[str] = field(default_factory=list)  # the optimizers that can train in a pack
    metrics: dict[str, Direction] = field(default_factory=lambda: {"loss": "lower"})
    own_loop: bool = False  # a user's training function, whose model and data are unknown
    # The ids of earlier tasks' input records that still match this worker's files.
    valid_input_records: list[str] = field(default_factory=list)
    splits_by_seed: bool = False  # whether `Trial.split` changes which rows are held out
    notes: list[str]  # on preprocessing: imputed values, dropped columns


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Time a training step of each optimizer, interleaved in one process.

    With `quick`, each optimizer runs one round of at most 10 steps after 4 untimed ones, which is
    accurate enough for a cost plan and not for an equal-cost comparison.
    """

    kind: Literal["calibration"] = "calibration"
    workload: Choice
    optimizers: list[Choice]
    packed: bool
    width: int
    quick: bool = False
    threads: int = 1
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class CalibrationOutcome:
    kind: Literal["calibration"] = "calibration"
    seconds_per_step: list[float]


@dataclass(frozen=True, kw_only=True)
class Trial:
    seed: int
    settings: Settings
    split: int | None = None  # the seed of the data's split; None is the workload's fixed one


@dataclass(frozen=True, kw_only=True)
class Training:
    """Train one trial, or several as a pack.

    A trial is evaluated by `metric`, at its final step or at its best validation. Its outcome
    depends neither on the other trials nor on `phase`, except that "tuning" allows early stopping.
    """

    kind: Literal["training"] = "training"
    workload: Choice
    optimizer: str
    trials: list[Trial]
    phase: Literal["tuning", "evaluation"]
    packed: bool
    metric: str = "loss"
    checkpoint: Literal["final", "best"] = "final"
    flatness: bool = False  # whether to measure the evaluated model's curvature
    track_curvature: bool = False  # whether to record sharpness at each evaluation
    save_weights: bool = False  # whether to keep the evaluated weights as safetensors
    threads: int = 1
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Parallel lists with one entry for each evaluation, the last at the final step.

    Earlier values of `validation_loss` may be those of a fixed subset of a large split.
    """

    steps: list[int]
    seconds: list[float]  # training time so far without evaluation; in a pack, one trial's share
    train_loss: list[float | None]
    validation_loss: list[float | None]
    diagnostics: dict[str, list[float | None]]  # from the optimizer, such as the slice norm
    # With `track_curvature`: `sharpness`, `preconditioned_sharpness` and `stability_threshold`.
    curvature: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    """Losses, accuracy and values are those at `judged_step`; a value is the task's metric.

    A trial that raised an exception, or was stopped early, counts as diverged.
    """

    diverged: bool
    error: str | None = None  # the exception, with the user's file and line
    traceback: str | None = None
    fallbacks: list[str] = field(default_factory=list)  # one sentence each, with its cause
    weights: str | None = None  # with `save_weights`: the artifact id, "sha256:<hex>"
    stopped: bool = False
    judged_step: int | None = None
    validation_value: float | None = None
    test_value: float | None = None
    validation_loss: float | None  # None if it diverged
    test_loss: float | None
    test_accuracy: float | None
    flatness: dict[str, float] = field(default_factory=dict)
    curve: Curve
    train_seconds: float
    gradient_evaluations: float  # in full batches; a probe counts by its cost in matrix products
    peak_memory_bytes: int | None  # None if the trial raised, or ran in a custom training loop
    initial_weights_hash: str
    batch_order_hash: str


@dataclass(frozen=True, kw_only=True)
class TrainingOutcome:
    kind: Literal["training"] = "training"
    trials: list[TrialOutcome]


Task: TypeAlias = Inspection | Calibration | Training | Tracing
Outcome: TypeAlias = InspectionOutcome | CalibrationOutcome | TrainingOutcome | TracingOutcome
