"""Run the tasks of a workload that is a user's training function or command."""

import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kenian_schemas import tasks
from kenian_schemas.catalog import Choice, Direction
from kenian_workers.context import Context
from kenian_workers.errors import InputError, PluginError
from kenian_workers.inspection.run import inspect_code
from kenian_workers.own_loop.command import run_command
from kenian_workers.own_loop.function import run_function
from kenian_workers.own_loop.outcome import build_curve, build_diverged_outcome, build_outcome
from kenian_workers.own_loop.registration import OWN_LOOPS
from kenian_workers.own_loop.trial_log import Progress, TrialLog, TrialRequest
from kenian_workers.plugins.arm_settings import Penalty, Schedule
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS
from kenian_workers.reproducibility.hashes import hash_text
from kenian_workers.reproducibility.input_recorder import get_recorder
from kenian_workers.training.optimizer_spec import get_period

MIN_TIMED_STEPS, TIMED_ROUNDS = 50, 3
MAX_CONSECUTIVE_FAULTS = 2
"""A command's task fails after this many machine faults in a row without a new step."""
RATE_TOLERANCE = 0.01


class _StopAttempt(BaseException):
    """A `BaseException`, so that `except Exception` in the user's loop does not catch it."""


def run_own_loop(
    task: tasks.Task, context: Context, metrics: dict[str, Direction]
) -> tasks.Outcome:
    name = task.workload.name
    if isinstance(task, tasks.Inspection):
        return tasks.InspectionOutcome(
            **inspect_code(task, context),
            # The input record covers the data. A command may size its batch by the GPU count.
            data_hash=hash_text(str(max(1, context.gpu_count))),
            parameter_count=0,
            split_sizes={},
            pack_width=1,
            metrics=metrics,
            own_loop=True,
            notes=[],
        )
    if not isinstance(task, tasks.Calibration | tasks.Training):
        raise InputError(f"{name!r} is an own training loop, so it has no model to trace.")
    if task.ranks > 1:
        raise InputError(
            f"{name!r} is an own training loop, so `ranks` must be 1. For several processes, "
            "use `register_command` with torchrun."
        )
    with tempfile.TemporaryDirectory(dir=context.temporary_directory) as temporary_directory:
        runner = _LoopRunner(task, context, Path(temporary_directory))
        if isinstance(task, tasks.Calibration):
            return tasks.CalibrationOutcome(seconds_per_step=runner.time_steps(task.optimizers))
        outcomes = [
            runner.train(task, index, metrics[task.metric]) for index in range(len(task.trials))
        ]
        return tasks.TrainingOutcome(trials=outcomes)


class _LoopRunner:
    """Runs a task's trials, and raises if the loop ignores the arm's optimizer or settings."""

    def __init__(
        self, task: tasks.Calibration | tasks.Training, context: Context, temporary_directory: Path
    ) -> None:
        self._task, self._context, self._temporary_directory = task, context, temporary_directory
        self._registered = WORKLOADS[task.workload.name]
        self._loop = OWN_LOOPS[self._registered]
        self._description = f"The training loop {task.workload.name!r}"
        self._default_steps = self._registered.entry.settings["steps"].default
        self._completed_fraction = 0.0
        if (recorder := get_recorder()) and self._loop.inputs is not None:
            recorder.declare_inputs(self._loop.inputs)

    def train(self, task: tasks.Training, index: int, direction: Direction) -> tasks.TrialOutcome:
        """Run or resume a trial. An error counts as divergence only if a fresh run repeats it."""
        trial, context = task.trials[index], self._context
        directory = (context.checkpoint_directory or self._temporary_directory) / str(index)
        request = replace(
            self._create_request(Choice(name=task.optimizer, settings=trial.settings), directory),
            seed=trial.seed,
            metric=task.metric,
            direction=direction,
            selects_best=task.checkpoint == "best",
            saves_weights=task.save_weights,
        )
        report_count = 0

        def report_progress(log: TrialLog) -> None:
            nonlocal report_count
            fraction = min(1, log.progress.step_count / max(1, request.steps))
            self._completed_fraction = (index + fraction) / len(task.trials)
            if len(log.reports) > 1.02 * report_count:  # a loop may report at every step
                report_count = len(log.reports)
                context.report_curve(index, build_curve(log))

        log = self._run_trial(request, report_progress)
        if log.result is None and log.failure is None:
            raise PluginError(
                f'{self._description} must return {{"validation": ..., "test": ...}} or call '
                "`trial.finish(validation=..., test=...)`, but it ended without a result."
            )
        if log.result is None:
            shutil.rmtree(directory)
            report_count = 0
            log = self._run_trial(request, report_progress)
        shutil.rmtree(request.checkpoint_directory, ignore_errors=True)
        if log.result is None:
            return build_diverged_outcome(log)
        self._check_result(request, log)
        self._check_schedule(request, log.progress)
        return build_outcome(request, log, context)

    def time_steps(self, arms: list[Choice]) -> list[float]:
        """Return each arm's seconds per step. A command runs once, since its start-up is slow."""
        warmup_rounds, timed_rounds = (0, 1) if self._loop.command else (1, TIMED_ROUNDS)
        rounds = [list(map(self._time_step, arms)) for _ in range(warmup_rounds + timed_rounds)]
        return [statistics.median(times) for times in zip(*rounds[warmup_rounds:], strict=True)]

    def _time_step(self, arm: Choice) -> float:
        """Time whole periods of the optimizer, without the first step, which may compile."""
        request = self._create_request(arm, self._temporary_directory)
        period = get_period(arm, max(MIN_TIMED_STEPS, request.steps))
        steps = 1 + period * math.ceil(MIN_TIMED_STEPS / period)
        request = replace(request, steps=steps)
        log = self._run_until(request, lambda progress: progress.step_count >= steps)
        if log.failure:
            raise InputError(f"{self._description} failed with {arm.name!r}: {log.failure.message}")
        progress = log.progress
        self._check_step_count(progress)
        if progress.step_count == 1:
            return progress.seconds
        return (progress.seconds - progress.first_step_seconds) / (progress.step_count - 1)

    def _create_request(self, arm: Choice, directory: Path) -> TrialRequest:
        optimizer, settings = OPTIMIZERS[arm.name], self._task.workload.settings
        if (
            optimizer.read(Schedule, arm.settings) != Schedule()
            or optimizer.read(Penalty, arm.settings).trace_penalty
        ):
            raise PluginError(
                f"{self._description} owns its loss and schedule: an arm cannot set `warmup`, "
                "`schedule` or `trace_penalty`."
            )
        steps = settings.get("steps", self._default_steps)
        assert isinstance(steps, int)
        return TrialRequest(
            seed=0,
            steps=steps,
            device=self._context.device,
            optimizer=arm.name,
            optimizer_settings=arm.settings,
            directory=str(directory.absolute()),
            settings=self._registered.bind_arguments(settings, self._context.artifacts),
        )

    def _run_trial(self, request: TrialRequest, on_update: Callable[[TrialLog], None]) -> TrialLog:
        """Return a log that has a result, or a failure that the settings may have caused."""
        request.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        if recorder := get_recorder():
            recorder.ignore_directory(request.directory)
        log, restart_count, max_step_count = TrialLog(request.log_path), 0, 0

        def update_progress() -> None:
            log.read_updates()
            on_update(log)
            self._context.report_progress(self._completed_fraction)

        log.read_updates()
        while log.result is None:
            log.append()
            with suppress(_StopAttempt):
                update_progress()
                if self._loop.command:
                    run_command(self._loop, request, log, self._task.threads, update_progress)
                else:
                    run_function(self._registered.build, request, log, update_progress)
            log.read_updates()
            failure = log.failure
            if log.result or failure is None or failure.cause == "settings":
                break
            if failure.cause == "plug-in":
                raise PluginError(failure.message)
            restart_count = 0 if log.progress.step_count > max_step_count else restart_count + 1
            max_step_count = max(max_step_count, log.progress.step_count)
            if restart_count >= MAX_CONSECUTIVE_FAULTS:
                error = RuntimeError(f"{self._description} failed repeatedly: {failure.message}")
                error.add_note(failure.traceback or "")
                raise error
            print(f"Restarting from the last checkpoint. {failure.message}", file=sys.stderr)
        return log

    def _run_until(self, request: TrialRequest, is_done: Callable[[Progress], bool]) -> TrialLog:
        """Run a trial in a temporary directory until `is_done(progress)` is true."""

        def stop_if_done(log: TrialLog) -> None:
            if is_done(log.progress):
                raise _StopAttempt

        with tempfile.TemporaryDirectory(dir=self._temporary_directory) as directory:
            request = replace(request, directory=directory, saves_weights=False)
            return self._run_trial(request, stop_if_done)

    def _check_step_count(self, progress: Progress) -> None:
        if not progress.step_count:
            raise PluginError(
                f"{self._description} took no step with the optimizer from `trial.build_optimizer`."
            )

    def _check_result(self, request: TrialRequest, log: TrialLog) -> None:
        assert log.result is not None
        self._check_step_count(log.progress)
        is_step_count_used = log.progress.were_steps_read or log.result.step == request.steps
        is_placeholder_used = any("{steps}" in argument for argument in self._loop.command)
        if request.steps != self._default_steps and not (is_step_count_used or is_placeholder_used):
            raise PluginError(
                f"{self._description} ignores `trial.steps`, so it cannot train for "
                f"{request.steps} steps."
            )
        if not log.result.has_metric(request.metric):
            expected = " and ".join(sorted({"loss", request.metric}))
            raise PluginError(
                f"{self._description} must return {expected} for both splits; got "
                f"validation={log.result.validation}, test={log.result.test}."
            )

    def _check_schedule(self, request: TrialRequest, progress: Progress) -> None:
        """Raise `PluginError` if the loop overwrites the learning rates instead of scaling them."""
        factors = progress.peak_rate_factors
        if progress.first_scheduled_rate is None or not factors:
            return
        is_overwritten = max(factors) > (1 + RATE_TOLERANCE) * min(factors)
        rate_setting = OPTIMIZERS[request.optimizer].entry.settings.get("lr")
        rate = request.optimizer_settings.get("lr", rate_setting and rate_setting.default)
        if not is_overwritten and abs(factors[0] - 1) > RATE_TOLERANCE and isinstance(rate, float):
            # The schedule may simply not peak at 1. If so, halving `lr` changes its rates.
            settings = request.optimizer_settings | {"lr": rate / 2}
            request = replace(request, optimizer_settings=settings)
            log = self._run_until(request, lambda state: state.first_scheduled_rate is not None)
            is_overwritten = log.progress.first_scheduled_rate == progress.first_scheduled_rate
        if is_overwritten:
            raise PluginError(
                f"{self._description} overwrites the learning rate of {request.optimizer!r}, so "
                'the arm cannot be tuned. Scale it instead: `group["lr"] = group["initial_lr"] * '
                "factor`, or use a scheduler such as `LambdaLR`."
            )
