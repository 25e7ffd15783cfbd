"""Train each reference arm at other step counts, and build a comparison's speed-up fields."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kenian_schemas.averages import compute_mean
from kenian_schemas.results import Costs, Length
from kenian_services.planning.experiment import ArmState
from kenian_services.planning.sequential import WorkloadState, build_test
from kenian_services.planning.series import Series
from kenian_services.planning.speedup import (
    INITIAL_MULTIPLES,
    Match,
    find_match,
    list_inner_multiples,
    list_outer_multiples,
)


def run_scaled_series(state: WorkloadState) -> None:
    """Tune and train each reference at the step counts that its candidates' speed-ups need."""
    pairs = state.experiment.pairs if state.experiment.spec.speedup else []
    seed_count = state.design.looks[0].seed_count
    for reference in dict.fromkeys(reference for reference, _ in pairs):
        candidates = [candidate for other, candidate in pairs if other is reference]
        if not _advance_scaled_series(state, reference, INITIAL_MULTIPLES):
            continue
        if any(len(state.get_series(arm).runs) < seed_count for arm in candidates):
            continue
        for list_multiples in (list_outer_multiples, list_inner_multiples):
            matches = [_match_candidate(state, reference, arm) for arm in candidates]
            multiples = [m for match in matches if match for m in list_multiples(match)]
            if not _advance_scaled_series(state, reference, multiples):
                break


def build_speedup_fields(
    state: WorkloadState, reference: ArmState, candidate: ArmState, costs: list[Costs] | None
) -> dict[str, Any]:
    """Return a `Comparison`'s speed-up fields. `costs` is None if times are not comparable."""
    seed_count = state.design.looks[0].seed_count
    lengths = [
        Length(steps=series.arm.steps, values=[*values], mean=compute_mean(values))
        for series in _list_finished(state, reference)
        for values in [series.get_values(seed_count)]
    ]
    if (match := _match_candidate(state, reference, candidate)) is None:
        sentence = "There is no speed-up to give, because runs diverged or did not finish."
        return {"speedup_summary": sentence, "baseline_lengths": lengths}
    time_ratio = None
    if costs and costs[1].train_seconds > 0:
        time_ratio = costs[0].train_seconds / costs[1].train_seconds
    time_speedup, time_low, time_high = (
        multiple * time_ratio if multiple and time_ratio else None
        for multiple in (match.speedup, match.low, match.high)
    )
    baseline, label = reference.label, candidate.label
    interval = _format_interval(match.low, match.high)
    multiples = [length.steps / reference.steps for length in lengths if length.mean is not None]
    shortest, longest = f"{min(multiples):.3g}×", f"{max(multiples):.3g}×"
    if match.speedup:
        sentence = f"{baseline} needs {match.speedup:.2f}× its steps to match {label} ({interval})"
        sentence += f", which takes {time_speedup:.2f}× as long as {label}" if time_speedup else ""
        sentence += "."
    elif match.has_plateaued:
        sentence = (
            f"More steps would never let {baseline} match {label}: it is still behind with "
            f"{longest} its steps, and longer training has stopped helping."
        )
    elif match.is_behind:
        sentence = f"{baseline} does not match {label} within {longest} its steps ({interval})."
    else:
        sentence = f"{baseline} is still ahead of {label} at {shortest} its steps ({interval})."
    return {
        "speedup": match.speedup,
        "speedup_interval": (match.low, match.high),
        "time_speedup": time_speedup,
        "time_speedup_interval": (time_low, time_high) if time_ratio else None,
        "speedup_summary": sentence,
        "baseline_lengths": lengths,
    }


def _advance_scaled_series(state: WorkloadState, arm: ArmState, multiples: Iterable[float]) -> bool:
    """Advance a series of `arm` at each of `multiples`, and return whether all have finished.

    A shared search is warm-started from the series at the next power of 2 toward a multiple of 1.
    """
    base, seed_count = state.get_series(arm), state.design.looks[0].seed_count
    if len(base.runs) < seed_count:
        return False
    by_steps, finished = state.scaled_series.setdefault(arm, {}), []
    for multiple in sorted(set(multiples)):
        if (steps := max(1, round(multiple * arm.steps))) != arm.steps and steps not in by_steps:
            octaves = math.log2(multiple)
            neighbor = 2 ** math.copysign(math.ceil(abs(octaves)) - 1, octaves)
            source = by_steps.get(round(neighbor * arm.steps), base)
            source = source if len(source.runs) >= seed_count else base
            scaled = replace(arm, steps=steps, length_factor=multiple, leader=None)
            by_steps[steps] = type(base)(
                state.experiment,
                state.design,
                scaled,
                source if base.protocol == "shared" else None,
            )
            finished.append(by_steps[steps].advance(seed_count))
    return all(finished)


def _list_finished(state: WorkloadState, arm: ArmState) -> list[Series]:
    all_series = [state.get_series(arm), *state.scaled_series.get(arm, {}).values()]
    seed_count = state.design.looks[0].seed_count
    finished = [series for series in all_series if len(series.runs) >= seed_count]
    return sorted(finished, key=lambda series: series.arm.steps)


def _match_candidate(state: WorkloadState, reference: ArmState, arm: ArmState) -> Match | None:
    """Return the match, or None unless multiple 1 and another have a difference on every seed."""
    deficits, allowances = {}, {}
    for series in _list_finished(state, reference):
        test = build_test(series, state.get_series(arm), state.design.looks[0].seed_count)
        if test.differences:
            multiple = series.arm.steps / reference.steps
            deficits[multiple] = [-difference for difference in test.differences]
            allowances[multiple] = test.baseline_allowance, test.candidate_allowance
    return find_match(deficits, allowances) if 1 in deficits and len(deficits) > 1 else None


def _format_interval(low: float | None, high: float | None) -> str:
    if low and high:
        return f"95% interval {low:.2f}× to {high:.2f}×"
    if low or high:
        return f"95% interval: {f'over {low:.2f}×' if low else f'under {high:.2f}×'}"
    return "the runs are too noisy to rule out any of the lengths tried"
