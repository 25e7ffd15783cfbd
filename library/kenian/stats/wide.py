"""Distinguish a wide table's arm columns from other metrics and from derived columns."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations

import numpy as np

from kenian.stats.names import (
    GENERIC_WORDS,
    LOSS_WORDS,
    are_compatible,
    find_shared_metrics,
    remove_words,
    split_words,
)
from kenian.tables import Column, Floats, TableError, format_list, quote_text

_DERIVED_WORDS = {
    *("diff", "difference", "delta", "δ", "improvement", "gain", "gap", "change", "reduction"),
    *("ratio", "speedup", "margin", "minus", "std", "sd", "stderr", "time", "seconds"),
    *("winner", "rank", "params", "parameters", "memory", "hours", "minutes"),
}
_MODIFIER_WORDS = {
    *("over", "to", "in", "of", "abs", "absolute", "rel", "relative", "pct", "percent", "pp"),
    *("n", "num", "gpu", "peak", "wall", "s"),
}
_MAX_FORMULA_COLUMNS = 8  # each column is tested against every pair of others


def select_metric_columns(names: Sequence[str], metric: str | None) -> dict[int, str]:
    """Return the arm of each column whose header contains `metric`: `lion` for `lion_acc`.

    If fewer than two do, `metric` is only a label, and every column is an arm.
    """
    arms = {index: remove_words(name, metric or "") for index, name in enumerate(names)}
    matching_arms = {index: arm for index, arm in arms.items() if arm}
    return matching_arms if len(matching_arms) > 1 else dict(enumerate(names))


def require_one_metric(arms: Sequence[str], label: str | None) -> None:
    metrics = find_shared_metrics(arms)
    loss_count = sum(not LOSS_WORDS.isdisjoint(split_words(arm)) for arm in arms)
    if len(metrics) > 1:
        raise TableError(
            f"The columns hold several measures: {format_list(list(metrics))}. Name one as the "
            "metric, or choose the arms.",
            "metric",
        )
    if label and not all(are_compatible(label, metric) for metric in metrics):
        raise TableError(
            f"The columns hold {format_list(list(metrics))}, not {quote_text(label)}.", "metric"
        )
    if sum(metrics.values()) not in (0, len(arms)) or loss_count not in (0, len(arms)):
        raise TableError(
            f"The columns {format_list(arms)} may not all hold the same measure. Choose the arms.",
            "arms",
        )


def find_derived_columns(columns: Sequence[Column]) -> set[int]:
    """Return the indices of columns that are computed from others, by name or by value."""
    column_words = [set(split_words(column.name)) for column in columns]
    arm_words = set().union(
        *(header_words for header_words in column_words if not header_words & _DERIVED_WORDS)
    )
    allowed = _DERIVED_WORDS | _MODIFIER_WORDS | GENERIC_WORDS | LOSS_WORDS | arm_words
    derived = {
        index
        for index, header_words in enumerate(column_words)
        if header_words & _DERIVED_WORDS and header_words <= allowed
    }
    # A header without words is a symbol such as % or ∆.
    derived |= {index for index, header_words in enumerate(column_words) if not header_words}
    values = {}
    for index, column in enumerate(columns if 2 < len(columns) <= _MAX_FORMULA_COLUMNS else ()):
        with suppress(TableError):
            values[index] = column.read_numbers()
    for index, first, second in permutations(values, 3):
        if index not in derived and _is_formula(values[index], values[first], values[second]):
            derived.add(index)
    return derived


def _is_formula(values: Floats, first: Floats, second: Floats) -> bool:
    """Return whether `values` is the difference or ratio of the others, up to rounding."""
    if np.isfinite(values + first + second).sum() < 3 or np.nanmin(values) == np.nanmax(values):
        return False
    with np.errstate(all="ignore"):
        distance = min(np.nanmean(np.abs(values - other)) for other in (first, second))
        if not distance > 2 * np.nanmean(np.abs(first - second)):
            return False
        difference = first - second
        rounding_error = (_get_resolution(first) + _get_resolution(second)) / 2
        fractions = ((difference, 1), (difference, first), (difference, second), (first, second))
        for numerator, denominator in fractions:
            for scale in (1 / np.abs(denominator), 100 / np.abs(denominator)):
                tolerance = _get_resolution(values) + rounding_error * scale
                errors = np.abs(values - numerator * scale)
                if not (errors > tolerance).any() and np.nanmax(errors) < np.nanstd(values):
                    return True
    return False


def _get_resolution(values: Floats) -> float:
    """Return the unit of the last decimal digit that `values` use."""
    finite = values[np.isfinite(values)]
    return 10.0 ** -next((n for n in range(9) if np.array_equal(finite, finite.round(n))), 9)
