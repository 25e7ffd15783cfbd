"""Build the coloring that the `graph` argument selects."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from kenian.curvature.coloring.architecture import color_architecture
from kenian.curvature.coloring.greedy import Coloring, color_graph
from kenian.curvature.coloring.lattice import color_chain, color_grid


def build_named_coloring(
    graph: str, shapes: Collection[Sequence[int]], model: nn.Module | None, distance: int
) -> Coloring:
    """Return the coloring of a named `graph` that needs no matrix-vector products."""
    if graph == "chain":
        return color_chain(sum(map(math.prod, shapes)), distance)
    if graph == "grid":
        return color_grid(shapes, distance)
    if graph == "architecture" and model is not None:
        return color_architecture(model, distance)
    raise ValueError(f"graph={graph!r} does not apply here; use 'chain', 'grid' or your own graph")


def build_user_coloring(graph: Any, size: int, distance: int) -> Coloring:
    """Convert a `Coloring`, color vector or adjacency matrix to a coloring of `size` vertices."""
    if isinstance(graph, Coloring):
        coloring = graph
    elif np.ndim(graph) == 1:
        coloring = Coloring.from_labels(torch.as_tensor(graph).unique(return_inverse=True)[1])
    else:
        coloring = color_graph(graph, distance)
    if len(coloring.colors) != size:
        raise ValueError(
            f"the graph has {len(coloring.colors):,} vertices, but it needs one for each of the "
            f"{size:,} trainable coordinates"
        )
    return coloring
