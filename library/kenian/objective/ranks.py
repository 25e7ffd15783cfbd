"""Weighted sums over batches, in one process or across data-parallel ranks."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed


class Ranks:
    """Collectives over a process `group`, or over this process alone if it is None."""

    def __init__(self, group: "distributed.ProcessGroup | None") -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Replace `values` by their sum over the ranks."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.group)
        return values

    def gather_or_raise[T](self, compute: Callable[[], T]) -> list[T]:
        """Gather `compute()` from every rank. A `ValueError` on one rank is raised on all."""
        try:
            outcome: T | ValueError = compute()
        except ValueError as error:
            self.gather(error)
            raise
        results = []
        for result in self.gather(outcome):
            if isinstance(result, ValueError):
                raise result
            results.append(result)
        return results


class WeightedSum:
    """Accumulates per-batch losses or derivatives into their values over all samples.

    `prototypes` gives the values' shapes, in the same order on all ranks. No method synchronizes
    with the device.
    """

    def __init__(self, prototypes: Sequence[Tensor]) -> None:
        self._prototypes = list(prototypes)
        sizes = [tensor.numel() for tensor in prototypes]
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in prototypes}, torch.float32)
        self._buffer = torch.zeros(sum(sizes) + 2, dtype=dtype, device=prototypes[0].device)
        *chunks, count, is_sum = self._buffer.split([*sizes, 1, 1])
        self._views = [
            chunk.view(tensor.shape) for chunk, tensor in zip(chunks, prototypes, strict=True)
        ]
        self._count, self._sum_flag = count[0], is_sum[0]

    @torch.no_grad()
    def add(self, values: Sequence[Tensor | None], count: Tensor, is_sum: bool) -> None:
        """Add one batch, with its `Evaluation.count` and `is_sum`. None means zeros."""
        count = count.to(self._buffer)
        has_targets = count > 0  # a mean over no targets is NaN, and 0 · NaN is NaN
        weight = has_targets.to(count) if is_sum else count
        for view, value in zip(self._views, values, strict=True):
            if value is not None:
                view.addcmul_(torch.where(has_targets, value.to_dense().to(view), 0), weight)
        self._count += count
        if is_sum:
            self._sum_flag += has_targets

    def finish(self, ranks: Ranks | None = None) -> tuple[list[Tensor], Tensor]:
        """Return the combined values and their count, after one all-reduce; 0 without targets.

        The values are in float32 at least. Call it once, and on every rank.
        """
        if ranks is not None:
            ranks.sum_over_ranks(self._buffer)
        is_mean = (self._sum_flag == 0) & (self._count > 0)
        self._buffer[:-2].div_(torch.where(is_mean, self._count, 1))
        pairs = zip(self._views, self._prototypes, strict=True)
        return [view.to(prototype.device) for view, prototype in pairs], self._count
