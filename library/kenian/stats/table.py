"""Paired comparisons from a user's table of per-seed results."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from kenian.stats import names
from kenian.stats.headers import TableOptions
from kenian.stats.layout import Layout
from kenian.stats.paired import PairedComparison, compare_family
from kenian.stats.runs import MISSING_RUN_HINT, Runs, Unfinished, format_workload, read_runs
from kenian.stats.wording import describe_family, describe_verdict
from kenian.tables import TableError, format_list, normalize_name, quote_text

MAX_COMPARISONS = 1000
_MAX_NAME_LENGTH = 200
_BASELINE_WORDS = ({"baseline", "control"}, {"adamw", "adam", "sgd"})


@dataclass(frozen=True, kw_only=True)
class ArmsComparison(PairedComparison):
    """A comparison with its names and values, in the order of the seeds. None is a diverged run."""

    workload: str | None
    baseline: str
    candidate: str
    summary: str
    seeds: list[int] | list[str]
    baseline_values: list[float | None]
    candidate_values: list[float | None]


@dataclass(frozen=True, kw_only=True)
class TableComparison:
    summary: str
    metric: str
    lower_is_better: bool
    margin: float
    comparisons: list[ArmsComparison]
    notes: list[str]


class _Pairing(NamedTuple):
    workload: str | None
    candidate: str
    seeds: list[Any]
    baseline_values: list[float | None]
    candidate_values: list[float | None]


def compare_table(
    content: bytes | str,
    *,
    baseline: str | None = None,
    lower_is_better: bool | None = None,
    margin: float | str = 0.01,
    metric: str | None = None,
    arms: Sequence[str] | None = None,
    seed_column: str | None = None,
    arm_column: str | None = None,
    workload_column: str | None = None,
    unfinished: Unfinished | None = None,
    decimal_comma: bool | None = None,
) -> TableComparison:
    """Compare each arm of a CSV or Parquet table with the baseline, by default the first arm.

    Runs are paired by seed, and Holm's correction covers all candidates and workloads.

    Args:
        content: The file's content.
        baseline: The arm that the others are compared with.
        lower_is_better: By default True for a loss or an error. For unnamed values it is assumed,
            and the summary says so. Any other metric needs it.
        margin: The difference within which arms are equivalent, relative to the baseline's mean:
            a fraction such as 0.01, or a percentage such as "1%".
        metric: A long table's value column. In a wide one, `acc` selects `adamw_acc` and
            `lion_acc`.
        arms: The arms to compare; by default all.
        seed_column: The column of seeds, if its name is unusual.
        arm_column: The column of arms, if its name is unusual.
        workload_column: The column of workloads, if its name is unusual.
        unfinished: Whether an unfinished run counts as "diverged", removes its seed from every
            arm ("skip"), or counts with its last value ("keep").
        decimal_comma: Whether 3,160 is 3.16, where no other value shows it.

    Returns:
        One comparison for each workload and candidate, with a summary and notes.

    Raises:
        TableError: If the table is invalid or ambiguous. It names the row, column or seed.

    Examples:
        >>> compare_table("seed,adamw,mine\\n0,3,2\\n1,4,2\\n").comparisons[0].mean_difference
        -1.5
    """
    margin = _parse_margin(margin)
    choices = TableOptions(
        metric=metric,
        arms=[arms] if isinstance(arms, str) else arms,
        seed_column=seed_column,
        arm_column=arm_column,
        workload_column=workload_column,
        decimal=None if decimal_comma is None else "," if decimal_comma else ".",
    )
    layout = Layout(content, choices)
    notes = layout.table.notes
    runs = read_runs(layout, unfinished, notes)
    arm_names = list(dict.fromkeys(arm for by_arm in runs.values() for arm in by_arm))
    metric_name = next(iter(layout.value_names), "value")
    _check_limits(layout, runs, arm_names, metric_name)
    baseline_name = _select_baseline(layout, arm_names, baseline)
    if unused := layout.list_unused_columns():
        notes.append(f"Columns that were not used: {format_list(unused)}.")
    notes += [] if baseline or arms else _list_baseline_notes(arm_names)
    if lower_is_better is None:
        value_texts = (text for index in layout.values for text in layout.read_texts(index))
        lower_is_better = names.infer_lower_is_better(
            layout.value_names,
            layout.table.titles,
            [layout.names[index] for index in layout.values] if layout.arm is None else [],
            arm_names,
            are_percentages=any(text.endswith("%") for text in value_texts),
        )
    is_lower_better, is_direction_assumed = lower_is_better is not False, lower_is_better is None

    def add_assumption(sentence: str) -> str:
        return (
            f"{sentence[:-1]}, assuming that lower is better." if is_direction_assumed else sentence
        )

    pairings = list(_pair_runs(runs, baseline_name, arm_names, notes))
    family = compare_family(
        [(pairing.baseline_values, pairing.candidate_values) for pairing in pairings],
        lower_is_better=is_lower_better,
        margin=margin,
    )
    comparisons = [
        ArmsComparison(
            **vars(paired),
            **pairing._asdict(),
            baseline=baseline_name,
            summary=add_assumption(
                describe_verdict(
                    paired, baseline_name, pairing.candidate, metric_name, pairing.workload
                )
            ),
        )
        for pairing, paired in zip(pairings, family, strict=True)
    ]
    return TableComparison(
        summary=comparisons[0].summary
        if len(family) == 1
        else add_assumption(describe_family(family, baseline_name)),
        metric=metric_name,
        lower_is_better=is_lower_better,
        margin=margin,
        comparisons=comparisons,
        notes=notes,
    )


def outline_table(content: bytes | str, choices: TableOptions) -> dict[str, list[str]]:
    """Return the `columns`, `metrics` and `arms` to choose from, and the `chosen` arms.

    A list is empty if it depends on an option that is not set yet.
    """
    layout = Layout(content, choices)
    outline = {"columns": list(filter(None, layout.names)), "metrics": [], "arms": [], "chosen": []}
    with suppress(TableError):
        outline["metrics"] = layout.metrics
        outline["arms"] = layout.arms[: MAX_COMPARISONS + 1]
        is_wide = layout.arm is None
        outline["chosen"] = list(layout.values.values() if is_wide else choices.arms or layout.arms)
    return outline


def _parse_margin(margin: float | str) -> float:
    """Return a fraction below 1. A bare 1 is rejected, since it is usually meant as 1%."""
    text = str(margin).strip()
    with suppress(ValueError):
        fraction = float(text.removesuffix("%").replace(",", ".")) / (100 if "%" in text else 1)
        if 0 <= fraction < 1:
            return fraction
    raise TableError(
        "The margin is a fraction of the baseline's mean, at least 0 and below 1; got "
        f"{quote_text(text)}. For one percent, write 1% or 0.01.",
        "margin",
    )


def _check_limits(layout: Layout, runs: Runs, arms: list[str], metric: str) -> None:
    if len(arms) < 2:
        description = f"only {quote_text(arms[0])}" if arms else "none"
        raise TableError(
            f"A comparison needs two arms, and the table has {description}. Its header has "
            f"{format_list(layout.names)}."
        )
    if (count := len(runs) * (len(arms) - 1)) > MAX_COMPARISONS:
        raise TableError(
            f"The table asks for {count:,} comparisons; the limit is {MAX_COMPARISONS:,}."
        )
    if len(longest := max(metric, *arms, *filter(None, runs), key=len)) > _MAX_NAME_LENGTH:
        raise TableError(
            f"The name {quote_text(longest)} is over {_MAX_NAME_LENGTH} characters long."
        )


def _select_baseline(layout: Layout, arms: list[str], requested: str | None) -> str:
    """Return the arm named `requested`, which in a wide table may be its column's header."""
    columns = layout.values.items() if layout.arm is None else ()
    by_name = {normalize_name(layout.names[index]): arm for index, arm in columns}
    by_name |= {normalize_name(arm): arm for arm in arms}
    if requested and normalize_name(requested) not in by_name:
        message = f"There is no arm {quote_text(requested)}; the table has {format_list(arms)}."
        raise TableError(message, "baseline")
    return by_name[normalize_name(requested)] if requested else arms[0]


def _list_baseline_notes(arms: list[str]) -> list[str]:
    """Warn if a later arm's name is more typical of a baseline than the first one's."""
    for baseline_words in _BASELINE_WORDS:
        matching_arms = [arm for arm in arms if baseline_words.intersection(names.split_words(arm))]
        if matching_arms[:1] == arms[:1]:
            break
        if matching_arms:
            return [
                f"The baseline is {quote_text(arms[0])} only because it comes first. If it should "
                f"be {quote_text(matching_arms[0])}, name that as the baseline."
            ]
    return []


def _pair_runs(runs: Runs, baseline: str, arms: list[str], notes: list[str]) -> Iterator[_Pairing]:
    for workload, by_arm in runs.items():
        if baseline not in by_arm:
            raise TableError(
                f"The baseline, {quote_text(baseline)}, has no runs{format_workload(workload)}."
            )
        seeds = sorted({seed for by_seed in by_arm.values() for seed in by_seed})
        values = {}
        for arm, by_seed in by_arm.items():
            if missing := [seed for seed in seeds if seed not in by_seed]:
                complete_arms = [
                    other for other, other_runs in by_arm.items() if missing[0] in other_runs
                ]
                raise TableError(
                    f"{quote_text(arm)} has no run{format_workload(workload)} for seed "
                    f"{format_list(missing)}, unlike {format_list(complete_arms)}. "
                    f"{MISSING_RUN_HINT}"
                )
            values[arm] = [None if math.isnan(by_seed[seed]) else by_seed[seed] for seed in seeds]
            if diverged := [seed for seed in seeds if math.isnan(by_seed[seed])]:
                notes.append(
                    f"{quote_text(arm)} diverged{format_workload(workload)} for seed "
                    f"{format_list(diverged)}."
                )
        if len(by_arm) < len(arms):
            absent = [arm for arm in arms if arm not in by_arm]
            notes.append(f"There are no runs of {format_list(absent)}{format_workload(workload)}.")
        for arm in by_arm:
            if arm != baseline:
                yield _Pairing(workload, arm, seeds, values[baseline], values[arm])
