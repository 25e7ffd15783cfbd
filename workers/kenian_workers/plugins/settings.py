"""Annotations by which a builder's signature describes its settings to the catalog."""

from dataclasses import dataclass
from pathlib import Path
from typing import NewType

Artifact = NewType("Artifact", Path)
"""An upload. The spec gives its id, and the builder receives the path of a local copy."""

HubModel = NewType("HubModel", str)
"""The name of a Hugging Face model. The service accepts only those that its operator allows."""

SplitSeed = NewType("SplitSeed", int)
"""Not a setting: the builder receives the seed for splitting its data, from 0 to 2³¹."""


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The range of a numeric setting. `at_least` and `at_most` are inclusive.

    Examples:
        >>> from typing import Annotated
        >>> def build_optimizer(model, lr: Annotated[float, Bounds(above=0)] = 1e-3): ...
    """

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
