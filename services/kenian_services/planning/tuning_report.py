"""Summarize an arm's tuning, and detect under-tuning."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from kenian_schemas.averages import compute_mean
from kenian_schemas.catalog import Settings
from kenian_schemas.display.formatting import format_settings, join_words
from kenian_services.planning.experiment import TRACE_PENALTY
from kenian_services.planning.sequential import Evidence
from kenian_services.planning.series import Series
from kenian_services.planning.space import BETAS, DECAY, RATE, Scale

_LIMIT_TOLERANCE = 0.5  # in the coordinates of `space`
_EDGE_TOLERANCE = 0.1
_MIN_TRIALS_PER_SETTING = 2


def get_typical_settings(series: Series) -> Settings:
    """Return a shared search's last center, or else the choice nearest to the seeds' median."""
    choices, space = [run.tuned for run in series.runs], series.arm.space
    if series.protocol == "shared" or not space:
        return choices[-1]
    features = space.compute_features(space.encode(choices))
    return choices[int(np.abs(features - np.median(features, 0)).sum(1).argmin())]


def list_values_by_trials(series: Series) -> list[float | None]:
    """Return, for n = 1, 2, …, the mean test value of the best of n trials by validation cost."""
    histories = [
        series.get_search_trials(i) for i in range(min(len(series.studies), len(series.runs)))
    ]
    best_trials, values = [history[0] for history in histories], []
    for index in range(max(map(len, histories), default=0)):
        best_trials = [
            min([best, *history[index : index + 1]], key=lambda trial: (trial.cost, trial.loss))
            for best, history in zip(best_trials, histories, strict=True)
        ]
        values.append(compute_mean(best.test_value for best in best_trials))
    return values


def summarize_tuning(evidence: Evidence) -> str:
    """Return one sentence on what was tuned, how, and with how many runs."""
    pair, seed_count = (evidence.reference, evidence.candidate), evidence.look.seed_count
    if not any(series.arm.space for series in pair):
        return "Neither optimizer was tuned: both ran with fixed settings."
    clauses = [
        f"{series.arm.label} was tuned over {join_words([*series.arm.space.scales])} in "
        f"{series.count_tuning_runs(seed_count):,} runs"
        if series.arm.space
        else f"{series.arm.label} was not tuned"
        for series in pair
    ]
    if evidence.look.protocol == "shared":
        method = (
            "one Bayesian search on validation data, refined by trying nearby settings on each seed"
        )
    elif evidence.reference.source:
        method = "one Bayesian search on validation data, and from its result another for each seed"
    else:
        method = "a separate Bayesian search on validation data for each seed"
    return f"{clauses[0]}, and {clauses[1]}, by {method}."


def explain_under_tuning(series: Series, rival: Series | None = None) -> str | None:
    """Return why the arm of `series` may be under-tuned, or None."""
    space, trial_count = series.arm.space, series.trial_count
    if not space:
        return f"it was not tuned, and {rival.arm.label} was" if rival and rival.arm.space else None
    searches = [series.get_search_trials(index) for index in range(len(series.runs))]
    if 2 * sum(all(math.isinf(t.cost) for t in history) for history in searches) > len(searches):
        return "it diverged at every setting that its search tried"
    edges = [
        f"its best {name} is the {'highest' if side > 0 else 'lowest'} that its search tried"
        for name, scale in space.numeric.items()
        if (side := _find_edge(series, name, scale))
    ]
    min_trial_count = _MIN_TRIALS_PER_SETTING * len(space.numeric)
    if not edges and trial_count < min_trial_count and not series.source:
        return f"its search had only {trial_count} trials for {len(space)} settings"
    return join_words(edges) if edges else None


def list_tuning_notes(evidence: Evidence) -> Iterator[str]:
    reference = evidence.reference.arm
    fixed = {name: reference.params[name] for name in (RATE, DECAY) if name in reference.params}
    if fixed and reference.space:
        yield f"{reference.label} kept {format_settings(fixed)}; tuning that too may improve it."
    for series in (evidence.reference, evidence.candidate):
        label, history = series.arm.label, [t for study in series.studies for t in study.history]
        if errors := [trial.error for trial in history if trial.error]:
            yield (
                f"{len(errors)} of the {len(history)} settings that {label} tried raised an "
                f"exception, and count as diverged. The first: {errors[0]}"
            )
        if added := sum(trial.widening > 0 for trial in history):
            yield (
                f"The search of {label} was widened by {added} trials, because its best result was "
                "at the edge of the values tried."
            )
    candidate, runs = evidence.candidate.arm, evidence.runs[1]
    off_values = {TRACE_PENALTY: 0, **(candidate.entry.off or {})}
    searched = {name: off for name, off in off_values.items() if name in candidate.space.scales}
    if searched and (count := sum(searched.items() <= run.tuned.items() for run in runs)):
        yield (
            f"On {count} of {len(runs)} seeds, tuning chose {format_settings(searched)} for "
            f"{candidate.label}, which turns that feature off."
        )


def _find_edge(series: Series, name: str, scale: Scale) -> int:
    """Return 1 or -1 if most tuned values of `name` are at the upper or lower edge, or else 0."""
    centers = [scale.encode(run.tuned[name]) for run in series.runs]
    is_shared = series.protocol == "shared"
    indices = range(len(centers))[-1:] if is_shared else range(len(centers))
    sides: Counter[int] = Counter()
    for index in indices:
        history = [scale.encode(trial.settings[name]) for trial in series.get_search_trials(index)]
        for side, limit, bound in zip((-1, 1), scale.limits, scale.bounds, strict=True):
            outermost = max(side * x for x in ([*history, *centers] if is_shared else history))
            threshold = outermost - _EDGE_TOLERANCE
            is_outermost = name not in BETAS and side * centers[index] >= threshold
            if is_shared:  # neighbors lie beyond the center, so require that it moved outward
                is_outermost &= side * (centers[-1] - centers[0]) > _LIMIT_TOLERANCE
            is_at_limit = abs(centers[index] - bound) < _LIMIT_TOLERANCE
            sides[side] += limit != 0 and (is_outermost or is_at_limit)  # 0 cannot be extended
    side, count = sides.most_common(1)[0]
    return side if 2 * count > len(indices) else 0
