"""Paired significance tests of two arms that ran on the same seeds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, SupportsFloat

import numpy as np
from numpy.typing import NDArray
from scipy import special

from kenian.stats.power import (
    compute_detectable_effect,
    compute_seeds_needed,
    describe_seed_shortage,
)
from kenian.stats.significance import adjust_holm, compute_sign_flip_p, compute_sign_test_p

type Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
type Values = Iterable[SupportsFloat | None]


@dataclass(frozen=True, kw_only=True)
class PairedComparison:
    """Differences are candidate - baseline. An undefined statistic is None: the interval for one
    pair, a mean if a run diverged, and the detectable effect if the seeds are too few."""

    verdict: Verdict
    pairs: int
    wins: int
    losses: int
    ties: int
    test: Literal["sign-flip", "sign"]
    p_value: float
    adjusted_p_value: float
    baseline_mean: float | None = None
    candidate_mean: float | None = None
    mean_difference: float | None = None
    relative_difference: float | None = None
    interval: tuple[float, float] | None = None
    detectable_effect: float | None = None
    seeds_needed: int | None = None
    notes: tuple[str, ...] = ()


def compare_paired(
    baseline_values: Values,
    candidate_values: Values,
    *,
    lower_is_better: bool = True,
    margin: float = 0.01,
    alpha: float = 0.05,
) -> PairedComparison:
    """Compare two arms, given one value for each seed in the same order.

    The verdict is `better` or `worse` if the two-sided sign-flip test gives p < `alpha`;
    `equivalent` for an exact tie, or if two one-sided t tests put the difference within `margin`
    times the baseline's mean; else `inconclusive`. A run that diverged (NaN, infinite or None)
    loses its pair, and then the sign test decides.

    Args:
        baseline_values: The baseline's value on each seed.
        candidate_values: The candidate's value on the same seeds.
        lower_is_better: True for a loss, False for an accuracy.
        margin: The fraction of the baseline's mean within which the arms are equivalent.
        alpha: The significance level.

    Returns:
        The verdict, with its p-value, 95% t interval and power.

    Raises:
        TypeError: If the values are not a sequence of numbers.
        ValueError: If they are empty or differ in length, or `alpha` or `margin` is out of range.

    Examples:
        >>> result = compare_paired([5, 6, 7, 5, 6, 7], [4, 4, 6, 3, 5, 5])
        >>> result.verdict, result.mean_difference, result.p_value
        ('better', -1.5, 0.03125)
    """
    pair = (baseline_values, candidate_values)
    return compare_family([pair], lower_is_better=lower_is_better, margin=margin, alpha=alpha)[0]


def compare_family(
    comparisons: Sequence[tuple[Values, Values]],
    *,
    lower_is_better: bool = True,
    margin: float = 0.01,
    alpha: float = 0.05,
) -> list[PairedComparison]:
    """Run `compare_paired` on each comparison, with Holm's correction across them.

    Args:
        comparisons: The (baseline values, candidate values) of each comparison.
        lower_is_better: As in `compare_paired`.
        margin: As in `compare_paired`.
        alpha: The bound on the chance of any false `better` or `worse` among them.

    Returns:
        One result for each comparison, whose verdict follows its `adjusted_p_value`.

    Raises:
        TypeError: As in `compare_paired`.
        ValueError: As in `compare_paired`.

    Examples:
        >>> results = compare_family([([2] * 7, [1] * 7), ([2] * 7, [2] * 7)])
        >>> [(result.verdict, result.adjusted_p_value) for result in results]
        [('better', 0.03125), ('equivalent', 1.0)]
    """
    if not 0 < alpha < 0.5:
        raise ValueError(f"alpha must be between 0 and 0.5, not {alpha}")
    if not 0 <= margin < math.inf:
        raise ValueError(f"margin must be a finite fraction of at least 0, not {margin}")
    results = [
        _build_comparison(*_read_pairs(*pair), lower_is_better, margin, alpha, len(comparisons))
        for pair in comparisons
    ]
    adjusted = adjust_holm([result.p_value for result, _ in results])
    return [
        replace(result, adjusted_p_value=p, verdict=verdict if p < alpha else result.verdict)
        for (result, verdict), p in zip(results, adjusted, strict=True)
    ]


def _read_pairs(
    baseline_values: Values, candidate_values: Values
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    baseline = _read_values("baseline_values", baseline_values)
    candidate = _read_values("candidate_values", candidate_values)
    if len(baseline) != len(candidate):
        raise ValueError(
            f"the baseline has {len(baseline)} values and the candidate {len(candidate)}: give "
            "one for each seed, with NaN for a run that diverged"
        )
    return baseline, candidate


def _read_values(name: str, values: Values) -> NDArray[np.float64]:
    if isinstance(values, str | bytes | Mapping | set | frozenset):
        raise TypeError(f"{name} must list numbers in seed order, not be a {type(values).__name__}")
    try:
        array = np.array([math.nan if value is None else float(value) for value in values])
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold one number for each seed: {error}") from error
    if not len(array):
        raise ValueError(f"{name} is empty")
    return array


def _build_comparison(
    baseline: NDArray[np.float64],
    candidate: NDArray[np.float64],
    lower_is_better: bool,
    margin: float,
    alpha: float,
    comparison_count: int,
) -> tuple[PairedComparison, Verdict]:
    """Return the comparison with its non-significant verdict, and the verdict if significant."""
    sign = 1 if lower_is_better else -1
    baseline_cost, candidate_cost = (
        np.where(np.isfinite(values), sign * values, np.inf) for values in (baseline, candidate)
    )
    pairs = len(baseline)
    wins = int((candidate_cost < baseline_cost).sum())
    losses = int((candidate_cost > baseline_cost).sum())
    shortage = describe_seed_shortage(pairs, comparison_count, alpha)
    p_value = compute_sign_test_p(wins, losses)
    result = PairedComparison(
        verdict="inconclusive",
        pairs=pairs,
        wins=wins,
        losses=losses,
        ties=pairs - wins - losses,
        test="sign",
        p_value=p_value,
        adjusted_p_value=p_value,
        baseline_mean=_compute_mean(baseline),
        candidate_mean=_compute_mean(candidate),
        notes=(shortage,) if shortage else (),
    )
    if result.baseline_mean is None or result.candidate_mean is None:
        note = (
            f"The baseline diverged on {np.isinf(baseline_cost).sum()} of {pairs} seeds and the "
            f"candidate on {np.isinf(candidate_cost).sum()}. A diverged run loses its seed, so "
            "there is no mean difference, and the verdict counts only the seeds won and lost."
        )
        return replace(result, notes=(note, *result.notes)), "better" if wins > losses else "worse"

    differences = candidate - baseline
    mean = float(differences.mean())
    is_equivalent = result.ties == pairs
    if pairs > 1:
        # A diverging run can end finite and huge, so keep the squares from overflowing.
        scale = float(np.abs(differences).max()) or 1.0
        deviation = float((differences / scale).std(ddof=1)) * scale
        stderr = deviation / math.sqrt(pairs)
        half_width = float(special.stdtrit(pairs - 1, 0.975)) * stderr
        one_sided_width = float(special.stdtrit(pairs - 1, 1 - alpha)) * stderr
        is_equivalent |= abs(mean) + one_sided_width < margin * abs(result.baseline_mean)
        level = alpha / comparison_count
        result = replace(
            result,
            interval=(mean - half_width, mean + half_width),
            detectable_effect=None
            if shortage
            else compute_detectable_effect(deviation, pairs, level),
            seeds_needed=compute_seeds_needed(mean, deviation, level),
        )
    result = replace(
        result,
        verdict="equivalent" if is_equivalent else "inconclusive",
        test="sign-flip",
        p_value=compute_sign_flip_p(differences),
        mean_difference=mean,
        relative_difference=mean / abs(result.baseline_mean) if result.baseline_mean else None,
    )
    return result, "better" if sign * mean < 0 else "worse"


def _compute_mean(values: NDArray[np.float64]) -> float | None:
    return float(values.mean()) if np.isfinite(values).all() else None
