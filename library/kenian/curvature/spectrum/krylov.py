"""Lanczos with thick restarts (Wu and Simon, 2000), from any number of start vectors."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.intervals import Floats
from kenian.curvature.operators.base import Operator
from kenian.curvature.spectrum.lanczos import (
    COLUMN_BLOCK_SIZE,
    compute_inner_products,
    fill_start_vector,
    is_exhausted,
)


class KrylovBasis:
    """`size` orthonormal `rows`: the first `multiplied_count` have been multiplied by the operator.

    Each such product lies in the span of the rows, and `matrix` holds its coefficients. The other
    rows are pending. The operator is scaled by `sign`, so the target eigenvalues are the largest.
    `rows` is preallocated, and may be on another device than the operator.

    `candidates` maps an eigenvalue to the coefficients that a missing eigenvector of it would have
    on the rows. They are a combination of the columns, one for each row that was pending.
    """

    def __init__(self, operator: Operator, sign: int, rows: Tensor, seed: int) -> None:
        self.operator, self.sign, self.rows = operator, sign, rows
        self.matrix = np.zeros((len(rows), len(rows)))
        self.multiplied_count = self.size = 0
        self.norm = 0.0  # a lower bound of the operator's norm
        self.candidates: dict[float, Floats] = {}
        self._seed, self._start_indices = seed, itertools.count()

    @property
    def pending_count(self) -> int:
        return self.size - self.multiplied_count

    def add_start_vector(self, initial_vectors: Iterable[Tensor] = ()) -> None:
        """Add a random pending row, plus the rows of `initial_vectors` if they are given."""
        index = next(self._start_indices)
        row = fill_start_vector(self.rows[self.size], self._seed, index, initial_vectors)
        row.div_(self._orthogonalize_vector(row, 0)[1])
        self.size += 1

    def extend(self, weights: Floats) -> None:
        """Multiply the combination `weights` of the pending rows, and add the new direction."""
        if len(weights) > 1:
            rotation = np.linalg.qr(weights[:, None], mode="complete").Q
            self._transform_rows(self.multiplied_count, self.size, rotation.T)
        index, size = self.multiplied_count, self.size
        vector, image = self.rows[index : index + 1], self.rows[size : size + 1]
        if self.rows.device == self.operator.prototype.device:
            self.operator.multiply(vector, image)
        else:
            image.copy_(self.operator.multiply(vector.to(self.operator.prototype)).rows)
        first_coupled = int(min(np.flatnonzero(self.matrix[index, :index]), default=index))
        coefficients, length = self._orthogonalize_vector(image[0], first_coupled)
        coefficients *= self.sign
        self.matrix[index, index:size] = self.matrix[index:size, index] = coefficients[index:]
        self.norm = max(self.norm, float(np.hypot(np.linalg.norm(coefficients), length)))
        self.multiplied_count += 1
        has_new_row = size < self.operator.size and not is_exhausted(
            length, self.norm, self.operator
        )
        for value, columns in self.candidates.items():
            remainder = value * columns[index] - self.matrix[index, :size] @ columns[:size]
            if has_new_row:
                columns[size] = remainder / length
            else:  # the remainder must be about zero, which an extra row imposes
                slack = self.operator.epsilon**0.5 * self.norm + 1e-100
                self.candidates[value] = np.vstack([columns, remainder / slack])
        if has_new_row:
            image.div_(self.sign * length)
            self.matrix[index, size] = self.matrix[size, index] = length
            self.size += 1

    def add_candidate(self, value: float, tolerance: float) -> None:
        """Track an eigenvector of `value` orthogonal to the Ritz vectors within `tolerance`."""
        values, vectors, residuals = self.compute_ritz_pairs()
        is_far = np.abs(value - values) > tolerance
        columns = np.zeros((len(self.rows), self.pending_count))
        columns[: self.multiplied_count] = (
            vectors[:, is_far] @ (residuals[:, is_far] / (value - values[is_far])).T
        )
        columns[self.multiplied_count : self.size] = np.eye(self.pending_count)
        self.candidates[value] = columns

    def compute_ritz_pairs(self) -> tuple[Floats, Floats, Floats]:
        """Return the Ritz values in descending order, and as columns their vectors and residuals.

        The vectors are coefficients on the multiplied rows, and the residuals on the pending rows.
        """
        count = self.multiplied_count
        values, vectors = np.linalg.eigh(self.matrix[:count, :count])
        values, vectors = values[::-1], vectors[:, ::-1]
        return values, vectors, self.matrix[count : self.size, :count] @ vectors

    def restart(self, keep_count: int) -> None:
        """Keep only the top `keep_count` Ritz vectors and the pending rows."""
        count, pending_count = self.multiplied_count, self.pending_count
        transform = np.zeros((keep_count + pending_count, self.size))
        transform[:keep_count, :count] = self.compute_ritz_pairs()[1][:, :keep_count].T
        transform[keep_count:, count:] = np.eye(pending_count)
        self._transform_rows(0, self.size, transform)
        self.multiplied_count, self.size = keep_count, keep_count + pending_count

    def _transform_rows(self, start: int, stop: int, transform: Floats) -> None:
        """Replace `rows[start:stop]` by `transform` times them, in place."""
        factors = torch.from_numpy(transform.copy()).to(self.rows)
        for block in self.rows[start:stop].split(COLUMN_BLOCK_SIZE // stop, 1):
            block[: len(transform)] = factors @ block
        full = np.eye(len(self.matrix))
        full[start:stop] = 0
        full[start : start + len(transform), start:stop] = transform
        self.matrix = full @ self.matrix @ full.T
        for columns in self.candidates.values():
            columns[: len(full)] = full @ columns[: len(full)]

    def _orthogonalize_vector(self, vector: Tensor, first_coupled: int) -> tuple[Floats, float]:
        """Project the rows out of `vector`, and return their coefficients and the remaining norm.

        The rows before `first_coupled` overlap it only by rounding, so the first pass skips them.
        """
        coefficients = np.zeros(self.size)

        def project_out(start: int) -> float:
            rows = self.rows[start : self.size]
            if not len(rows):
                return 0.0
            coefficients[start:] += (overlaps := compute_inner_products(rows, vector))
            vector.addmv_(rows.T, torch.from_numpy(overlaps).to(vector), alpha=-1)
            return float(np.linalg.norm(overlaps))

        def compute_norm() -> float:
            return float(compute_inner_products(vector[None], vector)[0] ** 0.5)

        project_out(first_coupled)
        if project_out(0) > (length := compute_norm()):  # cancellation leaves rounding error
            project_out(0)
            length = compute_norm()
        return coefficients, length
