"""Infer whether an upload's targets are classes or continuous values."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian_workers.errors import InputError

MAX_CLASSES = 10_000
MAX_INFERRED_CLASSES = 20

Task = Literal["auto", "classification", "regression"]


class Targets(NamedTuple):
    """Class indices with `classes`, or one column per continuous target with `classes=None`."""

    values: NDArray[Any]
    classes: int | None

    @property
    def strata(self) -> NDArray[Any] | None:
        return self.values if self.classes else None

    def to_tensor(self) -> Tensor:
        return torch.tensor(self.values, dtype=torch.int64 if self.classes else torch.float64)


def infer_numeric_targets(values: NDArray[Any], task: Task, name: str, notes: list[str]) -> Targets:
    """Infer the task from `values`; raise `InputError` if integer targets are ambiguous."""
    distinct = np.unique(values)
    if task == "auto":
        is_integral = bool((distinct == distinct.round()).all())
        is_consecutive = (
            is_integral and distinct[0] in (0, 1) and bool((np.diff(distinct) == 1).all())
        )
        has_few_values = len(distinct) <= MAX_INFERRED_CLASSES
        if is_integral and len(distinct) > 2 and is_consecutive != has_few_values:
            raise InputError(
                f"The target {name} has {len(distinct):,} whole numbers from {distinct[0]:g} to "
                f"{distinct[-1]:g}, which could be classes or quantities. Set `task` to "
                '"classification" or "regression".'
            )
        task = "classification" if is_integral and has_few_values else "regression"
    if task == "classification" or len(distinct) < 2:
        names = [f"{value:.15g}" for value in distinct[: MAX_CLASSES + 1]]
        return make_class_targets(np.searchsorted(distinct, values), names, name, notes)
    return make_regression_targets(values[:, None], name, notes)


def make_regression_targets(values: NDArray[Any], name: str, notes: list[str]) -> Targets:
    notes.append(f"Regression on {name}: the loss is the squared error over the training variance.")
    return Targets(values, None)


def make_class_targets(
    codes: NDArray[Any], names: Sequence[str], name: str, notes: list[str]
) -> Targets:
    if len(names) < 2:
        raise InputError(f"The target {name} has one value only, so there is nothing to learn.")
    if len(names) > min(MAX_CLASSES, max(MAX_INFERRED_CLASSES, len(codes) // 2)):
        raise InputError(
            f"The target {name} has too many distinct values to be classes: the limits are half "
            f"the examples and {MAX_CLASSES:,}. Check that it is not an id or a measurement."
        )
    preview = ", ".join(class_name[:30] for class_name in names[:10])
    preview += ", …" if len(names) > 10 else ""
    notes.append(f"Classification of {name} into {len(names):,} classes: {preview}.")
    return Targets(codes, len(names))
