"""The tables that span a benchmark's arms: the main table, speed-ups and sensitivity."""

from kenian_schemas.display.caveats import format_reference, index_caveats
from kenian_schemas.display.formatting import (
    DIVERGED,
    MISSING,
    format_intervals,
    format_means,
    format_numbers,
    format_percentages,
    format_range,
    format_setting,
)
from kenian_schemas.display.table import Mark, Table, transpose_columns
from kenian_schemas.results import BenchmarkResult, OpenInterval


def build_main_table(result: BenchmarkResult) -> Table:
    """Return each arm's mean and standard error on each workload, with the best marked."""
    rankings, first = result.rankings, result.comparisons[0]
    labels = list(dict.fromkeys(arm.label for ranking in rankings for arm in ranking.arms))
    rows = [[label, *[MISSING] * len(rankings)] for label in labels]
    marks: dict[tuple[int, int], Mark] = {}
    for column_index, ranking in enumerate(rankings, 1):
        arms = ranking.arms
        texts = format_means([arm.mean for arm in arms], [arm.standard_error for arm in arms])
        for arm, text in zip(arms, texts, strict=True):
            row_index = labels.index(arm.label)
            rows[row_index][column_index] = f"† {text}" if arm.under_tuned else text
            if arm.best or arm.tied_with_best:
                marks[row_index, column_index] = "best" if arm.best else "tied"
    caveats = index_caveats(result.comparisons, result.notes)
    numbers_by_label: dict[str, set[int]] = {label: set() for label in labels}
    for comparison, numbers in zip(result.comparisons, caveats.numbers, strict=True):
        numbers_by_label.get(comparison.candidate, set()).update(numbers)
    seed_counts = [len(ranking.seeds) for ranking in rankings]
    caption = (
        f"Mean {first.metric} ± standard error over "
        f"{format_range(min(seed_counts), max(seed_counts), 'seeds')}; "
        f"{'lower' if first.lower_is_better else 'higher'} is better."
    )
    if any(arm.under_tuned for ranking in rankings for arm in ranking.arms):
        caption += " †: may be under-tuned."
    if len({row.protocol for row in rankings} | {row.protocol for row in result.comparisons}) > 1:
        caption += (
            " Some verdicts come from further runs with a search for each seed, so their means "
            "can differ from these."
        )
    return Table(
        "Main results",
        ["optimizer", *(ranking.workload for ranking in rankings)],
        rows,
        caption,
        marks=marks,
        notes=caveats.notes,
        note_references=list(map(format_reference, numbers_by_label.values())),
    )


def build_speedup_table(result: BenchmarkResult) -> Table:
    comparisons = [row for row in result.comparisons if row.speedup_interval]
    caveats = index_caveats(comparisons, result.notes)
    rows = [
        [
            comparison.candidate,
            _format_speedup(comparison.speedup, comparison.speedup_interval),
            _format_speedup(comparison.time_speedup, comparison.time_speedup_interval),
        ]
        for comparison in comparisons
    ]
    return Table(
        "Speed-ups",
        ["optimizer", "in steps", "in time"],
        rows,
        "How many times more steps, or time, the tuned baseline needs to match each optimizer, "
        "with 95% intervals. A dash is a value outside the range of step counts that was tried.",
        groups=[comparison.workload for comparison in comparisons],
        notes=caveats.notes,
        note_references=caveats.references,
    )


def build_suite_table(result: BenchmarkResult) -> Table:
    suite = result.suite
    intervals = [row.interval and [100 * end for end in row.interval] for row in suite]
    columns = {
        "optimizer": [row.candidate for row in suite],
        "mean change": format_percentages((row.relative_difference for row in suite), sign="+"),
        "95% interval (%)": format_intervals(intervals),
    }
    if result.spec.speedup:
        columns["speed-up"] = [_format_speedup(row.speedup, row.speedup_interval) for row in suite]
    caption = (
        f"Relative change in {result.comparisons[0].metric}, averaged over the workloads. The "
        "intervals cover the variation between seeds only, and say nothing about other workloads."
    )
    return Table(
        "Average over workloads", list(columns), transpose_columns(*columns.values()), caption
    )


def build_sensitivity_table(result: BenchmarkResult) -> Table:
    rows, groups = [], []
    for arm in result.all_arms:
        for sweep in arm.sweeps:
            rows += transpose_columns(
                [format_setting(point.value) for point in sweep.points],
                format_numbers((point.mean for point in sweep.points), 4, DIVERGED),
                format_intervals([point.interval for point in sweep.points], 4),
            )
            groups += [f"{sweep.setting} of {arm.label} on {arm.workload}"] * len(sweep.points)
    caption = (
        f"Mean {result.comparisons[0].metric} over the seeds as one hyperparameter is varied, with "
        "the others at their tuned values."
    )
    return Table("Sensitivity", ["value", "mean", "95% interval"], rows, caption, groups=groups)


def _format_speedup(speedup: float | None, interval: OpenInterval | None) -> str:
    if not interval:
        return MISSING
    low, high = (f"{end:.2f}" if end else MISSING for end in interval)
    return f"{f'{speedup:.2f}×' if speedup else MISSING} [{low}, {high}]"
