"""The address tables that let one launch update every tensor, and the order of the launches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from torch import Tensor

from kenian_kernels.layout import (
    STATE_DTYPES,
    SUM_COUNT,
    UNSTAGED_MESSAGE,
    Address,
    Chunk,
    Coefficient,
    Floats,
    Integers,
    Setting,
    Slot,
    Stage,
    Statistic,
    is_capturing,
)

_CLIP_STAGES = Stage.SUM_GRADIENTS, Stage.CHOOSE_CLIP
_CORRECTION_STAGES = Stage.CHOOSE_SCALE, Stage.APPLY_STEP
_PER_REPLICA_STAGES = Stage.CHOOSE_CLIP, Stage.CHOOSE_SCALE


class FusedUpdate(ABC):
    """Splits the tensors into chunks. A back end sets `chunk_length` and implements `launch`.

    Each chunk writes its sums to its own row, and a later stage adds the rows in a fixed order,
    so the result does not depend on which thread or block processed a chunk. The kernels read
    every scalar from `tables`, so a launch can be replayed by a CUDA graph.
    """

    chunk_length: int

    def __init__(self, slots: Sequence[Slot], replicas: int, capturable: bool = False) -> None:
        self.replicas, self._capturable = replicas, capturable
        device = slots[0].param.device
        chunks, self._spans = _build_chunk_table(slots, replicas, self.chunk_length)
        self.total_chunks = len(chunks)
        self.statistics = torch.zeros(replicas, len(Statistic), dtype=torch.float64, device=device)
        self._groups = np.array([slot.group for slot in slots])
        self._has_slices = all(slot.slice_avg is not None for slot in slots)
        self._stages: tuple[Stage, ...] = ()

        addresses = [
            [0 if tensor is None else tensor.data_ptr() for tensor in (*slot[:4], None)]
            for slot in slots
        ]
        self._addresses = _UploadBuffer(torch.tensor(addresses, device="cpu"), device)
        self._grad_addresses: list[int] = []

        # The last element is `is_staged`, so that one copy uploads both.
        shape = len(slots), replicas, len(Coefficient)
        scalars = torch.zeros(math.prod(shape) + 1, dtype=torch.float64, device="cpu")
        self._scalars = _UploadBuffer(scalars, device)
        self._coefficients = self._scalars.host[:-1].reshape(shape)
        self.is_staged = self._scalars.tensor[-1]
        self.tables = (
            torch.from_numpy(chunks).to(device, non_blocking=True),
            self._addresses.tensor,
            self._scalars.tensor[:-1],
            self.statistics.new_zeros((replicas, len(chunks), SUM_COUNT)),
            self.statistics,
        )
        """Chunks, addresses, coefficients, partial sums and statistics, on the device."""

    def stage(self, steps: Sequence[int], settings: Floats) -> None:
        should_clip, should_correct = _compute_coefficients(
            self._coefficients, settings, self._groups, np.array(steps)
        )
        if self._capturable:  # a stage whose cap or max_grad_norm is 0 returns at once
            should_clip, should_correct = True, self._has_slices
        self._stages = _CLIP_STAGES * should_clip + (Stage.UPDATE_MOMENTS,)
        self._stages += _CORRECTION_STAGES * should_correct
        self._scalars.host[-1] = 1
        self._scalars.upload()

    def execute(self, grads: Sequence[Tensor]) -> None:
        addresses = [grad.data_ptr() for grad in grads]
        # A graph replay uploads its own addresses, which overwrites those of an eager step.
        if addresses != self._grad_addresses or self._capturable:
            self._grad_addresses = addresses
            self._addresses.host[:, Address.GRAD] = addresses
            self._addresses.upload()
        if self._capturable:  # a replay runs no Python code, so the device checks `is_staged`
            torch._assert_async(self.is_staged, UNSTAGED_MESSAGE)
            self.is_staged.zero_()
        for stage in self._stages:
            if stage in _PER_REPLICA_STAGES:
                self.launch(stage, self._spans[0][0], 0, 1)
            else:
                for dtype, first, count in self._spans:
                    self.launch(stage, dtype, first, count)

    @abstractmethod
    def launch(self, stage: Stage, dtype: torch.dtype, first: int, count: int) -> None:
        """Run `stage` for each replica on `count` chunks of type `dtype`, starting at `first`."""


class _UploadBuffer:
    """A device `tensor` with a fixed address, and the `host` array that is copied into it."""

    def __init__(self, initial: Tensor, device: torch.device) -> None:
        self._source, self.host = initial, initial.numpy()
        self.tensor = initial.to(device, non_blocking=True)
        self._spare: Tensor | None = None
        self._captured: list[Tensor] = []

    def upload(self) -> None:
        """Queue the copy without waiting for the device. On the CPU there is nothing to copy."""
        if self.tensor is self._source:
            return
        if is_capturing():  # every replay reads this pinned tensor again
            pinned = self._source.pin_memory() if self._spare is None else self._spare
            self._captured.append(pinned.copy_(self._source))
            self._spare = None
        else:  # a new pinned tensor each time, because the previous copy may still be queued
            pinned = self._source.pin_memory()
            if self._spare is None:  # allocating pinned memory can invalidate a capture
                self._spare = self._source.pin_memory()
        self.tensor.copy_(pinned, non_blocking=True)


def _build_chunk_table(
    slots: Sequence[Slot], replicas: int, chunk_length: int
) -> tuple[Integers, list[tuple[torch.dtype, int, int]]]:
    """Return the chunk table sorted by dtype, and each dtype's first chunk and chunk count."""
    blocks, spans, first = [], [], 0
    for dtype in STATE_DTYPES:
        count = 0
        for index, slot in enumerate(slots):
            if slot.param.dtype == dtype:
                size = slot.param.numel() // replicas
                starts = np.arange(0, max(size, 1), chunk_length)
                block = np.empty((len(starts), len(Chunk)), np.int64)
                block[:, Chunk.TENSOR] = index
                block[:, Chunk.START] = starts
                block[:, Chunk.LENGTH] = np.minimum(size - starts, chunk_length)
                block[:, Chunk.REPLICA_STRIDE] = size
                blocks.append(block)
                count += len(block)
        if count:
            spans.append((dtype, first, count))
        first += count
    return np.concatenate(blocks), spans


@njit(cache=True)  # type: ignore[untyped-decorator]
def _compute_coefficients(
    table: Floats, settings: Floats, groups: Integers, steps: Integers
) -> tuple[bool, bool]:
    """Fill `table`, and return whether any replica clips and whether any has a positive cap."""
    should_clip = should_correct = False
    for replica in range(table.shape[1]):
        cap = settings[0, replica, Setting.CAP.value]
        max_grad_norm = settings[0, replica, Setting.MAX_GRAD_NORM.value]
        should_clip |= max_grad_norm > 0
        should_correct |= cap > 0
        for tensor in range(table.shape[0]):
            group_settings = settings[groups[tensor], replica]
            row, step = table[tensor, replica], steps[tensor]
            lr = group_settings[Setting.LR.value]
            beta1, beta2 = group_settings[Setting.BETA1.value], group_settings[Setting.BETA2.value]
            row[Coefficient.STEP_SIZE.value] = lr / (1 - beta1 ** float(step))
            row[Coefficient.GRAD_WEIGHT.value] = 1 - beta1
            row[Coefficient.BETA2.value] = beta2
            row[Coefficient.SQUARE_WEIGHT.value] = 1 - beta2
            row[Coefficient.UNBIAS.value] = (1 - beta2 ** float(step)) ** -0.5
            row[Coefficient.EPS.value] = group_settings[Setting.EPS.value]
            row[Coefficient.DECAY.value] = 1 - lr * group_settings[Setting.WEIGHT_DECAY.value]
            row[Coefficient.CAP.value] = cap
            row[Coefficient.MAX_GRAD_NORM.value] = max_grad_norm
    return should_clip, should_correct
