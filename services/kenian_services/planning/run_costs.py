"""Summarize the costs of an arm's runs, and their steps and time to a target loss."""

import statistics
from collections.abc import Sequence

from kenian_schemas.averages import compute_median
from kenian_schemas.results import Costs, Run
from kenian_schemas.tasks import Curve


def get_best_loss(curve: Curve) -> float | None:
    return min((loss for loss in curve.validation_loss if loss is not None), default=None)


def find_first_crossing(curve: Curve, target: float | None) -> int | None:
    """Return the index of the first validation loss at or below `target`, or None."""
    for index, loss in enumerate(curve.validation_loss):
        if loss is not None and target is not None and loss <= target:
            return index
    return None


def summarize_costs(runs: Sequence[Run], steps: int, target: float | None) -> Costs:
    outcomes = [run.outcome for run in runs]
    crossings = [(run.curve, find_first_crossing(run.curve, target)) for run in outcomes]
    peaks = [run.peak_memory_bytes for run in outcomes if run.peak_memory_bytes is not None]
    return Costs(
        steps=steps,
        train_seconds=statistics.median(run.train_seconds for run in outcomes),
        gradient_evaluations=statistics.median(run.gradient_evaluations for run in outcomes),
        peak_memory_bytes=statistics.median_high(peaks) if peaks else None,
        best_validation_loss=compute_median(get_best_loss(run.curve) for run in outcomes),
        final_validation_loss=compute_median(run.curve.validation_loss[-1] for run in outcomes),
        reached_target=sum(index is not None for _, index in crossings),
        steps_to_target=compute_median(
            None if i is None else curve.steps[i] for curve, i in crossings
        ),
        seconds_to_target=compute_median(
            None if i is None else curve.seconds[i] for curve, i in crossings
        ),
    )
