"""The spec of a trace job."""

from typing import Annotated, Literal

from pydantic import Field

from kenian_schemas import limits
from kenian_schemas.catalog import ARTIFACT_ID, SplitName
from kenian_schemas.sections import (
    JobOptions,
    Name,
    Section,
    Seed,
    Value,
    WorkloadSpec,
)
from kenian_schemas.trace_tasks import Graph, Method, Operator


class EstimatorSpec(Section):
    method: Method = "auto"
    graph: Graph = "chain"
    """The interaction graph that coloring uses."""
    distance: Annotated[int, Field(ge=0, le=64)] = 1
    """Vertices within this distance get different colors."""


class TrainingSpec(Section):
    optimizer: Name = "adamw"
    params: dict[str, Value] = {}


class TraceSpec(JobOptions, EstimatorSpec):
    """Train a model for the workload's steps, then estimate the trace of its curvature."""

    kind: Literal["trace"]
    workload: WorkloadSpec
    operator: Operator = "hessian"
    budget: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The cost in Hessian-vector products; 32 unless `rtol` is given."""
    rtol: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The relative error at which the estimator stops."""
    eigenvalues: Annotated[int, Field(ge=0, le=100)] = 0
    """The number of largest eigenvalues to compute."""
    density: bool = False
    """Whether to estimate the spectral density."""
    diagonal: bool = False
    """Whether to estimate the diagonal by parameter, with the same `budget`, or 32 with `rtol`."""
    parameters: Annotated[list[Annotated[str, Field(max_length=512)]], Field(max_length=1024)] = []
    """The names of the parameters or modules to restrict the matrix to; all if empty."""
    memory_gb: Annotated[float, Field(ge=0.01, le=4096)] | None = None
    """The memory for graphs and vectors, without the model; by default 3 GiB or 1/3 of a GPU."""
    seed: Seed = 0
    split: SplitName = "train"
    samples: Annotated[int, Field(ge=1, le=10_000_000)] = 256
    """The number of examples of `split` over which the loss is computed."""
    training: TrainingSpec = TrainingSpec()
    weights: Annotated[str, Field(pattern=ARTIFACT_ID)] | None = None
    """An uploaded safetensors file. It is trained further only if the workload gives `steps`."""
    checkpoints: Annotated[int, Field(ge=0, le=200)] = 0
    """The number of evenly spaced steps, first and last included, at which to measure too."""
    compare: Annotated[list[EstimatorSpec], Field(max_length=16)] = []
    """Methods to run side by side, at equal products and at equal time."""
    compare_seeds: Annotated[int, Field(ge=2, le=limits.SEEDS)] = 16

    @property
    def suite(self) -> list[WorkloadSpec]:
        return [self.workload]
