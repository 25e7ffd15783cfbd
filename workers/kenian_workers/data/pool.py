"""Examples that are stored once, and split and scaled separately for each seed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kenian_workers.data.scaling import Scaler
from kenian_workers.data.splits import Rows, Splits
from kenian_workers.plugins.workload import Selection, Split

MAX_COPIED_VALUES = 1 << 20
"""A split up to this size is scaled once. A larger one is scaled a batch at a time."""

MAX_FITTED_VALUES = 1 << 23
MIN_FITTED_ROWS = 1000


@dataclass(frozen=True)
class ExamplePool:
    """Stored examples. `get_split_rows(seed)` returns each split's rows; seed 0 is the default.

    `fit(train_inputs)` returns the transform from stored inputs to model inputs. If `classes` is
    None, the targets are continuous, and are scaled too.
    """

    stored: Split
    get_split_rows: Callable[[int], Rows]
    classes: int | None
    fit: Callable[[Tensor], Callable[[Tensor], Tensor]] = Scaler.fit
    splits_by_seed: bool = True

    def create_splits(self, seed: int = 0) -> Splits:
        """Return the splits of `seed`, with scaling fitted on (a sample of) its training rows."""
        rows = [torch.from_numpy(indices) for indices in self.get_split_rows(seed)]
        max_rows = max(MIN_FITTED_ROWS, MAX_FITTED_VALUES // self.stored.inputs[0].numel())
        sample = self.stored.take(rows[0][:max_rows] if seed else rows[0])
        encode = self.fit(sample.inputs)
        scale = None if self.classes else Scaler.fit(self.stored.targets[rows[0]])

        def convert_split(inputs: Tensor, targets: Tensor) -> Split:
            return Split(encode(inputs), scale(targets) if scale else targets)

        max_copied_rows = MAX_COPIED_VALUES // max(1, encode(sample.inputs[:1]).numel())
        splits = (Selection(self.stored, indices, convert_split) for indices in rows)
        return Splits(*(x.take(slice(None)) if x.size <= max_copied_rows else x for x in splits))

    def with_inputs(self, inputs: Tensor) -> "ExamplePool":
        return replace(self, stored=self.stored._replace(inputs=inputs))


def hold_out_validation(
    train: Split, test: Split, classes: int, fraction: float, train_size: int | None = None
) -> ExamplePool:
    """Return a pool that keeps the official `test` split, and takes validation from `train`.

    With seed 0, validation is the last `fraction` of `train`, and training its first `train_size`.
    """
    size = train.size
    train_end, test_rows = size - max(1, round(fraction * size)), np.arange(size, size + test.size)

    def get_split_rows(seed: int) -> Rows:
        order = np.random.RandomState(seed).permutation(size) if seed else np.arange(size)
        return Rows(order[:train_end][:train_size], order[train_end:], test_rows)

    return ExamplePool(
        Split(*map(torch.cat, zip(train, test, strict=True))), get_split_rows, classes
    )
