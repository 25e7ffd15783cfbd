"""A Gaussian process of cost over settings, with an optional offset for each seed.

scikit-learn's regressor has no such offsets, and takes a second to import.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from kenian_services.planning.space import Floats

_LENGTH_SCALES = (3.0, 5.0, 8.0)
_NOISE_VARIANCES = (0.002, 0.02, 0.1, 0.4)  # relative to the variance of the targets


class Surrogate:
    """The posterior of compressed costs, with hyperparameters of the highest marginal likelihood.

    Costs are compressed to [0, 1], so that outliers barely affect the fit. An infinite cost becomes
    1. Observations with equal `groups` share an unknown offset.
    """

    def __init__(
        self, features: Floats, costs: Sequence[float], groups: Sequence[int] = ()
    ) -> None:
        values = np.array(costs)
        finite = np.isfinite(values)
        compressed, self._cost_scale = np.ones(len(values)), 1.0
        if finite.any():
            excess = values - values[finite].min()
            largest = excess[finite].max()
            self._cost_scale = float(min(np.median(excess), largest) or largest or 1)
            compressed[finite] = excess[finite] / (excess[finite] + self._cost_scale)
        self._mean, self._deviation = compressed.mean(), compressed.std() or 1
        self._features, self._groups = features, tuple(groups)
        targets = (compressed - self._mean) / self._deviation
        self._length_scale, self.noise_variance, self._weights = _fit_weights(
            features.tobytes(), targets.tobytes(), self._groups
        )

    def predict_mean(self, features: Floats) -> Floats:
        """Return the posterior mean in standardized units."""
        return _compute_kernel(features, self._features, self._length_scale) @ self._weights

    def predict_excess(self, features: Floats) -> Floats:
        """Return the predicted cost in its own units, up to a constant."""
        compressed = np.minimum(self._mean + self._deviation * self.predict_mean(features), 0.9)
        excess: Floats = self._cost_scale * compressed / (1 - compressed)
        return excess

    def predict_covariance(self, features: Floats) -> Floats:
        cross = _compute_kernel(features, self._features, self._length_scale)
        prior = _compute_kernel(self._features, self._features, self._length_scale)
        observed = _add_noise(prior, self.noise_variance, self._groups)
        explained = cross @ np.linalg.solve(observed, cross.T)
        return _compute_kernel(features, features, self._length_scale) - explained


@lru_cache(maxsize=8192)  # each planning pass refits the job's finished searches
def _fit_weights(
    feature_bytes: bytes, target_bytes: bytes, groups: tuple[int, ...]
) -> tuple[float, float, Floats]:
    """Return the length scale, the noise variance and the weights of the posterior mean."""
    from scipy.linalg import cho_solve  # slow to import, and the API never needs it

    targets = np.frombuffer(target_bytes)
    features = np.frombuffer(feature_bytes).reshape(len(targets), -1)
    priors = {scale: _compute_kernel(features, features, scale) for scale in _LENGTH_SCALES}
    fits = []
    for length_scale, noise in itertools.product(_LENGTH_SCALES, _NOISE_VARIANCES):
        factor = np.linalg.cholesky(_add_noise(priors[length_scale], noise, groups))
        weights = cho_solve((factor, True), targets, check_finite=False)
        deviance = targets @ weights + 2 * np.log(factor.diagonal()).sum()
        fits.append((deviance, (length_scale, noise, weights)))
    return min(fits, key=lambda fit: fit[0])[1]


def _add_noise(prior: Floats, noise_variance: float, groups: tuple[int, ...]) -> Floats:
    offsets = np.equal.outer(groups, groups) if groups else 0
    covariance: Floats = prior + offsets + noise_variance * np.eye(len(prior))
    return covariance


def _compute_kernel(left: Floats, right: Floats, length_scale: float) -> Floats:
    """Return the Matérn 5/2 kernel."""
    squared = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T
    distance = np.sqrt(5 * squared.clip(0)) / length_scale
    kernel: Floats = (1 + distance + distance**2 / 3) * np.exp(-distance)
    return kernel
