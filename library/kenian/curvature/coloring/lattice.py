"""Chains and grids, whose best colorings are periodic and need no graph in memory."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kenian.curvature.coloring.greedy import Coloring, get_color_dtype


def color_chain(size: int, distance: int = 1) -> Coloring:
    """Color the chain that joins each coordinate to the next, with `distance + 1` colors."""
    count = min(distance + 1, size)
    return Coloring(_repeat_rows(torch.arange(count, dtype=get_color_dtype(count)), size), count)


def color_grid(shapes: Iterable[Sequence[int]], distance: int = 1) -> Coloring:
    """Color each tensor as a grid of its first dimension by the rest, with 4-connectivity.

    (stride · row + column) mod ⌈(d + 1)² / 2⌉ has the fewest colors that a large grid allows.
    Greedy coloring finds the same at distances 0 and 1, and needs more colors beyond.
    """
    count = math.ceil((distance + 1) ** 2 / 2)
    stride = distance if distance % 2 else distance + 1
    block_colors = []
    for shape in shapes:
        rows, columns = (
            (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
        )
        tile = stride * torch.arange(min(rows, count))[:, None] + torch.arange(min(columns, count))
        tile = (tile % count).to(get_color_dtype(count))
        block_colors.append(_repeat_rows(_repeat_rows(tile.T, columns).T, rows).reshape(-1))
    return Coloring.from_labels(torch.cat(block_colors))


def _repeat_rows(pattern: Tensor, length: int) -> Tensor:
    """Tile `pattern` along the first dimension to `length` rows."""
    repeat_count = -(-length // max(1, len(pattern)))
    return pattern.repeat(repeat_count, *[1] * (pattern.ndim - 1))[:length]
