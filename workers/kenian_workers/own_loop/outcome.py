"""Build a trial's curve and outcome from the log of a user's training loop."""

import math
from dataclasses import replace

from kenian_schemas.tasks import Curve, TrialOutcome
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.own_loop.trial_log import TrialLog, TrialRequest
from kenian_workers.training.checkpoint import save_weights

MAX_CURVE_POINTS = 200


def build_curve(log: TrialLog) -> Curve:
    """Return the curve so far: evenly spaced reports, and the last evaluation."""
    evaluations = log.reports | ({log.result.step: log.result} if log.result else {})
    steps = sorted(evaluations)
    stride = max(1, math.ceil(len(steps) / MAX_CURVE_POINTS))
    # A loop may report its training loss far more often than its validation loss.
    validation_steps = [step for step in steps if evaluations[step].validation]
    validation_stride = max(1, math.ceil(len(validation_steps) / MAX_CURVE_POINTS))
    selected_steps = sorted({*steps[::stride], *validation_steps[::validation_stride], *steps[-1:]})
    points = [evaluations[step] for step in selected_steps]
    return Curve(
        steps=selected_steps,
        seconds=[point.seconds for point in points],
        train_loss=[_drop_non_finite(point.train) for point in points],
        validation_loss=[_drop_non_finite(point.validation.get("loss")) for point in points],
        diagnostics={},
    )


def build_diverged_outcome(log: TrialLog) -> TrialOutcome:
    """Return the outcome of a trial without a finite result. It includes the log's failure."""
    empty_curve = Curve(
        steps=[0], seconds=[0.0], train_loss=[None], validation_loss=[None], diagnostics={}
    )
    return TrialOutcome(
        diverged=True,
        error=log.failure.message if log.failure else None,
        traceback=log.failure.traceback if log.failure else None,
        validation_loss=None,
        test_loss=None,
        test_accuracy=None,
        curve=build_curve(log) if log.reports or log.result else empty_curve,
        train_seconds=log.progress.seconds,
        gradient_evaluations=log.progress.step_count,
        peak_memory_bytes=None,
        initial_weights_hash=log.progress.initial_weights_hash,
        batch_order_hash="",
    )


def build_outcome(request: TrialRequest, log: TrialLog, context: Context) -> TrialOutcome:
    """Return the outcome at the final or the best evaluation, and save its weights if requested."""
    evaluation, metric = log.result, request.metric
    assert evaluation is not None
    if request.selects_best:
        earlier_reports = [report for step, report in log.reports.items() if step < evaluation.step]
        if not any(report.has_metric(metric) for report in earlier_reports):
            raise PluginError(
                '"checkpoint": "best" needs the training loop to call '
                "`trial.report(step, validation=..., test=...)` as it trains."
            )
        evaluation = log.select_best(request) or evaluation
    validation, test = evaluation.validation, evaluation.test
    outcome = replace(build_diverged_outcome(log), error=None, traceback=None)
    if not all(
        math.isfinite(split[key]) for split in (validation, test) for key in ("loss", metric)
    ):
        return outcome
    if request.saves_weights:
        from safetensors.torch import load_file

        path = request.get_weights_path("final" if evaluation is log.result else "best")
        outcome = replace(outcome, weights=save_weights(load_file(path), context))
    return replace(
        outcome,
        diverged=False,
        judged_step=evaluation.step,
        validation_value=validation[metric],
        test_value=test[metric],
        validation_loss=validation["loss"],
        test_loss=test["loss"],
        test_accuracy=_drop_non_finite(test.get("accuracy")),
    )


def _drop_non_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
