"""The notes that qualify a comparison's verdict."""

from collections.abc import Iterator, Sequence

from kenian.stats import PairedComparison, compare_paired
from kenian_schemas.display.formatting import format_setting
from kenian_schemas.results import Costs
from kenian_services.planning.experiment import ArmState, Experiment
from kenian_services.planning.run_costs import get_best_loss
from kenian_services.planning.sequential import Evidence
from kenian_services.planning.series import Series
from kenian_services.planning.space import BETAS

_OVERFITTING_RATIO = 1.01  # of the final validation loss to the best one
_UNEQUAL_COST_RATIO = 1.15


def list_notes(evidence: Evidence, paired: PairedComparison, costs: Sequence[Costs]) -> list[str]:
    """Return a comparison's notes. `costs` are the reference's and the candidate's."""
    experiment = evidence.reference.experiment
    uses_final_loss = (experiment.spec.metric, experiment.spec.checkpoint) == ("loss", "final")
    return [
        *_describe_pairing(evidence),
        *_describe_allowance(evidence, paired),
        *_describe_fixed_settings(evidence.reference.arm, evidence.candidate.arm),
        *_describe_errors(evidence.reference, paired.pairs),
        *_describe_errors(evidence.candidate, paired.pairs),
        *(_describe_overfitting(evidence, paired, costs) if uses_final_loss else ()),
        *_describe_costs(evidence, *costs),
        *_describe_fallbacks(experiment, evidence.reference.arm),
        *_describe_fallbacks(experiment, evidence.candidate.arm),
        *experiment.notes,
    ]


def explain_incomparable_times(evidence: Evidence) -> str | None:
    """Return why the two arms' training times are not comparable, or None if they are."""
    pair = evidence.reference, evidence.candidate
    cached = [any(run.cached for run in runs) for runs in evidence.runs]
    if cached[0] != cached[1]:
        return (
            f"the runs of {pair[cached[1]].arm.label} were reused from an earlier job, when the "
            'machine may have been faster or slower. Set "cache": false to time both now'
        )
    fused = [series.arm.entry.fused for series in pair]
    if pair[0].arm.packed and fused[0] != fused[1]:
        return (
            f"several runs trained together as one batched model, and only "
            f"{pair[fused[1]].arm.label} has an optimizer step that is batched too. Set "
            '"packs": false to time each run alone'
        )
    return None


def _describe_pairing(evidence: Evidence) -> Iterator[str]:
    candidate = evidence.candidate.arm
    if evidence.test.is_tie:
        yield "Both optimizers gave exactly the same result on every seed."
        gates = (run.outcome.curve.diagnostics.get("gate", ()) for run in evidence.runs[1])
        caps = ((candidate.params | run.tuned).get("correction_cap") for run in evidence.runs[1])
        has_correction = candidate.optimizer == "kenian" and any(cap != 0 for cap in caps)
        if has_correction and not any(map(any, gates)):
            yield (
                f"{candidate.label} applies its correction only once it detects overfitting, which "
                'never happened, so every step was AdamW\'s. The setting "gate": "none" applies it '
                "from the start."
            )
    unpaired_count = sum(
        left.outcome.initial_weights_hash != right.outcome.initial_weights_hash
        for left, right in zip(*evidence.runs, strict=True)
        if not (left.outcome.error or right.outcome.error)
    )
    if unpaired_count:
        yield (
            f"On {unpaired_count} seeds the two optimizers started from different weights: the "
            "workload must draw its weights from torch's global generator."
        )


def _describe_allowance(evidence: Evidence, paired: PairedComparison) -> Iterator[str]:
    test, difference = evidence.test, paired.mean_difference
    if paired.verdict != "inconclusive" or not difference or not paired.baseline_mean:
        return
    is_ahead = (difference < 0) == test.lower_is_better
    trailing = evidence.reference if is_ahead else evidence.candidate
    allowance = test.baseline_allowance if is_ahead else test.candidate_allowance
    if allowance >= abs(difference):
        remedy = "Raise tuning.trials to look closer."
        if trailing.protocol == "shared":
            remedy = 'A search for each seed ("tuning": {"shared": false}) can look closer.'
        yield (
            f"More tuning might improve {trailing.arm.label} by "
            f"{allowance / abs(paired.baseline_mean):.1%}, which is more than the difference of "
            f"{abs(difference / paired.baseline_mean):.1%}. {remedy}"
        )


def _describe_fixed_settings(reference: ArmState, candidate: ArmState) -> Iterator[str]:
    """Yield a note on the shared settings whose values differ, which may explain the verdict."""
    reference_values, candidate_values = map(_format_settings, (reference, candidate))
    differences = [
        f"{name} ({candidate_values[name]} against {value})"
        for name, value in reference_values.items()
        if candidate_values.get(name, value) != value
    ]
    if differences:
        yield (
            f"{candidate.label} differs from {reference.label} in settings that were not tuned for "
            f"both: {', '.join(differences)}."
        )


def _format_settings(arm: ArmState) -> dict[str, str]:
    params = dict(arm.params)
    if BETAS[0] in arm.entry.settings and isinstance(betas := params.pop("betas", None), list):
        for name, beta in zip(BETAS, betas, strict=False):
            params[name] = beta if params.get(name) is None else params[name]
    fixed = {name: format_setting(value) for name, value in params.items()}
    return fixed | dict.fromkeys(arm.space.scales, "tuned")


def _describe_errors(series: Series, seed_count: int) -> Iterator[str]:
    if errors := [run.outcome.error for run in series.runs[:seed_count] if run.outcome.error]:
        yield (
            f"{series.arm.label} raised an exception on {len(errors)} of {seed_count} seeds, which "
            f"count as diverged. The first: {errors[0]}"
        )


def _describe_overfitting(
    evidence: Evidence, paired: PairedComparison, costs: Sequence[Costs]
) -> Iterator[str]:
    """Yield a note if overfitting explains the verdict.

    That requires the final validation losses to give the same verdict, and the minimum validation
    losses to give another verdict and less than half of the difference.
    """
    if paired.verdict not in ("better", "worse"):
        return
    loser_index = int(paired.verdict == "worse")
    best, final = costs[loser_index].best_validation_loss, costs[loser_index].final_validation_loss
    if best is None or final is None or final - best <= (_OVERFITTING_RATIO - 1) * abs(best):
        return
    curves = [[run.outcome.curve for run in runs] for runs in evidence.runs]
    at_end = compare_paired(*([curve.validation_loss[-1] for curve in arm] for arm in curves))
    at_best = compare_paired(*([get_best_loss(curve) for curve in arm] for arm in curves))
    if at_end.verdict != paired.verdict or at_best.verdict == paired.verdict:
        return
    final_gap, best_gap = at_end.mean_difference, at_best.mean_difference
    if final_gap and best_gap is not None and best_gap / final_gap < 0.5:
        loser = (evidence.reference, evidence.candidate)[loser_index].arm.label
        yield (
            f"The difference appears only after overfitting: the validation loss of {loser} rose "
            f"from {best:#.4g} to {final:#.4g}, and by each run's lowest validation loss the "
            f'verdict is {at_best.verdict}. Set "checkpoint": "best" to compare them there.'
        )


def _describe_costs(evidence: Evidence, reference: Costs, candidate: Costs) -> Iterator[str]:
    label, reference_label = evidence.candidate.arm.label, evidence.reference.arm.label
    if candidate.steps != reference.steps:
        yield (
            f"{label} trained for {candidate.steps:,} steps, and {reference_label} for "
            f"{reference.steps:,}."
        )
    ratio = candidate.train_seconds / reference.train_seconds if reference.train_seconds else 1.0
    is_equal = 1 / _UNEQUAL_COST_RATIO < ratio < _UNEQUAL_COST_RATIO
    if reason := explain_incomparable_times(evidence):
        yield f"Training times are not compared: {reason}."
    elif evidence.reference.experiment.spec.equal == "cost" and not is_equal:
        yield f"Training times differ: {label} took {ratio:.2f}× as long as {reference_label}."


def _describe_fallbacks(experiment: Experiment, arm: ArmState) -> Iterator[str]:
    usage = experiment.usage[arm.label]
    for fallback, count in sorted(usage.fallbacks.items()):
        yield f"In {count} of {usage.trial_count} runs of {arm.label}: {fallback}"
