"""Rewrite the calls whose PyTorch gradient would give a smooth loss the wrong curvature."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ABSOLUTE_VALUES = {torch.abs, torch.absolute, Tensor.abs, Tensor.absolute, Tensor.__abs__}
_POWERS = {torch.pow, Tensor.pow, Tensor.__pow__}
_SQUARES = {torch.square, Tensor.square}
_EMBEDDINGS = {functional.embedding, functional.embedding_bag}


class GradientOverrides(TorchFunctionMode):
    """A mode that rewrites two kinds of call, without changing the value of the loss.

    `scale_grad_by_freq` is turned off, since the scaled gradient is not the loss's derivative.
    `abs(x) ** 2` becomes `x ** 2`, since the subgradient of `abs` drops the curvature at 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_abs: tuple[Tensor, Tensor] | None = None  # result and input, of the last call

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, last_abs, self._last_abs = kwargs or {}, self._last_abs, None
        if func in _EMBEDDINGS and kwargs.get("scale_grad_by_freq"):
            kwargs = kwargs | {"scale_grad_by_freq": False}
        if last_abs is not None and args and args[0] is last_abs[0]:
            exponent = args[1] if func in _POWERS and len(args) == 2 else None
            if func in _SQUARES or (isinstance(exponent, int | float) and exponent == 2):
                args = (last_abs[1], *args[1:])
        result = self.call(func, args, kwargs)
        if func in _ABSOLUTE_VALUES and args and not kwargs and not args[0].is_complex():
            self._last_abs = result, args[0]
        return result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the rewritten call. A subclass may replace further functions here."""
        return func(*args, **kwargs)
