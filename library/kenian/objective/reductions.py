"""Track how a loss is reduced, to find the count that its mean divides by."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CLASS_LOSSES = {"cross_entropy", "linear_cross_entropy", "nll_loss"}
_ROW_LOSSES = ("cosine", "multi", "triplet")
LOSSES = {
    getattr(functional, name)
    for name in dir(functional)
    if name.endswith(("_loss", "cross_entropy", "_with_logits", "kl_div"))
}
_SUMS = {torch.sum, Tensor.sum, torch.nansum, Tensor.nansum}
_MEANS = {torch.mean, Tensor.mean}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_COPIES = {"to", "float", "double", "clone", "contiguous", "squeeze", "view", "mean", "sum"}

# Priorities; the lowest is preferred. The divisor of a sum has the sum's priority minus 1.
_CLASSES, _OTHER_LOSS, _ELEMENTS, _DIVISOR_OF_MEAN = 0, 2, 4, 5


@dataclass(frozen=True, eq=False)
class CountCandidate:
    """A number that may be the loss's target count. It is computed lazily."""

    priority: int
    count: Callable[[], Tensor | float]

    @property
    def is_divisor(self) -> bool:
        return self.priority % 2 == 1


@dataclass(frozen=True)
class Reduction:
    """How a scalar was reduced. `is_builtin` means an unmodified loss of PyTorch's."""

    candidates: tuple[CountCandidate, ...]
    is_sum: bool
    is_builtin: bool = False

    def index_candidates(self) -> dict[tuple[int, int], CountCandidate]:
        """Return the candidates under keys that are stable across batches of the same loss."""
        keys: list[tuple[int, int]] = []
        for priority in (candidate.priority for candidate in self.candidates):
            keys.append((priority, keys[-1][1] + 1 if keys and keys[-1][0] == priority else 0))
        return dict(zip(keys, self.candidates, strict=True))


class ReductionTracker(TorchFunctionMode):
    """Records each scalar that is a sum or a mean, or derives from one, without changing it."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: dict[int, tuple[Tensor, Reduction]] = {}  # held so that ids stay unique

    def get_reduction(self, value: Any) -> Reduction | None:
        return self._scalars.get(id(value), (None, None))[1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_scalar = isinstance(result, Tensor) and result.ndim <= 1 and result.numel() == 1
        if is_scalar and (reduction := self._describe_call(func, args, kwargs or {})):
            self._scalars[id(result)] = result, reduction
        return result

    def _describe_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Reduction | None:
        if func in LOSSES:
            call = _get_signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            return _describe_loss(func.__name__, call.arguments)
        first = self.get_reduction(args[0]) if args else None
        name = getattr(func, "__name__", "")
        if first and name in _COPIES:
            return first
        if args and (func in _SUMS or func in _MEANS):
            return Reduction(
                (CountCandidate(_ELEMENTS, partial(float, args[0].numel())),), func in _SUMS
            )
        if first and name in _DIVISIONS and len(args) == 2:
            return _describe_division(first, args[1])
        terms = [term for term in map(self.get_reduction, args) if term]
        if not terms:
            return None
        terms.sort(key=lambda term: (term.candidates[0].priority, term.is_sum))
        candidates = dict.fromkeys(candidate for term in terms for candidate in term.candidates)
        return Reduction(_sort_by_priority(*candidates), terms[0].is_sum)


_get_signature = cache(inspect.signature)


def _sort_by_priority(*candidates: CountCandidate) -> tuple[CountCandidate, ...]:
    return tuple(sorted(candidates, key=lambda candidate: candidate.priority))


def _describe_division(numerator: Reduction, divisor: Tensor | float) -> Reduction:
    best = numerator.candidates[0]
    if best.is_divisor:
        priority = best.priority
    else:
        priority = best.priority - 1 if numerator.is_sum else _DIVISOR_OF_MEAN

    def compute_count() -> Tensor | float:
        # A divisor tensor is often clamped above 0, but a batch without targets has weight 0.
        return divisor * (best.count() > 0) if isinstance(divisor, Tensor) else divisor

    candidate = CountCandidate(priority, compute_count)
    return Reduction(_sort_by_priority(*numerator.candidates, candidate), is_sum=False)


def _describe_loss(name: str, arguments: Mapping[str, Any]) -> Reduction | None:
    reduction, weight = arguments["reduction"], arguments.get("weight")
    if reduction == "none":
        return None
    shapes = [value.shape for value in arguments.values() if isinstance(value, Tensor)]
    count: Callable[[], Tensor | float]
    if name in _CLASS_LOSSES:
        weight = weight if reduction == "mean" else None
        count = partial(_count_classes, arguments["target"], arguments["ignore_index"], weight)
    elif name == "ctc_loss":
        count = partial(float, shapes[0][1:-1].numel())
    elif name.startswith(_ROW_LOSSES):
        count = partial(float, shapes[0][:-1].numel())
    elif reduction == "batchmean":
        count = partial(float, shapes[0][:1].numel())
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        count = weight.sum
    else:
        count = partial(float, math.prod(np.broadcast_shapes(*shapes[:2])))
    candidate = CountCandidate(_CLASSES if name in _CLASS_LOSSES else _OTHER_LOSS, count)
    is_legacy = arguments.get("size_average") is not None
    return Reduction((candidate,), reduction == "sum", is_builtin=not is_legacy)


def _count_classes(
    target: Tensor, ignore_index: int | None, weight: Tensor | None
) -> Tensor | float:
    if target.is_floating_point():  # class probabilities: the mean is over predictions
        return target.numel() // max(1, target.shape[min(1, target.ndim - 1)])
    is_counted = target != (-100 if ignore_index is None else ignore_index)
    if weight is None:
        return is_counted.sum()
    return (weight[(target * is_counted).long().flatten()] * is_counted.flatten()).sum()
