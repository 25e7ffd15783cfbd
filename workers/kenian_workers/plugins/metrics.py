"""Evaluation metrics other than the loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kenian_schemas.catalog import Direction
from kenian_workers.errors import PluginError


@dataclass(frozen=True)
class Metric:
    """A metric that a job can name, in `Workload.metrics`.

    Args:
        values: `values(outputs, targets)` returns a value or a row for each example of a batch.
            Without targets, its second argument is the batch.
        better: "lower" or "higher".
        combine: Reduces the concatenated values of a whole split to one number.

    Raises:
        PluginError: If `better` is neither "lower" nor "higher".

    Examples:
        >>> mean_error = Metric(lambda outputs, targets: (outputs - targets).abs(), "lower")
        >>> mean_error.combine(mean_error.values(torch.ones(2), torch.zeros(2)))
        tensor(1.)
    """

    values: Callable[[Any, Any], Tensor]
    better: Direction
    combine: Callable[[Tensor], Tensor | float] = torch.mean

    def __post_init__(self) -> None:
        if self.better not in ("lower", "higher"):
            raise PluginError(f'A metric\'s `better` is "lower" or "higher", not {self.better!r}.')


def _compare_labels(outputs: Any, targets: Any) -> Tensor:
    """Return whether each label was predicted. Negative labels are ignored."""
    scores = outputs["logits"] if isinstance(outputs, Mapping) else outputs
    labels: Tensor = targets["labels"] if isinstance(targets, Mapping) else targets
    if labels.is_floating_point() and labels.shape == scores.shape:  # class probabilities
        labels = labels.argmax(-1)
    labels = labels.reshape(scores.shape[:-1])
    is_correct: Tensor = scores.argmax(-1) == labels
    return is_correct[labels >= 0]


ACCURACY = Metric(_compare_labels, "higher")
