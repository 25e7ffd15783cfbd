"""The base class of the frameworks' callbacks, which runs a monitor every `interval` steps."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from kenian.curvature import CurvatureMonitor
from kenian.curvature.errors import UndefinedCurvatureError, UnsupportedModelError
from kenian.curvature.options import check_integer
from kenian.objective import LossFn
from kenian.taylor.contexts import use_evaluation_mode

_METRICS = ("sharpness", "preconditioned_sharpness", "stability_threshold", "trace")


class PeriodicMonitor:
    """Measures in evaluation mode after every `interval` optimizer steps.

    Args:
        loss_fn: Takes the outputs and the targets. None if the model returns its own loss.
        batches: The fixed batches to measure on. They are read when training starts.
        interval: Optimizer steps between two measurements.
        **options: The keywords of `CurvatureMonitor`. The optimizer is the framework's own, unless
            `optimizer` or `preconditioner` is given.
    """

    def __init__(
        self, loss_fn: LossFn | None, batches: Iterable[Any], *, interval: int = 100, **options: Any
    ) -> None:
        check_integer("interval", interval, 1)
        self._loss_fn, self._batches = loss_fn, batches
        self._interval, self._options = interval, options
        self._monitor: CurvatureMonitor | None = None
        self._model: nn.Module | None = None
        self._last_step = 0

    @property
    def monitor(self) -> CurvatureMonitor:
        """The monitor, with its `records`, `to_dataframe()` and `plot()`."""
        if self._monitor is None:
            raise RuntimeError("the callback has no monitor until training starts")
        return self._monitor

    def _start(self, model: nn.Module, step: int) -> None:
        """Create the monitor. Further training of the same model keeps its records."""
        if model is not self._model:
            self._monitor = CurvatureMonitor(model, self._loss_fn, self._batches, **self._options)
        self._model, self._last_step = model, step

    def _measure_if_due(self, step: int, optimizers: Any) -> dict[str, float]:
        """Return the metrics to log, which are empty if no measurement was due or possible."""
        is_due = step // self._interval > self._last_step // self._interval
        self._last_step = step
        if not is_due or self._model is None:
            return {}
        if self._options.keys() & {"optimizer", "preconditioner"}:
            optimizers = None
        try:
            with use_evaluation_mode(self._model):
                record = self.monitor.measure(step, optimizer=optimizers)
        except (UndefinedCurvatureError, UnsupportedModelError) as error:
            if isinstance(error, UnsupportedModelError) and not self.monitor.records:
                raise  # a configuration error; later errors must not abort a long run
            warnings.warn(f"Curvature was not measured at step {step}: {error}", stacklevel=2)
            return {}
        values = {f"curvature/{name}": getattr(record, name) for name in _METRICS}
        return {name: value for name, value in values.items() if value is not None}
