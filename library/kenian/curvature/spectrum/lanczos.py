"""Lanczos's three-term recurrence, which needs three vectors however many steps it takes."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian.curvature.intervals import Floats
from kenian.curvature.operators.base import Operator, to_floats
from kenian.curvature.probes import fill_uniform

type Tridiagonal = tuple[Floats, Floats]
"""The diagonal and the off-diagonal, whose last entry is the final residual's norm."""

COLUMN_BLOCK_SIZE = 2**20
# A CPU's BLAS sums sequentially: over 2²⁰ float32 elements it can lose 1e-4 of the result.
_CPU_DOT_BLOCK_SIZE = 2**14
_BREAKDOWN_ULPS = 10


def iterate_lanczos(
    operator: Operator, current: Tensor, steps: int, reorthogonalize: bool = False
) -> Iterator[list[Tridiagonal]]:
    """Yield each run's matrix after each step. The runs start at, and overwrite, `current`.

    The runs advance together, so that an uncached graph is built once for them all.
    """

    def to_column(values: Floats) -> Tensor:
        return torch.from_numpy(values).to(operator.prototype)[:, None]

    previous = current.div_(to_column(np.sqrt(compute_inner_products(current, current))))
    diagonal, off_diagonal = np.zeros((2, len(current), steps + 1))
    lengths = np.zeros(len(current), dtype=int)
    is_finished = np.zeros(len(current), dtype=bool)
    basis = current.new_empty(len(current), steps * reorthogonalize, operator.size)
    for step in range(steps):
        residual = operator.multiply(current).rows.addcmul_(
            previous, to_column(-off_diagonal[:, step])
        )
        diagonal[:, step] = compute_inner_products(residual, current)
        residual.addcmul_(current, to_column(-diagonal[:, step]))
        if reorthogonalize:
            basis[:, step] = current
            for rows, vector in zip(basis[:, : step + 1], residual, strict=True):
                vector.addmv_(rows.T, rows @ vector, alpha=-1)
        residual_norms = np.sqrt(compute_inner_products(residual, residual))
        lengths += ~is_finished
        is_finished |= is_exhausted(
            residual_norms, np.hypot(diagonal, off_diagonal).max(1), operator
        )
        off_diagonal[:, step + 1] = np.where(is_finished, 0, residual_norms)
        yield [
            (a[:n], b[1 : n + 1]) for a, b, n in zip(diagonal, off_diagonal, lengths, strict=True)
        ]
        if is_finished.all():
            return
        previous, current = (
            current,
            residual.div_(to_column(np.where(is_finished, np.inf, residual_norms))),
        )


def fill_start_vector(
    row: Tensor, seed: int, index: int, initial_vectors: Iterable[Tensor] = ()
) -> Tensor:
    """Fill `row` with random vector `index` of `seed`, plus each normalized initial vector.

    The random term stays in a warm start, so that an eigenvector orthogonal to `initial_vectors`
    has the overlap that it would have in a cold start.
    """
    fill_uniform(row, seed, index)
    for vector in initial_vectors:
        vector = vector.to(row)
        if norm := float(vector.norm()):
            row.add_(vector, alpha=1 / norm)
    return row


def compute_inner_products(first: Tensor, second: Tensor) -> Floats:
    """Dot each row of `first` with `second` or its matching row, adding blocks in float64."""
    block_size = _CPU_DOT_BLOCK_SIZE if first.is_cpu else COLUMN_BLOCK_SIZE
    pairs = zip(first.split(block_size, 1), second.split(block_size, -1), strict=True)
    block_sums = [a @ b if b.ndim == 1 else torch.linalg.vecdot(a, b) for a, b in pairs]
    sums: Floats = to_floats(torch.stack(block_sums)).sum(0)
    return sums


def is_exhausted(
    length: Floats | float, norm: Floats | float, operator: Operator
) -> NDArray[np.bool]:
    """Return whether a residual of norm `length` is only rounding error of a matrix's `norm`."""
    return np.asarray(length <= _BREAKDOWN_ULPS * operator.epsilon * norm)
