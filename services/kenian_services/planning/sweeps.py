"""Sensitivity curves: vary one setting at a time, with the others at each seed's tuned values."""

from dataclasses import replace
from functools import partial

from kenian.stats import compare_paired
from kenian_schemas.averages import compute_mean
from kenian_schemas.catalog import Value
from kenian_schemas.results import Sweep, SweepPoint
from kenian_schemas.tasks import Trial
from kenian_services.planning.experiment import TRACE_PENALTY
from kenian_services.planning.sequential import WorkloadState
from kenian_services.planning.series import Series


def run_sweeps(state: WorkloadState) -> None:
    """Run each arm's sweeps on the seeds of the first look, once those have finished."""
    experiment, seed_count = state.experiment, state.design.looks[0].seed_count
    for arm in experiment.arms:
        series = state.get_series(arm)
        if arm.label in state.sweeps:  # already swept on the other execution path
            continue
        sweeps = state.sweeps[arm.label] = []
        if len(series.runs) < seed_count:
            continue
        seeds, tuned = series.seeds[:seed_count], [run.tuned for run in series.runs[:seed_count]]
        for setting, values in experiment.spec.arms[arm.index].sweep.items():
            trained = experiment.train(
                replace(arm, packed=arm.packed and setting != TRACE_PENALTY),
                "sweeping",
                f"sweep of {setting}",
                partial(_build_trials, series, seed_count, setting, values),
                "evaluation",
            )
            if trained:
                test_values = [run.outcome.test_value for run in trained]
                points = [
                    _build_point(value, test_values[index * seed_count : (index + 1) * seed_count])
                    for index, value in enumerate(values)
                ]
                sweeps.append(Sweep(setting=setting, seeds=seeds, tuned=tuned, points=points))


def _build_trials(series: Series, seed_count: int, name: str, values: list[Value]) -> list[Trial]:
    runs = series.runs[:seed_count]
    return [series.build_trial(run.seed, run.tuned | {name: v}) for v in values for run in runs]


def _build_point(value: Value, test_values: list[float | None]) -> SweepPoint:
    interval = compare_paired([0.0] * len(test_values), test_values).interval
    return SweepPoint(
        value=value, test_values=test_values, mean=compute_mean(test_values), interval=interval
    )
