"""Plan a trace job's tasks, and build its result."""

import statistics
from collections.abc import Sequence
from typing import Any

from kenian.stats import compare_family
from kenian_schemas.catalog import Choice
from kenian_schemas.plans import CostPlan, TaskLabel
from kenian_schemas.trace_results import MethodResult, TraceResult
from kenian_schemas.trace_specs import EstimatorSpec, TraceSpec
from kenian_schemas.trace_tasks import Estimator, EstimatorRuns, Tracing, TracingOutcome
from kenian_services.planning.job_state import JobState, Plan

TRACE_COST = CostPlan(min_runs=1, max_runs=1, summary="The job takes one run and its measurements.")

_OPERATOR_NAMES = {
    "hessian": "Hessian",
    "ggn": "Gauss-Newton",
    "fisher": "Fisher",
    "empirical_fisher": "empirical Fisher",
}
_EXACT_RTOL = 1e-6  # a method whose relative standard deviation is at most this counts as exact


def plan_trace(spec: TraceSpec, job: JobState) -> Plan:
    inspected = job.inspect_workload(spec.workload, [spec.training.optimizer])
    if inspected is None:
        return Plan(job.requests, "loading", 1, max_trials=1, cost=TRACE_COST)
    task = Tracing(
        workload=spec.workload.choice,
        optimizer=Choice(name=spec.training.optimizer, settings=spec.training.params),
        weights=spec.weights,
        seed=spec.seed,
        operator=spec.operator,
        estimator=_build_estimator(spec),
        budget=spec.budget,
        rtol=spec.rtol,
        split=spec.split,
        samples=spec.samples,
        checkpoints=spec.checkpoints,
        compare=[_build_estimator(other) for other in spec.compare],
        compare_seeds=spec.compare_seeds,
        eigenvalues=spec.eigenvalues,
        density=spec.density,
        diagonal=spec.diagonal,
        parameters=spec.parameters,
        memory_bytes=None if spec.memory_gb is None else round(spec.memory_gb * 1e9),
        threads=spec.resources.threads,
        ranks=spec.workers_per_trial,
    )
    label = TaskLabel(spec.workload.title, None, "tracing")
    outcome = job.request_outcome(
        f"{label.workload} | trace", task, inspected, label, TracingOutcome
    )
    if outcome is None:
        return Plan(job.requests, "tracing", 1, max_trials=1, cost=TRACE_COST)
    fields: dict[str, Any] = {k: v for k, v in vars(outcome).items() if k not in ("kind", "notes")}
    result = TraceResult(
        **fields,
        notes=[*outcome.notes, *job.list_notes()],
        summary=_summarize_trace(spec, outcome),
        operator=spec.operator,
        methods=[
            method
            for basis in ("products", "time")
            for method in _compare_methods([r for r in outcome.compared if r.basis == basis])
        ],
        spec=spec,
        provenance=job.build_provenance(),
    )
    return Plan({}, "done", 1, result, max_trials=1, cost=TRACE_COST)


def _build_estimator(spec: EstimatorSpec) -> Estimator:
    return Estimator(method=spec.method, graph=spec.graph, distance=spec.distance)


def _summarize_trace(spec: TraceSpec, outcome: TracingOutcome) -> str:
    steps = spec.workload.settings["steps"]
    initial_state = "with the uploaded weights" if spec.weights else "before any training step"
    low, high = outcome.interval
    interval_text = f"95% interval {low:.6g} to {high:.6g}" if outcome.stderr else "exact"
    target_name = spec.workload.title
    if spec.parameters:
        target_name = f"{len(outcome.per_parameter)} of the parameters of {target_name}"
    summary = (
        f"The {_OPERATOR_NAMES[spec.operator]} trace of {target_name} "
        f"{f'after {steps} steps' if steps else initial_state} is {outcome.value:.6g} "
        f"({interval_text}, on {outcome.samples} {spec.split} samples)."
    )
    if top := outcome.eigenvalues:
        summary += f" The largest eigenvalue is {top.values[0]:.6g}"
        summary += "." if top.converged else " or more: the search did not converge."
    return summary


def _format_label(estimator: Estimator) -> str:
    if estimator.method == "coloring":
        return f"coloring ({estimator.graph}, distance {estimator.distance})"
    return estimator.method


def _compare_methods(compared: Sequence[EstimatorRuns]) -> list[MethodResult]:
    results = [MethodResult(label=_format_label(runs.estimator), runs=runs) for runs in compared]
    finished = [result for result in results if result.runs.values]
    if not finished:
        return results
    errors, variances = [], []
    for result in finished:
        values = result.runs.values
        mean = result.mean = statistics.fmean(values)
        is_exact = statistics.stdev(values) <= _EXACT_RTOL * abs(mean)
        errors.append([0.0 if is_exact else (value - mean) ** 2 for value in values])
        result.variance = sum(errors[-1]) / (len(values) - 1)
        variances.append(result.variance)
    first_cost = variances[0] * statistics.fmean(finished[0].runs.seconds)
    for result, variance in zip(finished, variances, strict=True):
        if variances[0]:
            result.variance_ratio = variance / variances[0]
        if cost := variance * statistics.fmean(result.runs.seconds):
            result.efficiency_ratio = first_cost / cost
    family = compare_family([(errors[0], other) for other in errors[1:]])
    for result, paired in zip(finished[1:], family, strict=True):
        result.adjusted_p_value, result.verdict = paired.adjusted_p_value, paired.verdict
    return results
