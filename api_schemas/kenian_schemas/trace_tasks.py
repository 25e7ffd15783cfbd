"""The task of a trace job, and its outcome."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from kenian_schemas.catalog import Choice, SplitName

Operator: TypeAlias = Literal["hessian", "ggn", "fisher", "empirical_fisher"]
Method: TypeAlias = Literal[
    "auto", "hutchinson", "coloring", "hutch++", "xtrace", "structured", "exact"
]
Graph: TypeAlias = Literal["chain", "grid", "architecture", "pilot"]


@dataclass(frozen=True, kw_only=True)
class Estimator:
    method: Method
    graph: Graph = "chain"  # the graph and the distance matter only to coloring
    distance: int = 1


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """Train a model for the workload's steps (perhaps none), and estimate a trace.

    With `checkpoints` it also measures at step 0 and at even intervals, that many times in all.
    Each estimator in `compare` runs on `compare_seeds` shared seeds, at equal products and time.
    """

    kind: Literal["tracing"] = "tracing"
    workload: Choice
    optimizer: Choice
    weights: str | None  # a safetensors artifact to start from
    seed: int
    operator: Operator
    estimator: Estimator
    budget: int | None
    rtol: float | None
    split: SplitName
    samples: int
    checkpoints: int
    compare: list[Estimator]
    compare_seeds: int
    eigenvalues: int = 0
    density: bool = False
    diagonal: bool = False
    parameters: list[str] = field(default_factory=list)
    memory_bytes: int | None = None
    threads: int = 1
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class TracePoint:
    """An intermediate estimate. `at` is a training step, or the number of products so far."""

    at: float
    value: float
    interval: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Eigenvalues:
    """The largest eigenvalues, descending. Each is within its residual of an exact eigenvalue."""

    values: list[float]
    residuals: list[float]
    converged: bool
    products: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Density:
    """The eigenvalues' density at the points of `grid`, with a 95% band for probe noise.

    It is smoothed by a Gaussian with standard deviation `width`.
    """

    grid: list[float]
    values: list[float]
    low: list[float]
    high: list[float]
    width: float
    smallest: float  # this and `largest` are the extreme eigenvalues that the probes found
    largest: float
    products: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class DiagonalPart:
    """Statistics of diagonal entries. `stderr` is the RMS of their standard errors."""

    size: int
    mean: float
    percentiles: tuple[float, float, float, float, float]  # at 0, 5, 50, 95 and 100
    stderr: float


@dataclass(frozen=True, kw_only=True)
class Diagonal:
    whole: DiagonalPart
    per_parameter: dict[str, DiagonalPart]
    exact: bool
    products: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The measurements other than the trace, after `step` training steps."""

    step: int
    eigenvalues: Eigenvalues | None = None
    density: Density | None = None
    diagonal: Diagonal | None = None


@dataclass(frozen=True, kw_only=True)
class EstimatorRuns:
    """One estimator's runs by seed. The lists are empty if it does not support the model."""

    estimator: Estimator
    basis: Literal["products", "time"]
    values: list[float]
    products: list[float]
    seconds: list[float]
    refusal: str | None = None


@dataclass(frozen=True, kw_only=True)
class TracingOutcome:
    kind: Literal["tracing"] = "tracing"
    value: float
    stderr: float  # probe noise only
    interval: tuple[float, float]
    sampling_stderr: float | None  # from the choice of samples, where it can be estimated
    per_parameter: dict[str, float]
    per_layer: dict[str, float]
    method: Method  # with `auto` resolved
    notes: list[str]  # why `auto` chose it, and what the estimate assumes
    products: float
    seconds: float
    samples: int
    loss: float
    convergence: list[TracePoint]
    along_training: list[TracePoint]
    compared: list[EstimatorRuns]
    peak_memory_bytes: int  # of the worker process
    eigenvalues: Eigenvalues | None = None
    density: Density | None = None
    diagonal: Diagonal | None = None
    snapshots: list[Snapshot] = field(default_factory=list)  # one for each checkpoint
