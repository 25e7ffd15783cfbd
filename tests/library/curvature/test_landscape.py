"""The loss landscape against direct evaluation, and every result's `plot`."""

import copy

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import kenian
from kenian import compute_loss_landscape, top_eigenvalues
from tests.library.curvature.dense import (
    collect_logits_and_labels,
    compute_cross_entropy,
    create_small_problem,
    take_snapshot,
)


@pytest.mark.parametrize("kind", ["tied", "batchnorm", "dropout"])
def test_each_grid_point_has_the_loss_at_the_moved_weights(kind):
    model, batches = create_small_problem(kind)
    before = take_snapshot(model)
    landscape = compute_loss_landscape(
        model, compute_cross_entropy, batches, radius=(1, 0.5), points=3
    )
    assert take_snapshot(model) == before
    moved, center = copy.deepcopy(model), parameters_to_vector(model.parameters())
    for row, x in enumerate((-1, 0, 1)):
        for column, y in enumerate((-0.5, 0, 0.5)):
            offset = x * landscape.directions[0] + y * landscape.directions[1]
            vector_to_parameters(center + offset, moved.parameters())
            expected = compute_cross_entropy(*collect_logits_and_labels(moved, batches))
            assert landscape.losses[row, column].item() == pytest.approx(expected.item())


def test_random_directions_have_the_norm_of_each_filter_and_leave_biases_fixed():
    model, batch = nn.Linear(4, 3), (torch.randn(5, 4), torch.randint(3, (5,)))
    [direction] = compute_loss_landscape(
        model, compute_cross_entropy, batch, directions=1
    ).directions
    torch.testing.assert_close(direction[:12].view(3, 4).norm(dim=1), model.weight.norm(dim=1))
    assert not direction[12:].any()


def test_the_second_difference_along_an_eigenvector_is_its_eigenvalue():
    model, batches = create_small_problem("plain")
    weight = model[0].weight  # the loss holds it directly, and must see it move

    def loss_fn(logits, labels):
        return compute_cross_entropy(logits, labels) + weight.square().sum()

    top = top_eigenvalues(model, loss_fn, batches)
    low, center_loss, high = compute_loss_landscape(
        model, loss_fn, batches, directions=top.vectors, radius=1e-3, points=3
    ).losses
    assert (low - 2 * center_loss + high).item() / 1e-6 == pytest.approx(
        top.values.item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directions": 3}, "directions must be an integer from 1 to 2"),
        ({"directions": torch.ones(3, 38)}, "1 or 2 vectors, not 3"),
        ({"directions": torch.ones(2, 5)}, r"directions\[0\] must be a real vector of 38"),
        ({"radius": -1}, "radius must be"),
        ({"points": 1}, "points must be"),
    ],
)
def test_invalid_arguments_are_refused_by_name(options, message):
    model, batches = create_small_problem("plain")
    with pytest.raises(ValueError, match=message):
        compute_loss_landscape(model, compute_cross_entropy, batches, **options)


def test_every_result_draws_its_own_numbers():
    model, batches = create_small_problem("plain")
    problem = model, compute_cross_entropy, batches

    def draw(plot):
        axes = Figure().subplots()
        assert plot(axes) is axes
        return axes

    def has_line(axes, values):
        lines = (data for line in axes.lines for data in line.get_data())
        return any(list(data) == pytest.approx(list(values)) for data in lines)

    trace, top = kenian.estimate_trace(*problem, method="xtrace"), top_eigenvalues(*problem, k=3)
    widths = [bar.get_width() for bar in draw(trace.plot).patches]
    assert widths == pytest.approx(list(trace.per_layer.values()))
    assert has_line(draw(trace.plot_convergence), [point.value for point in trace.history])
    assert has_line(draw(top.plot), top.values.tolist())
    density = kenian.spectral_density(*problem)
    assert has_line(draw(density.plot), density.smoothed().grid.tolist())
    diagonal = kenian.estimate_diagonal(*problem)
    medians = [values.quantile(0.5).item() for values in diagonal.values.values()]
    assert has_line(draw(diagonal.plot), medians)
    line = compute_loss_landscape(*problem, directions=1, points=5)
    assert has_line(draw(line.plot), line.losses.tolist())
    assert draw(compute_loss_landscape(*problem, points=3).plot).collections
    monitor = kenian.CurvatureMonitor(*problem, optimizer=torch.optim.SGD(model.parameters()))
    sharpness = [monitor.measure().sharpness for _ in range(2)]
    assert has_line(draw(monitor.plot), sharpness)
