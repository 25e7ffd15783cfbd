"""Figures of a trace estimate: convergence, by layer, along training, and by estimator."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kenian.plotting import draw_estimates, draw_layer_traces, select_largest, style
from kenian.plotting.axes import add_legend, label_rows, to_floats, use_log_scale_if_wide
from kenian_schemas.trace_results import MethodResult, TraceResult
from kenian_schemas.trace_tasks import TracePoint
from kenian_services.web.figures.chart import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def build_estimate_charts(result: TraceResult) -> list[Chart]:
    charts = []
    if result.stderr:  # an exact method does not converge
        final = TracePoint(at=result.products, value=result.value, interval=result.interval)
        caption = "The estimate as more random vectors are used."
        draw = partial(_draw_points, result.convergence or [final], "Hessian-vector products")
        charts.append(Chart("convergence", "Convergence", caption, draw))
    if layers := select_largest(result.per_layer):
        caption = "Each layer's contribution to the trace, in the model's order."
        if len(layers) < len(result.per_layer):
            caption += f" These are the {len(layers)} largest of {len(result.per_layer)}."
        draw, height = partial(draw_layer_traces, traces=layers), style.compute_height(len(layers))
        charts.append(Chart("layers", "Trace by layer", caption, draw, height))
    if result.along_training:
        draw = partial(_draw_points, result.along_training, "step")
        caption = "The trace at each checkpoint."
        charts.append(Chart("along-training", "Along training", caption, draw))
    return charts


def build_estimator_charts(result: TraceResult) -> list[Chart]:
    charts = []
    for basis in ("products", "time"):
        methods = [row for row in result.methods if row.runs.basis == basis and row.runs.values]
        if methods:
            caption = "Each point is one seed's estimate. A smaller spread is better."
            draw = partial(_draw_estimators, methods, result.value)
            height = style.compute_height(2 * len(methods))
            charts.append(Chart(f"methods-{basis}", f"At equal {basis}", caption, draw, height))
    methods = [row for row in result.methods if row.runs.basis == "time" and row.efficiency_ratio]
    if methods:
        caption = "1 / (variance × seconds) at equal time. An exact method has no variance."
        draw, height = partial(_draw_efficiency, methods), style.compute_height(2 * len(methods))
        charts.append(Chart("efficiency", "Efficiency", caption, draw, height))
    return charts


def _draw_points(points: Sequence[TracePoint], x_label: str, axes: Axes) -> None:
    positions, values = [point.at for point in points], [point.value for point in points]
    draw_estimates(axes, positions, values, [point.interval for point in points], x_label)


def _draw_estimators(methods: Sequence[MethodResult], estimate: float, axes: Axes) -> None:
    reference = axes.axvline(estimate, **style.REFERENCE_LINE)
    for row, method in enumerate(methods):
        values = to_floats(method.runs.values)
        rows = row + np.linspace(-0.2, 0.2, len(values))
        axes.plot(values, rows, "o", color=style.BLUE, ms=4.5, mew=0, alpha=0.7)
    label_rows(axes, [method.label for method in methods])
    axes.set_xlabel("estimated trace")
    add_legend(axes, [(reference, "the job's main estimate")])


def _draw_efficiency(methods: Sequence[MethodResult], axes: Axes) -> None:
    ratios = to_floats([method.efficiency_ratio for method in methods])
    rows = np.arange(len(methods))
    axes.axvline(1, color=style.TEXT, linewidth=0.8)
    axes.hlines(rows, 1, ratios, color=style.BLUE, linewidth=1.4)
    axes.plot(ratios, rows, "o", color=style.BLUE, ms=8, mew=0)
    label_rows(axes, [method.label for method in methods])
    use_log_scale_if_wide(axes, "x", np.append(ratios, 1), 4)
    axes.set_xlabel("efficiency relative to the first estimator")
