"""The page of a benchmark, or of runs that were produced elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kenian_schemas.compare import CompareResult
from kenian_schemas.display import methods, overview, tuning, verdicts
from kenian_schemas.display.caveats import get_under_tuned
from kenian_schemas.display.costs import build_cost_table
from kenian_schemas.display.formatting import (
    DIVERGED,
    format_intervals,
    format_number,
    format_numbers,
    format_p_value,
    format_percentages,
)
from kenian_schemas.display.page import Fact, Finding, Page, Section
from kenian_schemas.display.table import Table
from kenian_schemas.results import ArmResult, BenchmarkResult, Comparison, PairedResult

_PROTOCOL_FACTS = {
    "shared": ("shared search", "one search per optimizer, for all seeds"),
    "independent": ("search per seed", "every seed tunes each optimizer anew"),
}


class Criterion(NamedTuple):
    """The compared metric. `margin` is the equivalence margin, as a fraction of the baseline."""

    metric: str
    lower_is_better: bool
    margin: float


def get_criterion(result: BenchmarkResult | CompareResult) -> Criterion:
    if isinstance(result, CompareResult):
        return Criterion(result.metric, result.lower_is_better, result.margin)
    first = result.comparisons[0]
    return Criterion(first.metric, first.lower_is_better, result.spec.margin)


def get_arms(result: BenchmarkResult, comparison: Comparison) -> list[ArmResult]:
    """Return the baseline and the candidate, each with the runs of the comparison's seeds only."""
    arms = (result.arms[comparison.baseline_arm], result.arms[comparison.candidate_arm])
    return [select_runs(arm, comparison.seeds) for arm in arms]


def select_runs(arm: ArmResult, seeds: Sequence[int]) -> ArmResult:
    seed_set = set(seeds)
    return arm.model_copy(update={"runs": [run for run in arm.runs if run.seed in seed_set]})


def split_ablations(result: BenchmarkResult | CompareResult) -> list[list[PairedResult]]:
    """Return the comparisons with the job's baseline, and those with another arm."""
    baseline = result.comparisons[0].baseline
    if isinstance(result, BenchmarkResult):
        baseline = result.spec.baseline.title
    groups: list[list[PairedResult]] = [[], []]
    for comparison in result.comparisons:
        groups[comparison.baseline != baseline].append(comparison)
    return groups


def build_comparison_page(result: BenchmarkResult | CompareResult) -> Page:
    metric, lower_is_better, _ = get_criterion(result)
    is_single = len(result.comparisons) == 1
    findings = [build_finding(row, metric, is_single) for row in result.comparisons]
    verdict_tables, ablation_tables = (
        [verdicts.build_verdict_table(title, rows, metric, lower_is_better, result.notes)]
        if rows
        else []
        for title, rows in zip(("Verdicts", "Ablations"), split_ablations(result), strict=True)
    )
    means_table = verdicts.build_means_table(result.comparisons, metric)
    page, main_tables, job_sections = Page([]), [], []
    if isinstance(result, BenchmarkResult):
        findings = [
            replace(finding, sections=[*finding.sections, *_build_arm_sections(result, row)])
            for finding, row in zip(findings, result.comparisons, strict=True)
        ]
        main_tables = [overview.build_main_table(result)] if result.rankings else []
        job_sections = _build_job_sections(result, is_single)
        appendix = methods.build_appendix_tables(result)
        page = Page([], methods=methods.build_methods_text(result), appendix=appendix)
    if is_single:
        (finding,) = findings
        effect, *other_sections = finding.sections
        tables = [*main_tables, *verdict_tables, *ablation_tables, means_table]
        effect = replace(effect, collapsed_tables=[*tables, *effect.collapsed_tables])
        sections = [effect, *other_sections, *job_sections]
        finding = replace(finding, notes=[*finding.notes, *result.notes], sections=sections)
        return replace(page, findings=[finding])
    sections = [
        Section("", tables=main_tables),
        Section("", "effects", tables=verdict_tables, collapsed_tables=[means_table]),
        Section("Ablations", "ablations", tables=ablation_tables),
        *job_sections,
    ]
    summary = Finding(result.summary, notes=result.notes, sections=sections)
    return replace(page, findings=findings, overview=summary)


def build_finding(comparison: PairedResult, metric: str, is_single: bool) -> Finding:
    notes = [*comparison.notes, *_describe_power(comparison, metric)]
    if isinstance(comparison, Comparison) and comparison.tuning_summary:
        notes.append(comparison.tuning_summary)
    seed_table = verdicts.build_seed_table(comparison, metric)
    return Finding(
        sentence=comparison.summary,
        verdict=comparison.verdict,
        notes=notes,
        facts=list(_list_facts(comparison, metric, is_single)),
        sections=[Section("", "effect", collapsed_tables=[seed_table])],
        title=" on ".join(filter(None, [comparison.candidate, comparison.workload])),
        under_tuned=get_under_tuned(comparison),
    )


def build_detail_tables(result: BenchmarkResult, comparison: Comparison) -> list[Table]:
    """Return the tables of costs, settings and tuning progress that are not empty."""
    arms = get_arms(result, comparison)
    tables = [
        build_cost_table(result, comparison),
        tuning.build_settings_table(arms),
        tuning.build_progress_table(arms, comparison.metric),
    ]
    return [table for table in tables if table.rows]


def _describe_power(comparison: PairedResult, metric: str) -> Iterator[str]:
    """Yield the detectable effect and the required seed count of an inconclusive comparison."""
    if comparison.verdict != "inconclusive":
        return
    seed_count = len(comparison.seeds)
    if effect := comparison.detectable_effect:
        size = format_number(effect, 3)
        if comparison.baseline_mean:
            (percentage,) = format_percentages([effect / abs(comparison.baseline_mean)], 2)
            size += f" ({percentage} of the baseline's mean)"
        yield (
            f"With {seed_count} seeds, the true difference in {metric} must be at least {size} "
            "for the test to find it four times out of five."
        )
    if (required := comparison.seeds_needed) and required > seed_count:
        rounded = round(required, min(0, 2 - len(str(required))))
        yield f"Confirming a difference of the observed size would take about {rounded:,} seeds."


def _list_facts(comparison: PairedResult, metric: str, is_single: bool) -> Iterator[Fact]:
    means = format_numbers((comparison.baseline_mean, comparison.candidate_mean), 4, DIVERGED)
    yield Fact(f"Mean {metric}", " vs ".join(means), "baseline vs candidate")
    relative = comparison.relative_difference
    yield Fact(
        "Difference",
        format_number(comparison.mean_difference, 3, "none", "+"),
        "" if relative is None else f"{format_percentages([relative], 3, '+')[0]} of the baseline",
    )
    if comparison.interval:
        yield Fact("95% interval", format_intervals([comparison.interval])[0], "of the difference")
    else:
        reason = "a run diverged" if comparison.mean_difference is None else "too few seeds"
        yield Fact("95% interval", "none", reason)
    counts_text = f"{comparison.losses} lost, {comparison.ties} tied"
    yield Fact("Seeds won", f"{comparison.wins} of {len(comparison.seeds)}", counts_text)
    detail = f"{comparison.test} test"
    if verdicts.has_corrected_interval(comparison):
        detail += ", corrected for all tests"
    elif not is_single:
        detail = f"{format_p_value(comparison.p_value)} before Holm's correction"
    yield Fact("p-value", format_p_value(comparison.adjusted_p_value), detail)
    if isinstance(comparison, Comparison) and comparison.protocol and comparison.tuning_allowance:
        yield Fact("Tuning", *_PROTOCOL_FACTS[comparison.protocol])
        allowances = (comparison.tuning_allowance.baseline, comparison.tuning_allowance.candidate)
        if any(allowances):
            detail = f"the {metric} that more tuning might gain, which the winner must overcome"
            yield Fact("Tuning allowance", " vs ".join(format_numbers(allowances, 2)), detail)


def _build_job_sections(result: BenchmarkResult, is_single: bool) -> list[Section]:
    sensitivity = [table] if (table := overview.build_sensitivity_table(result)).rows else []
    sections = [
        Section("Sensitivity", "sweeps", fallback_tables=sensitivity, collapsed_tables=sensitivity)
    ]
    if is_single:
        return sections
    tables = (overview.build_speedup_table(result), overview.build_suite_table(result))
    return [
        Section("Learning curves of all optimizers", "all-curves"),
        *sections,
        Section("Trends and averages", "trend", tables=[table for table in tables if table.rows]),
    ]


def _build_arm_sections(result: BenchmarkResult, comparison: Comparison) -> list[Section]:
    arms = get_arms(result, comparison)
    is_tuned = any(arm.tuning for arm in arms)
    diagnostics = " ".join(sentence for arm in arms for sentence in _describe_correction(arm))
    speedup = Section("Speed-up", "speedup", comparison.speedup_summary or "")
    return [
        *([speedup] if comparison.baseline_lengths else []),
        Section("Learning curves", "learning"),
        Section("Sharpness during training", "sharpness"),
        Section(
            "Tuning and costs",
            "tuning",
            "" if is_tuned else "Neither optimizer was tuned.",
            build_detail_tables(result, comparison),
            collapsed_tables=[tuning.build_choice_table(arms)] if is_tuned else [],
        ),
        Section("Optimizer diagnostics", "diagnostics", diagnostics),
    ]


def _describe_correction(arm: ArmResult) -> Iterator[str]:
    """Yield how the Kenian optimizer applied its third-order correction."""
    if arm.optimizer == "kenian" and (gate := arm.settings.get("gate")) is not None:
        when = "on every step" if gate == "none" else f"when its “{gate}” rule allows it"
        yield f"{arm.label} adds a third-order correction to the AdamW step {when}."
    curves = [run.outcome.curve.diagnostics.get("dropped_probes") or [0] for run in arm.runs]
    if dropped := sum(next((n for n in reversed(curve) if n is not None), 0) for curve in curves):
        yield f"{dropped:.0f} third-derivative estimates were not finite, and were discarded."
