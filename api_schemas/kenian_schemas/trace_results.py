"""The result of a trace job."""

from typing import Literal

from pydantic import BaseModel

from kenian_schemas.result_parts import Displayable, Provenance, Verdict
from kenian_schemas.trace_specs import TraceSpec
from kenian_schemas.trace_tasks import (
    Density,
    Diagonal,
    Eigenvalues,
    EstimatorRuns,
    Method,
    Operator,
    Snapshot,
    TracePoint,
)


class MethodResult(BaseModel):
    """A method's statistics over seeds, and its ratios to the first that ran with that `basis`.

    Every method is unbiased, so its variance is its mean squared error. Efficiency is 1 / (variance
    × seconds). `verdict` pairs its squared errors with the first method's by seed.
    """

    label: str
    runs: EstimatorRuns
    mean: float | None = None
    variance: float | None = None
    variance_ratio: float | None = None
    efficiency_ratio: float | None = None
    adjusted_p_value: float | None = None
    verdict: Verdict | None = None


class TraceResult(Displayable):
    """`stderr` and `interval` cover probe noise only; `sampling_stderr` covers data sampling."""

    kind: Literal["trace"] = "trace"
    summary: str
    operator: Operator
    method: Method
    value: float
    stderr: float
    interval: tuple[float, float]
    sampling_stderr: float | None
    per_parameter: dict[str, float]
    per_layer: dict[str, float]
    notes: list[str]
    products: float
    seconds: float
    samples: int
    loss: float
    peak_memory_bytes: int
    convergence: list[TracePoint]
    along_training: list[TracePoint]
    eigenvalues: Eigenvalues | None = None
    density: Density | None = None
    diagonal: Diagonal | None = None
    snapshots: list[Snapshot] = []
    """The requested eigenvalues, density and diagonal at each of the spec's checkpoints."""
    methods: list[MethodResult]
    spec: TraceSpec
    provenance: Provenance
