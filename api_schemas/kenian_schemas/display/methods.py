"""A benchmark's methods paragraph and appendix tables, written from its result."""

from collections.abc import Iterator

from kenian_schemas.display.formatting import (
    MISSING,
    format_count,
    format_range,
    format_setting,
    format_settings,
    join_words,
)
from kenian_schemas.display.table import Table
from kenian_schemas.display.tuning import (
    get_if_numeric,
    select_effective_settings,
    summarize_setting,
)
from kenian_schemas.display.verdicts import has_corrected_interval
from kenian_schemas.result_parts import WorkloadRecord
from kenian_schemas.results import ArmResult, BenchmarkResult
from kenian_schemas.specs import Axis, Range

_MAX_DESCRIBED_WORKLOADS = 6


def build_methods_text(result: BenchmarkResult) -> str:
    """Return one paragraph on the arms, data, models, tuning, test and hardware."""
    writers = _describe_arms, _describe_workloads, _describe_tuning, _describe_test
    return " ".join(text for writer in (*writers, _describe_compute) for text in writer(result))


def build_appendix_tables(result: BenchmarkResult) -> list[Table]:
    builders = (_build_workload_table, _build_search_table, _build_fixed_settings_table)
    return [table for builder in builders if (table := builder(result)).rows]


def _list_searches(result: BenchmarkResult) -> Iterator[tuple[ArmResult, bool, int]]:
    """Yield each tuned arm, whether it had a search for each seed, and its count of tuning runs.

    A shared search that per-seed searches superseded is included; speed-up searches are not.
    """
    verdict_arms = {(arm.workload, arm.label, arm.steps) for arm in result.arms}
    for arm in result.all_arms:
        if arm.tuning and (arm.workload, arm.label, arm.steps) in verdict_arms:
            is_per_seed = all(point.seed is not None for point in arm.tuning)
            repeats = (result.spec.tuning.seeds if p.seed is None else 1 for p in arm.tuning)
            # A shared search is also refined by the validation value of each seed's own run.
            yield arm, is_per_seed, sum(repeats) + (0 if is_per_seed else len(arm.runs))


def _describe_arms(result: BenchmarkResult) -> Iterator[str]:
    candidates_by_baseline: dict[str, dict[str, None]] = {}
    for comparison in result.comparisons:
        candidates_by_baseline.setdefault(comparison.baseline, {})[comparison.candidate] = None
    clauses = (
        f"{join_words(candidates)} with {baseline}"
        for baseline, candidates in candidates_by_baseline.items()
    )
    metric = result.comparisons[0].metric
    checkpoint = "the end of training"
    if result.spec.checkpoint == "best":
        checkpoint = "each run's best validation checkpoint"
    yield f"We compare {', and '.join(clauses)}, by {metric} at {checkpoint}."


def _describe_workloads(result: BenchmarkResult) -> Iterator[str]:
    specs = {spec.title: spec for spec in result.spec.suite}
    records = result.provenance.workloads
    if len(records) > _MAX_DESCRIBED_WORKLOADS:
        yield f"The appendix lists the data, model and schedule of the {len(records)} workloads."
        records = []
    schedules_by_model: dict[str, list[str]] = {}
    for record in records:
        spec = specs[record.workload]
        # A custom training loop reports no parameter count and no split sizes.
        facts = [f"{record.parameter_count:,} parameters"] if record.parameter_count else []
        facts += [f"{examples} examples"] if (examples := _describe_splits(record)) else []
        steps = [arm.steps for arm in result.arms if arm.workload == record.workload]
        if not steps:
            continue
        schedule = format_range(min(steps), max(steps), "steps")
        if batch_size := spec.settings.get("batch_size"):
            schedule += f" at batch size {batch_size}"
        if spec.title != spec.name:
            schedule += f" (“{spec.title}”)"
        model = f"{spec.name} ({'; '.join(facts)})" if facts else spec.name
        schedules_by_model.setdefault(model, []).append(schedule)
    for model, schedules in schedules_by_model.items():
        yield f"We train {model} for {join_words(schedules)}."
    descriptions = {specs[x.workload].name: x.description for x in records if x.description}
    for name, description in descriptions.items():
        yield f"Workload {name}: {description.removesuffix('.')}."
    if result.spec.equal == "cost":
        yield "Faster optimizers get more steps, so that all train for the same time."


def _describe_splits(record: WorkloadRecord) -> str:
    sizes = [f"{size:,} {split}" for split, size in record.split_sizes.items() if size]
    return join_words(sizes).replace("train", "training") if sizes else ""


def _describe_tuning(result: BenchmarkResult) -> Iterator[str]:
    if not (searches := list(_list_searches(result))):
        yield "No hyperparameter was tuned; the appendix lists the fixed values."
        return
    names = dict.fromkeys(name for arm, _, _ in searches for name in arm.tuned)
    yield (
        f"Hyperparameters ({', '.join(names)}) are tuned by validation {result.spec.metric}, with "
        "a quasi-random design followed by Gaussian-process search; the appendix gives each "
        "optimizer's searched ranges and chosen values."
    )
    scope = "Every seed has"
    if counts := [count for _, is_per_seed, count in searches if not is_per_seed]:
        runs = format_range(min(counts), max(counts), "tuning runs")
        yield f"A search that is shared by all seeds takes {runs} per optimizer and workload."
        scope = "Where that leaves a comparison undecided, every seed has"
    if counts := [count // len(arm.runs) for arm, is_per_seed, count in searches if is_per_seed]:
        runs = format_range(min(counts), max(counts), "runs per optimizer")
        yield f"{scope} its own search of {runs}."
    if untuned := dict.fromkeys(arm.label for arm in result.arms if not arm.tuned):
        yield f"No hyperparameter was tuned for {join_words(untuned)}."
    under_tuned = dict.fromkeys(
        f"{label} on {comparison.workload}"
        for comparison in result.comparisons
        for label in comparison.under_tuned
    )
    if under_tuned:
        yield f"More tuning may improve {join_words(under_tuned)} (under-tuned)."


def _describe_test(result: BenchmarkResult) -> Iterator[str]:
    comparisons = result.comparisons
    counts = [len(comparison.seeds) for comparison in comparisons]
    yield (
        f"Each comparison pairs {format_range(min(counts), max(counts), 'seeds')}; within a seed "
        "the optimizers share the data split, initial weights and batch order. We use a two-sided "
        "sign-flip permutation test on the paired differences at the 5% level."
    )
    if has_corrected_interval(comparisons[0]):
        yield "P-values and intervals are corrected for all comparisons and interim tests."
    elif len(comparisons) > 1:
        yield f"P-values have Holm's correction for {len(comparisons)} comparisons."
    if any(row.protocol == "shared" and row.tuning_allowance for row in comparisons):
        yield (
            "With a shared search, an optimizer wins only if it still does after its rival is "
            "credited with the estimated gain from further tuning."
        )
    if any(comparison.test == "sign" for comparison in comparisons):
        yield "A diverged run loses its pair, and a sign test then replaces the permutation test."
    yield (
        "Two optimizers are called equivalent if their difference is shown to be within "
        f"{100 * result.spec.margin:g}% of the baseline's mean."
    )
    if any(arm.sweeps for arm in result.all_arms):
        yield "Sensitivity curves vary one hyperparameter, with the others at their tuned values."


def _describe_compute(result: BenchmarkResult) -> Iterator[str]:
    provenance, budget = result.provenance, result.spec.budget
    environments = [record.environment for record in provenance.workloads]
    devices = join_words(dict.fromkeys(environment.device for environment in environments))
    run_count = format_count(provenance.runs or provenance.trials)
    sentence = f"The experiment took {run_count} training runs on {devices}"
    if version := environments[0].versions.get("torch"):
        sentence += f" with PyTorch {version}"
    if budget:
        limits = ((budget.runs, "runs"), (budget.worker_hours, "worker hours"))
        texts = (f"{limit:,.10g} {unit}" for limit, unit in limits if limit)
        sentence += f", within a budget of {join_words(texts)}"
    yield f"{sentence}."


def _build_workload_table(result: BenchmarkResult) -> Table:
    specs = {spec.title: spec for spec in result.spec.suite}
    facts_by_workload = {}
    for record in result.provenance.workloads:
        spec = specs[record.workload]
        facts = {
            "workload": spec.name,
            "parameters": format_count(record.parameter_count) if record.parameter_count else "",
            "examples": _describe_splits(record),
        }
        for name, value in spec.settings.items():
            text = "" if value is None or value == [] else format_setting(value)
            facts[name] = result.spec.file_names.get(text, text)
        facts_by_workload[record.workload] = [fact for fact in facts.items() if fact[1]]
    first, *others = facts_by_workload.values()
    shared = [fact for fact in first if others and all(fact in facts for facts in others)]
    entries = [("all workloads", fact) for fact in shared] + [
        (workload, fact)
        for workload, facts in facts_by_workload.items()
        for fact in facts
        if fact not in shared
    ]
    groups, rows = zip(*entries, strict=True)
    caption = "The data, model and training schedule of each workload."
    return Table("Data and models", ["setting", "value"], rows, caption, labels=2, groups=groups)


def _build_search_table(result: BenchmarkResult) -> Table:
    specs = {spec.title: spec for spec in result.spec.arms}
    rows_by_group = {}
    for arm, is_per_seed, run_count in _list_searches(result):
        search = specs[arm.label].select_workload(arm.workload).search
        kind = "one search per seed" if is_per_seed else "one search"
        group = f"{arm.label} on {arm.workload}: {run_count:,} tuning runs, {kind}"
        rows_by_group[group] = [
            [
                name,
                _format_axis(search[name]) if name in search else MISSING,
                _format_axis([p.settings[name] for p in arm.tuning if name in p.settings]),
                summarize_setting(arm, name),
            ]
            for name in arm.tuned
        ]
    return Table(
        "Hyperparameter search",
        ["hyperparameter", "initial range", "range tried", "chosen"],
        [row for rows in rows_by_group.values() for row in rows],
        "A search extends its initial range while its best run lies at the edge. Where the seeds "
        "ran with different values, the median is followed by their range.",
        groups=[group for group, rows in rows_by_group.items() for _ in rows],
    )


def _format_axis(axis: Axis) -> str:
    numbers = [axis.low, axis.high] if isinstance(axis, Range) else get_if_numeric(axis)
    if numbers and min(numbers) < max(numbers):
        return f"{min(numbers):.4g} to {max(numbers):.4g}"
    assert isinstance(axis, list)
    return ", ".join(dict.fromkeys(map(format_setting, axis))) or MISSING


def _build_fixed_settings_table(result: BenchmarkResult) -> Table:
    rows = []
    for arm in result.spec.arms:
        name = arm.title if arm.title == arm.optimizer else f"{arm.title} ({arm.optimizer})"
        sections = {name: arm} | {
            f"{arm.title} on {workload}": override for workload, override in arm.by_workload.items()
        }
        searched = {setting for section in sections.values() for setting in section.search}
        for row_name, section in sections.items():
            if params := select_effective_settings(section.params, searched):
                rows.append([row_name, format_settings(params)])
    caption = "The hyperparameters that were not tuned."
    return Table("Fixed hyperparameters", ["optimizer", "values"], rows, caption, labels=2)
