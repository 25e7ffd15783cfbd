"""Converge the top k Ritz pairs, and verify that no copy of a repeated eigenvalue is missing."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kenian.curvature.intervals import Floats, bound_rounding_error
from kenian.curvature.options import EstimatorOptions
from kenian.curvature.spectrum.krylov import KrylovBasis

_MIN_SCALE = 0.01  # of the matrix's norm: a value near zero has no relative accuracy
_MISS_PROBABILITY = 1e-4


def compute_tolerances(
    values: Floats, norm: float, epsilon: float, estimator_options: EstimatorOptions
) -> Floats:
    """Return the residuals at which `values` have converged."""
    scales = np.maximum(np.abs(values), _MIN_SCALE * norm)
    return np.maximum((estimator_options.rtol or 0) * scales, epsilon * norm) + 1e-300


def report_progress(
    error_ratio: float, epsilon: float, estimator_options: EstimatorOptions
) -> None:
    """Report progress by the residual's logarithm, since the residual falls geometrically."""
    log_range = max(1.0, -math.log(estimator_options.rtol or epsilon))
    estimator_options.progress(0.9 * max(0.0, 1 - math.log(error_ratio) / log_range))


class EigenvalueSearch:
    """Chooses the vectors that `basis` multiplies.

    One start vector spans a single direction of each eigenspace. So after convergence a random one
    is added, and each value is tested for a missing eigenvector. That vector's coefficients on the
    rows have norm at most 1, which bounds its overlap with the random one. The test passes once so
    small an overlap has probability `_MISS_PROBABILITY`. If the vector exists, it appears among the
    Ritz values before that.
    """

    def __init__(self, basis: KrylovBasis, k: int, estimator_options: EstimatorOptions) -> None:
        self._basis, self._k, self._estimator_options = basis, k, estimator_options
        self.notes: list[str] = []
        self._under_test: dict[float, tuple[int, float]] = {}  # known multiplicity and tolerance
        self._complete_values: list[float] = []

    def run(self, initial_vectors: Iterable[Tensor] = ()) -> bool:
        """Return whether the search converged within the budget and the basis's capacity."""
        basis = self._basis
        while (weights := self._select_weights()) is not None:
            if basis.operator.products >= self._estimator_options.max_products:
                return False
            needs_start_vector = not weights.any()
            if not self._free_rows(1 + needs_start_vector):
                self.notes.append("memory is too small to look for more copies of an eigenvalue.")
                return False
            if needs_start_vector:
                basis.add_start_vector(() if basis.size else initial_vectors)
                for value, (_, tolerance) in self._under_test.items():
                    basis.add_candidate(value, tolerance)
                weights = np.eye(basis.pending_count)[-1]
            basis.extend(weights)
        return True

    def _select_weights(self) -> Floats | None:
        """Return the pending rows' weights, zeros for a new start vector, or None at the end."""
        values, _, residuals = self._basis.compute_ritz_pairs()
        norm, epsilon = self._basis.norm, self._basis.operator.epsilon
        tolerances = compute_tolerances(values, norm, epsilon, self._estimator_options)
        widths = tolerances + bound_rounding_error(np.array([norm]), epsilon)
        if len(values) < self._k:
            if len(residuals):
                return np.ones(len(residuals))
            return self._request_start_vector(values, widths, np.ones(len(values), dtype=bool))
        error_ratios = (np.linalg.norm(residuals, axis=0) / tolerances)[: self._k]
        if error_ratios.max() > 1:
            report_progress(error_ratios.max(), epsilon, self._estimator_options)
            return residuals[:, np.argmax(error_ratios > 1)]
        return self._test_multiplicities(values, widths)

    def _test_multiplicities(self, values: Floats, tolerances: Floats) -> Floats | None:
        basis, last = self._basis, self._k - 1
        self._estimator_options.progress(0.9)

        def is_near(value: float) -> NDArray[np.bool]:
            return np.asarray(np.abs(values - value) <= tolerances)

        cutoff = values[last] + tolerances[last]  # a copy of the last value would change nothing
        for value, columns in list(basis.candidates.items()):
            if value > cutoff and is_near(value).sum() <= self._under_test[value][0]:
                # The coefficients of least norm that give an overlap of 1.
                free_columns, start_column = columns[:, :-1], columns[:, -1]
                solution = np.linalg.lstsq(free_columns, start_column, rcond=0)[0]
                coefficients = start_column - free_columns @ solution
                if coefficients @ coefficients > basis.operator.size / _MISS_PROBABILITY**2:
                    self._complete_values.append(value)
                elif (weights := coefficients[basis.multiplied_count : basis.size]).any():
                    return np.asarray(weights)
            del basis.candidates[value]
        is_untested = values > cutoff
        for value in self._complete_values:
            is_untested &= ~is_near(value)
        if basis.size == basis.operator.size:
            return np.ones(basis.pending_count) if basis.pending_count else None
        if is_untested.any():
            return self._request_start_vector(values, tolerances, is_untested)
        return None

    def _request_start_vector(
        self, values: Floats, tolerances: Floats, is_untested: NDArray[np.bool]
    ) -> Floats:
        self._basis.candidates.clear()
        multiplicities = (np.abs(values - values[is_untested, None]) <= tolerances).sum(1)
        entries = zip(multiplicities.tolist(), tolerances[is_untested].tolist(), strict=True)
        self._under_test = dict(zip(values[is_untested].tolist(), entries, strict=True))
        return np.zeros(0)

    def _free_rows(self, count: int) -> bool:
        """Restart if fewer than `count` rows are free, and return whether enough are now."""
        basis = self._basis
        max_multiplied = len(basis.rows) - basis.pending_count - count
        if basis.multiplied_count > max_multiplied >= self._k:
            basis.restart(max(self._k, 2 * max_multiplied // 3))
        return basis.multiplied_count <= max_multiplied
