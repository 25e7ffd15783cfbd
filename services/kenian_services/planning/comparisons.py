"""Build a benchmark's result from the finished looks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kenian.stats import PairedComparison, describe_seed_shortage, describe_verdict
from kenian.stats.significance import adjust_holm
from kenian_schemas.averages import compute_median
from kenian_schemas.display.formatting import join_words
from kenian_schemas.results import ArmResult, BenchmarkResult, Comparison, Run, TuningAllowance
from kenian_schemas.specs import BenchmarkSpec
from kenian_services.planning import tuning_report
from kenian_services.planning.flatness import compare_flatness, list_flatness_notes
from kenian_services.planning.job_state import JobState
from kenian_services.planning.protocol import ALPHA, Caps, build_design
from kenian_services.planning.ranking import rank_arms
from kenian_services.planning.result_notes import explain_incomparable_times, list_notes
from kenian_services.planning.run_costs import summarize_costs
from kenian_services.planning.sequential import Evidence, WorkloadState
from kenian_services.planning.series import Series
from kenian_services.planning.step_scaling import build_speedup_fields
from kenian_services.planning.suite import find_trend, summarize_suite

_MAX_HEADLINE_CANDIDATES = 4


def build_result(
    spec: BenchmarkSpec, states: Sequence[WorkloadState], job: JobState
) -> BenchmarkResult:
    finished = [(state, evidence) for state in states for evidence in state.evidence.values()]
    evidences = [evidence for _, evidence in finished]
    owners = {series: state for state in states for series in state.list_series() if series.runs}
    compared = dict.fromkeys(s for e in evidences for s in (e.reference, e.candidate))
    indices = {series: index for index, series in enumerate(compared | dict.fromkeys(owners))}
    arms = [_build_arm_result(series, owners[series]) for series in indices]
    comparisons = [
        _build_comparison(state, evidence, paired, indices)
        for (state, evidence), paired in zip(
            finished, _apply_holm(evidences, spec.comparison_count), strict=True
        )
    ]
    if spec.flatness:
        for comparison, flatness in zip(comparisons, compare_flatness(evidences), strict=True):
            comparison.flatness = flatness
            comparison.notes[:0] = list_flatness_notes(flatness, len(comparison.seeds))
    suite = summarize_suite(spec, comparisons)
    summary = comparisons[0].summary
    if spec.comparison_count > 1:
        sentences = [candidate.summary for candidate in suite[:_MAX_HEADLINE_CANDIDATES]]
        summary = " ".join([_summarize_family(spec, comparisons), *sentences])
        under_tuned = dict.fromkeys(label for c in comparisons for label in c.under_tuned)
        summary += _describe_under_tuned([*under_tuned])
    runs = sum(usage.runs for state in states for usage in state.experiment.usage.values())
    return BenchmarkResult(
        summary=summary,
        comparisons=comparisons,
        suite=suite,
        notes=[*job.list_notes(), *_describe_budget(spec, states)],
        arms=arms[: len(compared)],
        auxiliary_arms=arms[len(compared) :],
        rankings=[rank_arms(state, comparisons, indices) for state in states if state.evidence],
        trend=find_trend(spec),
        spec=spec,
        provenance=job.build_provenance(runs),
    )


def _apply_holm(evidences: Sequence[Evidence], planned_count: int) -> list[PairedComparison]:
    """Apply Holm's correction over `planned_count` comparisons, with p = 1 for unfinished ones.

    Each test uses the level of its Holm step, so that its verdict, p-value and interval agree.
    """
    p_values = [min(1.0, evidence.test.p_value / evidence.look.weight) for evidence in evidences]
    adjusted = adjust_holm(p_values + [1.0] * (planned_count - len(evidences)))
    rejected = [p for p, corrected in zip(p_values, adjusted, strict=False) if corrected < ALPHA]
    return [
        evidence.test.build_comparison(
            ALPHA * evidence.look.weight / (planned_count - sum(other < p for other in rejected)),
            corrected,
        )
        for evidence, p, corrected in zip(evidences, p_values, adjusted, strict=False)
    ]


def _summarize_family(spec: BenchmarkSpec, comparisons: Sequence[Comparison]) -> str:
    counts = sorted(Counter[str](comparison.verdict for comparison in comparisons).items())
    counts.append(("unfinished", spec.comparison_count - len(comparisons)))
    reference = "" if any(spec.reference_indices) else f" with {spec.baseline.title}"
    counts_text = ", ".join(f"{count} {verdict}" for verdict, count in counts if count)
    return f"{spec.comparison_count} comparisons{reference}: {counts_text}."


def _describe_under_tuned(labels: Sequence[str]) -> str:
    return f" {join_words(labels)} may be under-tuned." if labels else ""


def _describe_budget(spec: BenchmarkSpec, states: Sequence[WorkloadState]) -> list[str]:
    """Return a note if the budget reduced the protocol in a way that may affect a verdict."""
    if any(state.design.caps.trials < Caps().trials for state in states):
        return [
            f"To fit the budget, each search had at most {states[0].design.caps.trials} trials."
        ]
    is_truncated = any(
        state.design.looks != build_design(spec, state.experiment.title, Caps()).looks
        and evidence.look == state.design.looks[-1]
        and evidence.test.get_verdict(ALPHA * evidence.look.weight) == "inconclusive"
        for state in states
        for evidence in state.evidence.values()
    )
    note = "The budget ran out while a comparison was undecided; a larger one may decide it."
    return [note] if is_truncated else []


def _list_accuracies(runs: Sequence[Run]) -> list[float | None] | None:
    values = [run.outcome.test_accuracy for run in runs]
    return values if any(value is not None for value in values) else None


def _build_arm_result(series: Series, state: WorkloadState) -> ArmResult:
    arm, tuned = series.arm, tuning_report.get_typical_settings(series)
    return ArmResult(
        workload=state.experiment.title,
        label=arm.label,
        optimizer=arm.optimizer,
        packed=arm.packed,
        protocol=series.protocol,
        steps=arm.steps,
        settings=arm.params | tuned,
        tuned=tuned,
        tuning=series.list_points(),
        value_by_trials=tuning_report.list_values_by_trials(series),
        runs=series.runs,
        sweeps=state.sweeps.pop(arm.label, []),
    )


def _build_comparison(
    state: WorkloadState, evidence: Evidence, paired: PairedComparison, indices: dict[Series, int]
) -> Comparison:
    experiment, test, runs = state.experiment, evidence.test, evidence.runs
    spec, pair = experiment.spec, (evidence.reference, evidence.candidate)
    reference, candidate = (series.arm for series in pair)
    target = experiment.workload.target_loss
    if target is None:
        target = compute_median(run.outcome.validation_loss for run in runs[0])
    costs = [summarize_costs(r, s.arm.steps, target) for s, r in zip(pair, runs, strict=True)]
    reasons = {
        series.arm.label: reason
        for series, rival in (pair, pair[::-1])
        if (reason := tuning_report.explain_under_tuning(series, rival))
    }
    shortage = describe_seed_shortage(paired.pairs, spec.comparison_count)
    notes = [
        *(f"{label} may be under-tuned: {reason}." for label, reason in reasons.items()),
        *paired.notes,
        *([shortage] if shortage and paired.verdict == "inconclusive" else ()),
        *list_notes(evidence, paired, costs),
        *tuning_report.list_tuning_notes(evidence),
    ]
    metric = f"test {spec.metric}" + " at the best validation" * (spec.checkpoint == "best")
    summary = describe_verdict(paired, reference.label, candidate.label, metric, experiment.title)
    summary += _describe_under_tuned([*reasons])
    times_compare, speedup = not explain_incomparable_times(evidence), {}
    if spec.speedup:
        speedup = build_speedup_fields(
            state, reference, candidate, costs if times_compare else None
        )
        summary += f" {speedup['speedup_summary']}"
    allowance = TuningAllowance(
        baseline=test.baseline_allowance, candidate=test.candidate_allowance
    )
    return Comparison(
        **vars(replace(paired, notes=tuple(notes))),
        workload=experiment.title,
        baseline=reference.label,
        candidate=candidate.label,
        summary=summary,
        metric=metric,
        lower_is_better=experiment.lower_is_better,
        seeds=[run.seed for run in runs[0]],
        baseline_values=[*test.baseline],
        candidate_values=[*test.candidate],
        baseline_accuracy=_list_accuracies(runs[0]),
        candidate_accuracy=_list_accuracies(runs[1]),
        target_loss=target,
        baseline_costs=costs[0],
        candidate_costs=costs[1],
        times_compare=times_compare,
        baseline_arm=indices[evidence.reference],
        candidate_arm=indices[evidence.candidate],
        protocol=evidence.look.protocol,
        unadjusted_p_value=test.p_value,
        tuning_allowance=allowance if reference.space or candidate.space else None,
        tuning_summary=tuning_report.summarize_tuning(evidence),
        under_tuned=[*reasons],
        **speedup,
    )
