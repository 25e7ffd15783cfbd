"""A model's loss on one batch, and that batch's weight among others."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kenian.introspection import read_signature
from kenian.objective.batches import (
    Arguments,
    Batch,
    collect_tensors,
    convert_to_pair,
    copy_batch,
    count_rows,
    map_tensors,
    take_rows,
)
from kenian.objective.errors import BatchError, is_out_of_memory
from kenian.objective.models import isolate_model, unwrap_model
from kenian.objective.reductions import Reduction, ReductionTracker

type LossFn = Callable[[Any, Any], Tensor]
type CountFn = Callable[[Any], float | Tensor]

_IGNORE_INDEX = -100
_DETECTION_ROWS = 8
_DETECTION_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, KeyError, AssertionError)


def run_model(model: Callable[..., Any], inputs: Any) -> Any:
    """Call the model. A mapping of inputs is passed as keyword arguments."""
    if isinstance(inputs, Arguments):
        args, kwargs = inputs
    else:
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else ((inputs,), {})
    try:
        return model(*args, **kwargs)
    except TypeError as error:
        signature = read_signature(getattr(model, "forward", model))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as bind_error:
            raise BatchError(
                f"the batch's inputs do not fit forward({', '.join(signature.parameters)}): "
                f"{bind_error}. Pass several inputs as a mapping from those names to their values"
            ) from error
        raise


def get_output_loss(outputs: Any, targets: Any = None) -> Tensor:
    """Return the loss in a model's `outputs`: a tensor, under "loss", or first in a tuple."""
    loss = (
        outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    )
    if isinstance(loss, tuple | list) and loss:
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise BatchError(
            'with loss_fn=None the model must return its loss, as one number or under "loss", but '
            f"it returned {_describe_value(outputs)}. Put the labels in the batch, "
            "or pass a loss_fn"
        )
    return loss


class _Weighting(NamedTuple):
    """Whether the loss is a sum, and the key of its `CountCandidate`, or None to count targets."""

    is_sum: bool
    candidate_key: tuple[int, int] | None
    is_certain: bool = True


class Objective:
    """`loss_fn(model(inputs), targets)`, with the weight of each batch.

    Reuse one instance for a whole run, since it detects once how its loss is reduced.

    Args:
        model: The module. `self.model` is the module inside any parallel or compiled wrappers, and
            `self.group` is the process group of its DDP wrapper.
        loss_fn: `loss_fn(outputs, targets)`, or None if the model returns its own loss.
        count_fn: Overrides the detected target count. It receives a batch's targets, or its inputs
            if there are none.

    Raises:
        TypeError: If `model` is not a module, or `loss_fn` is not callable.

    Examples:
        >>> objective = Objective(nn.Identity(), nn.CrossEntropyLoss())
        >>> objective.evaluate((torch.zeros(3, 2), torch.tensor([0, -100, 1]))).count
        tensor(2.)
    """

    def __init__(
        self, model: nn.Module, loss_fn: LossFn | None, count_fn: CountFn | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be a function or None, not {type(loss_fn).__name__}")
        self.model, self.group = unwrap_model(model)
        self.loss_fn: LossFn = get_output_loss if loss_fn is None else loss_fn
        self.count_fn = count_fn
        self._should_trace_model = self.loss_fn is get_output_loss
        self._weighting: _Weighting | None = None

    def convert_batch(self, batch: Any) -> Batch:
        """Return `batch` as `(inputs, targets)`. Every method accepts either form."""
        return convert_to_pair(batch, self.loss_fn is get_output_loss)

    def __call__(self, batch: Any) -> Tensor:
        """Return the loss, without tracking its reduction."""
        inputs, targets = self.convert_batch(batch)
        return self.apply_loss(run_model(self.model, inputs), targets)

    def apply_loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return `loss_fn(outputs, targets)` as a scalar; raise `BatchError` if it is not one."""
        try:
            loss = self.loss_fn(outputs, targets)
        except (TypeError, AttributeError) as error:
            if isinstance(outputs, Tensor) or isinstance(error, BatchError):
                raise
            raise BatchError(
                f"loss_fn failed on the model's output, which is {_describe_value(outputs)} "
                f"({error}). Pass a loss_fn that selects its tensor, such as `lambda out, y: "
                "cross_entropy(out.logits, y)`, or loss_fn=None if the model returns its own loss"
            ) from error
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise BatchError(
                f"loss_fn must return a tensor with one element, not {_describe_value(loss)}"
            )
        return loss.squeeze() if loss.ndim else loss

    def evaluate(self, batch: Any, transform: Callable[[Any], Any] | None = None) -> "Evaluation":
        """Run the model and the loss once, applying `transform` to the outputs between them."""
        inputs, targets = pair = self.convert_batch(batch)
        reductions, is_model_traced = ReductionTracker(), self._should_trace_model
        with (
            disable_compilation() if is_model_traced else nullcontext(),
            reductions if is_model_traced else nullcontext(),
        ):
            outputs = run_model(self.model, inputs)
        transformed = outputs if transform is None else transform(outputs)
        with reductions:
            loss = self.apply_loss(transformed, targets)
        return Evaluation(
            self, pair, outputs, loss, reductions.get_reduction(loss), is_model_traced
        )

    def _get_weighting(self, evaluation: "Evaluation") -> tuple[Reduction | None, _Weighting]:
        reduction = evaluation.reduction
        if reduction is not None and reduction.is_builtin:
            return reduction, _guess_weighting(reduction)
        if not evaluation.is_model_traced and (reduction is None or evaluation.has_scalar_output):
            self._should_trace_model = True  # the model may have reduced the loss itself
            reduction = self._evaluate_isolated(evaluation.batch).reduction
        if self._weighting is None or not self._weighting.is_certain:
            self._weighting = self._detect_weighting(evaluation.batch, _guess_weighting(reduction))
        return reduction, self._weighting

    def _detect_weighting(self, batch: Batch, guess: _Weighting) -> _Weighting:
        """Evaluate a few rows, then those rows twice: a sum doubles, as does a mean's count.

        The outputs are shifted, because a perfect fit has a loss of zero either way.
        """

        def shift_outputs(values: Tensor) -> Tensor:
            return 0.5 * values + 0.25 if values.is_floating_point() and values.ndim else values

        if (row_count := count_rows(batch)) == 0:
            return guess._replace(is_certain=False)
        rows = torch.arange(min(row_count or 0, _DETECTION_ROWS))
        training_flags = [(module, module.training) for module in self.model.modules()]
        try:
            for module, _ in training_flags:
                module.training = False  # dropout would add noise
            once, twice = (
                self._evaluate_isolated(
                    take_rows(batch, rows.repeat(n)), lambda out: map_tensors(shift_outputs, out)
                )
                for n in (1, 2)
            )
        except _DETECTION_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return guess  # the first dimension is not the batch dimension, or has a fixed size
        finally:
            for module, was_training in training_flags:
                module.training = was_training
        loss_once, loss_twice = float(once.loss.detach()), float(twice.loss.detach())
        is_sum = guess.is_sum
        if is_certain := loss_once != 0 and math.isfinite(loss_once + loss_twice):
            is_doubled = _is_close(loss_twice, 2 * loss_once)
            is_sum = is_doubled or (is_sum and not _is_close(loss_twice, loss_once))
        before, after = (
            evaluation.reduction.index_candidates() if evaluation.reduction else {}
            for evaluation in (once, twice)
        )
        for key, candidate in before.items():
            if key in after and not (is_sum and candidate.is_divisor):
                count = float(candidate.count())
                if count > 0 and _is_close(float(after[key].count()), 2 * count):
                    return _Weighting(is_sum, key, is_certain)
        return _Weighting(is_sum, None) if is_certain else guess._replace(is_certain=False)

    def _evaluate_isolated(
        self, batch: Batch, transform: Callable[[Any], Any] | None = None
    ) -> "Evaluation":
        with torch.inference_mode(False), isolate_model(self.model):
            try:
                with torch.no_grad():
                    return self.evaluate(copy_batch(batch), transform)
            except RuntimeError:
                with torch.enable_grad():  # a loss may differentiate the outputs
                    return self.evaluate(copy_batch(batch), transform)


class Evaluation:
    """One run of an objective: its `outputs` and `loss`, and the batch's weight.

    The weight is computed on first access, without device synchronization. The exception is the
    first access for a loss that is not one of PyTorch's, which reruns a few samples in isolation.
    """

    def __init__(
        self,
        objective: Objective,
        batch: Batch,
        outputs: Any,
        loss: Tensor,
        reduction: Reduction | None,
        is_model_traced: bool,
    ) -> None:
        self.objective, self.batch, self.outputs, self.loss = objective, batch, outputs, loss
        self.reduction, self.is_model_traced = reduction, is_model_traced

    @property
    def has_scalar_output(self) -> bool:
        return any(t.ndim == 0 and t.is_floating_point() for t in collect_tensors(self.outputs))

    @cached_property
    def _resolved_weighting(self) -> tuple[Reduction | None, _Weighting]:
        return self.objective._get_weighting(self)

    @property
    def is_sum(self) -> bool:
        """Whether the loss is a sum over samples, so that batches add up instead of averaging."""
        return self._resolved_weighting[1].is_sum

    @cached_property
    def count(self) -> Tensor:
        """The target count that a mean loss divides by, as a scalar on the loss's device."""
        inputs, targets = self.batch
        if (count_fn := self.objective.count_fn) is not None:
            count = count_fn(inputs if targets is None else targets)
            is_on_host = not isinstance(count, Tensor) or count.is_cpu
            if is_on_host and not 0 <= float(count) < math.inf:
                raise ValueError(f"count_fn must return a finite count of at least 0, not {count}")
        else:
            reduction, (_, key, _) = self._resolved_weighting
            candidate = reduction.index_candidates().get(key) if reduction and key else None
            count = _count_targets(self.batch) if candidate is None else candidate.count()
        dtype = torch.promote_types(self.loss.dtype, torch.float32)
        if isinstance(count, Tensor):
            return count.detach().to(self.loss.device, dtype).reshape(())
        return torch.full((), float(count), dtype=dtype, device=self.loss.device)

    @property
    def total(self) -> Tensor:
        """The loss as a sum over the batch's targets. It may be NaN if `count` is 0."""
        return self.loss if self.is_sum else self.loss * self.count


def disable_compilation() -> AbstractContextManager[Any]:
    """Return a context that runs compiled code eagerly, without importing the compiler."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def _guess_weighting(reduction: Reduction | None) -> _Weighting:
    if reduction is None:
        return _Weighting(False, None)
    return _Weighting(reduction.is_sum, next(iter(reduction.index_candidates())))


def _is_close(value: float, expected: float) -> bool:
    return abs(value - expected) <= 0.01 * abs(expected)


def _count_targets(batch: Batch) -> Tensor | float:
    """Count the target elements except labels of -100, or the rows if there are no targets."""
    inputs, targets = batch
    keyword_inputs = inputs.kwargs if isinstance(inputs, Arguments) else inputs
    if targets is None and isinstance(keyword_inputs, Mapping):
        targets = keyword_inputs.get("shift_labels", keyword_inputs.get("labels"))
    first = next((tensor for tensor in collect_tensors(targets) if tensor.ndim), None)
    if first is None:
        return 1 if (rows := count_rows(inputs)) is None else rows
    return (first != _IGNORE_INDEX).sum() if first.dtype == torch.long else first.numel()


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    keys = f" with {', '.join(map(str, value))}" if isinstance(value, Mapping) else ""
    return f"a {type(value).__name__}{keys}"
