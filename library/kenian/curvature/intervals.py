"""Error bars for probe noise, which is skewed, and for the noise of sampling the data."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]

RANK_ONE_SKEWNESS = math.sqrt(8)  # of a squared normal: no Gaussian quadratic form has more
DEFLATED_SKEWNESS = 1.0  # of eight equal eigenvalues, since deflation leaves no dominant one
_PRIOR_DRAWS = 16  # the assumed skewness's weight, in draws
_SIGN_DRAWS = 8  # the weight of its assumed sign
_ROUNDING_ULPS = 100


@dataclass(frozen=True)
class Noise:
    """The variance and skewness of an estimate, and the degrees of freedom of that variance."""

    variance: float = 0.0
    dof: float = math.inf
    skewness: float = 0.0

    def compute_interval(self, value: float, rounding: float = 0.0) -> tuple[float, float]:
        """Return the 95% t interval, lengthened on the side of the long tail.

        A sample without tail draws underestimates both the mean and the variance. So that side
        uses the score bound, in which the variance grows with the distance from the estimate.
        """
        quantile = float(stdtrit(self.dof, 0.975))
        skew_term = quantile * abs(self.skewness) / 2
        half_width = quantile * math.sqrt(self.variance)
        tail_width = half_width * (skew_term + math.hypot(1, skew_term))
        below, above = (half_width, tail_width) if self.skewness >= 0 else (tail_width, half_width)
        return value - below - rounding, value + above + rounding


def estimate_mean_noise(draws: Floats, expected_skewness: float = RANK_ONE_SKEWNESS) -> Noise:
    """Return the noise of Σ_c mean_i draws[i, c], for independent columns of independent draws.

    Few draws underestimate skewness, so it is shrunk towards `expected_skewness`, with the sign of
    the column's mean unless the observed skewness clearly opposes it. The degrees
    of freedom are Welch's, corrected for few draws.
    """
    count = len(draws)
    means = draws.mean(0)
    variances = draws.var(0, ddof=1)
    total = variances.sum()
    if total == 0:
        return Noise()
    shares = variances / total
    observed = (((draws - means) / math.sqrt(total)) ** 3).mean(0)
    tail_signs = np.sign(count * observed + _SIGN_DRAWS * np.sign(means) * shares**1.5)
    assumed = expected_skewness * tail_signs * shares**1.5
    skewness = (count * observed + _PRIOR_DRAWS * assumed).sum() / (count + _PRIOR_DRAWS)
    return Noise(
        variance=float(total / count),
        dof=float((count + 1) / (shares**2).sum() - 2),
        skewness=float(skewness / math.sqrt(count)),
    )


def pool_noise(noises: list[Noise], weights: list[float]) -> Noise:
    """Return the noise of a weighted sum of independent estimates, by Welch's approximation."""
    variances = np.square(weights) * [noise.variance for noise in noises]
    total = variances.sum()
    if total == 0:
        return Noise()
    shares = variances / total
    inverse_dof = float((shares**2 / [noise.dof for noise in noises]).sum())
    return Noise(
        variance=float(total),
        dof=1 / inverse_dof if inverse_dof else math.inf,
        skewness=float((shares**1.5 * [noise.skewness for noise in noises]).sum()),
    )


def bound_rounding_error(per_parameter: Floats, epsilon: float) -> float:
    """Return an upper bound on the total's rounding error at precision `epsilon`."""
    return _ROUNDING_ULPS * epsilon * float(np.abs(per_parameter).sum())


def compute_sampling_stderr(
    contributions: Floats, shares: Floats, probe_variance: float
) -> float | None:
    """Return the standard error from the choice of data, from the variance between its parts.

    Each row of `contributions` independently estimates what each part (a batch or a sample) adds
    to the trace, and `shares` holds the parts' fractions of the data. Products of different rows
    carry no probe noise. A single row does, and `probe_variance` is subtracted for it. None means
    that there is only one part, or that probe noise hides the spread.
    """
    rows, count = len(contributions), np.count_nonzero(shares)
    if count < 2:
        return None
    residuals = contributions - shares * contributions.sum(1, keepdims=True)
    squares = np.square(residuals).sum()
    if rows > 1:
        squares = (np.square(residuals.sum(0)).sum() - squares) / (rows * (rows - 1))
    variance = squares * count / (count - 1) - (probe_variance if rows == 1 else 0)
    return math.sqrt(variance) if variance >= 0 else None
