"""PyTorch's losses, decomposed into operations that have rules."""

import torch
from torch import Tensor
from torch.nn import functional

from kenian.taylor.registry import register_composite
from kenian.taylor.rules.softmax import log_likelihood
from kenian.taylor.rules.statistics import compute_pairwise_distance

NONE, MEAN, SUM = range(3)  # the `reduction` codes of the built-in losses
_REDUCTION_NAMES = "none", "mean", "sum"


def _reduce_losses(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@register_composite("cross_entropy_loss")
def _decompose_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    axis = min(1, x.ndim - 1)
    class_count = x.shape[axis]

    def compute_weighted_log_probs() -> Tensor:
        log_probs = x.log_softmax(axis)
        return log_probs if weight is None else log_probs * weight.reshape(-1, *[1] * (x.ndim - 2))

    if target.is_floating_point():
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / class_count
        return _reduce_losses(-(compute_weighted_log_probs() * target).sum(axis), reduction)
    expected_shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if target.shape != expected_shape:
        raise ValueError(
            f"cross-entropy needs targets of shape {expected_shape}, not {tuple(target.shape)}"
        )
    ignored = target == ignore_index
    labels = target.long().masked_fill(ignored, 0)
    selected = log_likelihood(x, axis, labels.unsqueeze(axis))
    if weight is None and not label_smoothing:  # a one-class problem where label 1 is ignored
        return functional.nll_loss(
            selected, ignored.long(), ignore_index=1, reduction=_REDUCTION_NAMES[reduction]
        )
    weights = (~ignored).to(x.dtype) if weight is None else weight[labels].masked_fill(ignored, 0)
    log_probs = selected.squeeze(axis) * weights
    if label_smoothing:
        log_probs = log_probs.lerp(compute_weighted_log_probs().mean(axis), label_smoothing)
    log_probs = log_probs.masked_fill(ignored, 0)
    if reduction == MEAN:
        return log_probs.sum() / -weights.sum()
    return -_reduce_losses(log_probs, reduction)


@register_composite("mse_loss")
def _decompose_mse(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = x - target
    return _reduce_losses(error * error, reduction)


@register_composite("l1_loss")
def _decompose_l1(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduce_losses((x - target).abs(), reduction)


@register_composite("huber_loss")
def _decompose_huber(
    x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0
) -> Tensor:
    error = x - target
    abs_error = error.abs()
    losses = torch.where(abs_error < delta, 0.5 * error * error, delta * (abs_error - 0.5 * delta))
    return _reduce_losses(losses, reduction)


@register_composite("smooth_l1_loss")
def _decompose_smooth_l1(
    x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0
) -> Tensor:
    if not beta:
        return _decompose_l1(x, target, reduction)
    return _decompose_huber(x, target, reduction, beta) / beta


def _compute_clamped_log(p: Tensor) -> Tensor:
    """Return the logarithm, but never below -100, as in PyTorch's binary cross-entropy."""
    is_clamped = p.log() < -100
    return p.masked_fill(is_clamped, 1).log().masked_fill(is_clamped, -100)


@register_composite("binary_cross_entropy")
def _decompose_binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    # Mask terms with a zero factor, because their logarithm's derivatives may overflow.
    p, q = x.masked_fill(target == 0, 1), (1 - x).masked_fill(target == 1, 1)
    losses = -target * _compute_clamped_log(p) - (1 - target) * _compute_clamped_log(q)
    return _reduce_losses(losses if weight is None else losses * weight, reduction)


@register_composite("binary_cross_entropy_with_logits")
def _decompose_binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    log_probs = functional.logsigmoid(x)
    if pos_weight is not None:
        log_probs = log_probs * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x - log_probs
    return _reduce_losses(losses if weight is None else losses * weight, reduction)


@register_composite("soft_margin_loss")
def _decompose_soft_margin(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduce_losses(-functional.logsigmoid(x * target), reduction)


@register_composite("multi_margin_loss")
def _decompose_multi_margin(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    index = target.reshape(*x.shape[:-1], 1)
    losses = (margin - x.gather(-1, index) + x).relu().pow(p).scatter(-1, index, 0).mean(-1)
    losses = losses.reshape(target.shape)
    return _reduce_losses(losses if weight is None else losses * weight[target], reduction)


@register_composite("kl_div")
def _decompose_kl_div(
    x: Tensor, target: Tensor, reduction: int = MEAN, log_target: bool = False
) -> Tensor:
    if log_target:
        return _reduce_losses(target.exp() * (target - x), reduction)
    return _reduce_losses(target * (target.masked_fill(target == 0, 1).log() - x), reduction)


@register_composite("cosine_embedding_loss")
def _decompose_cosine_embedding(
    a: Tensor, b: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    cosine = (a * b).sum(-1) * (((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)).rsqrt()
    losses = (target == 1) * (1 - cosine) + (target == -1) * (cosine - margin).relu()
    return _reduce_losses(losses, reduction)


@register_composite("triplet_margin_loss")
def _decompose_triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    negative_distance = compute_pairwise_distance(anchor, negative, p, eps)
    if swap:
        swapped_distance = compute_pairwise_distance(positive, negative, p, eps)
        negative_distance = torch.minimum(negative_distance, swapped_distance)
    losses = margin + compute_pairwise_distance(anchor, positive, p, eps) - negative_distance
    return _reduce_losses(losses.relu(), reduction)
