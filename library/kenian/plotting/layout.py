"""Wrap a figure's labels and compute the margins for them.

Widths come from the font's metrics: matplotlib's layout engines need a second drawing pass, and
wrap no text.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ft2font import LoadFlags
from matplotlib.ticker import ScalarFormatter

# Lengths are in inches, for 10-point text.
_EM, _LINE_HEIGHT, _MARGIN, _TICK_LENGTH = 10 / 72, 0.175, 0.08, 0.11
_LEGEND_HANDLE_WIDTH = 3.5 * _EM  # includes the padding on both sides
_MAX_ROW_LABEL_FRACTION = 0.52  # of the figure's width
_WORD = re.compile(r"\([^()]{1,20}\)\s*|(?:[^\s_/,.-]|[.,-](?=\d))*[\s_/,.-]*")
_NON_NUMERIC = re.compile(r"[^-+−.,\de]")

type _Wrapper = Callable[[float, str], str]


def fit_labels(figure: Figure, axes: Axes, escape_missing_glyphs: bool) -> None:
    """Position `axes` so that no label is clipped by `figure`.

    The figure keeps its width, and grows taller if labels need extra lines. With
    `escape_missing_glyphs`, a character that the font lacks is written as its code point.
    """
    figure_width, figure_height = figure.get_size_inches()
    wrap = partial(_wrap_text, escape_missing_glyphs)
    for axis in (axes.xaxis, axes.yaxis):
        magnitude = max(map(abs, axis.get_view_interval()))
        if isinstance(axis.get_major_formatter(), ScalarFormatter) and not 1e-3 < magnitude < 1e6:
            axis.set_major_formatter(lambda value, _: f"{value:.4g}".replace("-", "−"))

    rows = _wrap_ticks(axes.yaxis, partial(wrap, _MAX_ROW_LABEL_FRACTION * figure_width))
    row_height = _count_lines(rows.values()) * (_LINE_HEIGHT + 0.03)
    height = max(figure_height - 0.8, len(rows) * row_height)
    axes.set_ylabel(wrap(height, axes.get_ylabel()))
    y_label_width = _LINE_HEIGHT * _count_lines([axes.get_ylabel()])
    left = _MARGIN + y_label_width + 0.06 * bool(y_label_width)
    left = max(0.3, left + _measure_width(rows.values()) + _TICK_LENGTH)
    width = figure_width - left - 0.24

    columns = _get_tick_labels(axes.xaxis)
    column_spacing = width * np.diff(sorted(columns)).min(initial=1)
    if any(_NON_NUMERIC.search(text) for text in columns.values()):
        columns = _wrap_ticks(axes.xaxis, partial(wrap, column_spacing - 0.12))
    elif _measure_width(columns.values()) > column_spacing - 0.06:  # numbers never wrap
        axes.set_xticks(_get_visible_ticks(axes.xaxis)[::2], list(columns.values())[::2])
    for fraction, text in columns.items():
        if fraction > 0.5:
            available = figure_width - left - _MARGIN - _measure_width([text]) / 2
            width = min(width, available / fraction)
    axes.set_xlabel(wrap(width + 0.2, axes.get_xlabel()))
    tick_height = _TICK_LENGTH + _LINE_HEIGHT * _count_lines(columns.values())
    bottom = tick_height + _LINE_HEIGHT * _count_lines([axes.get_xlabel()]) + _MARGIN

    total_height = bottom + height + _fit_legend(axes, figure_width, left, wrap) + 0.16
    figure.set_size_inches(figure_width, total_height)
    axes.set_position(
        (left / figure_width, bottom / total_height, width / figure_width, height / total_height)
    )
    axes.xaxis.set_label_coords(0.5, -(tick_height + 0.03) / height)
    axes.yaxis.set_label_coords((_MARGIN + y_label_width - left) / width, 0.5)
    axes.set_title("", y=1)


def _fit_legend(axes: Axes, figure_width: float, left: float, wrap: _Wrapper) -> float:
    """Move the legend above the axes, in as many columns as fit, and return its height."""
    if (legend := axes.get_legend()) is None:
        return 0
    available = figure_width - 2 * _MARGIN
    max_label_width = available - _LEGEND_HANDLE_WIDTH
    labels = [wrap(max_label_width, text.get_text()) for text in legend.get_texts()]
    for column_count in range(len(labels), 0, -1):
        columns = np.array_split(np.array(labels, dtype=object), column_count)  # as matplotlib does
        width = sum(_measure_width(column) + _LEGEND_HANDLE_WIDTH for column in columns)
        if width <= available:
            break
    start = max(_MARGIN, min(left, figure_width - _MARGIN - width))
    axes.legend(
        list(filter(None, legend.legend_handles)),
        labels,
        loc="upper left",
        ncols=column_count,
        bbox_to_anchor=(start / figure_width, 0.98),
        bbox_transform=axes.figure.transFigure,
    )
    return max(
        sum(_LINE_HEIGHT * _count_lines([label]) + 0.04 for label in column) for column in columns
    )


def _get_visible_ticks(axis: Axis) -> list[float]:
    low, high = sorted(axis.get_view_interval())
    tolerance = 1e-9 * (high - low) * (axis.get_scale() == "linear")
    ticks = axis.get_majorticklocs()
    return [tick for tick in ticks if low - tolerance <= tick <= high + tolerance]


def _get_tick_labels(axis: Axis) -> dict[float, str]:
    """Return the label of each visible tick, keyed by its position as a fraction of the axis."""
    ticks, visible_ticks = list(axis.get_majorticklocs()), _get_visible_ticks(axis)
    labels = dict(zip(ticks, axis.get_major_formatter().format_ticks(ticks), strict=True))
    values = np.array([*axis.get_view_interval(), *visible_ticks])
    start, end, *positions = axis.get_transform().transform(values)
    return {
        (position - start) / (end - start): labels[tick]
        for position, tick in zip(positions, visible_ticks, strict=True)
    }


def _wrap_ticks(axis: Axis, wrap: Callable[[str], str]) -> dict[float, str]:
    labels = _get_tick_labels(axis)
    if (wrapped := {fraction: wrap(text) for fraction, text in labels.items()}) != labels:
        axis.set_ticks(_get_visible_ticks(axis), list(wrapped.values()))
    return wrapped


def _wrap_text(escape_missing_glyphs: bool, max_width: float, text: str) -> str:
    """Break `text` into lines of at most `max_width`, after a space or punctuation if possible."""
    lines: list[str] = []
    for paragraph in text.split("\n"):
        lines.append("")
        printable = "".join(_to_printable(char, escape_missing_glyphs) for char in paragraph)
        for word in _WORD.findall(printable):
            for fragment in [word] if _measure_width([word.rstrip()]) <= max_width else word:
                if lines[-1] and _measure_width([(lines[-1] + fragment).rstrip()]) > max_width:
                    lines.append("")
                lines[-1] += fragment
    return "\n".join(line.rstrip() for line in lines)


def _to_printable(char: str, escape_missing_glyphs: bool) -> str:
    if char in "\ufffe\uffff" or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp"):
        return " "  # XML rejects these
    if escape_missing_glyphs and _get_advance(char) is None:
        return f"U+{ord(char):04X} "  # the placeholder box would make different names look equal
    return char


def _count_lines(texts: Iterable[str]) -> int:
    return max((text.count("\n") + 1 for text in texts if text), default=0)


def _measure_width(texts: Iterable[str]) -> float:
    lines = (map(_get_advance, line) for text in texts for line in text.split("\n"))
    widths = (sum(1.2 * _EM if advance is None else advance for advance in line) for line in lines)
    return max(widths, default=0)


@cache
def _get_advance(char: str) -> float | None:
    """Return the character's width, or None if the font lacks it."""
    font = get_font(findfont("DejaVu Sans"))
    if not font.get_char_index(ord(char)):
        return None
    if unicodedata.combining(char):
        return 0
    return _EM * font.load_char(ord(char), LoadFlags.NO_SCALE).horiAdvance / font.units_per_EM
