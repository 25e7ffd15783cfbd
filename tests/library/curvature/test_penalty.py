import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from kenian import trace_penalty
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_hessian,
    compute_flat_gradient,
    create_small_problem,
    take_snapshot,
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "batchnorm"])
def test_with_a_color_for_each_coordinate_value_and_gradient_are_the_traces(kind):
    model, batches = create_small_problem(kind, sizes=(5,))
    weights = parameters_to_vector(model.parameters()).detach()
    penalty = trace_penalty(model, compute_cross_entropy, batches[0], distance=len(weights) - 1)
    assert penalty.item() == pytest.approx(compute_dense_hessian(model, batches).trace().item())
    direction = torch.randn(len(weights), generator=torch.Generator().manual_seed(0)).double()
    slope = compute_flat_gradient(penalty, model) @ direction
    traces = []
    for step in (1e-4, -1e-4):
        vector_to_parameters(weights + step * direction, model.parameters())
        traces.append(compute_dense_hessian(model, batches).trace())
    assert slope.item() == pytest.approx((traces[0] - traces[1]).item() / 2e-4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "graph"), [({"method": "hutchinson"}, "chain"), ({}, "grid"), ({}, "architecture")]
)
def test_the_penalty_is_unbiased(options, graph):
    model, batches = create_small_problem("plain", sizes=(50,))
    generator = torch.Generator().manual_seed(0)
    options |= {"graph": graph, "probes": 2, "generator": generator}
    values = torch.stack(
        [
            trace_penalty(model, compute_cross_entropy, batches[0], **options).detach()
            for _ in range(80)
        ]
    )
    expected = compute_dense_hessian(model, batches).trace()
    assert abs(values.mean() - expected) < 4 * values.std() / 80**0.5 < expected


@pytest.mark.parametrize("kind", ["batchnorm", "dropout"])
def test_the_generator_alone_decides_the_value_and_no_state_changes(kind):
    model, [batch, _] = create_small_problem(kind)
    before = take_snapshot(model)
    values = [
        trace_penalty(
            model, compute_cross_entropy, batch, generator=torch.Generator().manual_seed(seed)
        )
        for seed in (0, 0, 1)
    ]
    assert values[0] == values[1] != values[2]
    assert take_snapshot(model) == before
