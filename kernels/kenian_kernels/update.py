"""The entry point of the update: validate the tensors, choose a back end, and run it."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from kenian_kernels.layout import (
    STATE_DTYPES,
    UNSTAGED_MESSAGE,
    Floats,
    Setting,
    Slot,
    create_state_buffer,
    is_capturing,
)

_BACKEND_CLASSES = {
    "torch": ("kenian_kernels.reference", "ReferenceUpdate"),
    "cpu": ("kenian_kernels.cpu.launch", "CpuUpdate"),
    "triton": ("kenian_kernels.gpu.triton_launch", "TritonUpdate"),
    "cuda": ("kenian_kernels.gpu.cuda_launch", "CudaUpdate"),
}
BACKENDS = ("auto", *_BACKEND_CLASSES)


class _Backend(Protocol):
    statistics: Tensor
    is_staged: Tensor

    def stage(self, steps: Sequence[int], settings: Floats) -> None: ...

    def execute(self, grads: Sequence[Tensor]) -> None: ...


class Update:
    """The in-place update of a fixed set of tensors, prepared once and run at every step.

    A step has two phases: `stage` uploads its scalars, and `execute` launches the kernels. The
    fused kernels hold raw addresses, so this object keeps the tensors alive, and passes a kernel a
    copy of any tensor whose strides differ from its parameter's.

    Args:
        slots: The parameters and their state.
        replicas: The size of every tensor's first dimension, if it is above 1.
        backend: One of `BACKENDS`.
        capturable: Allow a CUDA graph to capture `execute`. It then launches the same kernels for
            any settings, and asserts on the device that `stage` preceded it.

    Raises:
        ValueError: If a state tensor does not match its parameter, or `backend` cannot run.

    Examples:
        >>> param = torch.zeros(2)
        >>> update = Update([Slot(param, create_state_buffer(param), create_state_buffer(param))])
        >>> settings = np.array([[[0.5, 0.9, 0.999, 0, 0, 0, 0]]])  # lr, betas, no eps or decay
        >>> update([torch.tensor([3.0, -2.0])], [1], settings)
        >>> param
        tensor([-0.5000,  0.5000])
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        replicas: int = 1,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        for slot in slots:
            _check_slot(slot, replicas)
        self.backend = _choose_backend(slots) if backend == "auto" else backend
        if self.backend != "torch" and not _is_fusable(slots):
            raise ValueError(
                f"the {backend} back end needs plain tensors on one device; use backend='torch'"
            )
        self._arguments = (slots, replicas, backend, capturable)
        self.parameters, self.capturable = [slot.param for slot in slots], capturable
        self._can_execute = False
        self.captured_updates: list[Update] = []
        """Updates that a CUDA graph refers to, whose tables must therefore stay allocated."""
        self._tensors = [tensor for slot in slots for tensor in slot[:4] if tensor is not None]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._aliases = [tensor.detach() for tensor in self._tensors]  # outlive a `.data =` write
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._slots = [self._make_dense(slot, replicas) for slot in slots]
        self._layouts = [_describe_layout(slot.param) for slot in self._slots]
        self._settings_shape = (max(slot.group for slot in slots) + 1, replicas, len(Setting))
        self._has_slices = all(slot.slice_avg is not None for slot in slots)
        module, name = _BACKEND_CLASSES[self.backend]
        backend_class: Callable[..., _Backend] = getattr(import_module(module), name)
        self._implementation = backend_class(self._slots, replicas, capturable)

    def __reduce__(self) -> tuple[object, ...]:
        """Rebuild from the constructor's arguments, because the tables hold raw addresses."""
        return Update, self._arguments

    @property
    def statistics(self) -> Tensor:
        """`[replica, Statistic]` of the last step with a positive cap, on the device."""
        return self._implementation.statistics

    def is_current(self) -> bool:
        """Return whether every tensor has its original address. If not, prepare a new update."""
        return [tensor.data_ptr() for tensor in self._tensors] == self._addresses

    def __call__(self, grads: Sequence[Tensor], steps: Sequence[int], settings: Floats) -> None:
        """Call `stage` and `execute`."""
        self.stage(steps, settings)
        self.execute(grads)

    def stage(self, steps: Sequence[int], settings: Floats) -> None:
        """Upload the scalars of the next step, without waiting for the device.

        Args:
            steps: Each tensor's step count, including this step.
            settings: A float64 array indexed `[group, replica, Setting]`.
        """
        groups, *columns = self._settings_shape
        if is_capturing():
            raise RuntimeError("a CUDA graph would freeze the staged scalars; stage outside it")
        if len(settings) < groups or list(settings.shape[1:]) != columns:
            raise ValueError(f"settings have shape {settings.shape}, not {self._settings_shape}")
        if len(steps) != len(self._slots):
            raise ValueError(f"len(steps) is {len(steps)}, but there are {len(self._slots)} slots")
        if not self._has_slices and settings[0, :, Setting.CAP].any():
            raise ValueError("a positive cap needs a slice_avg for every parameter")
        self._implementation.stage(steps, settings)
        self._can_execute = True

    def execute(self, grads: Sequence[Tensor]) -> None:
        """Apply the staged step in place. `grads` are only read."""
        if is_capturing():
            if not self.capturable:
                raise RuntimeError("to capture the update in a CUDA graph, pass capturable=True")
            if self not in self.captured_updates:
                self.captured_updates.append(self)
        if not self._can_execute:
            raise RuntimeError(UNSTAGED_MESSAGE)
        if len(grads) != len(self._slots):
            raise ValueError(f"len(grads) is {len(grads)}, but there are {len(self._slots)} slots")
        grads = [
            grad if _describe_layout(grad) == layout else _match_layout(grad, slot.param)
            for grad, layout, slot in zip(grads, self._layouts, self._slots, strict=True)
        ]
        for original, copy in self._copies:
            copy.copy_(original)
        self._implementation.execute(grads)
        for original, copy in self._copies:
            original.copy_(copy)
        self._can_execute = self.capturable  # if capturable, the device checks `is_staged`
        increment_version(self._tensors)  # so that autograd rejects a graph from before the step

    def get_written_tensors(self) -> list[Tensor]:
        """Return what `execute` modifies. Restoring these tensors undoes it, if `capturable`."""
        moments = [tensor.detach() for slot in self._arguments[0] for tensor in slot[:3]]
        return [*moments, self.statistics, self._implementation.is_staged]

    def _make_dense(self, slot: Slot, replicas: int) -> Slot:
        """Return `slot` with dense tensors of equal strides, each replica contiguous."""
        layout = torch.empty_like(slot.param, device="meta")
        if replicas > 1 and layout.stride(0) != layout.numel() // replicas:
            layout = layout.contiguous()

        def copy_to_layout(tensor: Tensor) -> Tensor:
            if tensor.stride() == layout.stride() or self.backend == "torch":
                return tensor.detach()
            copy = torch.empty_like(layout, dtype=tensor.dtype, device=tensor.device)
            self._copies.append((tensor.detach(), copy))
            return copy

        param, m, v, k, group = slot
        param, m, v = map(copy_to_layout, (param, m, v))
        return Slot(param, m, v, k if k is None else copy_to_layout(k), group)


def _describe_layout(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        raise TypeError("sparse tensors are not supported; build embeddings with sparse=False")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _match_layout(grad: Tensor, param: Tensor) -> Tensor:
    if grad.shape != param.shape:
        raise ValueError(
            f"a gradient of shape {tuple(grad.shape)} does not fit "
            f"its parameter of shape {tuple(param.shape)}"
        )
    return torch.empty_like(param).copy_(grad.detach())


def _check_slot(slot: Slot, replicas: int) -> None:
    param = slot.param
    if replicas > 1 and param.shape[:1] != (replicas,):
        raise ValueError(f"replicas={replicas} does not match parameter shape {tuple(param.shape)}")
    expected = (tuple(param.shape), STATE_DTYPES.get(param.dtype), param.device)
    for state in slot[1:4]:
        if state is not None and (tuple(state.shape), state.dtype, state.device) != expected:
            raise ValueError(
                f"state of shape {tuple(state.shape)} ({state.dtype}, {state.device}) does not fit "
                f"its parameter of shape {tuple(param.shape)} ({param.dtype}, {param.device})"
            )


def _is_fusable(slots: Sequence[Slot]) -> bool:
    device = slots[0].param.device
    return all(type(s.param) in (Tensor, nn.Parameter) and s.param.device == device for s in slots)


def _choose_backend(slots: Sequence[Slot]) -> str:
    param = slots[0].param
    if _is_fusable(slots) and param.is_cpu:
        return "cpu"
    if _is_fusable(slots) and param.is_cuda:
        return _find_gpu_backend(param.device, param.dtype)
    return "torch"


@cache
def _find_gpu_backend(device: torch.device, dtype: torch.dtype) -> str:
    """Return the first GPU back end that can update a scratch tensor, or "torch" with a warning.

    An installed Triton can still fail: its first launch needs a C compiler, Python's headers and
    a supported GPU.
    """
    reasons = []
    for backend in ("triton", "cuda"):
        param = torch.zeros(1, dtype=dtype, device=device)
        try:
            update = Update(
                [Slot(param, create_state_buffer(param), create_state_buffer(param))],
                backend=backend,
            )
            update([torch.ones_like(param)], [1], np.zeros((1, 1, len(Setting))))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each compiler raises different types
            reasons.append(f"{backend}: {error}")
        else:
            return backend
    message = f"The update runs in plain PyTorch, which is slower. {'; '.join(reasons)}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return "torch"
