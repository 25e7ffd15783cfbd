"""Estimate the multiple of its steps that the baseline needs to match a candidate.

Intermediate losses are biased, since the learning rate has not decayed yet. So the baseline is
tuned and fully trained at several step counts, and each seed's values are interpolated between
them. The interval holds the multiples at which a paired t test finds no difference, once each arm
is credited with its tuning allowance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

INITIAL_MULTIPLES = (0.5, 2.0)
MIN_MULTIPLE, MAX_MULTIPLE = 0.25, 4.0
_RESOLUTION = 1 / 8  # the minimum distance between tried multiples, in octaves
_POINTS_PER_OCTAVE = 256


@dataclass(frozen=True)
class Match:
    """A multiple of the baseline's steps and its 95% interval. None is outside the tried range."""

    speedup: float | None
    low: float | None
    high: float | None
    is_behind: bool  # whether the baseline's mean is worse at a multiple of 1
    has_plateaued: bool  # whether the baseline's extrapolated gains never reach the candidate


def find_match(
    deficits: Mapping[float, Sequence[float]], allowances: Mapping[float, tuple[float, float]]
) -> Match:
    """Find the multiple of the baseline's steps that matches the candidate.

    Both arguments are keyed by multiple, including 1. `deficits` holds the baseline's cost minus
    the candidate's by seed, and `allowances` the baseline's and the candidate's tuning allowance.
    """
    from scipy.interpolate import PchipInterpolator

    multiples = sorted(deficits)
    octaves, values = np.log2(multiples), np.array([deficits[multiple] for multiple in multiples])
    count = math.ceil(_POINTS_PER_OCTAVE * np.ptp(octaves))
    grid = np.union1d(np.linspace(octaves[0], octaves[-1], count), octaves)
    curves = PchipInterpolator(octaves, values)(grid)
    curves[np.searchsorted(grid, octaves)] = values  # an exact tie stays exact
    mean, seed_count = curves.mean(1), values.shape[1]
    half_width = np.full(len(grid), np.inf)
    if seed_count > 1:
        quantile = special.stdtrit(seed_count - 1, 0.975)
        half_width = quantile * curves.std(1, ddof=1) / math.sqrt(seed_count)

    origin = int(np.searchsorted(grid, 0))
    is_behind = bool(mean[origin] > 0)
    scan_order = np.arange(origin, len(grid)) if is_behind else np.arange(origin, -1, -1)
    crossings = scan_order[mean[scan_order] <= 0 if is_behind else mean[scan_order] >= 0]
    match_index = crossings[0] if len(crossings) else scan_order[-1]
    baseline_allowance, candidate_allowance = (
        np.interp(grid, octaves, [allowances[multiple][side] for multiple in multiples])
        for side in (0, 1)
    )
    is_worse = mean - baseline_allowance > half_width
    too_short = np.flatnonzero(is_worse[: match_index + 1])
    is_better = mean + candidate_allowance < -half_width
    too_long = match_index + np.flatnonzero(is_better[match_index:])

    def get_multiple(indices: np.ndarray) -> float | None:
        return float(2 ** grid[indices[0]]) if len(indices) else None

    doubling_deficits = values.mean(1)[[*map(_is_integer_octave, octaves)]]
    has_plateaued = not len(crossings) and is_worse[-1] and _has_plateaued(doubling_deficits)
    return Match(
        get_multiple(crossings),
        get_multiple(too_short[::-1]),
        get_multiple(too_long),
        is_behind,
        bool(has_plateaued),
    )


def list_outer_multiples(match: Match) -> list[float]:
    """Return the minimum or maximum multiple for each side on which the interval is still open."""
    needs_longer = match.high is None and not match.has_plateaued
    return [MIN_MULTIPLE] * (match.low is None) + [MAX_MULTIPLE] * needs_longer


def list_inner_multiples(match: Match) -> list[float]:
    """Return the multiple nearest to `match.speedup`, unless it is a power of 2. The interval
    covers seed noise but not interpolation error, which can be larger between powers of 2."""
    if match.speedup is None:
        return []
    octaves = round(math.log2(match.speedup) / _RESOLUTION) * _RESOLUTION
    return [] if _is_integer_octave(octaves) else [2**octaves]


def _is_integer_octave(octaves: float) -> bool:
    return abs(octaves - round(octaves)) < _RESOLUTION / 2


def _has_plateaued(deficits: np.ndarray) -> bool:
    """Return whether the last doubling gained nothing or, after at least three, the geometric
    extrapolation of the gains sums to less than half of the last deficit."""
    gains = -np.diff(deficits)
    if len(gains) and gains[-1] <= 0:
        return True
    if len(gains) < 3 or gains[-1] >= gains[-2]:
        return False
    return bool(gains[-1] ** 2 / (gains[-2] - gains[-1]) < deficits[-1] / 2)
