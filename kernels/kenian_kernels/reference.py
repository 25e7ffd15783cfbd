"""The update in plain PyTorch: the reference for the fused kernels, and the fallback back end.

    D = sqrt(v̂) + eps        Δ0 = -lr · m̂ / D        Δ = Δ0 - s · κ̂ / D
    s = min(½|Δ0|₂², cap · |Δ0|_D / |κ̂/D|_D),        |x|_D² = Σ x_i² D_i

Norms are over all parameters of one replica. A group with `lr == 0` gets no correction.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kenian_kernels.layout import (
    CLIP_EPS,
    SUM_COUNT,
    UNSTAGED_MESSAGE,
    Floats,
    Setting,
    Slot,
    Statistic,
    is_capturing,
)


def _compute_base_step(
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return AdamW's step Δ0, without weight decay, and its denominator D."""
    denominator = exp_avg_sq.sqrt().div_((1 - beta2**step) ** 0.5).add_(eps)
    return (exp_avg / denominator).mul_(-lr / (1 - beta1**step)), denominator


class ReferenceUpdate:
    """Updates the replicas sequentially, with ordinary tensor operations."""

    def __init__(self, slots: Sequence[Slot], replicas: int, capturable: bool = False) -> None:
        self._slots, self._capturable = slots, capturable
        first_param = slots[0].param
        dtype = torch.float32 if first_param.is_mps else torch.float64  # MPS has no float64
        self.statistics = first_param.new_zeros((replicas, len(Statistic)), dtype=dtype)
        self.is_staged = torch.zeros((), device="cpu")

    def stage(self, steps: Sequence[int], settings: Floats) -> None:
        self._steps, self._settings = list(steps), settings.copy()
        self.is_staged.fill_(1)

    def execute(self, grads: Sequence[Tensor]) -> None:
        if is_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture backend='torch', whose scalars are Python numbers"
            )
        if self._capturable:
            torch._assert_async(self.is_staged, UNSTAGED_MESSAGE)
            self.is_staged.zero_()
        steps, settings = self._steps, self._settings
        for replica, statistics in enumerate(self.statistics):
            rows = replica if len(self.statistics) > 1 else ...
            slots = [
                Slot(p[rows], m[rows], v[rows], k if k is None else k[rows], group)
                for p, m, v, k, group in self._slots
            ]
            replica_grads = [g[rows].to(s.exp_avg.dtype) for g, s in zip(grads, slots, strict=True)]
            with torch.no_grad():
                _update_replica(
                    slots, replica_grads, steps, settings[:, replica].tolist(), statistics
                )


def _update_replica(
    slots: Sequence[Slot],
    grads: Sequence[Tensor],
    steps: Sequence[int],
    settings: Sequence[Sequence[float]],
    statistics: Tensor,
) -> None:
    cap, max_grad_norm = settings[0][Setting.CAP :]

    def sum_terms(terms: Iterable[Tensor]) -> Tensor:
        return torch.stack([x.sum(dtype=statistics.dtype).to(statistics.device) for x in terms])

    if max_grad_norm > 0:
        norm = sum_terms(grad.square() for grad in grads).sum().sqrt()
        statistics[Statistic.CLIP] = (max_grad_norm / (norm + CLIP_EPS)).clamp(max=1)
        grads = [grad * statistics[Statistic.CLIP].to(grad) for grad in grads]

    statistics[:SUM_COUNT] = 0
    updates = []
    for (_, m, v, slice_avg, group), grad, step in zip(slots, grads, steps, strict=True):
        lr, beta1, beta2, eps, weight_decay = settings[group][: Setting.CAP]
        m.lerp_(grad, 1 - beta1)
        v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        base, denominator = _compute_base_step(m, v, step, lr, beta1, beta2, eps)
        correction = None
        if cap > 0 and slice_avg is not None:
            correction = slice_avg / denominator if lr > 0 else torch.zeros_like(base)
            statistics[:SUM_COUNT] += sum_terms(
                (base**2, base**2 * denominator, correction * slice_avg, slice_avg**2)
            )
        updates.append((1 - lr * weight_decay, base, correction))

    capped = cap * (statistics[Statistic.BASE_D] / statistics[Statistic.CORRECTION_D]).sqrt()
    scale = torch.minimum(statistics[Statistic.BASE] / 2, capped).nan_to_num(nan=0, posinf=0)
    statistics[Statistic.SCALE] = scale
    for slot, (decay, base, correction) in zip(slots, updates, strict=True):
        if correction is not None:
            cast_scale = scale.to(base)
            base -= torch.where(cast_scale > 0, cast_scale * correction, 0)
        slot.param.copy_(slot.param.to(base.dtype) * decay + base)
