"""The options and the result of a comparison of runs that were trained outside Kenian."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kenian_schemas.result_parts import Displayable
from kenian_schemas.results import PairedResult
from kenian_schemas.sections import Name


class CompareOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    baseline: Name | None = None
    """The arm that the others are compared with; by default the first."""
    lower_is_better: bool | None = None
    """By default true for a loss, an error or an unnamed metric; required for any other metric."""
    margin: Annotated[str, Field(max_length=40)] | float = 0.01
    """The difference that counts as equivalent, relative to the baseline's mean: 0.01 or 1%."""
    metric: Name | None = None
    """The value column of a long table. In a wide one, `acc` selects `adamw_acc` and `lion_acc`."""
    arms: Annotated[list[Name], Field(max_length=101)] = []  # sent in the query string
    """The arms to compare; by default all."""
    seed_column: Name | None = None
    arm_column: Name | None = None
    workload_column: Name | None = None
    unfinished: Literal["diverged", "skip", "keep"] | None = None
    """Whether an unfinished run loses its pair, removes its seed, or counts with its value."""
    decimal_comma: bool | None = None
    """Whether 3,160 means 3.16, if the table's other numbers leave that ambiguous."""


class TableOutline(BaseModel):
    """The valid option values for a table. A list is empty until the options before it are set."""

    columns: list[str]
    metrics: list[str]
    arms: list[str]
    chosen: list[str]
    """The arms that would be compared."""


class CompareResult(Displayable):
    """One comparison for each workload and candidate, with Holm's correction across them."""

    summary: str
    metric: str
    lower_is_better: bool
    margin: float
    comparisons: list[PairedResult]
    notes: list[str]
