"""Draw traces, eigenvalues, densities, diagonals, sharpness and loss landscapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kenian.plotting import style
from kenian.plotting.axes import (
    LegendEntry,
    add_legend,
    choose_marker,
    draw_band,
    label_rows,
    set_ticks,
    to_floats,
    use_log_scale_if_wide,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 24
_DENSITY_COLORS = (style.BLUE, style.ORANGE, style.MUTED, style.GREEN, style.RED)


class DensityCurve(NamedTuple):
    """A spectral density on `grid`, its 95% band, and the largest eigenvalue that was seen."""

    grid: ArrayLike
    values: ArrayLike
    low: ArrayLike
    high: ArrayLike
    largest: float


def select_largest(values: Mapping[str, float], count: int = MAX_ROWS) -> dict[str, float]:
    """Return the `count` entries of largest magnitude, in their original order."""
    selected = set(sorted(values, key=lambda name: -abs(values[name]))[:count])
    return {name: value for name, value in values.items() if name in selected}


def draw_estimates(
    axes: Axes, positions: ArrayLike, values: ArrayLike, intervals: ArrayLike, x_label: str
) -> None:
    """Draw trace estimates and their (low, high) intervals against products or steps."""
    x, y = to_floats(positions), to_floats(values)
    low, high = to_floats(intervals).T
    band = draw_band(axes, x, low, high, style.BLUE)
    (line,) = axes.plot(x, y, marker=choose_marker(len(x)), color=style.BLUE, mew=0)
    axes.vlines(x[-1], low[-1], high[-1], color=style.BLUE, linewidth=1.2)
    axes.set(xlabel=x_label, ylabel="trace")
    axes.update_datalim([(0, y[-1])])
    # Limit the y range: the first few probes' wide intervals would hide the later ones.
    if len(x) > 4 and 0 < (span := 4 * (high[-1] - low[-1])) < np.inf and x_label != "step":
        bottom = min(y.min() - span / 8, max(np.nanmin(low), y[-1] - span))
        axes.set_ylim(bottom, max(y.max() + span / 8, min(np.nanmax(high), y[-1] + span)))
    add_legend(axes, [(line, "estimate"), (band, "95% interval")])


def draw_layer_traces(axes: Axes, traces: Mapping[str, float]) -> None:
    """Draw one bar for each layer's trace."""
    values = to_floats(list(traces.values()))
    colors = [style.BLUE if value >= 0 else style.ORANGE for value in values]
    axes.barh(range(len(values)), values, 0.62, color=colors)
    axes.axvline(0, color=style.TEXT, linewidth=0.8)
    label_rows(axes, [name or "(model)" for name in traces])
    axes.set_xlabel("trace")


def draw_eigenvalues(axes: Axes, values: ArrayLike) -> None:
    """Draw eigenvalues against their rank."""
    eigenvalues = to_floats(values)
    ranks = np.arange(1, len(eigenvalues) + 1)
    axes.axhline(0, color=style.TEXT, linewidth=0.8)
    axes.vlines(ranks, 0, eigenvalues, color=style.BLUE, linewidth=1.2)
    axes.plot(ranks, eigenvalues, "o", color=style.BLUE, ms=7 if len(ranks) < 25 else 3, mew=0)
    axes.set_xticks(ranks[:: -(-len(ranks) // 10)])
    axes.set(xlabel="rank", ylabel="eigenvalue")


def draw_densities(axes: Axes, densities: Mapping[str, DensityCurve]) -> None:
    """Draw spectral densities on a log scale. Several get a legend of their keys."""
    peak = max(np.nanmax(to_floats([curve.values, curve.high])) for curve in densities.values())
    # The density at the largest eigenvalue is tiny, and must stay above the lower y limit.
    outlier_density = min(
        float(np.interp(curve.largest, to_floats(curve.grid), to_floats(curve.values)))
        for curve in densities.values()
    )
    floor = max(min(1e-4 * peak, outlier_density / 30), 1e-14 * peak)
    entries: list[LegendEntry] = []
    for index, (label, curve) in enumerate(densities.items()):
        color = _DENSITY_COLORS[(len(densities) - 1 - index) % len(_DENSITY_COLORS)]
        values, low, high = np.maximum(to_floats([curve.values, curve.low, curve.high]), floor / 10)
        draw_band(axes, to_floats(curve.grid), low, high, color)
        (line,) = axes.plot(to_floats(curve.grid), values, color=color, lw=1.2)
        entries.append((line, label))
    axes.set(yscale="log", ylim=(floor, 2 * peak), xlabel="eigenvalue", ylabel="density")
    exponents = np.arange(np.floor(np.log10(peak)), np.log10(floor), -2)
    set_ticks(axes, "y", to_floats(10.0**exponents))
    add_legend(axes, entries if len(entries) > 1 else [])


def draw_diagonal(axes: Axes, percentiles: Mapping[str, Sequence[float]]) -> None:
    """Draw the 5th, 50th and 95th percentile of each parameter's diagonal entries."""
    low, median, high = to_floats(list(percentiles.values())).T
    rows = np.arange(len(percentiles))
    ranges = axes.hlines(rows, low, high, color=style.BLUE, linewidth=1.4)
    (medians,) = axes.plot(median, rows, "o", color=style.BLUE, ms=6, mew=0)
    label_rows(axes, list(percentiles))
    use_log_scale_if_wide(axes, "x", np.append(low, high), 30)
    axes.set_xlabel("diagonal entry")
    add_legend(axes, [(medians, "median"), (ranges, "5th to 95th percentile")])


def draw_sharpness(
    axes: Axes,
    steps: ArrayLike,
    series: Mapping[str, Sequence[float | None]],
    threshold: float | Sequence[float | None] | None = None,
) -> None:
    """Draw each labeled series against `steps`, and the stability threshold as a dashed line.

    `threshold` is one number or a value for each step. A None entry leaves a gap.
    """
    x, values = to_floats(steps), to_floats(list(series.values()))
    entries: list[LegendEntry] = []
    for index, (label, y) in enumerate(zip(series, values, strict=True), 1):
        color = style.get_series_style(index)["color"]
        (line,) = axes.plot(x, y, marker=choose_marker(len(x)), color=color, mew=0)
        entries.append((line, label))
    visible = values.ravel()
    if threshold is not None and np.isfinite(limit := to_floats(threshold) + 0 * x).any():
        (line,) = axes.plot(x, limit, **style.REFERENCE_LINE)
        entries.append((line, "stability threshold"))
        # A schedule that decays to zero sends the threshold to infinity.
        visible = np.append(visible, limit[limit <= 10 * np.nanmedian(limit)])
    axes.set(xlabel="step", ylabel="largest eigenvalue")
    if len(visible := visible[np.isfinite(visible)]) and (span := np.ptp(visible)):
        axes.set_ylim(visible.min() - 0.06 * span, visible.max() + 0.06 * span)
    use_log_scale_if_wide(axes, "y", visible, 20)
    add_legend(axes, entries)


def draw_landscape(axes: Axes, coordinates: Sequence[ArrayLike], losses: ArrayLike) -> None:
    """Draw the loss along one direction as a line, or along two as labeled contours.

    `coordinates` holds the offsets along each direction; `losses` has one dimension for each.
    """
    values, offsets = to_floats(losses), list(map(to_floats, coordinates))
    if len(offsets) == 1:
        axes.plot(offsets[0], values, marker=choose_marker(len(values)), color=style.BLUE, mew=0)
        axes.set(xlabel="offset along the direction", ylabel="loss")
        use_log_scale_if_wide(axes, "y", values, 100)
        return
    finite = values[np.isfinite(values)]
    # Quantile levels resolve the minimum even if the loss grows by orders of magnitude.
    levels = np.unique(np.quantile(finite, np.linspace(0, 1, 9))) if len(finite) else finite
    if len(levels) > 1:
        surface = (offsets[0], offsets[1], np.ma.masked_invalid(values.T))
        shades = [(style.BLUE, alpha) for alpha in np.linspace(0.04, 0.5, len(levels) - 1)]
        axes.contourf(*surface, levels=levels, colors=shades)
        contours = axes.contour(*surface, levels=levels[1:], colors=style.TEXT, linewidths=0.6)
        axes.clabel(contours, fmt="%.3g", fontsize=8)
    (origin,) = axes.plot(0, 0, "+", color=style.RED, ms=9)
    axes.grid(False)
    axes.set(xlabel="offset along direction 1", ylabel="offset along direction 2")
    add_legend(axes, [(origin, "current weights")])
