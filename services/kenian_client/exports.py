"""Write trials as the runs of TensorBoard, MLflow or Weights & Biases, through their libraries."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from kenian_client.errors import KenianError
from kenian_schemas.jobs import Job
from kenian_schemas.results import BenchmarkResult, Result
from kenian_schemas.trials import TrialRecord

Tracker = Literal["tensorboard", "mlflow", "wandb"]

_SUMMARY_FIELDS = (
    "validation_loss",
    "validation_value",
    "test_loss",
    "test_accuracy",
    "test_value",
    "train_seconds",
)


class NamedTrial(NamedTuple):
    trial: TrialRecord
    is_verdict_run: bool


@dataclass(frozen=True)
class TrackerRun:
    """One trial in a tracker-independent form. `history` maps a step to its metrics."""

    name: str
    config: dict[str, bool | int | float | str]
    history: dict[int, dict[str, float]]
    summary: dict[str, float]
    has_failed: bool

    def list_points(self) -> list[tuple[int, dict[str, float]]]:
        """Return `history` by step, followed by `summary` at the last step."""
        return [*self.history.items(), (max(self.history, default=0), self.summary)]


def name_trials(trials: Sequence[TrialRecord], result: Result | None) -> dict[str, NamedTrial]:
    """Give each finished training trial a unique name that is also a valid file name.

    A run that a verdict is computed from is named like `adamw-seed0`. Any other trial also gets
    its stage and id. In a suite, names begin with the workload.
    """
    verdict_keys = {
        (arm.workload, arm.label, run.seed, run.outcome.validation_value, run.outcome.test_value)
        for arm in (result.arms if isinstance(result, BenchmarkResult) else [])
        for run in arm.runs
    }
    is_suite = len({trial.workload for trial in trials}) > 1
    named_trials: dict[str, NamedTrial] = {}
    for trial in reversed(trials):  # repeats of tuning trials also have weights and curvature
        if (outcome := trial.outcome) is None:
            continue
        key = (trial.workload, trial.arm, trial.seed, outcome.validation_value, outcome.test_value)
        is_verdict_run = key in verdict_keys
        verdict_keys.discard(key)
        name_parts = [trial.workload] * is_suite + [trial.arm, f"seed{trial.seed}"]
        name = re.sub(r"[^\w+=-]+", "_", "-".join(str(word)[:40] for word in name_parts))
        if not is_verdict_run or name in named_trials:
            name += f"-{trial.stage}-{trial.id}"
        named_trials[name] = NamedTrial(trial, is_verdict_run)
    return dict(reversed(named_trials.items()))


def export_trials(
    job: Job, trials: Mapping[str, NamedTrial], tracker: Tracker, directory: Path | None
) -> str:
    """Write one run for each trial, and return the directory or URI that holds them."""
    writers = {"tensorboard": _write_tensorboard, "mlflow": _write_mlflow, "wandb": _write_wandb}
    if tracker not in writers:
        raise KenianError(f"there is no tracker {tracker!r}; choose {', '.join(writers)}")
    if find_spec(tracker) is None:
        raise KenianError(f"{tracker} is not installed; install Kenian with the extra [{tracker}]")
    if not trials:
        raise KenianError(f"job {job.id} has no finished training trial to export")
    runs = [_build_run(name, *named_trial) for name, named_trial in trials.items()]
    try:
        return writers[tracker](job, runs, directory)
    except FileExistsError as error:
        raise KenianError(f"{error.filename} exists; delete it or choose another output") from None
    except OSError as error:
        raise KenianError(f"cannot write {error.filename}: {error.strerror}") from None


def _build_run(name: str, trial: TrialRecord, is_verdict_run: bool) -> TrackerRun:
    assert trial.outcome is not None
    config = trial.settings | {
        "workload": trial.workload,
        "arm": trial.arm,
        "optimizer": trial.optimizer,
        "seed": trial.seed,
        "steps": trial.steps,
        "stage": "verdict" if is_verdict_run else trial.stage,
    }
    curve = trial.curve or trial.outcome.curve
    series = {"train/loss": curve.train_loss, "validation/loss": curve.validation_loss}
    series |= {f"optimizer/{key}": values for key, values in curve.diagnostics.items()}
    series |= {f"curvature/{key}": values for key, values in curve.curvature.items()}
    history: dict[int, dict[str, float]] = {}
    for key, values in series.items():
        for step, value in zip(curve.steps, values, strict=False):
            if value is not None:
                history.setdefault(step, {})[key] = value
    return TrackerRun(
        name=name,
        config={
            key: json.dumps(value) if isinstance(value, list) else value
            for key, value in config.items()
            if value is not None
        },
        history=dict(sorted(history.items())),
        summary={
            field: value
            for field in _SUMMARY_FIELDS
            if (value := getattr(trial.outcome, field)) is not None
        },
        has_failed=trial.status in ("diverged", "failed"),
    )


def _write_tensorboard(job: Job, runs: Sequence[TrackerRun], directory: Path | None) -> str:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    job_directory = (directory or Path("kenian-tensorboard")) / job.id
    job_directory.mkdir(parents=True)
    for run in runs:
        writer = EventFileWriter(str(job_directory / run.name))
        writer.add_event(Event(summary=hparams_pb(run.config, f"{job.id}/{run.name}")))
        for step, metrics in run.list_points():
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
            writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        writer.close()
    return str(job_directory)


def _write_mlflow(job: Job, runs: Sequence[TrackerRun], directory: Path | None) -> str:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException

    uri, artifact_location = os.environ.get("MLFLOW_TRACKING_URI"), None
    if directory or not uri:
        directory = (directory or Path("kenian-mlflow")).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        uri, artifact_location = f"sqlite:///{directory / 'mlflow.db'}", directory.as_uri()
    timestamp = round(1000 * time.time())
    try:
        client = MlflowClient(uri)
        experiment_id = client.create_experiment(f"{job.name} ({job.id})", artifact_location)
        for run in runs:
            run_id = client.create_run(experiment_id, run_name=run.name).info.run_id
            client.log_batch(
                run_id,
                metrics=[
                    Metric(key, value, timestamp, step)
                    for step, metrics in run.list_points()
                    for key, value in metrics.items()
                ],
                params=[Param(key, str(value)) for key, value in run.config.items()],
            )
            client.set_terminated(run_id, "FAILED" if run.has_failed else "FINISHED")
    except MlflowException as error:
        raise KenianError(f"MLflow refused the export: {error.message}") from None
    return uri


def _write_wandb(job: Job, runs: Sequence[TrackerRun], directory: Path | None) -> str:
    """Write offline runs, so that nothing leaves the machine before `wandb sync`."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    job_directory = (directory or Path("kenian-wandb")) / job.id
    job_directory.mkdir(parents=True)
    # The exporting machine did not train, so its metadata and statistics would mislead.
    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    for run in runs:
        wandb_run = wandb.init(
            mode="offline",
            dir=job_directory,
            project=os.environ.get("WANDB_PROJECT", "kenian"),
            group=job.id,
            job_type=str(run.config.get("stage")),
            name=run.name,
            config=run.config,
            reinit="create_new",
            settings=settings,
        )
        for step, metrics in run.history.items():
            wandb_run.log(metrics, step=step)
        wandb_run.summary.update(run.summary)
        wandb_run.finish(exit_code=int(run.has_failed))
    return str(job_directory / "wandb")
