"""`CurvatureMonitor` as a callback of Hugging Face's `Trainer`."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from kenian.integrations.periodic_monitor import PeriodicMonitor


class CurvatureCallback(PeriodicMonitor, TrainerCallback):  # type: ignore[misc]
    """Appends the `curvature/*` metrics to `trainer.state.log_history`.

    The arguments are those of `PeriodicMonitor`. `loss_fn` is None for a model that gets its
    labels in the batch, as in `CurvatureCallback(None, [collator(samples)], interval=50)`.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._start(kwargs["model"], state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if metrics := self._measure_if_due(state.global_step, kwargs["optimizer"]):
            state.log_history.append(metrics | {"step": state.global_step})
