"""Run one trace task."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
from torch import nn

from kenian.curvature import TraceEstimate
from kenian.curvature.options import DEFAULT_BUDGET
from kenian_schemas.trace_tasks import (
    Estimator,
    Method,
    Snapshot,
    TracePoint,
    Tracing,
    TracingOutcome,
)
from kenian_workers.context import Context
from kenian_workers.errors import InputError
from kenian_workers.loading import load_workload
from kenian_workers.trace_estimation.comparison import compare_estimators, count_planned_runs
from kenian_workers.trace_estimation.tracer import Tracer
from kenian_workers.trace_estimation.weights import read_weights
from kenian_workers.training import train_model

_GRADIENTS_PER_PRODUCT = 2


def run_trace_estimation(task: Tracing, context: Context) -> TracingOutcome:
    """Train for the workload's steps and measure the curvature, with the model in evaluation mode.

    All estimates along training share their samples and probes, so the curve is smooth.
    """
    workload = load_workload(task.workload, context)
    tracer, steps = Tracer(task, workload, context.group), workload.recipe.steps
    budget = task.budget or DEFAULT_BUDGET
    earlier_steps = np.linspace(0, steps, task.checkpoints).round().astype(int).tolist()[:-1]
    checkpoints = set(earlier_steps) - {steps}
    estimates_per_checkpoint = 1 + bool(task.eigenvalues) + task.density + task.diagonal
    sample_count = tracer.samples.size
    training_work = steps * workload.batch_size / (_GRADIENTS_PER_PRODUCT * budget * sample_count)
    estimate_count = estimates_per_checkpoint * (1 + len(checkpoints))
    estimate_count += count_planned_runs(task.compare, task.compare_seeds)
    progress = _Progress(context.report_progress, training_work, estimate_count)
    along_training: list[TracePoint] = []
    snapshots: list[Snapshot] = []

    def measure_model(step: int, model: nn.Module) -> tuple[TraceEstimate, Snapshot]:
        tracer.broadcast_weights(model)
        start = progress.start_estimate
        with _convert_to_input_error():
            trace = tracer.estimate_trace(
                model,
                task.estimator,
                start(),
                seed=task.seed,
                budget=task.budget,
                rtol=task.rtol,
                sampling_error=True,
            )
            snapshot = Snapshot(
                step=step,
                eigenvalues=tracer.find_eigenvalues(model, start()) if task.eigenvalues else None,
                density=tracer.estimate_density(model, start()) if task.density else None,
                diagonal=tracer.estimate_diagonal(model, start()) if task.diagonal else None,
            )
        if task.checkpoints:
            along_training.append(TracePoint(at=step, value=trace.value, interval=trace.interval))
        if task.checkpoints and estimates_per_checkpoint > 1:
            snapshots.append(snapshot)
        return trace, snapshot

    def visit_model(step: int, model: nn.Module) -> None:
        if step == 0 and (task.parameters or task.eigenvalues):
            with _convert_to_input_error():
                tracer.check_options(model)
        if step in checkpoints:
            measure_model(step, model)

    model = train_model(
        workload,
        task.optimizer,
        task.seed,
        progress.report_training,
        weights=None if task.weights is None else read_weights(context.artifacts[task.weights]),
        visit_steps=checkpoints | {0},
        visit=visit_model,
    )
    trace, final_snapshot = measure_model(steps, model)

    def run_estimator(estimator: Estimator, budget: int, seed: int) -> TraceEstimate:
        return tracer.estimate_trace(
            model, estimator, progress.start_estimate(), seed=seed, budget=budget
        )

    seeds = range(task.seed + 1, task.seed + 1 + task.compare_seeds)
    compared = compare_estimators(run_estimator, task.compare, budget, seeds)
    notes = [*trace.notes, *dict.fromkeys(tracer.notes)]
    if sample_count < task.samples:
        notes.append(f"The {task.split} split has only {sample_count:,} samples; all were used.")
    context.report_progress(1.0)
    assert trace.loss is not None
    return TracingOutcome(
        value=trace.value,
        stderr=trace.stderr,
        interval=trace.interval,
        sampling_stderr=trace.sampling_stderr,
        per_parameter=trace.per_parameter,
        per_layer=trace.per_layer,
        method=cast(Method, trace.method),
        notes=notes,
        products=trace.products,
        seconds=trace.seconds,
        samples=sample_count,
        loss=trace.loss,
        convergence=[TracePoint(at=at, value=v, interval=i) for at, v, i in trace.history],
        along_training=along_training,
        compared=compared,
        peak_memory_bytes=_get_peak_memory(),
        eigenvalues=final_snapshot.eigenvalues,
        density=final_snapshot.density,
        diagonal=final_snapshot.diagonal,
        snapshots=snapshots,
    )


@contextmanager
def _convert_to_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"The curvature cannot be estimated: {error}") from error


class _Progress:
    """The task's completed fraction. The unit of work is one estimate."""

    def __init__(
        self, report: Callable[[float], None], training_work: float, estimate_count: int
    ) -> None:
        self._report = report
        self._training_work, self._total_work = training_work, training_work + estimate_count
        self._training_done = self._estimates_done = 0.0
        self._started_count = 0

    def report_training(self, fraction: float) -> None:
        self._training_done = fraction * self._training_work
        self._send_progress()

    def start_estimate(self) -> Callable[[float], None]:
        index = self._started_count
        self._started_count += 1

        def report_fraction(fraction: float) -> None:
            self._estimates_done = max(self._estimates_done, index + fraction)
            self._send_progress()

        return report_fraction

    def _send_progress(self) -> None:
        self._report(min(1.0, (self._training_done + self._estimates_done) / self._total_work))


def _get_peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
