"""The probe schedule, gating, direction and counters, shared by `Kenian` and `PackedKenian`.

Every tensor is shaped `[replica, ...]`; `Kenian` has one replica.
"""

import math
import warnings
from collections.abc import MutableMapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kenian.optim.diagnostics import Diagnostics, build_diagnostics
from kenian.optim.gate_samples import Samples
from kenian.optim.gates import Gate
from kenian.optim.slices import (
    SLICE_COST,
    Moments,
    broadcast_per_replica,
    compute_tensor_norms,
    update_slice_averages,
)


class Replica(NamedTuple):
    """One model's gate, and its settings and `create_counters()` in one mapping."""

    values: MutableMapping[str, Any]
    gate: Gate

    @property
    def next_probe(self) -> float:
        """The first step at which a probe is due. A missed probe stays due."""
        interval, last = self.values["probe_interval"], self.values["last_probe"]
        if not self.values["correction_cap"] > 0:
            return math.inf
        return 0 if last is None else int((last // interval + 1) * interval)

    @property
    def has_no_slice(self) -> bool:
        """True until the first slice. A closed gate computes one too, to raise errors early."""
        return not self.values["probes"] + self.values["dropped_probes"]


def create_counters() -> dict[str, Any]:
    """Return a replica's initial counters."""
    return {"last_probe": None, "probes": 0, "dropped_probes": 0, "probe_cost": 0.0}


class ProbeSource(Protocol):
    """An optimizer's inputs to the scheduler. Tensor lists are in the order of `get_moments`."""

    size: int
    """The number of parameters in one replica."""

    def get_moments(self) -> Sequence[Moments]: ...

    def get_training_gradients(self) -> Sequence[Tensor]: ...

    def get_samples(self) -> Sequence[Samples]:
        """Return each replica's probe samples."""

    def compute_losses_and_gradients(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return each replica's loss and gradients on its probe samples."""


class ProbeDirection(NamedTuple):
    """A unit direction for each replica with `needs_slice`, and zeros for the others."""

    tensors: list[Tensor]
    needs_slice: list[bool]
    has_synchronized_twice: bool


class ProbeScheduler:
    """Runs a probe in two calls: `choose_direction`, and `update_slice_average` with the slices.

    Together they synchronize with the device at most twice.
    """

    def __init__(self, replicas: Sequence[Replica], *, warns: bool = False) -> None:
        self.replicas, self._warns = list(replicas), warns
        self._pending_norms: tuple[Tensor, list[bool]] | None = None  # with `needs_slice`

    def choose_direction(self, steps: int, source: ProbeSource) -> ProbeDirection | None:
        """Update the gates and return the probe direction, or None if no replica needs a slice."""
        replicas = self.replicas
        is_due = np.array([steps >= replica.next_probe for replica in replicas])
        reads_samples = is_due & [replica.gate.reads_samples for replica in replicas]
        for (values, gate), samples in compress(
            zip(replicas, source.get_samples() if reads_samples.any() else (), strict=False),
            reads_samples,
        ):
            gate.observe_samples(samples, source.size, values["probe_interval"])
        needs_loss = reads_samples & [
            replica.has_no_slice or replica.gate.needs_loss for replica in replicas
        ]
        uses_last_step = is_due & ~reads_samples
        if not (needs_loss | uses_last_step).any() or not (moments := source.get_moments()):
            self.synchronize_counters()
            return None
        step, losses = _compute_unscaled_direction(
            steps, source, moments, needs_loss, uses_last_step
        )
        norms, host_losses = self._copy_to_host(compute_tensor_norms(step), losses)
        for (values, gate), loss in compress(zip(replicas, host_losses, strict=False), needs_loss):
            gate.observe_loss(loss, values["fitted_ratio"])
            values["probe_cost"] += 1
        needs_slice = [
            bool(is_probed and 0 < norm < math.inf and (r.has_no_slice or r.gate.keeps_slices))
            for r, is_probed, norm in zip(replicas, needs_loss | uses_last_step, norms, strict=True)
        ]
        if not any(needs_slice):
            return None
        factors = [
            1 / norm if is_selected else 0.0
            for norm, is_selected in zip(norms, needs_slice, strict=True)
        ]
        scale = broadcast_per_replica(factors, step[0])
        direction = [x.nan_to_num(0, 0, 0).mul_(broadcast_per_replica(scale, x)) for x in step]
        return ProbeDirection(direction, needs_slice, bool(reads_samples.any()))

    def update_slice_average(
        self, direction: ProbeDirection, averages: Sequence[Tensor], slices: Sequence[Tensor]
    ) -> None:
        """Update `averages` (κ̂) with `slices`, skipping replicas whose slice is not finite."""
        replicas = self.replicas
        keeps_slice = [
            is_selected and replica.gate.keeps_slices
            for replica, is_selected in zip(replicas, direction.needs_slice, strict=True)
        ]
        weights = [
            (1 - r.values["slice_beta"]) * is_selected
            for r, is_selected in zip(replicas, keeps_slice, strict=True)
        ]
        norms = compute_tensor_norms(slices)
        update_slice_averages(
            averages, slices, broadcast_per_replica(weights, norms) * norms.isfinite().all(1, True)
        )
        for values, _ in compress(replicas, direction.needs_slice):
            values["probes"] += 1
            values["probe_cost"] += SLICE_COST
        self._pending_norms = norms, direction.needs_slice
        if any(gate.reads_norms for _, gate in compress(replicas, keeps_slice)):
            host_norms = self._copy_to_host(
                torch.cat([norms, compute_tensor_norms(averages).to(norms)])
            )[0]
            rows = zip(replicas, host_norms, host_norms[len(replicas) :], strict=False)
            for (values, gate), slice_norm, average_norm in compress(rows, keeps_slice):
                if math.isfinite(slice_norm):
                    gate.observe_norms(slice_norm, average_norm, values["slice_beta"])
        elif not direction.has_synchronized_twice:
            self.synchronize_counters()

    def mark_probed(self, steps: int) -> None:
        """Set `last_probe` to `steps` for every replica that was due."""
        for replica in self.replicas:
            if steps >= replica.next_probe:
                replica.values["last_probe"] = steps

    def synchronize_counters(self) -> None:
        """Update the probe counters from slice norms that are still on the device."""
        if self._pending_norms is not None:
            self._copy_to_host(self._pending_norms[0][:0])

    def get_diagnostics(
        self, all_statistics: Sequence[Sequence[float] | None]
    ) -> list[Diagnostics]:
        """Return each replica's diagnostics from its statistics row (None if uncorrected)."""
        self.synchronize_counters()
        return [
            build_diagnostics(statistics, values["probes"], values["dropped_probes"])
            for statistics, (values, _) in zip(all_statistics, self.replicas, strict=True)
        ]

    def _copy_to_host(
        self, norms: Tensor, losses: Tensor | None = None
    ) -> tuple[list[float], list[float]]:
        """Return the row norms of `norms`, and `losses`, in one copy with any pending norms."""
        pending, has_slice = self._pending_norms or (norms[:0], [])
        self._pending_norms = None
        tensors = [norms, norms[:0] if losses is None else losses, pending]
        flat = torch.cat([tensor.detach().flatten().to(norms.device) for tensor in tensors]).cpu()
        rows, host_losses, pending_rows = (
            chunk.view(tensor.shape).tolist()
            for chunk, tensor in zip(
                flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True
            )
        )
        for (values, _), row in compress(zip(self.replicas, pending_rows, strict=False), has_slice):
            if not all(map(math.isfinite, row)):
                values["probes"] -= 1
                values["dropped_probes"] += 1
                if self._warns:
                    message = "a probe's slice is not finite; Kenian skipped it"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
        return [math.hypot(*row) for row in rows], host_losses


def _compute_unscaled_direction(
    steps: int,
    source: ProbeSource,
    moments: Sequence[Moments],
    needs_loss: Any,
    uses_last_step: Any,
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Return each replica's direction before normalization, and the probe losses if computed.

    With `needs_loss` it is the step for the probe batch's gradient. With `uses_last_step` it is
    the last base step, or the training gradient at step 0.
    """
    last_step: Sequence[Tensor] = []
    if uses_last_step.any():
        last_step = (
            [moment.compute_last_step() for moment in moments]
            if steps
            else source.get_training_gradients()
        )
    if not needs_loss.any():
        return last_step, None
    losses, gradients = source.compute_losses_and_gradients()
    next_step = [
        moment.compute_step_for_gradient(gradient)
        for moment, gradient in zip(moments, gradients, strict=True)
    ]
    if last_step:
        mask = broadcast_per_replica(needs_loss.tolist(), next_step[0])
        next_step = [
            a.where(broadcast_per_replica(mask, a) > 0, b)
            for a, b in zip(next_step, last_step, strict=True)
        ]
    return next_step, losses
