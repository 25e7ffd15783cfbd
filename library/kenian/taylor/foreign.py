"""Detect compiled code inside a custom Function, where autograd records no graph to inspect."""

from typing import Any

import torch
from torch import Tensor

from kenian.taylor.mode import JetMode
from kenian.torch_internals import (
    TorchDispatchMode,
    function_modes,
    get_write_count,
    without_function_modes,
)

_aten = torch.ops.aten
_UNINITIALIZED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_FACTORIES = _UNINITIALIZED | {_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.clone}


class ForeignCodeObserver(TorchDispatchMode):
    """A dispatch mode that detects two kinds of compiled code.

    TorchScript and C++ extensions call PyTorch's kernels without passing through `JetMode`. A raw
    kernel, from Triton for example, changes a buffer without incrementing its version counter.
    """

    def __init__(self, mode: JetMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = mode
        self._was_mode_bypassed = False
        self._buffers: list[tuple[Tensor, int, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch takes a mode off its stack while that mode handles a call.
        if self._mode in function_modes() and func is not _aten.lift_fresh.default:
            self._was_mode_bypassed = True
        with without_function_modes():
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket in _FACTORIES and result.is_floating_point():
                if func.overloadpacket in _UNINITIALIZED:
                    result.zero_()
                self._buffers.append((result, get_write_count(result), result.clone()))
        return result

    def has_foreign_calls(self) -> bool:
        """Return whether compiled code has run."""
        return self._was_mode_bypassed or any(
            get_write_count(buffer) == version
            and not torch.allclose(buffer, copy, 0, 0, equal_nan=True)
            for buffer, version, copy in self._buffers
        )
