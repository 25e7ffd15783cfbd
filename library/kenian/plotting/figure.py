"""Draw on a new figure in the project's style, or on the caller's axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from kenian.plotting.style import RC_PARAMS, WIDTH, compute_height

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot(draw: Callable[[Axes], None], axes: Axes | None = None, *, rows: int = 0) -> Axes:
    """Call a drawing function on `axes`, or on a new pyplot figure.

    Args:
        draw: A function that fills one pair of axes.
        axes: The axes to draw on, whose size and style stay the caller's. By default a new
            figure is created in the style of the web view.
        rows: The number of labeled rows in the figure, which sets a new figure's height.

    Returns:
        The axes that were drawn on.

    Examples:
        >>> axes = plot(lambda axes: axes.plot([1, 2], [3, 4]))
        >>> axes.lines[0].get_ydata().tolist()
        [3, 4]
    """
    if axes is not None:
        draw(axes)
        return axes
    from matplotlib import pyplot, style

    with style.context(RC_PARAMS):
        return fill_figure(pyplot.figure(figsize=(WIDTH, compute_height(rows))), draw)


def fill_figure(
    figure: Figure, draw: Callable[[Axes], None], *, escape_missing_glyphs: bool = False
) -> Axes:
    """Add axes to an empty `figure`, call `draw` on them, and fit the labels around them."""
    from matplotlib.ticker import MaxNLocator

    from kenian.plotting.layout import fit_labels

    axes = figure.add_axes((0, 0, 1, 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    draw(axes)
    fit_labels(figure, axes, escape_missing_glyphs)
    return axes
