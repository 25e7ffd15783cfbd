"""Represent a weight's per-sample gradient AᵀB in a basis of the span of the inputs A."""

from functools import cached_property

import torch
from torch import Tensor

_JITTER = 1e-11  # lets Cholesky factor a singular Gram matrix; far below float32's rounding


class Compression:
    """Aᵀ = UF for inputs A of (samples, ..., tokens, features), with orthonormal columns in U.

    `factor` is F, with min(tokens, features) rows, and a gradient's coordinates are FB.
    """

    def __init__(self, inputs: Tensor) -> None:
        self._inputs = inputs
        self._token_count, self._feature_count = inputs.shape[-2:]
        if self._token_count >= self._feature_count:
            self.factor = inputs.mT
        elif self._token_count == 1:
            self.factor = inputs.square().sum(-1, keepdim=True).sqrt()
        else:
            inputs_float64 = inputs.double()
            gram = inputs_float64 @ inputs_float64.mT
            gram.diagonal(dim1=-2, dim2=-1).mul_(1 + _JITTER).add_(1e-200)
            self._cholesky = torch.linalg.cholesky_ex(gram).L
            self.factor = self._cholesky.mT.to(inputs.dtype)

    @cached_property
    def _basis(self) -> Tensor:
        if self._token_count == 1:
            return (self._inputs / self.factor).nan_to_num_(0, 0, 0).mT
        rows = torch.linalg.solve_triangular(self._cholesky, self._inputs.double(), upper=False)
        basis: Tensor = rows.to(self._inputs.dtype).mT
        return basis

    def multiply_elements(self, left: Tensor, right: Tensor) -> Tensor:
        """Return Σ (U·left) ⊙ (U·right) over the samples, as (..., features, outputs)."""
        left, right = (operand.reshape(*self.factor.shape[:-1], -1) for operand in (left, right))
        if self._token_count >= self._feature_count:
            return (left * right).sum(0)
        if self._token_count == 1:
            squares = self._basis.square()[..., 0].movedim(0, -1)
            return squares @ (left * right)[..., 0, :].movedim(0, -2)
        return (self._basis @ left).mul_(self._basis @ right).sum(0)
