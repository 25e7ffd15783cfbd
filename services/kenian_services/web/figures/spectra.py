"""Figures of a trace job's eigenvalues, spectral density and diagonal, also along training."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kenian.plotting import DensityCurve, draw_densities, draw_diagonal, draw_eigenvalues, style
from kenian.plotting.axes import (
    add_legend,
    choose_marker,
    draw_band,
    to_floats,
    use_log_scale_if_wide,
)
from kenian.plotting.curvature import MAX_ROWS
from kenian_schemas.display.spectra import select_largest_parameters
from kenian_schemas.trace_results import TraceResult
from kenian_schemas.trace_tasks import Density, DiagonalPart, Eigenvalues
from kenian_services.web.figures.chart import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_EIGENVALUE_LINES = 5


def build_eigenvalue_charts(result: TraceResult) -> list[Chart]:
    charts = []
    if result.eigenvalues and len(result.eigenvalues.values) > 1:
        draw = partial(draw_eigenvalues, values=result.eigenvalues.values)
        charts.append(Chart("eigenvalues", "Largest eigenvalues", "In descending order.", draw))
    if result.density:
        caption = "The smoothed density of all eigenvalues, with the estimator's 95% band."
        draw = partial(_draw_densities, {0: result.density})
        charts.append(Chart("density", "Spectral density", caption, draw))
    if spectra := {row.step: row.eigenvalues for row in result.snapshots if row.eigenvalues}:
        caption = f"The largest eigenvalues at each checkpoint, at most {_MAX_EIGENVALUE_LINES}."
        draw = partial(_draw_eigenvalues_by_step, spectra)
        charts.append(Chart("eigenvalues-training", "Eigenvalues along training", caption, draw))
    densities = {row.step: row.density for row in result.snapshots if row.density}
    if len(steps := list(densities)) > 1:
        selected = {step: densities[step] for step in (steps[0], steps[len(steps) // 2], steps[-1])}
        caption = "The density at the start, the middle and the end of training."
        draw = partial(_draw_densities, selected)
        charts.append(Chart("density-training", "Density along training", caption, draw))
    return charts


def build_diagonal_charts(result: TraceResult) -> list[Chart]:
    charts = []
    if result.diagonal:
        selected = select_largest_parameters(result.diagonal, MAX_ROWS)
        caption = "The matrix's diagonal entries in each parameter tensor."
        if len(selected) < (count := len(result.diagonal.per_parameter)):
            caption += f" These are the {len(selected)} largest of {count}."
        percentiles = {name: summary.percentiles[1:4] for name, summary in selected.items()}
        draw = partial(draw_diagonal, percentiles=percentiles)
        height = style.compute_height(len(selected))
        charts.append(Chart("diagonal", "Diagonal by parameter", caption, draw, height))
    if summaries := {row.step: row.diagonal.whole for row in result.snapshots if row.diagonal}:
        caption = "All diagonal entries of the matrix at each checkpoint."
        draw = partial(_draw_diagonal_by_step, summaries)
        charts.append(Chart("diagonal-training", "Diagonal along training", caption, draw))
    return charts


def _draw_densities(densities: Mapping[int, Density], axes: Axes) -> None:
    curves = {
        f"step {step:,}": DensityCurve(row.grid, row.values, row.low, row.high, row.largest)
        for step, row in densities.items()
    }
    draw_densities(axes, curves)


def _draw_eigenvalues_by_step(spectra: Mapping[int, Eigenvalues], axes: Axes) -> None:
    series = to_floats([row.values[:_MAX_EIGENVALUE_LINES] for row in spectra.values()]).T
    marker, entries = choose_marker(len(spectra)), []
    for index, values in enumerate(series):
        (line,) = axes.plot(list(spectra), values, marker=marker, color=style.BLUE, mew=0)
        line.set_alpha(0.7**index)
        entries.append((line, f"rank {index + 1}"))
    use_log_scale_if_wide(axes, "y", series.flatten(), 30)
    axes.set(xlabel="step", ylabel="eigenvalue")
    add_legend(axes, entries)


def _draw_diagonal_by_step(summaries: Mapping[int, DiagonalPart], axes: Axes) -> None:
    _, low, median, high, _ = to_floats([row.percentiles for row in summaries.values()]).T
    steps = list(summaries)
    band = draw_band(axes, steps, low, high, style.BLUE)
    (line,) = axes.plot(steps, median, marker=choose_marker(len(steps)), color=style.BLUE, mew=0)
    use_log_scale_if_wide(axes, "y", np.append(low, high), 30)
    axes.set(xlabel="step", ylabel="diagonal entry")
    add_legend(axes, [(line, "median"), (band, "5th to 95th percentile")])
