"""The models that benchmark, comparison and trace results share."""

from collections.abc import Callable
from typing import ClassVar, Literal, TypeAlias

from pydantic import BaseModel

from kenian_schemas.catalog import SplitName
from kenian_schemas.tasks import Environment

Verdict: TypeAlias = Literal["better", "worse", "equivalent", "inconclusive"]


class Displayable(BaseModel):
    """A result that a notebook renders as a page. The client sets `show`, because `display` imports
    the results and cannot be imported by them."""

    show: ClassVar[Callable[[object], dict[str, str]] | None] = None

    def _repr_mimebundle_(self, **_: object) -> dict[str, str] | None:
        return Displayable.show(self) if Displayable.show else None


class WorkloadRecord(BaseModel):
    """The environment, data, code and model size with which a workload ran."""

    workload: str
    description: str = ""
    environment: Environment
    data_hash: str
    workload_code_hash: str
    optimizer_code_hashes: dict[str, str]
    parameter_count: int
    split_sizes: dict[SplitName, int]


class Provenance(BaseModel):
    workloads: list[WorkloadRecord]
    trials: int
    cached_trials: int
    runs: float | None = None  # a benchmark's trials in full-length runs, as `CostPlan` counts them
