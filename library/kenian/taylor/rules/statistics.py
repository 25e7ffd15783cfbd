"""Variances, norms and distances, decomposed into operations that have rules."""

import math
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.registry import register_composite


@register_composite("var_mean")
def _decompose_var_mean(
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    mean = x.mean(dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim=keepdim)
    divisor = x.numel() // mean.numel() - (unbiased if correction is None else correction)
    return squares / max(divisor, 0), mean.reshape(squares.shape)


@register_composite("var")
def _decompose_var(*args: Any, **kwargs: Any) -> Tensor:
    return _decompose_var_mean(*args, **kwargs)[0]


@register_composite("std_mean")
def _decompose_std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _decompose_var_mean(*args, **kwargs)
    return _compute_root(variance, 2), mean


@register_composite("std")
def _decompose_std(*args: Any, **kwargs: Any) -> Tensor:
    return _decompose_std_mean(*args, **kwargs)[0]


def _compute_root(x: Tensor, degree: float) -> Tensor:
    """Return x^(1/`degree`), with zero derivatives at x = 0 as in PyTorch's norms."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1).pow(1 / degree).masked_fill(is_zero, 0)


@register_composite("linalg_vector_norm")
def _decompose_vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    if math.isinf(ord):
        reduce = torch.amax if ord > 0 else torch.amin
        return reduce(x.abs(), () if dim is None else dim, keepdim)
    if ord == 0:
        return (x != 0).sum(dim, keepdim=keepdim).to(x.dtype)
    return _compute_root((x if ord == 2 else x.abs()).pow(ord).sum(dim, keepdim=keepdim), ord)


@register_composite("linalg_norm")
def _decompose_norm(
    x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord in (None, "fro"):
        return _decompose_vector_norm(x, 2, dim, keepdim, dtype=dtype)
    dim_count = x.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if dim_count != 1:
        return NotImplemented
    return _decompose_vector_norm(x, ord, dim, keepdim, dtype=dtype)


@register_composite("linalg_matrix_norm")
def _decompose_matrix_norm(
    x: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _decompose_norm(x, ord, dim, keepdim, dtype=dtype)


@register_composite("dist")
def _decompose_dist(x: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return _decompose_vector_norm(x - other, p)


@register_composite("cosine_similarity")
def _decompose_cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (
        x / _decompose_vector_norm(x, 2, dim, keepdim=True).clamp_min(eps)
        for x in torch.broadcast_tensors(x1, x2)
    )
    return torch.sum(a * b, dim)


@register_composite("pairwise_distance")
def compute_pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Return `torch.pairwise_distance`, decomposed."""
    return _decompose_vector_norm(x1 - x2 + eps, p, -1, keepdim)


@register_composite("cdist")
def _decompose_cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    return _decompose_vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
