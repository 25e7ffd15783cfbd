"""The colors, default size and matplotlib settings of every figure."""

from typing import Any

# The web view's results.css selects shapes by these values to apply its dark theme.
TEXT, MUTED, GRID, BACKGROUND = "#1c2333", "#667085", "#e6e9f0", "#ffffff"
ORANGE, BLUE, GREEN, RED = "#d98a1f", "#4356d6", "#0e8a68", "#cf3f3f"
WIDTH, HEIGHT = 4.5, 3.1  # inches

_SERIES_COLORS = (ORANGE, BLUE, GREEN, RED, "#a066d3", "#2a9fc4", MUTED)
_LINE_STYLES = ("-", "--", "-.", ":")
_MARKERS = "osD^v"

REFERENCE_LINE: dict[str, Any] = {"color": MUTED, "linewidth": 0.9, "linestyle": "--"}
RC_PARAMS: dict[str, Any] = {
    "text.parse_math": False,
    "text.color": TEXT,
    "font.size": 10,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "figure.facecolor": BACKGROUND,
    "axes.facecolor": "none",
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.left": False,
    "xtick.major.width": 0.6,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    "lines.markeredgewidth": 1.2,
    "legend.frameon": False,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
    "legend.handlelength": 1.8,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
}


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color, line style and marker of series `index`.

    The three cycles have coprime lengths, so 140 series differ, and adjacent ones differ in
    grayscale print too.
    """
    return {
        "color": _SERIES_COLORS[index % len(_SERIES_COLORS)],
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def compute_height(row_count: int) -> float:
    """Return the height in inches of a figure with `row_count` labeled rows."""
    return max(HEIGHT, 0.8 + 0.22 * row_count)
