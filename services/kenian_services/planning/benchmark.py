"""One planning pass of a benchmark: inspect, time, check, tune, compare, scale steps and sweep."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import get_args

from kenian_schemas.plans import Stage
from kenian_schemas.results import BenchmarkResult
from kenian_schemas.specs import BenchmarkSpec
from kenian_services.planning import budgets
from kenian_services.planning.checks import SpecError
from kenian_services.planning.comparisons import build_result
from kenian_services.planning.equal_cost import (
    equalize_costs,
    list_scalable_arms,
    measure_step_times,
    record_steps,
)
from kenian_services.planning.experiment import Experiment
from kenian_services.planning.job_state import JobError, JobState, Plan
from kenian_services.planning.preflight import check_candidate, check_repeatability
from kenian_services.planning.protocol import Caps, build_design
from kenian_services.planning.sequential import WorkloadState
from kenian_services.planning.step_scaling import run_scaled_series
from kenian_services.planning.sweeps import run_sweeps


def plan_benchmark(spec: BenchmarkSpec, job: JobState) -> Plan:
    experiments, layouts = _prepare_experiments(spec, job, for_estimate=False)
    if job.requests:  # a workload that cannot load fails the job before anything trains
        return _build_plan(spec, job, layouts)
    caps = _fit_budget(spec, layouts)
    states = [WorkloadState(e, build_design(spec, e.title, caps)) for e in experiments]
    if _run_checks(experiments):
        for action in _list_actions(states):
            action()
    plan = _build_plan(spec, job, layouts, states)
    if job.requests and not _check_hours_spent(spec, job, states):
        return plan
    recorded_spec = record_steps(spec, experiments) if spec.equal == "cost" else spec
    result = build_result(recorded_spec, states, job)
    trial_count = result.provenance.trials
    return replace(plan, requests={}, stage="done", trials_total=trial_count, result=result)


def estimate_benchmark(spec: BenchmarkSpec, job: JobState) -> Plan:
    return _build_plan(spec, job, _prepare_experiments(spec, job, for_estimate=True)[1])


def build_partial_result(spec: BenchmarkSpec, job: JobState) -> BenchmarkResult | None:
    """Return a result from each comparison's latest finished look, or None if there is none."""
    try:
        experiments, layouts = _prepare_experiments(spec, job, for_estimate=False)
        if job.requests:
            return None
        caps = _fit_budget(spec, layouts)
    except JobError:
        return None
    states = [WorkloadState(e, build_design(spec, e.title, caps)) for e in experiments]
    run_checks: Callable[[], object] = partial(_run_checks, experiments)
    for action in (run_checks, *_list_actions(states)):
        with suppress(JobError):  # other comparisons may have finished before the job failed
            action()
    return build_result(spec, states, job) if any(state.evidence for state in states) else None


def _prepare_experiments(
    spec: BenchmarkSpec, job: JobState, for_estimate: bool
) -> tuple[list[Experiment], list[budgets.Layout]]:
    """Inspect the workloads, and time them if needed. The lists are empty until all have loaded."""
    optimizers = [arm.optimizer for arm in spec.arms]
    experiments = [
        Experiment(spec, job, workload, inspected)
        for workload in spec.suite
        if (inspected := job.inspect_workload(workload, optimizers))
    ]
    if job.requests:
        return [], []
    if len({experiment.lower_is_better for experiment in experiments}) > 1:
        raise JobError(f"metric: the workloads disagree on whether lower {spec.metric} is better.")
    needs_hours = for_estimate or bool(spec.budget and spec.budget.worker_hours)
    layouts = []
    for experiment in experiments:
        should_scale, run_seconds = bool(list_scalable_arms(experiment)), None
        if (should_scale or needs_hours) and (
            step_seconds := measure_step_times(experiment, quick=for_estimate or not should_scale)
        ):
            equalize_costs(experiment, step_seconds)
            run_seconds = {  # ascending, so that an arm's slower path overwrites its faster one
                arm.index: arm.steps * seconds * spec.workers_per_trial
                for arm, seconds in sorted(step_seconds.items(), key=lambda item: item[1])
            }
        references = dict.fromkeys(reference for reference, _ in experiment.pairs)
        arm_indices = [arm.index for arm in experiment.arms]
        own_loop = experiment.inspected.own_loop
        reference_indices = [arm.index for arm in references]
        layouts.append(budgets.Layout(arm_indices, reference_indices, own_loop, run_seconds))
    return experiments, layouts


def _fit_budget(spec: BenchmarkSpec, layouts: Sequence[budgets.Layout]) -> Caps:
    try:
        return budgets.fit_budget(spec, layouts)
    except SpecError as error:
        raise JobError(str(error)) from None


def _run_checks(experiments: Sequence[Experiment]) -> bool:
    """Return whether every candidate has passed its check."""
    passed = []
    for experiment in experiments:
        if experiment.inspected.own_loop:
            check_repeatability(experiment)
        if any(arm.space for arm in experiment.arms):
            passed += [check_candidate(experiment, candidate) for _, candidate in experiment.pairs]
    return all(passed)


def _list_actions(states: Sequence[WorkloadState]) -> list[Callable[[], None]]:
    actions: list[Callable[[], None]] = []
    for state in states:
        actions += [partial(state.run_comparison, *pair) for pair in state.experiment.pairs]
        actions += [partial(run_scaled_series, state), partial(run_sweeps, state)]
    return actions


def _check_hours_spent(spec: BenchmarkSpec, job: JobState, states: Sequence[WorkloadState]) -> bool:
    """Return whether `budget.worker_hours` is used up. If so, add a note or raise `JobError`."""
    seconds = sum(u.total_seconds for state in states for u in state.experiment.usage.values())
    hours = seconds * spec.workers_per_trial / 3600
    if not spec.budget or not spec.budget.worker_hours or hours < spec.budget.worker_hours:
        return False
    message = f"The runs were slower than their timing, and used up the budget of {hours:.3g} hours"
    if not any(state.evidence for state in states):
        raise JobError(f"{message} before any verdict. Raise budget.worker_hours to continue.")
    job.notes.append(f"{message}, so the job ended with the results that it had.")
    return True


def _build_plan(
    spec: BenchmarkSpec,
    job: JobState,
    layouts: Sequence[budgets.Layout],
    states: Sequence[WorkloadState] = (),
) -> Plan:
    if layouts:
        caps = _fit_budget(spec, layouts)
        if states:
            layouts = [_add_measured_times(*pair) for pair in zip(layouts, states, strict=True)]
        lower = budgets.compute_cost(spec, layouts, caps, upper=False)
        upper = budgets.compute_cost(spec, layouts, caps, upper=True)
    else:
        cheapest, costliest = (budgets.guess_layouts(spec, is_upper) for is_upper in (False, True))
        caps = budgets.MIN_CAPS
        with suppress(SpecError):
            caps = budgets.fit_budget(spec, costliest)
        if spec.budget and spec.budget.worker_hours:
            caps = budgets.MIN_CAPS
        lower = budgets.compute_cost(spec, cheapest, caps, upper=False)
        upper = budgets.compute_cost(spec, costliest, _fit_budget(spec, cheapest), upper=True)
    stages = {request.label.stage for request in job.requests.values() if request.label}
    planned = sum(s.count_planned_trials() for state in states for s in state.list_series())
    total = max(lower.trials, planned, job.trial_count)
    return Plan(
        job.requests,
        next((stage for stage in get_args(Stage) if stage in stages), "done"),
        total,
        max_trials=max(total, upper.trials),
        cost=budgets.build_cost_plan(spec, lower, upper),
        arms=[progress for state in states for progress in state.experiment.list_progress()],
    )


def _add_measured_times(layout: budgets.Layout, state: WorkloadState) -> budgets.Layout:
    """Fill in a missing `layout.run_seconds` from finished runs, once every arm has one."""
    spec, usage = state.experiment.spec, state.experiment.usage
    if layout.run_seconds or not all(usage[arm.title].seconds for arm in spec.arms):
        return layout
    seconds = (statistics.fmean(usage[arm.title].seconds) for arm in spec.arms)
    return replace(
        layout, run_seconds={i: s * spec.workers_per_trial for i, s in enumerate(seconds)}
    )
