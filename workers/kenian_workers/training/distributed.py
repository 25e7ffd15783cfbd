"""Accumulate gradients over micro-batches and ranks.

After each step all ranks hold the same model and optimizer, bit for bit, so they take the same
decisions without communication, and rank 0's checkpoint serves all.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, distributed, nn

from kenian.objective import Batch, Ranks, count_rows, map_tensors, take_rows
from kenian_workers.errors import PluginError
from kenian_workers.loading import LoadedWorkload
from kenian_workers.torch_private import copy_tensors

BUCKET_BYTES = 25 << 20
ALIGNMENT = 16  # elements, so that vectorized kernels can read each gradient

type Term = Callable[[Batch], tuple[Tensor, Tensor, bool]]
"""Returns a micro-batch's loss, its count of targets, and whether the loss is a sum."""


def split_batch(batch: Batch, workload: LoadedWorkload, max_rows: int | None) -> list[Batch]:
    """Return this rank's rows of `batch` in micro-batches of at most `max_rows` rows."""
    row_count = count_rows(batch) or 1
    stride = workload.world_size * (max_rows or row_count)
    if workload.world_size == 1 and stride >= row_count:
        return [batch]
    starts = range(workload.rank, row_count, stride)
    slices = (slice(start, start + stride, workload.world_size) for start in starts)
    return [map_tensors(Tensor.contiguous, take_rows(batch, rows)) for rows in slices]


class GradientReducer:
    """One pass that sums weighted gradients in a flat buffer and all-reduces it once.

    The buffer is sent in buckets, each as soon as the last backward pass has filled it. Its tail
    holds the loss, the count, the "summed" flag, and a "used" flag for each parameter.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], workload: LoadedWorkload) -> None:
        self._parameters, self._group = parameters[::-1], workload.group  # in backward order
        sizes = [p.numel() + -p.numel() % ALIGNMENT for p in self._parameters]
        self._offsets = [0, *accumulate(sizes)]
        self._buffer = parameters[0].new_zeros(self._offsets[-1] + 3 + len(parameters))
        self._tail = self._buffer[self._offsets[-1] :]
        self._views = [
            self._buffer[offset : offset + parameter.numel()].view(parameter.shape)
            for parameter, offset in zip(self._parameters, self._offsets, strict=False)
        ]
        self._used: set[int] = set()
        self._final: set[int] = set()
        self._sent_count = self._final_count = 0
        self._requests: list[distributed.Work] = []

    def reduce_term(
        self, term: Term, batches: Sequence[Batch], is_divergence: Callable[[Exception], bool]
    ) -> Tensor:
        """Add the gradient of `term` on all ranks' `batches` to `.grad`, and return its value."""
        previous_gradients = [parameter.grad for parameter in self._parameters]
        loss, count, sum_flag, used_flags = *self._tail[:3], self._tail[3:]
        try:
            for index, batch in enumerate(batches):
                self._add_batch(term, batch, is_last=index == len(batches) - 1)
        except Exception as error:
            if not is_divergence(error):
                raise
            loss.fill_(math.nan)  # the other ranks must not wait for this one
        if self._group is not None:
            used_flags.fill_(1)
            for index in set(range(len(self._views))) - self._used:
                used_flags[index].zero_()
            self._final.update(range(len(self._views)))
            self._send_full_buckets()
            self._send_bucket(None)
            for request in self._requests:
                request.wait()
        self._buffer[: self._offsets[-1] + 1].div_(count.where((sum_flag == 0) & (count > 0), 1))
        for index, parameter in enumerate(self._parameters):
            parameter.grad = previous = previous_gradients[index]
            # Reading a flag synchronizes, so only a rank that did not use the parameter does.
            if index in self._used or (self._group is not None and used_flags[index]):
                view = self._views[index]
                parameter.grad = view if previous is None else view.add_(previous)
        if loss.is_cpu and not loss.isfinite():
            raise FloatingPointError(f"the loss is {float(loss)}")
        return torch.clone(loss)

    def _add_batch(self, term: Term, batch: Batch, is_last: bool) -> None:
        loss, count, is_sum = term(batch)
        count = count.to(self._buffer)
        has_targets = count > 0  # a mean over no targets is NaN, which a zero weight would keep
        weight = has_targets.to(count) if is_sum else count
        self._tail[:3] += torch.stack(
            [loss.detach().to(count).where(has_targets, 0) * weight, count, weight * is_sum]
        )

        def add_gradient(index: int, parameter: Tensor) -> None:
            if parameter.grad is None:
                return
            if index < self._sent_count:
                raise PluginError("On several ranks, checkpoint with `use_reentrant=False`.")
            self._views[index].addcmul_(parameter.grad.to_dense().where(has_targets, 0), weight)
            parameter.grad = None
            self._used.add(index)
            if is_last and self._group is not None:
                self._final.add(index)
                self._send_full_buckets()

        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                parameter.grad = None
                if parameter.requires_grad:
                    hook = partial(add_gradient, index)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            loss.backward()

    def _send_full_buckets(self) -> None:
        """Send final gradients in order. The boundaries are the same on all ranks."""
        while self._final_count in self._final:
            self._final_count += 1
            size = self._offsets[self._final_count] - self._offsets[self._sent_count]
            if size * self._buffer.itemsize >= BUCKET_BYTES:
                self._send_bucket(self._offsets[self._final_count])

    def _send_bucket(self, stop: int | None) -> None:
        bucket = self._buffer[self._offsets[self._sent_count] : stop]
        self._requests.append(distributed.all_reduce(bucket, group=self._group, async_op=True))
        self._sent_count = self._final_count


def broadcast_buffers(buffers: Sequence[Tensor], workload: LoadedWorkload) -> None:
    """Copy rank 0's `buffers` to all ranks, as `DistributedDataParallel` does."""
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
        targets = [buffer for buffer in buffers if buffer.dtype == dtype]
        values = torch.cat([buffer.flatten() for buffer in targets])
        distributed.broadcast(values, group=workload.group, group_src=0)
        chunks = values.split([buffer.numel() for buffer in targets])
        copy_tensors(targets, [*map(Tensor.view_as, chunks, targets)])


def is_equal_on_all_ranks(value: object, workload: LoadedWorkload) -> bool:
    return all(other == value for other in Ranks(workload.group).gather(value))
