"""Softmax and its logarithm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from kenian.taylor.fusion import Orders, run_fused
from kenian.taylor.jet import (
    Jet,
    Series,
    add_series,
    apply_linear_map,
    as_jet,
    map_series,
    multiply_add,
    multiply_series,
    propagate_linearly,
)
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.torch_internals import safe_softmax, without_function_modes

_LONG_ROW_LENGTH = 1024


def _compute_probabilities(x: Tensor, dim: int) -> Tensor:
    """Return a renormalized softmax: on long rows, PyTorch's sum loses a decimal digit."""
    p = x.softmax(dim)
    return p / p.sum(dim, keepdim=True) if x.ndim and x.shape[dim] > _LONG_ROW_LENGTH else p


def _expand_softmax(p: Tensor, x: Series, dim: int) -> tuple[Series, Series]:
    """Return the jets of softmax(x) and logsumexp(x) − logsumexp(x₀), from p = softmax(x₀)."""
    _, first, second = x
    if first is None:
        first = torch.zeros_like(p)
    mean = (p * first).sum(dim, keepdim=True)
    deviation = first - mean
    p1 = p * deviation
    p2 = multiply_add(None if second is None else p * second, p1, deviation, 0.5)
    p2_sum = p2.sum(dim, keepdim=True)
    return (p, p1, torch.addcmul(p2, p, p2_sum, value=-1)), (None, mean, p2_sum)


def _compute_negative_sum(series: Series, dim: int) -> Series:
    return map_series(lambda c: c.sum(dim, keepdim=True).neg(), series)


@dataclass(frozen=True)
class _Softmax:
    dim: int
    allow_empty_rows: bool

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        x = as_jet(operands[0])
        softmax = safe_softmax if self.allow_empty_rows else _compute_probabilities
        p, _ = _expand_softmax(softmax(x.value, self.dim), x, self.dim)
        return p, (p,)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        weighted = multiply_series(gradient, saved[0])
        negative_sum = _compute_negative_sum(weighted, self.dim)
        return (multiply_series(saved[0], negative_sum, required_orders[0], weighted),)


@dataclass(frozen=True)
class _LogSoftmax:
    dim: int

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        x = as_jet(operands[0])
        value = x.value.log_softmax(self.dim)
        p, normalizer = _expand_softmax(_compute_probabilities(x.value, self.dim), x, self.dim)
        _, first, second = add_series((None, x.first, x.second), normalizer, -1)
        return map_series(lambda c: c.expand_as(value).contiguous(), (value, first, second)), (p,)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        negative_sum = _compute_negative_sum(gradient, self.dim)
        return (add_series(multiply_series(saved[0], negative_sum, required_orders[0]), gradient),)


@dataclass(frozen=True)
class _LogLikelihood:
    """One entry of each row's log-softmax. Fusing the gather avoids six logit-sized tensors."""

    dim: int
    index: Tensor

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        x = as_jet(operands[0])
        value = x.value.log_softmax(self.dim).gather(self.dim, self.index)
        p, normalizer = _expand_softmax(_compute_probabilities(x.value, self.dim), x, self.dim)
        selected = propagate_linearly(lambda c: c.gather(self.dim, self.index), x, value)
        return add_series(selected, normalizer, -1), (p,)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        result = multiply_series(saved[0], map_series(torch.neg, gradient), required_orders[0])
        for total, coefficient in zip(result, gradient, strict=True):
            if total is not None and coefficient is not None:
                total.scatter_add_(self.dim, self.index, coefficient)
        return (result,)


@wrap_torch_function(lambda x, *_: (x,))
def log_likelihood(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Gather `index` from log-softmax, as one overridable operation that cross-entropy uses."""
    return x.log_softmax(dim).gather(dim, index)


@register_rule("log_likelihood")
def _propagate_log_likelihood(op: Op, x: Jet, dim: int, index: Tensor) -> Jet:
    return run_fused(_LogLikelihood(dim, index), x)


def compute_softmax(x: Jet, dim: int, *, allow_empty_rows: bool = False) -> Jet:
    """Return softmax's jet. With `allow_empty_rows`, a fully masked row gives zeros."""
    return run_fused(_Softmax(dim, allow_empty_rows), x)


def _cast_jet(x: Jet, dtype: torch.dtype | None) -> Jet:
    if dtype is None:
        return x
    return apply_linear_map(lambda c: c.to(torch.promote_types(dtype, torch.float32)), x)


@register_rule("softmax special_softmax")
def _propagate_softmax(op: Op, x: Jet, dim: int, dtype: torch.dtype | None = None) -> Jet:
    return compute_softmax(_cast_jet(x, dtype), dim)


@register_rule("log_softmax special_log_softmax")
def _propagate_log_softmax(op: Op, x: Jet, dim: int, dtype: torch.dtype | None = None) -> Jet:
    return run_fused(_LogSoftmax(dim), _cast_jet(x, dtype))


@register_composite("logsumexp special_logsumexp")
def _decompose_logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    with without_function_modes():  # any constant shift gives the same function
        shift = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    result = (x - shift).exp().sum(dim, keepdim=True).log() + shift
    return result if keepdim else result.squeeze(dim)


@register_composite("logaddexp")
def _decompose_logaddexp(x: Tensor, other: Tensor) -> Tensor:
    return _decompose_logsumexp(torch.stack(torch.broadcast_tensors(x, other)), 0)
