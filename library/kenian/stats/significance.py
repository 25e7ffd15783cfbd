"""P-values for paired differences, and their correction for multiple comparisons."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

MAX_ENUMERATED = 32
DRAW_COUNT = 20_000
_MAX_CHUNK_SIGNS = 1 << 22


def compute_sign_flip_p(differences: NDArray[np.float64], seed: int = 0) -> float:
    """Return the two-sided p: the fraction of sign patterns whose |sum| is at least as large.

    Exact for up to 32 nonzero differences; else from 20,000 draws, adding one to both
    counts so that the test keeps its level.
    """
    differences = differences[differences != 0]
    # The tolerance keeps mathematically equal sums equal after rounding.
    threshold = abs(differences.sum()) - 1e-12 * np.abs(differences).sum()
    if threshold <= 0:
        return 1.0
    count = len(differences)
    if count <= MAX_ENUMERATED:
        # Meet in the middle: each sum over one half is looked up among the other half's sums.
        left = _enumerate_signed_sums(differences[: count // 2])
        right = np.sort(_enumerate_signed_sums(differences[count // 2 :]))
        extreme_counts = len(right) - np.searchsorted(right, threshold - left)
        return math.ldexp(int(extreme_counts.sum()), 1 - count)
    generator = np.random.default_rng(seed)
    rows = max(1, _MAX_CHUNK_SIGNS // count)
    extreme_count = 0
    for start in range(0, DRAW_COUNT, rows):
        flipped = generator.integers(0, 2, (min(rows, DRAW_COUNT - start), count), dtype=np.bool_)
        sums = differences.sum() - 2 * (flipped @ differences)
        extreme_count += int((np.abs(sums) >= threshold).sum())
    return (extreme_count + 1) / (DRAW_COUNT + 1)


def _enumerate_signed_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums + value, sums - value])
    return sums


def compute_sign_test_p(wins: int, losses: int) -> float:
    """Return the two-sided p of the binomial test that a pair is won as often as lost."""
    if wins == losses:
        return 1.0
    return min(1.0, 2 * float(special.bdtr(min(wins, losses), wins + losses, 0.5)))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, which bound the chance of any false claim in the family."""
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values, dtype=np.float64)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1.0)
    return [float(p) for p in adjusted]
