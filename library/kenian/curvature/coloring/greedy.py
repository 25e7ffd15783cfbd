"""Greedy distance-d coloring of a graph in CSR format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian.curvature.operators.matrix import as_square_tensor, is_scipy_sparse

_JIT_THRESHOLD = 20_000  # edges plus vertices; below it, loading Numba takes longer than coloring


@dataclass(frozen=True)
class Coloring:
    """One color in `range(count)` for each coordinate, in the order of the parameters."""

    colors: Tensor
    count: int

    @classmethod
    def from_labels(cls, colors: Tensor) -> "Coloring":
        """Create a coloring from integer `colors` that start at 0."""
        count = int(colors.max()) + 1 if len(colors) else 0
        return cls(colors.to(get_color_dtype(count)), count)


def get_color_dtype(count: int) -> torch.dtype:
    return torch.uint8 if count <= 256 else torch.int32


def color_graph(adjacency: Any, distance: int = 1) -> Coloring:
    """Give each vertex in turn the lowest color that no vertex within `distance` edges has.

    `adjacency` is a dense or sparse square matrix. A nonzero entry is an undirected edge.
    """
    if not is_scipy_sparse(adjacency) or adjacency.shape[0] != adjacency.shape[-1]:
        entries = as_square_tensor(adjacency, "graph").cpu().to_sparse_coo().coalesce()
        rows, columns = entries.indices().numpy()
        is_edge = (entries.values() != 0).numpy()
        adjacency = scipy.sparse.coo_array((is_edge, (rows, columns)), shape=tuple(entries.shape))
    edges = scipy.sparse.csr_array(adjacency, dtype=bool)
    edges = edges + edges.T
    first_fit = (
        _compile_first_fit() if edges.nnz + edges.shape[0] > _JIT_THRESHOLD else _color_first_fit
    )
    return Coloring.from_labels(torch.from_numpy(first_fit(edges.indptr, edges.indices, distance)))


def _color_first_fit(
    row_offsets: NDArray[Any], neighbors: NDArray[Any], distance: int
) -> NDArray[np.int32]:
    size = len(row_offsets) - 1
    colors = np.zeros(size, np.int32)
    # For each vertex and each color: 1 + the last vertex whose breadth-first search reached it.
    visited_by, color_used_by = np.zeros(size, np.int32), np.zeros(size, np.int32)
    queue = np.empty(size, np.int32)
    for vertex in range(size):
        queue[0], visited_by[vertex] = vertex, vertex + 1
        begin, end = 0, 1
        for _ in range(distance):
            frontier, begin = queue[begin:end], end
            for current in frontier:
                for neighbor in neighbors[row_offsets[current] : row_offsets[current + 1]]:
                    if visited_by[neighbor] != vertex + 1:
                        visited_by[neighbor], queue[end] = vertex + 1, neighbor
                        end += 1
                        if neighbor < vertex:
                            color_used_by[colors[neighbor]] = vertex + 1
        while color_used_by[colors[vertex]] == vertex + 1:
            colors[vertex] += 1
    return colors


@cache
def _compile_first_fit() -> Callable[..., NDArray[np.int32]]:
    import numba

    compiled: Callable[..., NDArray[np.int32]] = numba.njit(cache=True)(_color_first_fit)
    return compiled
