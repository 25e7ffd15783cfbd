"""Cumulative products and linear algebra, where PyTorch's nested forward mode is wrong or NaN."""

from typing import Any

import torch
from torch import Tensor

from kenian.taylor.jet import Jet
from kenian.taylor.registry import Op, register_composite, register_rule


@register_composite("cumprod")
def _decompose_cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Compute by recursive doubling, without division, so that zeros are no special case."""
    result: Tensor = torch.atleast_1d(x.to(dtype or x.dtype, copy=True)).movedim(dim, 0)
    stride = 1
    while stride < len(result):
        result = torch.cat([result[:stride], result[stride:] * result[:-stride]])
        stride *= 2
    return result.movedim(0, dim).reshape(x.shape)


@register_composite("prod")
def _decompose_prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if dim is None or x.ndim == 0:
        x, dim, keepdim = x.flatten(), 0, False
    if x.shape[dim] == 0:
        return x.sum(dim, keepdim, dtype=dtype) + 1
    last = _decompose_cumprod(x, dim, dtype=dtype).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


@register_composite("linalg_solve")
def _decompose_solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    inverse = A.inverse()
    if B.shape == A.shape[:-1]:  # a batch of vectors
        return (inverse @ B[..., None])[..., 0]
    return inverse @ B if left else B @ inverse


@register_rule("slogdet linalg_slogdet")
def _propagate_slogdet(op: Op, A: Jet) -> Any:
    """Expand log det(I + E) = tr E − ½ tr E² + …, with E = A₀⁻¹(A₁t + A₂t²)."""
    result, inverse = op(A.value), A.value.inverse()
    first, second = (
        torch.zeros_like(inverse) if coefficient is None else inverse @ coefficient
        for coefficient in A[1:]
    )
    terms = first, second - 0.5 * first @ first
    traces = (term.diagonal(0, -2, -1).sum(-1) for term in terms)
    return type(result)([result[0].detach(), Jet(result[1], *traces)])


@register_composite("logdet")
def _decompose_logdet(A: Tensor) -> Tensor:
    sign, log_abs_det = torch.slogdet(A)
    return log_abs_det + sign.log()
