"""Matrix products with a hand-written backward pass: linear layers and batches of matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenian.taylor.fusion import Orders, run_fused
from kenian.taylor.jet import (
    ZERO,
    Jet,
    Operand,
    Series,
    add_into,
    apply_linear_map,
    as_jet,
    lift_to_jet,
    map_series,
    select_orders,
)
from kenian.taylor.matrices import multiply_matrices
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.taylor.rules.arithmetic import add_jets, multiply_jets
from kenian.taylor.rules.multilinear import propagate_multilinear


def _transpose_series(series: Series) -> Series:
    return map_series(lambda matrix: matrix.mT, series)


class _MatrixProduct:
    """a·b + bias."""

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        a, b, bias = operands
        return add_into(multiply_matrices(a, b), bias), (a, b)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        a, b = saved
        if as_jet(b).value.is_contiguous():
            grad_b = multiply_matrices(_transpose_series(a), gradient, required_orders[1])
        else:  # use b's layout, so that a weight's gradient is contiguous
            grad_b = _transpose_series(
                multiply_matrices(_transpose_series(gradient), a, required_orders[1])
            )
        grad_bias = map_series(lambda c: c.sum(0), select_orders(required_orders[2], gradient))
        grad_a = multiply_matrices(gradient, _transpose_series(b), required_orders[0])
        return grad_a, grad_b, grad_bias


def multiply_batched(a: Operand, b: Operand) -> Jet:
    """Return a @ b over broadcast batch dimensions."""
    a, b = lift_to_jet(a), lift_to_jet(b)
    batch_shape = torch.Size(np.broadcast_shapes(a.value.shape[:-2], b.value.shape[:-2]))

    def stack_matrices(x: Tensor) -> Tensor:
        return x.expand(*batch_shape, *x.shape[-2:]).reshape(batch_shape.numel(), *x.shape[-2:])

    result = run_fused(
        _MatrixProduct(), map_series(stack_matrices, a), map_series(stack_matrices, b), ZERO
    )
    return apply_linear_map(lambda x: x.reshape(*batch_shape, *x.shape[-2:]), result)


def _multiply_rows(x: Operand, matrix: Operand, bias: Operand | None) -> Jet:
    """Return x @ matrix + bias, along the last dimension of x."""
    x = lift_to_jet(x)
    row_shape = x.value.shape[:-1]
    if len(row_shape) != 1:
        x = apply_linear_map(lambda c: c.reshape(row_shape.numel(), c.shape[-1]), x)
    is_bias_fused = (
        bias is not None and lift_to_jet(bias).value.shape == lift_to_jet(matrix).value.shape[1:]
    )
    result = run_fused(
        _MatrixProduct(), x, lift_to_jet(matrix), lift_to_jet(bias) if is_bias_fused else ZERO
    )
    if len(row_shape) != 1:
        result = apply_linear_map(lambda c: c.reshape(*row_shape, c.shape[-1]), result)
    return result if bias is None or is_bias_fused else add_jets(result, bias)


@register_rule("linear")
def _propagate_linear(op: Op, x: Operand, weight: Operand, bias: Operand | None = None) -> Jet:
    if lift_to_jet(weight).value.ndim == 2:
        return _multiply_rows(x, apply_linear_map(Tensor.t, weight), bias)
    result = propagate_multilinear(op, x, weight)
    return result if bias is None else add_jets(result, bias)


@register_rule("matmul linalg_matmul mm bmm")
def _propagate_matmul(op: Op, x: Operand, other: Any = None, *, mat2: Any = None) -> Jet:
    other = mat2 if other is None else other
    left, right = lift_to_jet(x).value, lift_to_jet(other).value
    if min(left.ndim, right.ndim) < 2 or {left.layout, right.layout} != {torch.strided}:
        return propagate_multilinear(op, x, other)
    return _multiply_rows(x, other, None) if right.ndim == 2 else multiply_batched(x, other)


def _add_scaled(x: Any, term: Jet, beta: Any, alpha: Any) -> Jet:
    term = term if alpha == 1 else multiply_jets(term, alpha)
    return term if beta == 0 else add_jets(term, x if beta == 1 else multiply_jets(x, beta))


@register_rule("addmm")
def _propagate_addmm(
    op: Op, x: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1
) -> Jet:
    if beta == alpha == 1:
        return _multiply_rows(mat1, mat2, x)
    return _add_scaled(x, _multiply_rows(mat1, mat2, None), beta, alpha)


@register_rule("baddbmm")
def _propagate_baddbmm(
    op: Op, x: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1
) -> Jet:
    return _add_scaled(x, multiply_batched(batch1, batch2), beta, alpha)


@register_rule("addmv")
def _propagate_addmv(
    op: Op, x: Any, mat: Any, vec: Any, *, beta: float = 1, alpha: float = 1
) -> Jet:
    return _add_scaled(x, propagate_multilinear(torch.mv, mat, vec), beta, alpha)


@register_composite("_grouped_mm")
def _decompose_grouped_mm(
    x: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Multiply each group of rows, which ends at its offset, by its expert's matrix."""
    if (x.ndim, mat2.ndim) != (2, 3) or offs is None or bias is not None:
        return NotImplemented
    *groups, unused = x.tensor_split(offs.tolist())
    products = [rows @ matrix for rows, matrix in zip(groups, mat2.unbind(), strict=True)]
    return torch.cat([*products, x.new_zeros(len(unused), mat2.shape[2])])
