"""Averages over runs, in which None is a run that diverged or never reached its target."""

import math
import statistics
from collections.abc import Iterable


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if any value is None."""
    all_values = list(values)
    terms = [value / len(all_values) for value in all_values if value is not None]
    return math.fsum(terms) if len(terms) == len(all_values) else None


def compute_median(values: Iterable[float | None]) -> float | None:
    """Return the median with None counted as infinity, or None if the median is not finite."""
    result = statistics.median(math.inf if value is None else value for value in values)
    return result if math.isfinite(result) else None
