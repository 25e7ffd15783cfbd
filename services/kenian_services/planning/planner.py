"""The planner's entry points. They are stateless, so recovering a job is planning it again."""

from collections.abc import Mapping

from kenian_schemas.results import Result
from kenian_schemas.specs import JobSpec
from kenian_schemas.trace_specs import TraceSpec
from kenian_services.planning.benchmark import (
    build_partial_result,
    estimate_benchmark,
    plan_benchmark,
)
from kenian_services.planning.job_state import FinishedTask, JobState, Plan
from kenian_services.planning.trace import TRACE_COST, plan_trace


def plan_tasks(spec: JobSpec, finished: Mapping[str, FinishedTask]) -> Plan:
    """Return the next tasks of the resolved `spec` given the `finished` tasks, or its result."""
    job = JobState(spec, finished)
    return plan_trace(spec, job) if isinstance(spec, TraceSpec) else plan_benchmark(spec, job)


def estimate_cost(spec: JobSpec, finished: Mapping[str, FinishedTask]) -> Plan:
    """Return the job's cost in `Plan.cost`, requesting only inspections and a short timing.

    The cost is always set. It has hours, and its tightest bounds, once `requests` is empty.
    """
    if isinstance(spec, TraceSpec):
        return Plan({}, "done", 1, max_trials=1, cost=TRACE_COST)
    return estimate_benchmark(spec, JobState(spec, finished))


def compute_partial_result(spec: JobSpec, finished: Mapping[str, FinishedTask]) -> Result | None:
    """Return the comparisons that a failed or cancelled job has finished, if there are any."""
    if isinstance(spec, TraceSpec):
        return None
    return build_partial_result(spec, JobState(spec, finished))
