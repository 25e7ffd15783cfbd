"""The tables of paired comparisons: verdicts, means, and each seed's values."""

from collections.abc import Sequence
from itertools import groupby

from kenian_schemas.display.caveats import index_caveats, label_comparison
from kenian_schemas.display.formatting import (
    DIVERGED,
    format_intervals,
    format_numbers,
    format_p_value,
)
from kenian_schemas.display.table import Table, transpose_columns
from kenian_schemas.results import Comparison, PairedResult


def has_corrected_interval(comparison: PairedResult) -> bool:
    """Return whether the interval has the same multiple-testing corrections as the p-value."""
    return isinstance(comparison, Comparison) and comparison.protocol is not None


def compute_percent_scales(comparisons: Sequence[PairedResult]) -> list[float] | None:
    """Return the factors that turn differences into percent, or None if a baseline's mean is 0."""
    if any(comparison.baseline_mean == 0 for comparison in comparisons):
        return None
    return [100 / abs(comparison.baseline_mean or 1) for comparison in comparisons]


def list_row_names(comparisons: Sequence[PairedResult]) -> list[str]:
    """Name each comparison by its candidate, and by its baseline too if the baselines differ."""
    if len({comparison.baseline for comparison in comparisons}) == 1:
        return [comparison.candidate for comparison in comparisons]
    return [f"{comparison.candidate} vs. {comparison.baseline}" for comparison in comparisons]


def describe_baseline(comparisons: Sequence[PairedResult]) -> str:
    baselines = {comparison.baseline for comparison in comparisons}
    return baselines.pop() if len(baselines) == 1 else "the optimizer named second"


def build_verdict_table(
    title: str,
    comparisons: Sequence[PairedResult],
    metric: str,
    lower_is_better: bool,
    job_notes: Sequence[str],
) -> Table:
    percent_scales = compute_percent_scales(comparisons)
    scaled = list(zip(comparisons, percent_scales or [1.0] * len(comparisons), strict=True))
    unit = " (%)" if percent_scales else ""
    changes = [row.mean_difference and scale * row.mean_difference for row, scale in scaled]
    intervals = [row.interval and [scale * end for end in row.interval] for row, scale in scaled]
    rows = transpose_columns(
        list(map(label_comparison, comparisons, list_row_names(comparisons))),
        [comparison.verdict for comparison in comparisons],
        format_numbers(changes, 3, sign="+"),
        format_intervals(intervals),
        [f"{comparison.wins}/{len(comparison.seeds)}" for comparison in comparisons],
        [format_p_value(comparison.adjusted_p_value) for comparison in comparisons],
    )
    caption = (
        f"Change in mean {metric} from {describe_baseline(comparisons)}, on the same seeds; "
        f"{'negative' if lower_is_better else 'positive'} is better. The p-value is two-sided"
    )
    if has_corrected_interval(comparisons[0]):
        caption += "; it and the interval are corrected for all tests of the experiment."
    elif any(comparison.adjusted_p_value != comparison.p_value for comparison in comparisons):
        caption += ", with Holm's correction; the intervals are not corrected."
    else:
        caption += "."
    caveats = index_caveats(comparisons, job_notes)
    return Table(
        title,
        ["optimizer", "verdict", f"change{unit}", f"95% interval{unit}", "seeds won", "p"],
        rows,
        caption,
        labels=2,
        groups=_list_workloads(comparisons),
        notes=caveats.notes,
        note_references=caveats.references,
    )


def build_means_table(comparisons: Sequence[PairedResult], metric: str) -> Table:
    rows = []
    for _, group in groupby(comparisons, lambda comparison: comparison.workload):
        members = list(group)  # one workload, so one scale and one count of decimals
        pairs = ((member.baseline_mean, member.candidate_mean) for member in members)
        means = format_numbers((mean for pair in pairs for mean in pair), 4, DIVERGED)
        differences = format_numbers((member.mean_difference for member in members), 3, sign="+")
        intervals = format_intervals([member.interval for member in members])
        rows += transpose_columns(means[::2], means[1::2], differences, intervals)
    return Table(
        "Means",
        ["optimizer", "baseline's mean", "mean", "difference", "95% interval"],
        [[name, *row] for name, row in zip(list_row_names(comparisons), rows, strict=True)],
        f"Mean {metric} over the seeds. The baseline is {describe_baseline(comparisons)}.",
        groups=_list_workloads(comparisons),
    )


def build_seed_table(comparison: PairedResult, metric: str) -> Table:
    pairs = list(zip(comparison.baseline_values, comparison.candidate_values, strict=True))
    values = format_numbers((value for pair in pairs for value in pair), 5, DIVERGED)
    differences = (
        None if baseline is None or candidate is None else candidate - baseline
        for baseline, candidate in pairs
    )
    rows = transpose_columns(
        list(map(str, comparison.seeds)),
        values[::2],
        values[1::2],
        format_numbers(differences, 3, sign="+"),
    )
    header = ["seed", comparison.baseline, comparison.candidate, "difference"]
    return Table("By seed", header, rows, f"Each run's {metric}.")


def _list_workloads(comparisons: Sequence[PairedResult]) -> list[str]:
    workloads = [comparison.workload or "" for comparison in comparisons]
    return workloads if any(workloads) else []
