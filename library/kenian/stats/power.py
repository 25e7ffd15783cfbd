"""Power analysis of the paired t test, at the significance level alpha / comparisons."""

import bisect
import math

from scipy import special

POWER = 0.8
MAX_SEEDS = 1_000_000


def get_min_seeds(comparisons: int = 1, alpha: float = 0.05) -> int:
    """Return the minimum seed count at which a win on every seed is significant.

    n seeds give at best p = 2/2ⁿ, and Holm's correction multiplies it by `comparisons`.
    """
    return math.floor(math.log2(2 * comparisons / alpha)) + 1


def describe_seed_shortage(seeds: int, comparisons: int = 1, alpha: float = 0.05) -> str | None:
    """Return a warning if no result on `seeds` seeds can be significant, or else None."""
    min_seeds = get_min_seeds(comparisons, alpha)
    if seeds >= min_seeds:
        return None
    min_p = min(1.0, comparisons * 2.0 ** (1 - seeds))
    qualifier = f" after correction for {comparisons} comparisons" if comparisons > 1 else ""
    seed_phrase = "1 seed is" if seeds == 1 else f"{seeds} seeds are"
    return (
        f"{seed_phrase} too few to show a difference: the smallest possible p{qualifier} is "
        f"{min_p:.3g}, not under {alpha:g}. Use at least {min_seeds}."
    )


def compute_detectable_effect(deviation: float, seeds: int, level: float) -> float:
    """Return the smallest true mean difference that is detected with 80% power."""
    critical_value = special.stdtrit(seeds - 1, 1 - level / 2)
    noncentrality = special.nctdtrinc(seeds - 1, 1 - POWER, critical_value)
    return float(noncentrality * deviation / math.sqrt(seeds))


def compute_seeds_needed(effect: float, deviation: float, level: float) -> int | None:
    """Return the seed count that detects `effect` with 80% power; None if over `MAX_SEEDS`."""
    counts = range(get_min_seeds(1, level), MAX_SEEDS + 1)
    index = bisect.bisect_left(
        counts,
        True,
        key=lambda seeds: compute_detectable_effect(deviation, seeds, level) < abs(effect),
    )
    return counts[index] if index < len(counts) else None
