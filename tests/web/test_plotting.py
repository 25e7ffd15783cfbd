"""The drawing functions that the library's `plot()` methods call."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from kenian import plotting


def test_plot_styles_its_own_figure_and_leaves_the_users_settings_and_axes():
    settings = dict(matplotlib.rcParams)
    traces = {f"encoder.blocks.{index}.self_attention.query_key_value": 1 for index in range(20)}
    axes = plotting.plot(lambda axes: plotting.draw_layer_traces(axes, traces), rows=20)
    labels = [label.get_window_extent() for label in axes.get_yticklabels()]
    pyplot.close(axes.figure)
    assert min(label.x0 for label in labels) >= 0
    assert labels[0].count_overlaps(labels) == 1
    assert {name for name, value in settings.items() if matplotlib.rcParams[name] != value} == set()

    users_axes = Figure().add_axes((0.1, 0.2, 0.3, 0.4))
    assert (
        plotting.plot(lambda axes: plotting.draw_eigenvalues(axes, [2, 1]), users_axes)
        is users_axes
    )
    assert users_axes.get_position().bounds == pytest.approx((0.1, 0.2, 0.3, 0.4))


def test_a_landscapes_first_direction_is_the_x_axis():
    x, y = np.linspace(-1, 1, 41), np.linspace(-2, 2, 81)
    plotting.draw_landscape(axes := Figure().add_subplot(), [x, y], 9 * x[:, None] ** 2 + y**2)
    contours = axes.collections[-1]
    vertices = contours.get_paths()[0].vertices
    losses = 9 * vertices[:, 0] ** 2 + vertices[:, 1] ** 2
    assert losses == pytest.approx(contours.levels[0], rel=0.02)


def test_a_threshold_that_grows_without_bound_does_not_flatten_the_sharpness():
    axes = Figure().add_subplot()
    plotting.draw_sharpness(
        axes, [1, 2, 3, 4], {"sharpness": [30, 37, None, 39]}, [38, 38, 50, 1e9]
    )
    assert axes.get_ylim() == pytest.approx((30, 50), rel=0.1)
