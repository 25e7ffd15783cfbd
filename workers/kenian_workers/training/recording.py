"""Evaluate a learner at its pauses, and record each trial's curve and outcome."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kenian_schemas.catalog import SplitName
from kenian_schemas.tasks import Curve, Training, TrialOutcome
from kenian_workers.context import Context
from kenian_workers.curvature import measure_flatness, measure_sharpness
from kenian_workers.training.checkpoint import get_model_tensors, load_model_tensors, save_weights
from kenian_workers.training.evaluation import (
    Scores,
    evaluate_models,
    get_stop_check_steps,
    should_stop_early,
)
from kenian_workers.training.learner import Learner, Position, TrialSetup

CURVE_ROW_FRACTION = 0.3  # validation rows per training row; a forward pass is a third of a step


@dataclass
class Record:
    """A trial in progress. `validation`, `test` and `best_weights` belong to `selected_step`."""

    initial_weights_hash: str = ""
    batch_order_hash: str = ""
    seconds: float = 0.0
    cost: float = 0.0
    loss_sums: dict[int, float] = field(default_factory=dict)  # from the previous pause to each
    points: list[dict[str, Any]] = field(default_factory=list)  # one for each evaluation
    fallbacks: list[str] = field(default_factory=list)
    selected_step: int | None = None
    validation: Scores = field(default_factory=dict)
    test: Scores = field(default_factory=dict)
    flatness: dict[str, float] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    monitor_state: dict[str, Any] = field(default_factory=dict)
    weights_id: str | None = None
    has_ended: bool = False
    was_stopped: bool = False

    def build_outcome(self, steps: list[int], metric: str, peak_memory: int | None) -> TrialOutcome:
        values = [x.get(key) for x in (self.validation, self.test) for key in ("loss", metric)]
        diverged = self.has_ended or None in map(_replace_nonfinite, values)
        validation, test = ({}, {}) if diverged else (self.validation, self.test)
        return TrialOutcome(
            diverged=diverged,
            fallbacks=list(dict.fromkeys(self.fallbacks)),
            weights=self.weights_id,
            stopped=self.was_stopped,
            judged_step=None if diverged else self.selected_step,
            validation_value=validation.get(metric),
            test_value=test.get(metric),
            validation_loss=validation.get("loss"),
            test_loss=test.get("loss"),
            test_accuracy=_replace_nonfinite(test.get("accuracy")),
            flatness={} if diverged else self.flatness,
            curve=self.build_curve(steps),
            train_seconds=self.seconds,
            gradient_evaluations=self.cost,
            peak_memory_bytes=peak_memory,
            initial_weights_hash=self.initial_weights_hash,
            batch_order_hash=self.batch_order_hash,
        )

    def build_curve(self, steps: list[int]) -> Curve:
        """Return the curve at `steps`, with None for every value that was not measured."""
        points = self.points + [{}] * (len(steps) - len(self.points))

        def get_columns(key: str) -> dict[str, list[float | None]]:
            rows = [point.get(key, {}) for point in points]
            names = dict.fromkeys(name for row in rows for name in row)
            return {name: [_replace_nonfinite(row.get(name)) for row in rows] for name in names}

        return Curve(
            steps=list(steps),
            seconds=[point.get("seconds", self.seconds) for point in points],
            train_loss=[_replace_nonfinite(point.get("train_loss")) for point in points],
            validation_loss=[_replace_nonfinite(point.get("validation_loss")) for point in points],
            diagnostics=get_columns("diagnostics"),
            curvature=get_columns("curvature"),
        )


class Evaluator:
    """Updates `records` at each of `pauses`. The phase decides only whether trials may stop."""

    def __init__(
        self, task: Training, context: Context, setups: Sequence[TrialSetup], records: list[Record]
    ) -> None:
        self._task, self._context, self._setups, self._records = task, context, setups, records
        workload, recipe = setups[0].workload, setups[0].workload.recipe
        point_count = max(1, min(recipe.evaluations, recipe.steps))
        self.curve_steps = [recipe.steps * i // point_count for i in range(1, point_count + 1)]
        self._stop_checks = get_stop_check_steps(recipe.steps)
        self.pauses = sorted({*self.curve_steps, *self._stop_checks})
        self._curve_rows = math.ceil(CURVE_ROW_FRACTION * self.curve_steps[0] * workload.batch_size)

    def record_pause(self, learner: Learner, position: Position) -> None:
        step, reports, active = position.step, learner.get_reports(), self._get_active_records()
        seconds = (position.seconds - sum(x.seconds for x in self._records)) / len(active)
        for index, record in active.items():
            record.seconds += seconds
            record.fallbacks = list(dict.fromkeys(record.fallbacks + reports[index].fallbacks))
            record.has_ended = not math.isfinite(position.loss_sums[index])
            if record.has_ended:  # the step at which this is seen depends on the other members
                continue
            record.cost, record.loss_sums[step] = reports[index].cost, position.loss_sums[index]
            if step in self.curve_steps:
                start = [0, *self.curve_steps][len(record.points)]
                total = sum(value for pause, value in record.loss_sums.items() if pause > start)
                point = {"train_loss": total / (step - start) if step else None}
                record.points.append(
                    point | {"seconds": record.seconds, "diagnostics": reports[index].diagnostics}
                )
            if self._task.phase == "tuning" and step in self._stop_checks:
                record.was_stopped = should_stop_early(self._setups[index], record.loss_sums)
                record.has_ended = record.was_stopped
        if step in self.curve_steps and self._get_active_records():
            with learner.use_evaluation_mode():
                self._validate_models(learner, step)
                if step == self.curve_steps[-1]:
                    self._test_models(learner)

    def _get_active_records(self) -> dict[int, Record]:
        return {index: record for index, record in enumerate(self._records) if not record.has_ended}

    def _validate_models(self, learner: Learner, step: int) -> None:
        is_last, keeps_best = step == self.curve_steps[-1], self._task.checkpoint == "best"
        options = ([self._task.metric], None) if is_last or keeps_best else ([], self._curve_rows)
        for index, scores in self._score_models(learner, "validation", *options).items():
            record, model, setup = self._records[index], learner.models[index], self._setups[index]
            record.points[-1]["validation_loss"] = scores["loss"]
            record.has_ended = not math.isfinite(scores["loss"])
            if not keeps_best or self._get_rank(scores) < self._get_rank(record.validation):
                record.selected_step, record.validation, record.best_weights = step, scores, {}
                if keeps_best and not is_last:
                    tensors = get_model_tensors(model).items()
                    record.best_weights = {name: x.to("cpu", copy=True) for name, x in tensors}
            if self._task.track_curvature and not record.has_ended:
                optimizer, state = learner.optimizers[index], record.monitor_state
                record.points[-1]["curvature"] = measure_sharpness(
                    setup.workload, model, optimizer, setup.seed, state, record.fallbacks.append
                )

    def _test_models(self, learner: Learner) -> None:
        for index, record in self._get_active_records().items():
            if record.best_weights:
                load_model_tensors(learner.models[index], record.best_weights)
        metric_names = self._task.metric, "accuracy"
        for index, scores in self._score_models(learner, "test", metric_names, None).items():
            record, model, setup = self._records[index], learner.models[index], self._setups[index]
            record.test = scores
            if self._task.save_weights and setup.workload.rank == 0:
                record.weights_id = save_weights(model.state_dict(), self._context)
            if self._task.flatness:
                on_failure = record.fallbacks.append
                record.flatness = measure_flatness(setup.workload, model, setup.seed, on_failure)

    def _get_rank(self, scores: Scores) -> tuple[float, float]:
        """Return a sort key in which lower is better, and the loss breaks a tie in the metric."""
        if not math.isfinite(value := scores.get(self._task.metric, math.nan)):
            return math.inf, math.inf
        is_maximized = self._setups[0].workload.directions[self._task.metric] == "higher"
        return -value if is_maximized else value, scores["loss"]

    def _score_models(
        self, learner: Learner, split: SplitName, metric_names: Sequence[str], max_rows: int | None
    ) -> dict[int, Scores]:
        indices_by_split, scores = defaultdict(list), dict[int, Scores]()
        for index in self._get_active_records():
            indices_by_split[self._setups[index].workload.split_seed].append(index)
        for indices in indices_by_split.values():
            workload, models = (
                self._setups[indices[0]].workload,
                [learner.models[i] for i in indices],
            )
            results = evaluate_models(workload, models, split, metric_names, max_rows)
            scores.update(zip(indices, results, strict=True))
        return scores


def _replace_nonfinite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
