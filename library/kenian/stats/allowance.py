"""A paired sign-flip test in which each arm is credited with what more tuning could give it.

The p-value and the interval come from the same array, the means of all subsets of the differences
(Hartigan's typical values), so the interval excludes 0 exactly if the p-value is significant.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from kenian.stats.paired import PairedComparison, Verdict, compare_paired
from kenian.stats.power import compute_detectable_effect, compute_seeds_needed
from kenian.stats.significance import compute_sign_test_p

MAX_ENUMERATED_PAIRS = 20
_SUBSET_SAMPLES = 1 << 15
_MAX_MASK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class AllowanceTest:
    """Paired values, with None for a diverged run, and each arm's tuning allowance.

    An arm wins only if the test is still significant after the other arm's values are improved by
    that arm's allowance. Each method takes the two-sided significance `level` of this one test.

    Examples:
        >>> test = AllowanceTest((5.0, 6.0, 7.0) * 2, (4.0, 5.0, 6.0) * 2, baseline_allowance=0.5)
        >>> test.p_value, test.get_verdict(0.05), test.compute_interval(0.05)
        (0.03125, 'better', (-1.0, -0.5))
    """

    baseline: tuple[float | None, ...]
    candidate: tuple[float | None, ...]
    baseline_allowance: float = 0.0
    candidate_allowance: float = 0.0
    lower_is_better: bool = True
    margin: float = 0.01

    @property
    def differences(self) -> tuple[float, ...] | None:
        """The candidate's cost minus the baseline's on each seed; None if a run diverged."""
        baseline, candidate = self._get_costs()
        if not np.isfinite([baseline, candidate]).all():
            return None
        return tuple((candidate - baseline).tolist())

    @property
    def is_tie(self) -> bool:
        return self.baseline == self.candidate and self.differences is not None

    @property
    def p_value(self) -> float:
        """The two-sided p-value, with no correction for other tests."""
        return min(self._compute_p_values())

    def compute_interval(self, level: float) -> tuple[float, float] | None:
        """Return the interval of candidate - baseline; None if the pairs are too few for it."""
        if (differences := self.differences) is None:
            return None
        if self.is_tie:
            return 0.0, 0.0
        means = _compute_subset_means(differences)
        tail_count = math.ceil(level / 2 * (len(means) + 1)) - 1
        if tail_count < 1:
            return None
        low = float(means[tail_count - 1]) - self.candidate_allowance
        high = float(means[-tail_count]) + self.baseline_allowance
        return (low, high) if self.lower_is_better else (-high, -low)

    def get_verdict(self, level: float) -> Verdict:
        """Return the verdict; `equivalent` needs the whole interval within `margin`."""
        better_p, worse_p = self._compute_p_values()
        if min(better_p, worse_p) < level:
            return "better" if better_p < worse_p else "worse"
        interval = self.compute_interval(level)
        tolerance = self.margin * abs(float(self._get_costs()[0].mean()))
        if self.is_tie or (interval and max(map(abs, interval)) < tolerance):
            return "equivalent"
        return "inconclusive"

    def build_comparison(self, level: float, adjusted_p_value: float) -> PairedComparison:
        """Return the verdict at `level`, with the means, the wins and the power."""
        comparison = compare_paired(
            self.baseline, self.candidate, lower_is_better=self.lower_is_better
        )
        interval = self.compute_interval(level)
        detectable_effect = seeds_needed = None
        if (differences := self.differences) and len(differences) > 1:
            mean = math.fsum(differences) / len(differences)
            deviation = math.hypot(*(d - mean for d in differences)) / (len(differences) - 1) ** 0.5
            allowance = self.baseline_allowance if mean < 0 else self.candidate_allowance
            seeds_needed = compute_seeds_needed(max(0, abs(mean) - allowance), deviation, level)
            if interval and not self.is_tie:
                effect = compute_detectable_effect(deviation, len(differences), level)
                detectable_effect = effect + allowance
        return replace(
            comparison,
            verdict=self.get_verdict(level),
            p_value=adjusted_p_value,
            adjusted_p_value=adjusted_p_value,
            interval=interval,
            detectable_effect=detectable_effect,
            seeds_needed=seeds_needed,
            notes=() if differences else comparison.notes[:1],  # the note on diverged runs
        )

    def _get_costs(self) -> NDArray[np.float64]:
        values = np.array([self.baseline, self.candidate], dtype=np.float64)
        return np.where(np.isfinite(values), values if self.lower_is_better else -values, np.inf)

    def _compute_p_values(self) -> tuple[float, float]:
        """Return the doubled one-sided p-values of `better` and of `worse`."""
        if (differences := self.differences) is None:
            baseline, candidate = self._get_costs()
            return (
                _compute_win_p(candidate, baseline - self.baseline_allowance),
                _compute_win_p(baseline, candidate - self.candidate_allowance),
            )
        means = _compute_subset_means(differences)
        not_better = int((means + self.baseline_allowance >= 0).sum())
        not_worse = int((means - self.candidate_allowance <= 0).sum())
        scale = 2 / (len(means) + 1)
        return min(1.0, scale * (1 + not_better)), min(1.0, scale * (1 + not_worse))


def _compute_win_p(costs: NDArray[np.float64], rival_costs: NDArray[np.float64]) -> float:
    wins, losses = int((costs < rival_costs).sum()), int((costs > rival_costs).sum())
    return compute_sign_test_p(wins, losses) if wins > losses else 1.0


def _compute_subset_means(differences: tuple[float, ...]) -> NDArray[np.float64]:
    """Return the sorted means of all non-empty subsets, or of a seeded sample of them."""
    if len(differences) > MAX_ENUMERATED_PAIRS:
        return _sample_subset_means(differences)
    return _enumerate_subset_means(differences)


@lru_cache(maxsize=8)  # up to 8 MB each
def _enumerate_subset_means(differences: tuple[float, ...]) -> NDArray[np.float64]:
    sums, sizes = np.zeros(1), np.zeros(1)
    for difference in differences:
        sums, sizes = np.concatenate([sums, sums + difference]), np.concatenate([sizes, sizes + 1])
    return np.sort(sums[1:] / sizes[1:])


@lru_cache(maxsize=128)
def _sample_subset_means(differences: tuple[float, ...]) -> NDArray[np.float64]:
    generator, values = np.random.default_rng(0), np.array(differences)
    chunk_count = math.ceil(_SUBSET_SAMPLES * len(values) / _MAX_MASK_ELEMENTS)
    means = []
    for _ in range(chunk_count):
        masks = generator.integers(0, 2, (_SUBSET_SAMPLES // chunk_count, len(values)), np.bool_)
        masks = masks[masks.any(1)]
        means.append(masks @ values / masks.sum(1))
    return np.sort(np.concatenate(means))
