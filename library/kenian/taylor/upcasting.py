"""Run a model in a higher-precision dtype than its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kenian.taylor.arguments import map_leaves
from kenian.taylor.contexts import is_plain_autograd, use_plain_autograd
from kenian.taylor.operations import OperationKind, classify_operation
from kenian.taylor.precision import is_coarser, upcast_tensor
from kenian.taylor.registry import Op
from kenian.torch_internals import is_autocasting, without_autocast

_CASTS = frozenset({"float", "half", "bfloat16", "type"})
# These need the tensor itself, not a copy.
_BY_IDENTITY = (OperationKind.METADATA, OperationKind.HOOK, OperationKind.BACKWARD)


class Upcasting(TorchFunctionMode):
    """A mode that upcasts floating-point tensors to at least `dtype`, despite casts and autocast.

    `substitutes` maps the ids of tensors to their replacements. Saved-tensor hooks are suspended,
    unless `keep_hooks` is set.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        substitutes: Mapping[int, Tensor] | None = None,
        keep_hooks: bool = False,
    ) -> None:
        super().__init__()
        self._dtype, self._substitutes = dtype, substitutes or {}
        self._keep_hooks = keep_hooks

    def __torch_function__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_autocasting() if self._keep_hooks else not is_plain_autograd():
            with without_autocast() if self._keep_hooks else use_plain_autograd():
                return self.__torch_function__(func, types, args, kwargs)
        operation = classify_operation(func)
        args, kwargs = map_leaves(Tensor, self._resolve_tensor, (args, kwargs or {}))
        if operation.kind in _BY_IDENTITY:
            return func(*args, **kwargs)
        leaf_types = Tensor if operation.name == "view" else (Tensor, torch.dtype)
        written_count = int(operation.in_place)
        upcast_args, upcast_kwargs = map_leaves(
            leaf_types, self._upcast_argument, (args[written_count:], kwargs)
        )
        if "out" in kwargs:
            upcast_kwargs["out"] = kwargs["out"]
        result = func(*args[:written_count], *upcast_args, **upcast_kwargs)
        if written_count or not isinstance(result, Tensor):
            return result
        if not is_coarser(result.dtype, self._dtype):
            return result
        if operation.name in _CASTS:
            return upcast_args[0].to(result.device, self._dtype)
        return upcast_tensor(result, self._dtype)

    def _resolve_tensor(self, tensor: Tensor) -> Tensor:
        return self._substitutes.get(id(tensor), tensor)

    def _upcast_argument(self, x: Tensor | torch.dtype) -> Tensor | torch.dtype:
        if isinstance(x, Tensor):
            return upcast_tensor(x, self._dtype)
        return self._dtype if is_coarser(x, self._dtype) else x
