"""Direction and slice arithmetic on `[replica, ...]` tensors, without device synchronization."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kenian_kernels.layout import Floats

SLICE_COST = 13 / 3
"""A third-order slice takes 13 matrix products for each layer, where a gradient takes 3."""


class Moments(NamedTuple):
    """AdamW's state, with the last step's settings as scalars or as one value per replica.

    Bias corrections are computed on the host in float64, one replica at a time: a vectorized `pow`
    rounds differently in its scalar tail, so a replica's bits would depend on its index.
    """

    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: int
    lr: float | Floats
    beta1: float | Floats
    beta2: float | Floats
    eps: float | Floats

    def compute_last_step(self) -> Tensor:
        """Return the last update's base step Δ0."""
        return self._compute_step(self.exp_avg, self.exp_avg_sq, self.steps, self.beta1)

    def compute_step_for_gradient(self, gradient: Tensor) -> Tensor:
        """Return the next step of AdamW without momentum for `gradient`.

        `gradient` enters D; otherwise an element with a zero second moment would dominate the step.
        """
        second_moment = torch.lerp(
            self.exp_avg_sq, gradient.square(), self._convert_scalars(1 - self.beta2)
        )
        return self._compute_step(gradient, second_moment, self.steps + 1, 0 * self.beta1)

    def _compute_step(
        self, first_moment: Tensor, second_moment: Tensor, steps: int, beta1: float | Floats
    ) -> Tensor:
        bias_correction = _compute_power(1 - _compute_power(self.beta2, steps), 0.5)
        step_size = self.lr / (1 - _compute_power(beta1, steps))
        divisor, eps, factor = map(self._convert_scalars, (bias_correction, self.eps, -step_size))
        return (first_moment / second_moment.sqrt().div_(divisor).add_(eps)).mul_(factor)

    def _convert_scalars(self, values: float | Floats) -> Tensor | float:
        if isinstance(values, np.ndarray):
            return broadcast_per_replica(values.tolist(), self.exp_avg_sq)
        return values


def _compute_power(base: float | Floats, exponent: float) -> float | Floats:
    if isinstance(base, np.ndarray):
        return np.array([value**exponent for value in base.tolist()])
    return math.pow(base, exponent)


def update_slice_averages(
    averages: Sequence[Tensor], slices: Sequence[Tensor], weights: Tensor
) -> None:
    """Interpolate each replica's average toward its slice by `weights`; weight 0 ignores NaN."""
    for average, new_slice in zip(averages, slices, strict=True):
        average.lerp_(
            new_slice.detach().to(average).nan_to_num(0, 0, 0),
            broadcast_per_replica(weights, average),
        )


def compute_tensor_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return the Euclidean norms, shaped `[replica, tensor]`."""
    upcast = (x.detach().to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
    rows = [torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1) for x in upcast]
    return torch.stack([row.to(rows[0].device) for row in rows], dim=1)


def broadcast_per_replica(values: Sequence[float] | Tensor, reference: Tensor) -> Tensor:
    """Return one value per replica, shaped to broadcast against `reference`."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=reference.dtype, device="cpu")
    converted = values.to(reference.device, reference.dtype, non_blocking=values.is_cpu)
    return converted.view(-1, *[1] * (reference.ndim - 1))
