"""Compare the final curvature of each candidate with its reference's, paired by seed."""

from collections.abc import Sequence

from kenian.stats import compare_family
from kenian_schemas.results import PairedResult
from kenian_services.planning.sequential import Evidence

_MEASURE_NAMES = {"trace": "trace", "top_eigenvalue": "top eigenvalue"}
_VERDICT_PHRASES = {
    "better": "flatter than",
    "worse": "sharper than",
    "equivalent": "as flat as",
    "inconclusive": "not clearly flatter or sharper than",
}


def compare_flatness(evidences: Sequence[Evidence]) -> list[dict[str, PairedResult]]:
    """Return each comparison's results by measure, on the seeds where both arms were measured.

    Each measure is corrected as a separate family, so it does not reduce the main verdict's power.
    """
    results: list[dict[str, PairedResult]] = [{} for _ in evidences]
    measured = []
    for result, evidence in zip(results, evidences, strict=True):
        all_pairs = zip(*evidence.runs, strict=True)
        if pairs := [pair for pair in all_pairs if all(run.outcome.flatness for run in pair)]:
            measured.append((result, evidence, pairs))
    for measure, name in _MEASURE_NAMES.items():
        values = [
            (
                [reference.outcome.flatness[measure] for reference, _ in pairs],
                [candidate.outcome.flatness[measure] for _, candidate in pairs],
            )
            for *_, pairs in measured
        ]
        family = compare_family(values, margin=evidences[0].test.margin)
        for (result, evidence, pairs), (baseline_values, candidate_values), paired in zip(
            measured, values, family, strict=True
        ):
            baseline, candidate = evidence.reference.arm.label, evidence.candidate.arm.label
            phrase, relative = _VERDICT_PHRASES[paired.verdict], paired.relative_difference
            change = "" if relative is None else f"{relative:+.1%}, "
            result[measure] = PairedResult(
                **vars(paired),
                workload=evidence.reference.experiment.title,
                baseline=baseline,
                candidate=candidate,
                summary=f"By the Hessian's {name}, {candidate} ends {phrase} {baseline} "
                f"({change}p = {paired.adjusted_p_value:.2g}).",
                seeds=[run.seed for run, _ in pairs],
                baseline_values=[*baseline_values],
                candidate_values=[*candidate_values],
            )
    return results


def list_flatness_notes(flatness: dict[str, PairedResult], seed_count: int) -> list[str]:
    notes = [result.summary for result in flatness.values()]
    if missing := seed_count - max((len(result.seeds) for result in flatness.values()), default=0):
        notes.append(
            f"Flatness is missing on {missing} of {seed_count} seeds: a run diverged, or its "
            "Hessian could not be computed. A trace job on this workload gives the reason."
        )
    return notes
