"""Combine the probes taken before one step into the probe of one large batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenian.objective import (
    Evaluation,
    Objective,
    Ranks,
    WeightedSum,
    collect_tensors,
    copy_batch,
    count_rows,
    get_trainable_parameters,
)
from kenian.optim.gate_samples import Samples, join_samples, read_samples
from kenian.taylor import Route
from kenian.taylor.perturbed_model import substitute_parameters
from kenian.taylor.seeded_loss import SeededLoss, compute_gradients

ByParameter = Mapping[Tensor, Tensor]


def create_probe_generator(
    seed: int, step: int, probe_index: int = 0, rank: int = 0
) -> torch.Generator:
    """Return the generator for probe number `probe_index` of `step` on `rank`.

    It depends only on the arguments, so a checkpoint needs no generator state.
    """
    entropy = np.random.SeedSequence([seed, step, probe_index, rank])
    return torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))


class MissingProbeError(RuntimeError):
    """Raised when an optimizer that needs probes is stepped without any."""


class Probe:
    """One call of `Kenian.probe`: a copy of its batch and module modes, for later evaluation."""

    def __init__(self, objective: Objective, batch: Any, sample_ids: Tensor | None = None) -> None:
        pair = objective.convert_batch(batch)
        self._objective, self._batch = objective, copy_batch(pair)
        self._originals = collect_tensors(pair)
        # This call raises an error if a parameter is sharded.
        self._parameters = set(get_trainable_parameters(objective.model).values())
        self._modes = [(module, module.training) for module in objective.model.modules()]
        self._sample_ids = None if sample_ids is None else torch.as_tensor(sample_ids).clone()
        self.is_empty = count_rows(self._batch) == 0  # a rank's shard may be empty

    def get_samples(self) -> Samples:
        """Return the fingerprints of this probe's samples."""
        return read_samples(self._batch, self._sample_ids)[0]

    @contextmanager
    def open_loss(
        self, params: Sequence[Tensor], generator: torch.Generator
    ) -> Iterator[SeededLoss]:
        """Yield the probe's loss, with the modules in the modes they had when it was created."""
        if missing_shapes := [
            tuple(param.shape) for param in params if param not in self._parameters
        ]:
            raise ValueError(
                f"the probed model lacks {len(missing_shapes)} of the parameters that Kenian "
                f"trains (the first has shape {missing_shapes[0]}); pass one module that "
                "holds them all"
            )
        changed = [module for module, mode in self._modes if module.training != mode]
        for module in changed:
            module.training = not module.training
        try:
            yield SeededLoss(
                self._objective,
                self._batch,
                generator,
                params,
                keep_evaluation=True,
                originals=self._originals,
            )
        finally:
            for module in changed:
                module.training = not module.training


class _BatchAccumulator:
    """Combines per-batch values into those of the concatenated batch.

    Target counts are computed only if there is a second batch or another rank.
    """

    def __init__(self, prototypes: Sequence[Tensor], ranks: Ranks) -> None:
        self._prototypes, self._ranks = prototypes, ranks
        self._first: tuple[Sequence[Tensor], Evaluation] | None = None
        self._sum = WeightedSum(prototypes) if ranks.size > 1 else None

    def add(self, values: Sequence[Tensor], evaluation: Evaluation | None) -> None:
        assert evaluation is not None
        if self._sum is None and self._first is None:
            self._first = values, evaluation
            return
        if self._sum is None:
            self._sum, first, self._first = WeightedSum(self._prototypes), self._first, None
            assert first is not None
            self.add(*first)
        self._sum.add(values, evaluation.count, evaluation.is_sum)

    def finish(self) -> tuple[Sequence[Tensor], Tensor | None]:
        """Return the values (empty without a batch), and the target count if it was computed."""
        if self._sum is not None:
            return self._sum.finish(self._ranks)
        return self._first[0] if self._first else [], None


class ProbeRound:
    """The probes of one step. They are queued until `set_direction` is called."""

    def __init__(self, route: Route, seed: int, step: int, ranks: Ranks) -> None:
        self._route, self._ranks = route, ranks
        self._create_generator = partial(create_probe_generator, seed, step, rank=ranks.rank)
        self._pending: list[Probe] = []
        self._completed_count = 0
        self._slice_inputs: tuple[list[Tensor], ByParameter, _BatchAccumulator] | None = None
        self.has_direction = False

    def add(self, probe: Probe) -> None:
        """Evaluate `probe`, or queue it if the direction is not set yet."""
        if not self.has_direction:
            self._pending.append(probe)
        elif self._slice_inputs is not None and not probe.is_empty:
            params, direction, slices = self._slice_inputs
            generator = self._create_generator(probe_index=self._completed_count)
            with probe.open_loss(params, generator) as loss:
                results = self._route.compute_loss_slice(
                    loss, [direction.get(param) for param in params]
                )
                slices.add(results, loss.evaluation)
            self._completed_count += 1

    def set_direction(self, averages: ByParameter, direction: ByParameter | None) -> None:
        """Evaluate the queued probes along `direction`, or discard them if it is None.

        `averages` maps each parameter, in the same order on all ranks, to a tensor like its slice.
        """
        self.has_direction = True
        if direction is not None:
            self._slice_inputs = (
                [*averages],
                direction,
                _BatchAccumulator([*averages.values()], self._ranks),
            )
        while self._pending:
            self.add(self._pending.pop(0))

    def reduce_slices(self) -> ByParameter:
        """Return the slice over all ranks' samples, after one all-reduce; empty if none ran."""
        if self._slice_inputs is None:
            return {}
        params, _, slices = self._slice_inputs
        return dict(zip(params, slices.finish()[0], strict=False))

    def gather_samples(self) -> Samples:
        """Return the samples of the queued probes of all ranks."""
        local_samples = join_samples([probe.get_samples() for probe in self._pending])
        return join_samples(self._ranks.gather(local_samples))

    def compute_loss_and_gradient(self, averages: ByParameter) -> tuple[Tensor, ByParameter]:
        """Return the queued probes' loss and gradient, with the dropout masks of their slices."""
        params, prototypes = [*averages], [*averages.values()]
        nan_loss = prototypes[0].new_full((), math.nan)
        accumulator = _BatchAccumulator([nan_loss, *prototypes], self._ranks)
        for probe_index, probe in enumerate(probe for probe in self._pending if not probe.is_empty):
            with probe.open_loss(params, self._create_generator(probe_index=probe_index)) as loss:
                batch = loss.copy_batch()
                with substitute_parameters(loss.model, params, torch.float32) as leaves:
                    gradients = compute_gradients(value := loss(batch), leaves)
                accumulator.add([value.detach(), *gradients], loss.evaluation)
        results, count = accumulator.finish()
        value, *gradients = results or [nan_loss, *map(torch.zeros_like, prototypes)]
        if count is not None:
            value = value.where(count > 0, nan_loss)
        return value, {p: g.to(x) for p, g, x in zip(params, gradients, prototypes, strict=True)}
