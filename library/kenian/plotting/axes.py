"""Scales, tick labels, bands and legends that several figures share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type FloatArray = NDArray[np.float64]
type AxisName = Literal["x", "y"]
type LegendEntry = tuple[Any, str]

_MAX_MAGNITUDE = 1e150  # a diverging run can exceed the range that an axis can span
_MAX_MARKED_POINTS = 24


def to_floats(values: Any) -> FloatArray:
    """Return `values` as a float64 array within the plottable range, with NaN for None."""
    return np.clip(np.array(values, dtype=np.float64), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def choose_marker(point_count: int, marker: str = "o") -> str:
    """Return `marker`, or no marker for a line with too many points to mark."""
    return marker if point_count <= _MAX_MARKED_POINTS else ""


def draw_band(axes: Axes, positions: Any, low: Any, high: Any, color: str) -> Any:
    """Shade the area between `low` and `high`, and return the artist."""
    return axes.fill_between(positions, low, high, color=color, alpha=0.18, linewidth=0)


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label y = 0, 1, ... from the top, for values that are plotted along x."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.grid(True, axis="x")


def label_columns(axes: Axes, labels: Sequence[str]) -> None:
    """Label x = 0, 1, ... from the left, for values that are plotted along y."""
    axes.set_xticks(range(len(labels)), labels)
    axes.set_xlim(-0.5, len(labels) - 0.5)


def set_ticks(axes: Axes, axis_name: AxisName, ticks: Sequence[float] | FloatArray) -> None:
    """Show only `ticks` on the axis, labeled as plain numbers."""
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    labels = [f"{tick:,.0f}" if 1e3 <= abs(tick) < 1e7 else f"{tick:g}" for tick in ticks]
    axis.set_ticks([], minor=True)
    axis.set_ticks(ticks, [label.replace("-", "−") for label in labels])


def use_log_scale_if_wide(
    axes: Axes, axis_name: AxisName, values: FloatArray, min_ratio: float
) -> None:
    """Switch to a log scale if all finite `values` are positive and max / min >= `min_ratio`.

    Call it after plotting, since it fixes the axis limits.
    """
    finite = values[np.isfinite(values)]
    if not len(finite) or finite.min() <= 0 or finite.max() < min_ratio * finite.min():
        return
    low, high = max(-150.0, math.log10(finite.min())), math.log10(finite.max())
    decades = max(high - low, 0.1)
    multiples = (1, 1.5, 2, 3, 5, 7) if decades < 1 else (1, 2, 5) if decades < 2 else (1,)
    powers = range(math.floor(low) - 1, math.ceil(high) + 1, max(1, math.ceil(decades / 5)))
    limits = 10 ** (low - 0.06 * decades), 10 ** (high + 0.06 * decades)
    ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
    axes.set(**{f"{axis_name}scale": "log"})
    axes.set(**{f"{axis_name}lim": limits})
    set_ticks(axes, axis_name, [tick for tick in ticks if limits[0] <= tick <= limits[1]])


def use_symlog_scale_if_wide(axes: Axes, magnitudes: FloatArray) -> bool:
    """Switch x to a symmetric log scale if `magnitudes` has max / median >= 15.

    Call it after plotting. The scale is linear up to about the lower median of `magnitudes`.
    Return whether it was switched.
    """
    magnitudes = np.sort(magnitudes[magnitudes > 1 / _MAX_MAGNITUDE])
    if not len(magnitudes) or magnitudes[-1] < 15 * (
        median := magnitudes[(len(magnitudes) - 1) // 2]
    ):
        return False
    min_power, max_power = math.floor(math.log10(median)), math.floor(math.log10(magnitudes[-1]))
    stride = math.ceil((max_power - min_power + 1) / 3)
    # Equal spacing of the ticks needs the linear range to be as wide as `stride` decades.
    axes.set_xscale("symlog", linthresh=10.0**min_power, linscale=0.9 * stride)
    axes.autoscale_view()
    ticks = [10.0**power for power in range(min_power, max_power + 1, stride)]
    low, high = axes.get_xlim()
    ticks = [tick for tick in sorted([0, *ticks, *(-x for x in ticks)]) if low <= tick <= high]
    set_ticks(axes, "x", ticks)
    return True


def add_legend(axes: Axes, entries: Sequence[LegendEntry]) -> None:
    """Add a legend of (artist, label) pairs. `fit_labels` later moves it above the axes."""
    if entries:
        artists, labels = zip(*entries, strict=True)
        axes.legend(artists, labels)
