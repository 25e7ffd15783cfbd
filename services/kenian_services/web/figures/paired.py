"""Figures of paired values: one comparison's effect and seeds, and many effects side by side."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from kenian.plotting import style
from kenian.plotting.axes import (
    FloatArray,
    LegendEntry,
    add_legend,
    label_columns,
    label_rows,
    to_floats,
    use_log_scale_if_wide,
    use_symlog_scale_if_wide,
)
from kenian_schemas.display.caveats import index_caveats, label_comparison
from kenian_schemas.display.comparison_page import Criterion
from kenian_schemas.display.verdicts import (
    compute_percent_scales,
    describe_baseline,
    list_row_names,
)
from kenian_schemas.results import PairedResult
from kenian_services.web.figures.chart import Chart, format_chart_name, mark_diverged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABEL_LINES = 27  # of all rows of one figure, so that it fits a column of a paper
_LABEL_LINE_LENGTH = 30  # characters
_MAX_MARKED_SEEDS = 40
_VERDICT_COLORS = {
    "better": style.GREEN,
    "worse": style.RED,
    "equivalent": style.BLUE,
    "inconclusive": style.MUTED,
}
_OUTCOMES = ((1, style.GREEN, "won"), (-1, style.RED, "lost"), (0, style.MUTED, "tied"))


def build_pair_charts(
    comparison: PairedResult, criterion: Criterion, job_notes: Sequence[str]
) -> list[Chart]:
    notes = index_caveats([comparison], job_notes).notes
    seed_caption = "Each line joins the two runs of one seed."
    if comparison.mean_difference is None:
        title = "Seeds won and lost"
        caption = "A run diverged, so there is no mean difference. A diverged run loses its pair."
        draw = partial(_draw_win_counts, comparison)
    else:
        title = "Difference from the baseline"
        caption = (
            f"Values {'left' if criterion.lower_is_better else 'right'} of zero favor "
            f"{comparison.candidate}. Differences under "
            f"{100 * criterion.margin:g}% of the baseline's mean count as equivalent."
        )
        draw = partial(_draw_effect, comparison, criterion, bool(notes))
    return [
        Chart("effect", title, caption, draw, notes=notes),
        Chart("seeds", "Paired seeds", seed_caption, partial(_draw_seeds, comparison, criterion)),
    ]


def build_effect_charts(
    name: str, comparisons: Sequence[PairedResult], criterion: Criterion, job_notes: Sequence[str]
) -> list[Chart]:
    """Return forest plots of `comparisons`, named "effects" or "ablations"."""
    if not comparisons:
        return []
    has_workloads = len({comparison.workload for comparison in comparisons}) > 1
    max_label_length = max(len(label_comparison(row, row.candidate)) for row in comparisons)
    row_lines = 1 + max_label_length // _LABEL_LINE_LENGTH + has_workloads
    chart_count = math.ceil(len(comparisons) / max(3, _MAX_LABEL_LINES // row_lines))
    batches = list(batched(comparisons, math.ceil(len(comparisons) / chart_count), strict=False))
    charts = []
    for number, batch in enumerate(batches, 1):
        caveats = index_caveats(batch, job_notes)
        labels = [
            f"{label_comparison(comparison, row_name)} {reference}".strip()
            + f"\n{comparison.workload}" * has_workloads
            for comparison, row_name, reference in zip(
                batch, list_row_names(batch), caveats.references, strict=True
            )
        ]
        caption = (
            f"Mean difference from {describe_baseline(batch)}, with its 95% interval. "
            f"{'Left' if criterion.lower_is_better else 'Right'} of zero is better."
        )
        charts.append(
            Chart(
                format_chart_name(name, number, len(batches)),
                "Effects of the ablations" if name == "ablations" else "All effects",
                caption,
                partial(_draw_effects, batch, labels, criterion, bool(caveats.notes)),
                style.compute_height(row_lines * len(batch)),
                caveats.notes,
                is_in_paper=True,
            )
        )
    return charts


def _compute_outcomes(comparison: PairedResult, lower_is_better: bool) -> FloatArray:
    """Return 1 for each seed that the candidate won, -1 for each it lost, and 0 for a tie."""
    baseline, candidate = (
        np.nan_to_num(to_floats(values) * (1 if lower_is_better else -1), nan=np.inf)
        for values in (comparison.baseline_values, comparison.candidate_values)
    )
    return (candidate < baseline).astype(np.float64) - (candidate > baseline)


def _create_caveat_entries(axes: Axes, has_caveats: bool) -> list[LegendEntry]:
    """Return a legend entry that points to the caption if `has_caveats`, or else `[]`."""
    if not has_caveats:
        return []
    return [(axes.scatter([], [], marker="*", color=style.ORANGE), "caveats: see the caption")]


def _draw_interval(axes: Axes, row: int, comparison: PairedResult, scale: float) -> LegendEntry:
    color = _VERDICT_COLORS[comparison.verdict]
    if comparison.interval:
        bounds = to_floats([scale * end for end in comparison.interval])
        axes.plot(bounds, [row, row], "|-", color=color, linewidth=2.4, ms=11, mew=2)
    mean = to_floats([scale * (comparison.mean_difference or 0)])
    (marker,) = axes.plot(mean, [row], "D", color=color, ms=8, mec=style.BACKGROUND)
    return marker, comparison.verdict


def _draw_effect(
    comparison: PairedResult, criterion: Criterion, has_caveats: bool, axes: Axes
) -> None:
    differences = to_floats(comparison.candidate_values) - to_floats(comparison.baseline_values)
    outcomes = _compute_outcomes(comparison, criterion.lower_is_better)
    margin = float(to_floats(criterion.margin * abs(comparison.baseline_mean or 0)))
    band = axes.axvspan(-margin, margin, color=style.MUTED, alpha=0.13, linewidth=0)
    axes.axvline(0, color=style.TEXT, linewidth=0.8)
    rows = 1 + (np.linspace(-0.3, 0.3, len(outcomes)) if len(outcomes) > 1 else np.zeros(1))
    size = 6 if len(outcomes) <= _MAX_MARKED_SEEDS else 3
    entries: list[LegendEntry] = []
    for outcome, color, outcome_name in _OUTCOMES:
        mask = outcomes == outcome
        (dots,) = axes.plot(differences[mask], rows[mask], "o", color=color, ms=size, mew=0)
        entries += [(dots, f"seed {outcome_name}")] if mask.any() else []
    entries += [_draw_interval(axes, 0, comparison, 1.0), (band, "equivalence margin")]
    mean_label = "mean and\n95% interval" if comparison.interval else "mean"
    label_rows(axes, [mean_label, "each seed"])
    scale_suffix = " (log scale)" * use_symlog_scale_if_wide(axes, np.abs(differences))
    names = label_comparison(comparison, f"{comparison.candidate} − {comparison.baseline}")
    axes.set_xlabel(f"{criterion.metric}{scale_suffix}: {names}")
    add_legend(axes, entries + _create_caveat_entries(axes, has_caveats))


def _draw_win_counts(comparison: PairedResult, axes: Axes) -> None:
    counts = [comparison.wins, comparison.losses, comparison.ties]
    bars = axes.barh(range(3), counts, 0.5, color=[color for _, color, _ in _OUTCOMES])
    axes.bar_label(bars, padding=4)
    label_rows(axes, [outcome_name for _, _, outcome_name in _OUTCOMES])
    axes.locator_params(axis="x", integer=True)
    names = label_comparison(comparison, f"{comparison.candidate} vs. {comparison.baseline}")
    axes.set(xlabel=f"seeds: {names}", xlim=(0, 1.1 * sum(counts)))


def _draw_seeds(comparison: PairedResult, criterion: Criterion, axes: Axes) -> None:
    values = to_floats([comparison.baseline_values, comparison.candidate_values]).T
    lower_is_better, is_crowded = criterion.lower_is_better, len(values) > _MAX_MARKED_SEEDS
    outcomes = _compute_outcomes(comparison, lower_is_better)
    # A run whose partner diverged has no line, so only its marker shows it.
    marker = "" if is_crowded and comparison.mean_difference is not None else "o"
    entries: list[LegendEntry] = []
    for outcome, color, outcome_name in _OUTCOMES:
        if count := int((outcomes == outcome).sum()):
            # One line with a gap after each pair draws much faster than a line for each pair.
            heights = np.column_stack([values[outcomes == outcome], np.full(count, np.nan)])
            (line,) = axes.plot(np.tile([0, 1, np.nan], count), heights.ravel(), color=color)
            line.set(linewidth=0.4 if is_crowded else 1.2, marker=marker, mew=0, alpha=0.85)
            entries.append((line, f"candidate {outcome_name} ({count})"))
    diverged_counts = np.isnan(values).sum(axis=0)
    positions = to_floats([0, 1])[diverged_counts > 0]
    entries += mark_diverged(axes, positions, style.TEXT, 0.97 if lower_is_better else 0.03)
    names = zip((comparison.baseline, comparison.candidate), diverged_counts, strict=True)
    label_columns(axes, [f"{name}\n{count} diverged" if count else name for name, count in names])
    axes.set_ylabel(criterion.metric)
    use_log_scale_if_wide(axes, "y", values, 20)
    if diverged_counts.any():  # make room for the crosses beyond the worst finished run
        transform = axes.yaxis.get_transform()
        low, high = transform.transform(np.array(axes.get_ylim()))
        padding = 0.12 * (high - low)
        limits = np.array([low, high + padding] if lower_is_better else [low - padding, high])
        axes.set_ylim(*transform.inverted().transform(limits))
    add_legend(axes, entries)


def _draw_effects(
    comparisons: Sequence[PairedResult],
    labels: Sequence[str],
    criterion: Criterion,
    has_caveats: bool,
    axes: Axes,
) -> None:
    percent_scales = compute_percent_scales(comparisons)
    scales = percent_scales or [1.0] * len(comparisons)
    axes.axvline(0, color=style.TEXT, linewidth=0.8)
    entries: dict[str, LegendEntry] = {}
    magnitudes = []
    for row, (comparison, scale) in enumerate(zip(comparisons, scales, strict=True)):
        if comparison.mean_difference is None:
            _label_divergence(axes, row, comparison, criterion.lower_is_better)
        else:
            entries[comparison.verdict] = _draw_interval(axes, row, comparison, scale)
            extents = comparison.interval or [comparison.mean_difference]
            magnitudes.append(scale * max(map(abs, extents)))
    label_rows(axes, labels)
    if len(magnitudes) < len(comparisons):  # "diverged" labels need room on both sides of zero
        limit = max(map(abs, axes.get_xlim()))
        axes.set_xlim(-limit, limit)
    units = ["%"] if percent_scales else []
    units += ["log scale"] if use_symlog_scale_if_wide(axes, to_floats(magnitudes)) else []
    unit = f" ({', '.join(units)})" if units else ""
    axes.set_xlabel(f"change in {criterion.metric} from {describe_baseline(comparisons)}{unit}")
    add_legend(axes, [*entries.values(), *_create_caveat_entries(axes, has_caveats)])


def _label_divergence(
    axes: Axes, row: int, comparison: PairedResult, lower_is_better: bool
) -> None:
    has_finished = comparison.candidate_mean is not None
    is_ahead = comparison.verdict == "better" or (
        has_finished and comparison.wins > comparison.losses
    )
    position, alignment = (0.02, "left") if is_ahead == lower_is_better else (0.98, "right")
    text = "baseline diverged" if has_finished else "diverged"
    color, transform = _VERDICT_COLORS[comparison.verdict], axes.get_yaxis_transform()
    axes.text(position, row, text, color=color, transform=transform, ha=alignment, va="center")
