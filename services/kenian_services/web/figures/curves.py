"""Figures along training: learning curves, sharpness and an optimizer's diagnostics."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kenian.plotting import draw_sharpness, style
from kenian.plotting.axes import (
    FloatArray,
    LegendEntry,
    add_legend,
    draw_band,
    to_floats,
    use_log_scale_if_wide,
)
from kenian_schemas.display.comparison_page import select_runs
from kenian_schemas.display.costs import describe_target
from kenian_schemas.results import ArmResult, BenchmarkResult, Comparison
from kenian_schemas.tasks import Curve
from kenian_services.web.figures.chart import PAIR_COLORS, Chart, format_chart_name, mark_diverged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_CAPTION = "Lines are medians over the seeds, and bands span the 10th to the 90th percentile."
_COUNTER_DIAGNOSTICS = ("probes", "dropped_probes")
_MAX_DIAGNOSTICS = 9
# The Kenian optimizer's diagnostics, as (title, caption, y label).
_KNOWN_DIAGNOSTICS = {
    "slice_norm": (
        "Third-derivative estimate",
        "The norm of the averaged third derivative of the loss along the update direction, from "
        "which the correction is computed.",
        "Euclidean norm",
    ),
    "correction_ratio": (
        "Size of the correction",
        "The norm of the third-order correction divided by that of the AdamW step.",
        "correction / AdamW step",
    ),
    "cap_binds": (
        "How often the correction is clipped",
        "The correction is scaled down to correction_cap times the AdamW step if it is larger. "
        "Only its direction then matters.",
        "fraction of seeds clipped",
    ),
    "gate": (
        "When the correction is on",
        "At 1 the correction is applied. At 0 the step is exactly AdamW's.",
        "correction on (1) or off (0)",
    ),
}


def build_all_arm_charts(result: BenchmarkResult) -> list[Chart]:
    """Return one figure for each workload, with the validation curves of all its arms."""
    rankings, all_arms = result.rankings, result.all_arms
    labels = [arm.title for arm in result.spec.arms]
    charts = []
    for number, ranking in enumerate(rankings, 1):
        arms = [select_runs(all_arms[entry.arm], ranking.seeds) for entry in ranking.arms]
        styles = [style.get_series_style(labels.index(arm.label)) for arm in arms]
        draw = partial(_draw_losses, arms, styles, "validation", False, None)
        name = format_chart_name("curves", number, len(rankings))
        title = f"Validation loss on {ranking.workload}"
        charts.append(Chart(name, title, _BAND_CAPTION, draw, is_in_paper=True))
    return charts


def build_learning_charts(
    result: BenchmarkResult, comparison: Comparison, arms: Sequence[ArmResult]
) -> list[Chart]:
    # The baseline's line is wider, so that it still shows under an equal candidate's.
    styles: list[dict[str, Any]] = [
        {"color": PAIR_COLORS[0], "linewidth": 2.8, "ms": 7},
        {"color": PAIR_COLORS[1]},
    ]
    draw, target = partial(_draw_losses, arms, styles), comparison.target_loss
    caption = _BAND_CAPTION
    if target is not None:
        caption += f" The target is {describe_target(result, comparison)}."
    by_step = Chart(
        "validation-by-step",
        "Validation loss by step",
        caption,
        partial(draw, "validation", False, target),
        is_in_paper=len(result.comparisons) == 1,
    )
    by_time = Chart(
        "validation-by-time",
        "Validation loss by time",
        "The same runs against their median training time, which excludes evaluation.",
        partial(draw, "validation", True, target),
    )
    training = Chart(
        "training-by-step",
        "Training loss by step",
        "A growing gap between this and the validation loss indicates overfitting.",
        partial(draw, "training", False, None),
    )
    return [by_step, by_time, training] if comparison.times_compare else [by_step, training]


def build_sharpness_charts(arms: Sequence[ArmResult]) -> list[Chart]:
    caption = (
        "The largest eigenvalue of the Hessian, and of the Hessian preconditioned as the optimizer "
        "does; medians over the seeds. Training is unstable above the threshold, which applies to "
        "the preconditioned value if there is one."
    )
    return [
        Chart(
            f"sharpness-{role}", f"Sharpness of {arm.label}", caption, partial(_draw_sharpness, arm)
        )
        for arm, role in zip(arms, ("baseline", "candidate"), strict=True)
        if any(run.outcome.curve.curvature for run in arm.runs)
    ]


def build_diagnostic_charts(arms: Sequence[ArmResult]) -> list[Chart]:
    """Return a figure for each diagnostic that either optimizer reports."""
    reported = dict.fromkeys(name for arm in arms for name in _list_diagnostics(arm))
    names = [name for name in _KNOWN_DIAGNOSTICS if name in reported]
    names += [name for name in reported if name not in (*_KNOWN_DIAGNOSTICS, *_COUNTER_DIAGNOSTICS)]
    charts = []
    for number, name in enumerate(names[:_MAX_DIAGNOSTICS], 1):
        default = (name[:200], "As the optimizer reports it.", name[:200].replace("_", " "))
        title, caption, y_label = _KNOWN_DIAGNOSTICS.get(name, default)
        stem = name.replace("_", "-") if name in _KNOWN_DIAGNOSTICS else f"diagnostic-{number}"
        charts.append(Chart(stem, title, caption, partial(_draw_diagnostic, arms, name, y_label)))
    return charts


def compute_percentiles(values: FloatArray) -> list[FloatArray]:
    """Return the 10th, 50th and 90th percentile of each column.

    A diverged run (NaN) counts as the highest value, so a percentile that depends on one is NaN.
    """
    sorted_values = np.sort(values, axis=0)
    percentiles = []
    for rank in np.array([0.1, 0.5, 0.9]) * (len(sorted_values) - 1):
        below, above = sorted_values[int(np.floor(rank))], sorted_values[int(np.ceil(rank))]
        percentiles.append(below + (rank % 1) * (above - below))
    return percentiles


def _list_diagnostics(arm: ArmResult) -> list[str]:
    return list(dict.fromkeys(name for run in arm.runs for name in run.outcome.curve.diagnostics))


def _get_steps(arm: ArmResult) -> FloatArray:
    return to_floats(max((run.outcome.curve.steps for run in arm.runs), key=len))


def _stack_curves(arm: ArmResult, select: Callable[[Curve], Sequence[float | None]]) -> FloatArray:
    """Return a row for each seed and a column for each evaluation. Short rows end in NaN."""
    length = len(_get_steps(arm))
    rows = (select(run.outcome.curve) for run in arm.runs)
    return to_floats([[*row, *[None] * length][:length] for row in rows])


def _draw_median(
    axes: Axes, positions: FloatArray, values: FloatArray, line_style: dict[str, Any]
) -> tuple[Any, FloatArray]:
    """Draw the median of `values` in its band. Return the line and all plotted values."""
    low, median, high = compute_percentiles(values)
    draw_band(axes, positions, low, high, line_style["color"])
    marker = line_style.get("marker", "o") if len(positions) < 6 else ""
    (line,) = axes.plot(positions, median, mew=0, **line_style)
    line.set_marker(marker)
    return line, np.concatenate([low, median, high])


def _draw_losses(
    arms: Sequence[ArmResult],
    styles: Sequence[dict[str, Any]],
    split: str,
    by_time: bool,
    target: float | None,
    axes: Axes,
) -> None:
    entries: list[LegendEntry] = []
    diverged_entries, plotted_values = [], []
    for arm, line_style in zip(arms, styles, strict=True):
        positions = _get_steps(arm)
        if by_time:
            positions = compute_percentiles(_stack_curves(arm, lambda curve: curve.seconds))[1]
        losses = _stack_curves(
            arm, lambda curve: curve.train_loss if split == "training" else curve.validation_loss
        )
        line, values = _draw_median(axes, positions, losses, line_style)
        first_gap = positions[np.isnan(line.get_ydata())][:1]
        diverged_entries += mark_diverged(axes, first_gap, line_style["color"], 0.97)
        entries.append((line, arm.label))
        plotted_values.append(values)
    if target is not None:
        plotted_values.append(to_floats([target]))
        entries.append((axes.axhline(plotted_values[-1][0], **style.REFERENCE_LINE), "target"))
    axes.set(xlabel="training time (s)" if by_time else "step", ylabel=f"{split} loss")
    axes.set_xlim(left=0)
    # Clip the range, so that a diverging arm does not compress the others' curves.
    peaks = [peak for values in plotted_values if (peak := np.fmax.reduce(values, initial=0)) > 0]
    all_values = np.concatenate(plotted_values)
    use_log_scale_if_wide(axes, "y", np.minimum(all_values, 100 * min(peaks, default=np.inf)), 4)
    add_legend(axes, entries + diverged_entries[:1])


def _draw_sharpness(arm: ArmResult, axes: Axes) -> None:
    def compute_median(name: str) -> list[float]:
        values = _stack_curves(arm, lambda curve: curve.curvature.get(name, []))
        return list(compute_percentiles(values)[1])

    series = {
        name.replace("_", " "): values
        for name in ("sharpness", "preconditioned_sharpness")
        if np.isfinite(values := compute_median(name)).any()
    }
    draw_sharpness(axes, _get_steps(arm), series, compute_median("stability_threshold"))
    axes.set_xlabel(f"step of {arm.label}")


def _get_correction_cap(arm: ArmResult, ratios: FloatArray) -> float:
    """Return `correction_cap`, or else the ratio at clipped steps. Return 0 if seeds differ."""
    if len({repr(run.tuned.get("correction_cap")) for run in arm.runs}) > 1:
        return 0
    settings = arm.settings | arm.tuned | arm.runs[0].tuned
    if isinstance(cap := settings.get("correction_cap"), int | float):
        return cap
    is_clipped = _stack_curves(arm, lambda curve: curve.diagnostics.get("cap_binds", [])) == 1
    return float(np.fmax.reduce(ratios[is_clipped], initial=0))


def _draw_diagnostic(arms: Sequence[ArmResult], name: str, y_label: str, axes: Axes) -> None:
    entries: list[LegendEntry] = []
    plotted_values = []
    for arm, color in zip(arms, PAIR_COLORS, strict=True):
        if name not in _list_diagnostics(arm):
            continue
        values = _stack_curves(arm, lambda curve: curve.diagnostics.get(name, []))
        if name == "cap_binds":
            with np.errstate(invalid="ignore"):
                values = (np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0))[None]
        line, line_values = _draw_median(axes, _get_steps(arm), values, {"color": color})
        entries.append((line, arm.label))
        plotted_values.append(line_values)
        if name == "correction_ratio" and (cap := _get_correction_cap(arm, values)):
            cap_line = axes.axhline(cap, zorder=3, **style.REFERENCE_LINE)
            cap_line.set_color(color)
            entries.append((cap_line, f"correction_cap of {arm.label}"))
            plotted_values.append(to_floats([cap]))
    axes.set(xlabel="step", ylabel=y_label)
    axes.set_xlim(left=0)
    if name in ("cap_binds", "gate"):
        axes.set_ylim(-0.05, 1.05)
    elif name == "correction_ratio":
        axes.set_ylim(0, 1.15 * np.fmax.reduce(np.concatenate(plotted_values), initial=0) or 1)
    else:
        use_log_scale_if_wide(axes, "y", np.concatenate(plotted_values), 20)
    add_legend(axes, entries)
