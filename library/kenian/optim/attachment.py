"""Take a model's probe batches from its training calls."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kenian.objective import Arguments, LossFn, count_rows, take_rows
from kenian.optim.wrappers import find_instances
from kenian.taylor.contexts import is_eager

_ITEM_COUNT = "num_items_in_batch"  # Hugging Face's keyword for a whole step's target count


class Attachment:
    """A forward pre-hook that passes `share` of each step's samples to an optimizer's probes.

    It holds the optimizer weakly, and does nothing in a copy of the model.
    """

    def __init__(
        self, callback: Callable[[nn.Module, LossFn | None, Any], None], share: float
    ) -> None:
        self._callback, self._share = weakref.WeakMethod(callback), share
        self._row_deficit = 0.0
        self._trainer: weakref.ref[Any] | None = None
        self._may_have_trainer = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Detached, ()

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._record_call)(model, args, kwargs)
        else:
            self._record_call(model, args, kwargs)

    def _record_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        callback: Any = self._callback()
        if callback is None or not (optimizer := callback.__self__).probe_due:
            return
        if not (model.training and torch.is_grad_enabled()) or is_eager():  # a probe's own call
            return
        kwargs = {name: value for name, value in kwargs.items() if name != _ITEM_COUNT}
        inputs = Arguments(args, kwargs) if args else kwargs
        if not optimizer.has_probe:
            self._row_deficit = 0.0
        # If `share` of a call is less than one row, some calls are skipped.
        self._row_deficit += self._share * (count_rows(inputs) or 1)
        if (row_count := math.ceil(self._row_deficit - 1e-9)) <= 0:
            return
        self._row_deficit -= row_count
        rows = slice(row_count)
        trainer = None if args or "labels" in kwargs else self._find_trainer(model)
        if trainer is None or not (trainer.compute_loss_func or trainer.label_smoother):
            callback(model, None, take_rows(inputs, rows))
        else:
            _intercept_loss(
                trainer,
                lambda loss_fn, labels: callback(model, loss_fn, take_rows((inputs, labels), rows)),
            )

    def _find_trainer(self, model: nn.Module) -> Any:
        """Return the Hugging Face `Trainer` that is training `model`, or None."""
        trainer = self._trainer and self._trainer()
        if self._may_have_trainer and not (trainer and trainer.is_in_train):
            trainers = [
                trainer
                for trainer in find_instances("transformers.trainer", "Trainer")
                if getattr(trainer, "is_in_train", False) and model in trainer.model.modules()
            ]
            trainer = trainers[-1] if trainers else None
            self._trainer, self._may_have_trainer = trainer and weakref.ref(trainer), bool(trainer)
        return trainer


def _intercept_loss(trainer: Any, callback: Callable[[LossFn, Any], None]) -> None:
    """Pass the loss function and labels of `trainer`'s current forward pass to `callback`.

    With either of these attributes set, `Trainer` withholds the labels from the model, and calls
    the attribute afterwards. It is replaced for that one call.
    """
    name = "compute_loss_func" if trainer.compute_loss_func else "label_smoother"
    original = getattr(trainer, name)
    original = getattr(original, "intercepted", original)  # after a forward pass that raised

    def record_labels(outputs: Any, labels: Any, **options: Any) -> Any:
        setattr(trainer, name, original)
        first_label = None
        if options.get(_ITEM_COUNT) is not None and name == "compute_loss_func":
            first_label = int(getattr(trainer, "_loss_shifts_labels", False))
        callback(_TrainerLoss(original, options | {_ITEM_COUNT: None}, first_label), labels)
        return original(outputs, labels, **options)

    vars(record_labels)["intercepted"] = original
    setattr(trainer, name, record_labels)


@dataclass(frozen=True)
class _TrainerLoss:
    """A `Trainer`'s loss function, normalized by the probe's targets instead of the step's.

    The target count starts at position `first_label`. If that is None, no count is passed.
    """

    function: Callable[..., Tensor]
    options: dict[str, Any]
    first_label: int | None

    def __call__(self, outputs: Any, labels: Any) -> Tensor:
        options = dict(self.options)
        if self.first_label is not None:
            options[_ITEM_COUNT] = (labels[..., self.first_label :] != -100).sum()
        return self.function(outputs, labels, **options)


class _Detached:
    def __call__(self, *_: Any) -> None:
        pass
