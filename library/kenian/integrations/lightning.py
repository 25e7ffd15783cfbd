"""`CurvatureMonitor` as a Lightning callback."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from kenian.integrations.periodic_monitor import PeriodicMonitor


class CurvatureCallback(PeriodicMonitor, Callback):
    """Sends the `curvature/*` metrics to the trainer's loggers.

    The arguments are those of `PeriodicMonitor`. The loss is `loss_fn(module(inputs), targets)`, so
    the `LightningModule` must define `forward`.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(pl_module, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if metrics := self._measure_if_due(trainer.global_step, list(trainer.optimizers)):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)
