"""Replacements for operations whose second derivative PyTorch lacks, gets wrong or rounds away."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kenian.objective import map_tensors
from kenian.taylor.operation_log import (
    compute_cross_entropy_tail,
    compute_sigmoid_tail,
    compute_softmax_tail,
)
from kenian.taylor.overrides import GradientOverrides
from kenian.taylor.precision import upcast_tensor
from kenian.torch_internals import fused_weight_norm

_MIN_FLOAT32_TAIL = 0.01  # the mean of 1 − p, above which rounding is within what intervals allow


def _compute_hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = functional.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def _compute_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _compute_embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Embed with the padding row held constant, since it has no gradient."""
    output = functional.embedding(input, weight, padding_idx, *args, **kwargs)
    if padding_idx is None or not output.requires_grad:
        return output
    return torch.where((input == padding_idx % len(weight))[..., None], output.detach(), output)


def _compute_likelihood(
    func: Callable[..., Tensor], compute_tail: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run a saturated likelihood in float64, which is cheaper than upcasting the whole model."""
    logits, *other_args = args or [kwargs.pop("input")]
    can_upcast = logits.dtype == torch.float32 and not logits.is_mps and not kwargs.get("dtype")
    if can_upcast and logits.requires_grad and logits.numel():
        tail = compute_tail(logits.detach(), *other_args, **kwargs)
        if tail.nanmean() < _MIN_FLOAT32_TAIL:
            other_args, kwargs = map_tensors(
                partial(upcast_tensor, min_dtype=torch.float64), (other_args, kwargs)
            )
            return func(logits.double(), *other_args, **kwargs).float()
    return func(logits, *other_args, **kwargs)


_LIKELIHOOD_TAILS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    functional.cross_entropy: compute_cross_entropy_tail,
    functional.log_softmax: compute_softmax_tail,
    torch.log_softmax: compute_softmax_tail,
    Tensor.log_softmax: compute_softmax_tail,
    functional.binary_cross_entropy_with_logits: compute_sigmoid_tail,
    functional.logsigmoid: compute_sigmoid_tail,
}
_OVERRIDES: dict[Any, Callable[..., Tensor]] = {
    functional.embedding: _compute_embedding,
    functional.hardsigmoid: _compute_hardsigmoid,
    fused_weight_norm: _compute_weight_norm,
    **{func: partial(_compute_likelihood, func, tail) for func, tail in _LIKELIHOOD_TAILS.items()},
}


class OperationOverrides(GradientOverrides):
    """Keeps models with these operations on autograd's route, and in float32 elsewhere."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _OVERRIDES.get(func, func)(*args, **kwargs)
