"""Color a graph that is estimated from a few matrix-vector products."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from kenian.curvature.coloring.greedy import Coloring, color_graph, get_color_dtype
from kenian.curvature.coloring.lattice import color_chain
from kenian.curvature.operators.base import Operator, to_floats
from kenian.curvature.probes import PILOT, draw_signs

_MAX_VERTICES = 1024
_NEIGHBOR_COUNT = 4


def color_pilot(
    operator: Operator, distance: int = 1, products: int = 8, seed: int = 0
) -> Coloring:
    """Color the coordinates that couple most strongly; assign the others round-robin.

    For random signs z the products Az have covariance A², which approximates the coupling. The
    1,024 coordinates with the largest products are the vertices, with an edge if each is among the
    other's four most strongly coupled. Greedy coloring sets the number of colors. Each vertex,
    largest first, is then reassigned to the valid color with the least coupling.
    """
    largest_rows, images = _find_largest_rows(operator, products, seed)
    coupling = np.square(images.T @ images)
    np.fill_diagonal(coupling, 0)
    neighbor_count = min(_NEIGHBOR_COUNT, len(largest_rows))
    neighbors = np.argpartition(coupling, -neighbor_count, axis=1)[:, -neighbor_count:]
    edges = np.zeros(coupling.shape, dtype=bool)
    np.put_along_axis(edges, neighbors, True, axis=1)
    graph = csr_array(edges & edges.T & (coupling > 0))
    greedy = color_graph(graph, distance)

    is_within_distance = np.isfinite(dijkstra(graph, unweighted=True, limit=distance))
    np.fill_diagonal(is_within_distance, False)
    vertex_colors = greedy.colors.long().numpy()
    for vertex in range(len(largest_rows)):
        costs = np.bincount(vertex_colors, coupling[vertex], greedy.count)
        costs[vertex_colors[is_within_distance[vertex]]] = np.inf
        vertex_colors[vertex] = costs.argmin()
    colors = color_chain(operator.size, greedy.count - 1).colors
    colors[largest_rows] = torch.from_numpy(vertex_colors).to(get_color_dtype(greedy.count))
    return Coloring(colors, greedy.count)


def _find_largest_rows(
    operator: Operator, products: int, seed: int
) -> tuple[torch.Tensor, np.ndarray]:
    """Return the indices of the largest entries of Az in descending order, and those entries."""
    block_size = operator.count_fitting_probes(3)
    largest_rows, columns = None, []
    for start in range(0, products, block_size):
        indices = range(start, min(products, start + block_size))
        signs = draw_signs(seed, indices, operator.size, operator.prototype, PILOT)
        rows = operator.multiply(signs).rows
        if largest_rows is None:  # from as many products as memory holds at once
            largest_rows = rows.square().sum(0).topk(min(_MAX_VERTICES, operator.size)).indices
        columns.append(to_floats(rows[:, largest_rows]))
    if largest_rows is None:
        raise ValueError(f"products must be at least 1, not {products}")
    return largest_rows.cpu(), np.concatenate(columns)
