import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.csgraph import shortest_path
from torch import nn

from kenian.curvature import estimate_matrix_trace
from kenian.curvature.coloring import (
    color_architecture,
    color_chain,
    color_graph,
    color_grid,
    color_pilot,
)
from kenian.curvature.operators.matrix import MatrixOperator


def create_path_graph(size):
    return scipy.sparse.eye_array(size, k=1)


def color_first_fit(adjacency, distance):
    is_near = shortest_path(adjacency, directed=False, unweighted=True) <= distance
    colors = []
    for vertex, row in enumerate(is_near):
        used = {colors[other] for other in range(vertex) if row[other]}
        colors.append(next(color for color in itertools.count() if color not in used))
    return colors


def get_same_color_mask(coloring):
    has_same_color = coloring.colors[:, None] == coloring.colors
    return has_same_color.fill_diagonal_(False).numpy()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("distance", range(4))
def test_greedy_coloring_is_first_fit_on_the_graphs_power(seed, distance):
    adjacency = scipy.sparse.random_array((40, 40), density=0.04, rng=seed, format="csr")
    expected = color_first_fit(adjacency, distance)
    for graph in (adjacency, adjacency.toarray(), torch.tensor(adjacency.toarray()).to_sparse()):
        assert color_graph(graph, distance).colors.tolist() == expected


def test_a_large_path_graph_gets_the_chain_coloring():
    assert torch.equal(
        color_graph(create_path_graph(100_000), 2).colors, color_chain(100_000, 2).colors
    )


@pytest.mark.parametrize("distance", range(7))
def test_a_grid_coloring_is_valid_and_uses_no_more_colors_than_greedy(distance):
    grid = scipy.sparse.kronsum(create_path_graph(12), create_path_graph(11), format="csr")
    coloring = color_grid([(11, 3, 4)], distance)
    distances = shortest_path(grid, directed=False, unweighted=True)
    assert distances[get_same_color_mask(coloring)].min() > distance
    assert coloring.count <= max(color_first_fit(grid, distance)) + 1


def test_forty_million_coordinates_take_a_byte_each():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(10)))
    shapes = [p.shape for p in model.parameters()]
    for coloring in (color_chain(40_000_000, 2), color_grid(shapes, 2), color_architecture(model)):
        assert coloring.colors.nbytes == len(coloring.colors) == 40_000_000


def test_layers_within_the_distance_differ():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(5)))
    model[1].requires_grad_(False)
    assert color_architecture(model, 1).colors.tolist() == [0, 0, 1, 1, 0, 0, 1, 1]
    assert color_architecture(model, 2).colors.tolist() == [0, 0, 1, 1, 2, 2, 0, 0]


def test_an_attention_head_is_one_block():
    """A head's weights are identified by the nonzero gradient of its attention pattern."""
    attention = nn.MultiheadAttention(6, 3, bias=False)
    colors = color_architecture(attention).colors
    tokens = torch.randn(4, 6)
    for head in range(3):
        pattern = attention(tokens, tokens, tokens, average_attn_weights=False)[1][head]
        [gradient] = torch.autograd.grad(pattern.square().sum(), attention.in_proj_weight)
        assert set(colors[:108][gradient.flatten() != 0].tolist()) == {head}
    assert colors[108:].view(6, 6).tolist() == [[0, 0, 1, 1, 2, 2]] * 6


def create_banded_matrix(size=200, bandwidth=3):
    matrix = np.triu(np.tril(np.random.default_rng(0).normal(size=(size, size)), bandwidth))
    return matrix + matrix.T


@pytest.mark.parametrize("distance", range(3))
def test_sweep_variance_is_twice_the_sum_of_same_color_squared_entries(distance):
    matrix, sweeps = create_banded_matrix(), 1500
    trace = estimate_matrix_trace(
        matrix, method="coloring", distance=distance, budget=sweeps * (distance + 1)
    )
    expected = 2 * np.square(matrix[get_same_color_mask(color_chain(200, distance))]).sum()
    assert trace.stderr**2 * sweeps == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(
    "options", [{"distance": 3}, {"graph": create_banded_matrix()}, {"graph": np.arange(200) % 4}]
)
def test_a_coloring_that_separates_every_coupled_pair_is_exact(options):
    trace = estimate_matrix_trace(create_banded_matrix(), method="coloring", **options)
    assert trace.value == pytest.approx(create_banded_matrix().trace())
    assert trace.stderr < 1e-12


def test_a_pilot_coloring_separates_randomly_coupled_pairs():
    pairs = np.random.default_rng(0).permutation(100).reshape(50, 2)
    matrix = np.eye(100)
    matrix[pairs[:, 0], pairs[:, 1]] = matrix[pairs[:, 1], pairs[:, 0]] = 0.9
    coloring = color_pilot(MatrixOperator(matrix, None, 2**30), products=16)
    assert not matrix[get_same_color_mask(coloring)].any()
    assert coloring.count <= 5
    trace = estimate_matrix_trace(matrix, method="coloring", graph="pilot", budget=64)
    assert trace.value == pytest.approx(100)
    assert 59 < trace.products <= 64
