"""Measure each arm's step time, for cost plans and for `"equal": "cost"`."""

import json

from kenian_schemas.catalog import Choice
from kenian_schemas.plans import TaskLabel
from kenian_schemas.specs import ArmSettings, BenchmarkSpec
from kenian_schemas.tasks import Calibration, CalibrationOutcome
from kenian_services.planning.experiment import ArmState, Experiment

_NOISE_RATIO = 1.02  # a smaller ratio of step times is within timing noise
_TIMED_PACK_SIZE = 6  # typical of a shared search and its verdict seeds


def measure_step_times(experiment: Experiment, quick: bool) -> dict[ArmState, float] | None:
    """Return each arm's seconds per step, or None while the timing is unfinished."""
    spec = experiment.spec
    step_seconds: dict[ArmState, float] = {}
    for packed in sorted({arm.packed for arm in experiment.arms}):
        arms = [arm for arm in experiment.arms if arm.packed == packed]
        # Identical arms are timed once, so that they get the same steps and still tie.
        choices = [
            Choice(name=arm.optimizer, settings=arm.params | arm.space.get_midpoint())
            for arm in arms
        ]
        keys = [json.dumps(vars(choice), sort_keys=True) for choice in choices]
        distinct = dict(zip(keys, choices, strict=True))
        task = Calibration(
            workload=experiment.workload.choice,
            optimizers=list(distinct.values()),
            packed=packed,
            width=min(_TIMED_PACK_SIZE, experiment.inspected.pack_width) if packed else 1,
            quick=quick,
            threads=spec.resources.threads,
            ranks=spec.workers_per_trial,
        )
        name = f"{experiment.title} | {'quick ' * quick}{'packed' if packed else 'single'} timing"
        label = TaskLabel(experiment.title, None, "timing")
        if outcome := experiment.job.request_outcome(
            name, task, experiment.inspected, label, CalibrationOutcome
        ):
            by_key = dict(zip(distinct, outcome.seconds_per_step, strict=True))
            step_seconds |= {arm: by_key[key] for arm, key in zip(arms, keys, strict=True)}
    return step_seconds if len(step_seconds) == len(experiment.arms) else None


def list_scalable_arms(experiment: Experiment) -> list[ArmState]:
    """Return the arms that `"equal": "cost"` scales: those without their own `steps`."""
    spec, title = experiment.spec, experiment.title
    arms = experiment.arms if spec.equal == "cost" else []
    return [arm for arm in arms if not spec.arms[arm.index].select_workload(title).steps]


def equalize_costs(experiment: Experiment, step_seconds: dict[ArmState, float]) -> None:
    max_seconds = max(arm.steps * seconds for arm, seconds in step_seconds.items())
    for arm in list_scalable_arms(experiment):
        steps = round(max_seconds / step_seconds[arm])
        if steps > _NOISE_RATIO * arm.steps:
            arm.steps = steps


def record_steps(spec: BenchmarkSpec, experiments: list[Experiment]) -> BenchmarkSpec:
    """Return a copy of `spec` with every arm's `steps` set, so that a rerun needs no timing."""
    spec = spec.model_copy(deep=True)
    for experiment in experiments:
        for arm in experiment.arms:
            by_workload = spec.arms[arm.index].by_workload
            by_workload.setdefault(experiment.title, ArmSettings()).steps = arm.steps
    return spec
