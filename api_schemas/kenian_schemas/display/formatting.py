"""Format numbers and settings. Numbers that are shown together get equally many decimals."""

import math
import statistics
from collections.abc import Iterable, Sequence

from kenian_schemas.catalog import Settings, Value

MISSING = "-"
DIVERGED = "diverged"
_MAX_DECIMALS = 7
_MAX_EXPONENT = 6


def format_numbers(
    values: Iterable[float | None], digits: int = 4, missing: str = MISSING, sign: str = ""
) -> list[str]:
    """Format `values` with the decimals that give their median `digits` significant digits.

    A nonzero value is never rounded to zero, and an extreme one is written with an exponent.
    """
    numbers = list(values)
    decimals = _choose_decimals(numbers, digits)
    return [
        missing if value is None else _format_decimals(value, decimals, sign) for value in numbers
    ]


def format_number(
    value: float | None, digits: int = 4, missing: str = MISSING, sign: str = ""
) -> str:
    return format_numbers([value], digits, missing, sign)[0]


def format_intervals(intervals: Sequence[Sequence[float] | None], digits: int = 3) -> list[str]:
    """Format each interval as "[low, high]", all with the same decimals."""
    bounds = iter(format_numbers((bound for pair in intervals for bound in pair or ()), digits))
    return [f"[{next(bounds)}, {next(bounds)}]" if pair else MISSING for pair in intervals]


def format_means(means: Sequence[float | None], errors: Sequence[float | None]) -> list[str]:
    """Format "mean ± error", with the decimals that give the median error two digits."""
    decimals = _choose_decimals(errors, 2) if any(errors) else _choose_decimals(means, 4)
    decimals = min(decimals, _choose_decimals(means, 6))
    return [
        DIVERGED
        if mean is None
        else " ± ".join(
            _format_decimals(value, decimals) for value in (mean, error) if value is not None
        )
        for mean, error in zip(means, errors, strict=True)
    ]


def format_percentages(
    fractions: Iterable[float | None], digits: int = 3, sign: str = ""
) -> list[str]:
    texts = format_numbers((value and 100 * value for value in fractions), digits, sign=sign)
    return [text if text == MISSING else f"{text}%" for text in texts]


def format_quantities(values: Iterable[float | None], unit: str) -> list[str]:
    return [text if text == MISSING else f"{text} {unit}" for text in format_numbers(values, 3)]


def format_memory(byte_counts: Iterable[int | None]) -> list[str]:
    return format_quantities((count and count / 2**20 for count in byte_counts), "MiB")


def format_count(count: float | None) -> str:
    return MISSING if count is None else f"{count:,.0f}"


def format_p_value(p_value: float) -> str:
    if p_value < 0.001:
        return "<0.001"
    # Three decimals would round these up to the significance level.
    return "<0.050" if 0.0495 <= p_value < 0.05 else f"{p_value:.3f}"


def format_setting(value: Value, digits: int = 6) -> str:
    if isinstance(value, list):
        return f"[{', '.join(format_setting(item, digits) for item in value)}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return "default" if value is None else str(value)


def format_settings(settings: Settings) -> str:
    return ", ".join(f"{name}={format_setting(value)}" for name, value in settings.items())


def format_range(low: float, high: float, unit: str = "") -> str:
    """Format a range of counts, such as "6 to 10 seeds", or "6 seeds" if `low == high`."""
    counts = format_count(low) if low == high else f"{format_count(low)} to {format_count(high)}"
    return f"{counts} {unit}".strip()


def join_words(words: Iterable[str]) -> str:
    """Join `words` as in a sentence: "a, b and c"."""
    *leading, last = words
    return f"{', '.join(leading)} and {last}" if leading else last


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def _choose_decimals(values: Iterable[float | None], digits: int) -> int:
    exponents = [_get_exponent(value) for value in values if value and math.isfinite(value)]
    return max(0, digits - 1 - statistics.median_high(exponents)) if exponents else 0


def _format_decimals(value: float, decimals: int, sign: str = "") -> str:
    if not value or not math.isfinite(value):
        return f"{value:z.{decimals if decimals <= _MAX_DECIMALS else 0}f}"
    exponent = _get_exponent(value)
    if abs(value) < 10.0**-decimals:
        decimals = -exponent
    if decimals > _MAX_DECIMALS or exponent > _MAX_EXPONENT:
        return f"{value:{sign}.2e}"
    return f"{value:{sign}.{decimals if exponent + decimals < 8 else 0}f}"
