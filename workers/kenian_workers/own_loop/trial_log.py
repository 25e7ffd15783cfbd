"""The request and the log of one trial of a user's training loop.

Both are JSON, so that a command's processes can share them with the worker. The log is append-only
and is stored beside the user's checkpoints, so a resumed trial keeps its earlier reports.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from kenian_schemas.catalog import Direction, Settings


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """`directory` holds the log, the saved weights, and the user's checkpoint directory."""

    seed: int
    steps: int
    device: str
    optimizer: str
    optimizer_settings: Settings
    directory: str
    settings: dict[str, Any] = field(default_factory=dict)
    metric: str = "loss"
    direction: Direction = "lower"
    selects_best: bool = False
    saves_weights: bool = False

    @property
    def checkpoint_directory(self) -> Path:
        return Path(self.directory, "checkpoints")

    @property
    def log_path(self) -> Path:
        return Path(self.directory, "log.jsonl")

    def get_weights_path(self, checkpoint: Literal["best", "final"]) -> Path:
        return Path(self.directory, f"{checkpoint}.safetensors")


@dataclass
class Progress:
    """The state of a `Trial`. The optimizer's `state_dict` carries it through a checkpoint.

    A rate factor is a parameter group's learning rate divided by its initial one.
    `first_scheduled_rate` is the first non-zero rate that the loop itself wrote.
    """

    step_count: int = 0
    seconds: float = 0.0
    first_step_seconds: float = 0.0
    initial_weights_hash: str = ""
    were_steps_read: bool = False
    peak_rate_factors: list[float] = field(default_factory=list)
    first_scheduled_rate: float | None = None


@dataclass(frozen=True)
class Evaluation:
    """The values of one call of `trial.report` or `trial.finish`."""

    step: int
    seconds: float
    train: float = math.nan
    validation: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)

    def has_metric(self, metric: str) -> bool:
        return {"loss", metric} <= self.validation.keys() & self.test.keys()


@dataclass(frozen=True)
class Failure:
    """An error in a command. Only one that the trial's settings caused counts as divergence."""

    cause: Literal["settings", "plug-in", "machine"]
    message: str
    traceback: str | None = None


class TrialLog:
    """The progress, reports, result and first failure of a trial, over all its attempts."""

    def __init__(self, path: Path | None) -> None:
        self.progress = Progress()
        self.reports: dict[int, Evaluation] = {}
        self.result: Evaluation | None = None
        self.failure: Failure | None = None
        self._path, self._offset = path, 0

    def append(self, **fields: Progress | Evaluation | Failure) -> None:
        """Write a `progress`, `report`, `result` or `failure`. With none, a new attempt starts."""
        if self._path is not None:
            line = json.dumps({name: asdict(value) for name, value in fields.items()})
            with self._path.open("a") as file:
                file.write(f"\n{line}\n")  # the first newline ends a line that a kill truncated

    def read_updates(self) -> None:
        """Apply the lines that any process has appended since the last call."""
        if self._path is None or not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(map(len, lines)) + len(lines)
        for line in filter(None, lines):
            with suppress(json.JSONDecodeError):
                self._apply_event(json.loads(line))

    def select_best(self, request: TrialRequest) -> Evaluation | None:
        """Return the earliest complete evaluation with the best finite validation metric."""
        sign = 1 if request.direction == "lower" else -1
        evaluations = [self.reports[step] for step in sorted(self.reports)]
        if self.result is not None:
            earlier_reports = [report for report in evaluations if report.step < self.result.step]
            evaluations = [*earlier_reports, self.result]
        return min(
            (
                evaluation
                for evaluation in evaluations
                if evaluation.has_metric(request.metric)
                and all(map(math.isfinite, evaluation.validation.values()))
            ),
            key=lambda item: (sign * item.validation[request.metric], item.validation["loss"]),
            default=None,
        )

    def _apply_event(self, event: dict[str, Any]) -> None:
        if not event:
            self.progress, self.failure = Progress(), None
        if "progress" in event:
            self.progress = Progress(**event["progress"])
        if "report" in event:
            self.reports[event["report"]["step"]] = Evaluation(**event["report"])
        if "result" in event:
            self.result = Evaluation(**event["result"])
        if "failure" in event and self.failure is None:  # later ones are lost connections
            self.failure = Failure(**event["failure"])
