"""The inputs of a step as functions of its index: batches and learning rates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from kenian.objective import Batch, collect_tensors, map_tensors
from kenian_workers.loading import LoadedWorkload
from kenian_workers.plugins.datasets import DatasetRows
from kenian_workers.plugins.workload import Recipe
from kenian_workers.reproducibility.hashes import hash_tensors
from kenian_workers.reproducibility.permutation import MAX_STORED_ROWS, Permutation
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally
from kenian_workers.torch_private import copy_tensors
from kenian_workers.training.learner import TrialSetup
from kenian_workers.training.prefetching import Prefetcher

CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 1 << 17, 1 << 21  # of batches that a pack loads at once per seed
WSD_DECAY_FRACTION = 0.2  # of the steps after the warm-up


class _Sampler:
    """Shuffled epochs of the training split, concatenated and cut into full batches."""

    def __init__(self, workload: LoadedWorkload, seed: int) -> None:
        self._workload, self._train = workload, workload.get_split("train")
        self._order_seed = derive_seed(seed, "order")
        self._augmentation_seed = derive_seed(seed, "augmentation")
        self._batch_size, self._epoch = workload.batch_size, -1
        self.is_random = workload.definition.augment is not None or isinstance(
            self._train, DatasetRows
        )

    def load_batch(self, step: int) -> Batch:
        if self.is_random:
            seed_globally(self._augmentation_seed + step)
        inputs, targets = self._workload.prepare_batch(self._train, self.get_rows(step))
        if (augment := self._workload.definition.augment) is not None:
            inputs = augment(inputs, torch.default_generator)
        return inputs, targets

    def get_rows(self, step: int, step_count: int = 1) -> Tensor:
        """Return the row indices of `step_count` steps from `step` on."""
        start, stop = step * self._batch_size, (step + step_count) * self._batch_size
        size, chunks = self._train.size, []
        for epoch in range(start // size, (stop - 1) // size + 1):
            if epoch != self._epoch:
                self._epoch, self._permutation = epoch, Permutation(size, [self._order_seed, epoch])
            offset = epoch * size
            chunks.append(self._permutation[max(start - offset, 0) : stop - offset])
        return torch.from_numpy(np.concatenate(chunks))


class Batches:
    """One seed's training batches. A Dataset is prefetched until this object is deleted."""

    def __init__(self, workload: LoadedWorkload, seed: int) -> None:
        self._workload, self._sampler = workload, _Sampler(workload, seed)
        self.get_rows = self._sampler.get_rows
        self._fetch: Callable[[int], Batch] = self._sampler.load_batch
        if isinstance(workload.get_split("train"), DatasetRows):
            self._fetch = Prefetcher(
                self._fetch, workload.recipe.steps, workload.definition.loaders
            )

    def load_batch(self, step: int) -> Batch:
        """Return the inputs and targets of `step`, on the device."""
        return self._workload.move_batch(self._fetch(step))

    def load_block(self, step: int, step_count: int) -> list[Tensor]:
        """Return the tensors of `step_count` batches, stacked along a new first dimension."""
        if self._sampler.is_random:
            batches = map(self.load_batch, range(step, step + step_count))
            return [*map(torch.stack, zip(*map(collect_tensors, batches), strict=True))]
        rows = self.get_rows(step, step_count)
        batch = self._workload.load_batch(self._workload.definition.train, rows)
        return [torch.unflatten(tensor, 0, (step_count, -1)) for tensor in collect_tensors(batch)]

    def get_sample_ids(self, step: int) -> Tensor | None:
        """Return the probe's row indices if augmentation would hide repeated samples."""
        return self.get_rows(step)[: self._workload.probe_size] if self._sampler.is_random else None

    def hash_order(self) -> str:
        """Hash the start of the row order, which paired trials share whatever their lengths."""
        row_count = min(self._workload.get_split("train").size, MAX_STORED_ROWS)
        step_count = math.ceil(row_count / self._workload.batch_size)
        return hash_tensors([self.get_rows(0, step_count).view(step_count, -1)])


class StackedBatches:
    """The batches of a pack. `stage_step` writes them to the fixed `buffers`."""

    def __init__(self, setups: Sequence[TrialSetup]) -> None:
        self._keys = keys = [(setup.seed, setup.workload.split_seed) for setup in setups]
        self._batches = {k: Batches(x.workload, x.seed) for k, x in zip(keys, setups, strict=True)}
        self._example = self._batches[keys[0]].load_batch(0)
        tensors = collect_tensors(self._example)
        self.buffers = [torch.stack([tensor] * len(keys)) for tensor in tensors]
        block_bytes = CPU_BLOCK_BYTES if tensors[0].is_cpu else GPU_BLOCK_BYTES
        self._step_count = max(1, block_bytes // sum(tensor.nbytes for tensor in tensors))
        self._block = [buffer.new_empty(self._step_count, *buffer.shape) for buffer in self.buffers]
        self._block_by_step, self._block_start = list(zip(*self._block, strict=True)), -1

    def nest_tensors(self, tensors: Sequence[Tensor]) -> Batch:
        """Return `tensors`, which correspond to `buffers`, in the structure of a batch."""
        remaining = iter(tensors)
        return map_tensors(lambda _: next(remaining), self._example)

    def get_sample_ids(self, step: int) -> Tensor | None:
        ids = [self._batches[key].get_sample_ids(step) for key in self._keys]
        return None if ids[0] is None else torch.stack(cast(list[Tensor], ids))

    def stage_step(self, step: int) -> None:
        if self._block_start != (start := step - step % self._step_count):
            blocks = {k: x.load_block(start, self._step_count) for k, x in self._batches.items()}
            for index, target in enumerate(self._block):
                torch.stack([blocks[key][index] for key in self._keys], dim=1, out=target)
            self._block_start = start
        copy_tensors(self.buffers, self._block_by_step[step - start])


def compute_rate_factor(recipe: Recipe, step: int) -> float:
    """Return the learning rate of `step` (from 0) as a fraction of the peak rate."""
    warmup_steps = round(recipe.warmup * recipe.steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if recipe.schedule == "constant":
        return 1.0
    progress = (step - warmup_steps) / max(1, recipe.steps - warmup_steps - 1)
    if recipe.schedule == "wsd":
        remaining = min(1.0, (1 - progress) / WSD_DECAY_FRACTION)
        return recipe.final_rate + (1 - recipe.final_rate) * remaining
    return recipe.final_rate + (1 - recipe.final_rate) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class GroupRates:
    """Scales each parameter group's `lr`, also if the optimizer writes to it.

    A written value is a new peak rate if `is_absolute`, and otherwise derives from the scaled one.
    """

    is_absolute: bool = False
    was_written: bool = False
    factor: float = 1.0
    rates: dict[int, tuple[float, float]] = field(default_factory=dict)  # peak and scaled

    def apply_factor(self, optimizer: Optimizer, factor: float) -> None:
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                rate = float(group["lr"])
                peak, scaled = self.rates.get(index, (rate, rate))
                if rate != scaled and self.factor:
                    peak, self.was_written = rate if self.is_absolute else rate / self.factor, True
                group["lr"] = peak * factor
                self.rates[index] = peak, group["lr"]
        self.factor = factor
