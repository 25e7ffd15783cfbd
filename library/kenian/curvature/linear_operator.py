"""The curvature matrix itself, for users' own linear algebra."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.options import OperatorName
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.objective import LossFn


class CurvatureOperator:
    """A symmetric matrix over the parameters, flattened in the order of `shapes`.

    It keeps the batches and their graphs until it is closed, and changes the model only during a
    product. The parameters must not change meanwhile. With ranks, all must make the same calls.
    """

    __array_ufunc__ = None  # so that NumPy leaves `array @ operator` to this class

    def __init__(self, matrix: ModelOperator) -> None:
        self._matrix: ModelOperator | None = matrix
        self.shapes, self.shape = matrix.shapes, (matrix.size, matrix.size)
        self.dtype, self.device = matrix.prototype.dtype, matrix.prototype.device
        self.products, self.notes = 0, tuple(matrix.notes)
        self._checksums = _compute_checksums(matrix.problem.model)

    def __matmul__(self, other: Any) -> Any:
        """Return the product with a vector, with the columns of a block, or with `{name: tensor}`.

        The result has the form of `other`. A tensor result has `dtype` and is on `device`.
        """
        if isinstance(other, Mapping):
            return self._multiply_named(other)
        if not isinstance(other, Tensor):
            return (self @ torch.from_numpy(np.array(other))).cpu().numpy()
        if other.ndim not in (1, 2) or len(other) != self.shape[1] or other.is_complex():
            raise ValueError(
                f"the operator takes a real vector of {self.shape[1]:,} elements or a block with "
                f"as many rows, not {other.dtype} of shape {tuple(other.shape)}"
            )
        if (matrix := self._matrix) is None:
            raise ValueError("the operator is closed; use it inside its `with` block")
        checksums = _compute_checksums(matrix.problem.model)
        if not torch.equal(checksums, self._checksums):
            raise RuntimeError("the model's parameters have changed since this operator was made")
        with matrix.problem.activate():
            column_count = other.shape[1:].numel()
            rows = other.detach().to(matrix.prototype).reshape(len(other), column_count).T
            if not rows.isfinite().all():
                raise ValueError("the vector is not finite")
            images = matrix.multiply(rows.contiguous()).rows if len(rows) else rows
        self.products, self.notes = matrix.products, tuple(matrix.notes)
        return images.T.reshape(other.shape)

    def __rmatmul__(self, other: Any) -> Any:
        return self @ other if np.ndim(other) == 1 else (self @ other.T).T

    def to_scipy(self) -> "LinearOperator[Any]":
        """Return the same matrix for `scipy.sparse.linalg`, such as `eigsh` and `cg`."""
        products = dict.fromkeys(("matvec", "rmatvec", "matmat", "rmatmat"), self.__matmul__)
        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        return LinearOperator(self.shape, dtype=dtype, **products)  # type: ignore[call-overload,no-any-return,unused-ignore]

    def close(self) -> None:
        """Free the graphs and the batches."""
        if self._matrix is not None:
            self._matrix.problem.batches.close()
        self._matrix = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _multiply_named(self, blocks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Multiply by a vector given by parameter name. A missing name means zeros."""
        for name, block in blocks.items():
            if self.shapes.get(name) != tuple(block.shape):
                raise ValueError(
                    f"the operator has no parameter {name!r} of shape {tuple(block.shape)}"
                )
        ordered = [blocks.get(name, torch.zeros(shape)) for name, shape in self.shapes.items()]
        image = self @ torch.cat([block.flatten().to(self.device, self.dtype) for block in ordered])
        pairs = zip(
            self.shapes.items(), image.split([block.numel() for block in ordered]), strict=True
        )
        return {name: block.view(shape) for (name, shape), block in pairs}


def _compute_checksums(model: nn.Module) -> Tensor:
    """Return each parameter's row and column sums.

    Version counters do not suffice: fused optimizers and writes to `.data` leave them unchanged.
    """
    sums = []
    for parameter in filter(Tensor.is_floating_point, model.parameters()):
        matrix = torch.atleast_2d(parameter.detach()).flatten(1)
        dtype = torch.promote_types(matrix.dtype, torch.float32)
        sums += [matrix.sum(dim, dtype=dtype) for dim in (0, 1)]
    return torch.cat([values.to(sums[0].device) for values in sums]).nan_to_num()


def curvature_operator(
    model: nn.Module,
    loss_fn: LossFn | None,
    batches: Iterable[Any],
    *,
    operator: OperatorName = "hessian",
    **options: Unpack[ProblemOptions],
) -> CurvatureOperator:
    """Return the loss's curvature over all batches, as a matrix that supports `@`.

    Args:
        operator: `hessian`, `ggn`, `fisher` or `empirical_fisher`.
        **options: These and the other arguments are those of `estimate_trace`.

    Returns:
        A context manager that holds the batches and their graphs until it is closed.

    Raises:
        UnsupportedModelError: If no second derivative of the model passes the check.

    Examples:
        >>> batch = torch.eye(2), torch.zeros(2, 1)
        >>> with curvature_operator(nn.Linear(2, 1, bias=False), nn.MSELoss(), batch) as hessian:
        ...     hessian @ torch.ones(2)
        tensor([1., 1.])
    """
    problem = Problem(model, loss_fn, batches, **options)
    try:
        return CurvatureOperator(ModelOperator(problem, operator))
    except BaseException:
        problem.batches.close()
        raise
