"""A user's own matrix: dense, sparse, or an operator that supports `@`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from kenian.curvature.operators.base import Operator, Products, to_floats

_SYMMETRY_TOLERANCE = 1e-2  # products by float32 finite differences must pass


class MatrixOperator(Operator):
    """The symmetric part of a square matrix, which has the same diagonal."""

    def __init__(
        self, matrix: Any, blocks: Mapping[str, tuple[int, ...]] | None, memory: int
    ) -> None:
        values = as_square_tensor(matrix, "matrix")
        if values.is_complex():
            raise ValueError("the matrix must be real")
        if values.dtype != torch.float32:
            values = values.double()
        self.matrix = (values + values.t()) * 0.5
        if self.matrix.is_sparse:
            self.matrix = self.matrix.coalesce()
        prototype = torch.empty(0, dtype=values.dtype, device=values.device)
        super().__init__(blocks or {"matrix": (len(values),)}, prototype, memory)
        if self.size != len(values):
            raise ValueError(f"blocks hold {self.size} rows, but the matrix has {len(values)}")

    def _add_products(self, vectors: Tensor, rows: Tensor) -> Products:
        rows += (self.matrix @ vectors.T).T if self.matrix.is_sparse else vectors @ self.matrix
        return Products(rows, to_floats(torch.linalg.vecdot(rows, vectors))[:, None])

    def diagonal(self) -> Tensor:
        if not self.matrix.is_sparse:
            return self.matrix.diagonal()
        rows, columns = self.matrix.indices()
        entries = rows == columns
        return self.prototype.new_zeros(self.size).index_put_(
            (rows[entries],), self.matrix.values()[entries]
        )


class ExternalOperator(Operator):
    """A symmetric operator with `shape` and `@`, such as a SciPy `LinearOperator`.

    It is multiplied by NumPy arrays if its `dtype` is NumPy's, and otherwise by tensors of its
    `dtype` (default float32) on its `device` (default CPU).
    """

    def __init__(
        self, matrix: Any, blocks: Mapping[str, tuple[int, ...]] | None, memory: int
    ) -> None:
        shape = tuple(matrix.shape)
        dtype: Any = getattr(matrix, "dtype", torch.float32)
        if len(shape) != 2 or not 0 < shape[0] == shape[1]:
            raise ValueError(f"the operator must be square and not empty; its shape is {shape}")
        self._matrix, self._takes_numpy = matrix, not isinstance(dtype, torch.dtype)
        if self._takes_numpy:
            dtype = torch.from_numpy(np.empty(0, np.result_type(dtype, np.float32))).dtype
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the operator's dtype must be float32 or float64, not {dtype}")
        prototype = torch.empty(0, dtype=dtype, device=getattr(matrix, "device", "cpu"))
        shapes = blocks or getattr(matrix, "shapes", None) or {"matrix": shape[:1]}
        super().__init__(shapes, prototype, memory)
        if self.size != shape[0]:
            raise ValueError(f"blocks hold {self.size} rows, but the operator has {shape[0]}")
        self._first_pair: tuple[Tensor, Tensor] | None = None

    def _add_products(self, vectors: Tensor, rows: Tensor) -> Products:
        for index, (vector, row) in enumerate(zip(vectors, rows, strict=True)):
            operand = vector.clone()  # the operator may write to it
            image = torch.as_tensor(
                self._matrix @ (operand.numpy() if self._takes_numpy else operand)
            )
            if image.numel() != self.size:
                raise ValueError(
                    f"the operator returned shape {tuple(image.shape)} for a vector of "
                    f"{self.size:,} elements"
                )
            row.copy_(image.detach().flatten())
            if self.products + index == 0:
                self._first_pair = vector.clone(), row.clone()
            elif self._first_pair is not None:
                _require_symmetry(*self._first_pair, vector, row)
                self._first_pair = None
        return Products(rows, to_floats(torch.linalg.vecdot(rows, vectors))[:, None])


def wrap_matrix(matrix: Any, blocks: Mapping[str, tuple[int, ...]] | None, memory: int) -> Operator:
    """Return the `Operator` for an explicit matrix, or for an object with `shape` and `@`."""
    if isinstance(matrix, Tensor | np.ndarray | list | tuple) or is_scipy_sparse(matrix):
        return MatrixOperator(matrix, blocks, memory)
    if not (hasattr(matrix, "shape") and hasattr(matrix, "__matmul__")):
        raise TypeError(
            "expected a torch.nn.Module, a matrix, or an operator with `shape` and `@`, not "
            f"{type(matrix).__name__}"
        )
    return ExternalOperator(matrix, blocks, memory)


def _require_symmetry(u: Tensor, u_image: Tensor, v: Tensor, v_image: Tensor) -> None:
    forward, backward = float(v @ u_image), float(u @ v_image)
    scale = float(v.norm() * u_image.norm() + u.norm() * v_image.norm())
    if abs(forward - backward) > _SYMMETRY_TOLERANCE * scale:
        raise ValueError(
            f"the operator is not symmetric: vᵀAu = {forward:.6g}, but uᵀAv = {backward:.6g}"
        )


def is_scipy_sparse(matrix: Any) -> bool:
    return scipy.sparse.issparse(matrix)


def as_square_tensor(matrix: Any, role: str) -> Tensor:
    """Return a NumPy, SciPy or PyTorch matrix as a dense or a coordinate-format tensor."""
    if is_scipy_sparse(matrix):
        entries = matrix.tocoo()
        indices = torch.from_numpy(np.stack(entries.coords))
        matrix = torch.sparse_coo_tensor(
            indices, entries.data, entries.shape, check_invariants=True
        )
    elif not isinstance(matrix, Tensor):
        matrix = torch.from_numpy(np.array(matrix))
    values: Tensor = matrix.detach()
    if values.ndim != 2 or not 0 < values.shape[0] == values.shape[1]:
        raise ValueError(f"the {role} must be square and not empty; it is {tuple(values.shape)}")
    return values if values.layout == torch.strided else values.to_sparse_coo()
