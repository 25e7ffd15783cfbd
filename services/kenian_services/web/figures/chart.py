"""A figure that has not been drawn yet, and the conventions that the figures of arms share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kenian.plotting import style
from kenian.plotting.axes import FloatArray, LegendEntry

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAIR_COLORS = (style.ORANGE, style.BLUE)  # the baseline's and the candidate's


@dataclass(frozen=True)
class Chart:
    """`name` is the stem of its files, and `draw` fills one pair of axes.

    `height` is in inches, and long labels add to it. `notes` are the caveats of the verdicts that
    the figure shows. A chart with `is_in_paper` goes into `paper.tex`.
    """

    name: str
    title: str
    caption: str
    draw: Callable[[Axes], None]
    height: float = style.HEIGHT
    notes: Sequence[str] = ()
    is_in_paper: bool = False
    width: float = style.WIDTH


def format_chart_name(name: str, number: int, count: int) -> str:
    """Return the name of chart `number` of `count` charts of one kind."""
    return f"{name}-{number}" if count > 1 else name


def mark_diverged(
    axes: Axes, positions: FloatArray, color: str, height: float
) -> list[LegendEntry]:
    """Draw crosses at the fraction `height` of the y axis, and return their legend entries."""
    if not len(positions):
        return []
    heights, transform = [height] * len(positions), axes.get_xaxis_transform()
    (crosses,) = axes.plot(
        positions, heights, "x", color=color, ms=8, mew=2, transform=transform, clip_on=False
    )
    return [(crosses, "diverged")]
