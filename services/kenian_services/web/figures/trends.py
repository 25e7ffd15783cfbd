"""Figures of a mean against one variable: a swept setting, a suite's setting, or the step count."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kenian.plotting import style
from kenian.plotting.axes import (
    LegendEntry,
    add_legend,
    label_columns,
    set_ticks,
    to_floats,
    use_log_scale_if_wide,
)
from kenian_schemas.catalog import Value
from kenian_schemas.display.formatting import format_count, format_range, format_setting
from kenian_schemas.display.tuning import get_if_numeric
from kenian_schemas.results import BenchmarkResult, Comparison, OpenInterval, Trend
from kenian_services.web.figures.chart import PAIR_COLORS, Chart, format_chart_name, mark_diverged
from kenian_services.web.figures.tuning import SETTING_LABELS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 8


class _Point(NamedTuple):
    """A mean, None if a run diverged. An open end of `interval` is drawn to the frame."""

    x: Value
    mean: float | None
    interval: OpenInterval | None


def build_sweep_charts(result: BenchmarkResult) -> list[Chart]:
    """Return one figure for each workload and swept setting, with every arm that swept it."""
    series_by_chart: dict[tuple[str, str], dict[str, list[_Point]]] = {}
    for arm in result.all_arms:
        for sweep in arm.sweeps:
            points = [_Point(point.value, point.mean, point.interval) for point in sweep.points]
            series_by_chart.setdefault((arm.workload, sweep.setting), {})[arm.label] = points
    metric = result.comparisons[0].metric
    charts = []
    for number, ((workload, setting), series) in enumerate(series_by_chart.items(), 1):
        label = SETTING_LABELS.get(setting, setting)
        charts.append(
            Chart(
                format_chart_name("sensitivity", number, len(series_by_chart)),
                f"Sensitivity to {label} on {workload}",
                f"Mean {metric} over the seeds with its 95% interval. All other hyperparameters "
                "keep their tuned values.",
                partial(_draw_series, result, series, label, metric),
                is_in_paper=True,
            )
        )
    return charts


def build_trend_charts(result: BenchmarkResult) -> list[Chart]:
    charts = [_build_metric_trend(result, result.trend)] if result.trend else []
    return charts + _build_speedup_trends(result)


def build_speedup_chart(comparison: Comparison) -> Chart:
    caption = (
        "The baseline is tuned and trained to the end of its schedule at each step count. The "
        "speed-up is read where its line crosses the candidate's."
    )
    draw = partial(_draw_baseline_by_steps, comparison)
    return Chart("speedup", "Steps that the baseline needs to match", caption, draw)


def _build_metric_trend(result: BenchmarkResult, trend: Trend) -> Chart:
    values = dict(zip(trend.workloads, trend.values, strict=True))
    series: dict[str, list[_Point]] = {}
    for ranking in result.rankings:
        for arm in ranking.arms:
            mean, error = arm.mean, arm.standard_error
            interval = None if mean is None or error is None else (mean - error, mean + error)
            point = _Point(values[ranking.workload], mean, interval)
            series.setdefault(arm.label, []).append(point)
    metric, label = result.comparisons[0].metric, trend.setting.replace("_", " ")
    caption = f"Mean {metric} ± standard error, with every point tuned separately."
    if not any(arm.tuning for arm in result.arms):
        caption = f"Mean {metric} ± standard error, at fixed hyperparameters."
    if samples := [count for count in trend.samples if count]:
        if trend.equal_samples:
            caption += f" Every run trains on about {format_count(samples[0])} samples."
        else:
            counts = format_range(min(samples), max(samples))
            caption += f" The runs train on unequal numbers of samples: {counts}."
    draw = partial(_draw_series, result, series, label, metric)
    return Chart("trend", f"Trend with {label}", caption, draw, is_in_paper=True)


def _build_speedup_trends(result: BenchmarkResult) -> list[Chart]:
    """Return the speed-up against the model's size, the step count or the suite's one setting."""
    suite, records = result.spec.suite, result.provenance.workloads
    comparisons = [comparison for comparison in result.comparisons if comparison.speedup_interval]
    positions: Mapping[str, Value] = {row.workload: row.parameter_count for row in records}
    is_one_dataset = len({spec.name for spec in suite}) == len({x.data_hash for x in records}) == 1
    if not comparisons or len(suite) < 2:
        return []
    if is_one_dataset and len(set(positions.values())) == len(suite):
        label = "parameters"
    elif len({repr((spec.name, spec.settings | {"steps": 0})) for spec in suite}) == 1:
        label, positions = "steps", {row.workload: row.baseline_costs.steps for row in comparisons}
    elif trend := result.trend:
        label = trend.setting.replace("_", " ")
        positions = dict(zip(trend.workloads, trend.values, strict=True))
    else:
        return []
    series: dict[str, list[_Point]] = {}
    for row in comparisons:
        point = _Point(positions[row.workload], row.speedup, row.speedup_interval)
        series.setdefault(row.candidate, []).append(point)
    caption = (
        "How many times more steps the baseline needs, with 95% intervals. A bar that reaches the "
        "frame is unbounded, and a bar without a marker did not match within the steps tried."
    )
    draw = partial(_draw_series, result, series, label, "speed-up", is_speedup=True)
    return [Chart("speedup-trend", f"Speed-up by {label}", caption, draw, is_in_paper=True)]


def _draw_series(
    result: BenchmarkResult,
    series: Mapping[str, Sequence[_Point]],
    x_label: str,
    y_label: str,
    axes: Axes,
    *,
    is_speedup: bool = False,
) -> None:
    """Draw a line with error bars for each arm, in the style that the arm has in all figures."""
    all_points = [point for points in series.values() for point in points]
    numbers = get_if_numeric([point.x for point in all_points])
    if numbers and min(numbers) == 0:  # 0 has no position on a log axis, so space the values evenly
        all_points.sort(key=lambda point: float(to_floats(point.x)))
        numbers = None
    categories = list(dict.fromkeys(format_setting(point.x) for point in all_points))
    arm_labels = [arm.title for arm in result.spec.arms]
    cross_height = 0.97 if result.comparisons[0].lower_is_better else 0.03
    entries: list[LegendEntry] = []
    diverged_entries, bars = [], []
    for label, points in series.items():
        line_style = style.get_series_style(arm_labels.index(label))
        x = to_floats([p.x if numbers else categories.index(format_setting(p.x)) for p in points])
        y, order = to_floats([point.mean for point in points]), np.argsort(x)
        (line,) = axes.plot(x[order], y[order], mew=0, **line_style)
        entries.append((line, label))
        color = line_style["color"]
        bars += [(x_i, p.interval, color) for x_i, p in zip(x, points, strict=True) if p.interval]
        if not is_speedup:
            diverged_entries += mark_diverged(axes, x[np.isnan(y)], color, cross_height)
    if is_speedup:
        entries.append((axes.axhline(1, **style.REFERENCE_LINE), "no speed-up"))
    means = to_floats([point.mean for point in all_points])
    ends = to_floats([end for _, interval, _ in bars for end in interval])
    axes.update_datalim([(bars[0][0], end) for end in ends[np.isfinite(ends)]])
    axes.autoscale_view()
    if np.fmax.reduce(means, initial=0) >= 8 * np.fmin.reduce(means, initial=np.inf):
        use_log_scale_if_wide(axes, "y", np.append(means, ends[ends > 0]), 8)
    bottom, top = axes.set_ylim(axes.get_ylim())
    for position, interval, color in bars:
        low, high = np.where(np.isnan(ends := to_floats(interval)), (bottom, top), ends)
        axes.vlines(position, max(low, bottom), min(high, top), color=color, alpha=0.6)
    if numbers:
        use_log_scale_if_wide(axes, "x", to_floats(numbers), 4)
        if axes.get_xscale() == "log" and len(set(numbers)) <= _MAX_TICKS:
            set_ticks(axes, "x", sorted(set(numbers)))
    else:
        label_columns(axes, categories)
    axes.set(xlabel=x_label, ylabel=y_label)
    add_legend(axes, entries + diverged_entries[:1])


def _draw_baseline_by_steps(comparison: Comparison, axes: Axes) -> None:
    steps = to_floats([length.steps for length in comparison.baseline_lengths])
    means = to_floats([length.mean for length in comparison.baseline_lengths])
    baseline_color, candidate_color = PAIR_COLORS
    (line,) = axes.plot(steps, means, "o-", color=baseline_color, mew=0)
    entries: list[LegendEntry] = [(line, comparison.baseline)]
    if comparison.candidate_mean is not None:
        candidate_mean = float(to_floats(comparison.candidate_mean))
        label = f"{comparison.candidate} after {comparison.candidate_costs.steps:,} steps"
        entries.append((axes.axhline(candidate_mean, color=candidate_color, linestyle="--"), label))
    if interval := comparison.speedup_interval:
        low, high = (end and end * comparison.baseline_costs.steps for end in interval)
        span = (low or steps[0], high or steps[-1])
        entries.append(
            (axes.axvspan(*span, color=candidate_color, alpha=0.12, lw=0), "95% interval")
        )
    axes.set(xscale="log", xlabel=f"steps of {comparison.baseline}", ylabel=comparison.metric)
    set_ticks(axes, "x", steps)
    add_legend(axes, entries)
