"""Rank one workload's arms: find the best, and those that are not significantly worse."""

import math
import statistics
from collections.abc import Mapping, Sequence

from kenian.stats.significance import adjust_holm
from kenian_schemas.averages import compute_mean
from kenian_schemas.results import Comparison, RankedArm, Ranking
from kenian_services.planning.protocol import ALPHA
from kenian_services.planning.sequential import WorkloadState, build_test
from kenian_services.planning.series import Series
from kenian_services.planning.tuning_report import explain_under_tuning


def rank_arms(
    state: WorkloadState, comparisons: Sequence[Comparison], indices: Mapping[Series, int]
) -> Ranking:
    """Rank the arms on common seeds under the last protocol that all of them finished.

    If `comparisons` has an arm against the best one, that verdict is used. Other arms are tested
    against the best with their allowances and Holm's correction.
    """
    experiment = state.experiment
    compared = [series for e in state.evidence.values() for series in (e.reference, e.candidate)]
    protocol = state.design.looks[0].protocol
    by_index = {series.arm.index: state.get_series(series.arm) for series in compared}
    retuned = {series.arm.index: series for series in compared if series.protocol != protocol}
    if len(retuned) == len(by_index):
        by_index, protocol = retuned, "independent"
    ranked = [by_index[index] for index in sorted(by_index)]
    seed_count = min(len(series.runs) for series in ranked)
    means = {series: compute_mean(series.get_values(seed_count)) for series in ranked}
    best = min(ranked, key=lambda series: experiment.get_cost(means[series]))
    others = [series for series in ranked if series is not best]
    p_values = adjust_holm([build_test(best, series, seed_count).p_value for series in others])
    is_worse = {series.arm.label: p < ALPHA for series, p in zip(others, p_values, strict=True)}
    selected = [comparison for comparison in comparisons if comparison.workload == experiment.title]
    for comparison in selected:
        if comparison.baseline == best.arm.label:
            is_worse[comparison.candidate] = comparison.verdict == "worse"
        elif comparison.candidate == best.arm.label:
            is_worse[comparison.baseline] = comparison.verdict == "better"
    arms = [
        RankedArm(
            label=label,
            arm=indices[series],
            mean=means[series],
            standard_error=_compute_standard_error(series.get_values(seed_count)),
            best=series is best and means[series] is not None,
            tied_with_best=series is not best and means[series] is not None and not is_worse[label],
            under_tuned=any(label in comparison.under_tuned for comparison in selected)
            or bool(explain_under_tuning(series)),
        )
        for series in ranked
        for label in [series.arm.label]
    ]
    seeds = best.seeds[:seed_count]
    return Ranking(workload=experiment.title, protocol=protocol, seeds=seeds, arms=arms)


def _compute_standard_error(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    if len(finite) < max(2, len(values)):
        return None
    return statistics.stdev(finite) / math.sqrt(len(finite))
