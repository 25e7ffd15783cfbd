"""All uses of private PyTorch APIs, so that a new release breaks only this file.

`make torch-versions` runs the library's tests on the oldest and the newest release.
"""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.overrides import _pop_mode_temporarily as without_top_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "BackwardHookFunction",
    "TorchDispatchMode",
    "function_modes",
    "tree_leaves",
    "tree_map",
    "without_top_mode",
]

_autograd: Any = torch._C._autograd
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

without_autocast = torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction
is_autocasting = torch._C._is_any_autocast_enabled
is_under_torch_func = torch._C._are_functorch_transforms_active
fused_weight_norm = torch._weight_norm
grouped_matmul = torch._grouped_mm
BatchNorm = nn.modules.batchnorm._BatchNorm
safe_softmax = torch._safe_softmax
softmax_backward = torch._softmax_backward_data

# The wrapper around this method imports torch._dynamo, which takes over a second.
add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)


def get_write_count(tensor: Tensor) -> int:
    """Return the tensor's version counter, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def get_saved_argument(node: object, name: str) -> Any:
    """Return the argument `name` that the autograd `node` saved, or None."""
    return getattr(node, f"_saved_{name}", None)


def get_view_base(tensor: Tensor) -> Tensor | None:
    """Return the base tensor if autograd tracks `tensor` as a view, and otherwise None."""
    return tensor._base


def create_untracked_view(tensor: Tensor) -> Tensor:
    """Return an alias of `tensor` that autograd does not track as a view."""
    view: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return view


def run_onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return inputs · weightᵀ, computed by oneDNN."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return result


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's mutable table of direct parameters, which accepts any tensor."""
    return module._parameters


def get_buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's mutable table of direct buffers."""
    return module._buffers


def get_compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module inside the wrapper that `torch.compile` returns, if this is one."""
    return dict(module.named_children()).get("_orig_mod")


def is_dispatch_watched() -> bool:
    """Return whether a dispatch mode is active, such as a tracer's."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_inside_custom_forward() -> bool:
    """Return whether a custom `Function`'s forward is running, which disables forward mode."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_called_by_grad_scaler() -> bool:
    """Return whether `GradScaler` is the caller of the `_step_supports_amp_scaling` property."""
    return bool(sys._getframe(2).f_globals["__name__"] == torch.amp.GradScaler.__module__)


def has_saved_tensor_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as they are for activation offloading."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def suspend_saved_tensor_hooks() -> Iterator[None]:
    """Remove all saved-tensor hooks, and restore them on exit."""
    suspended = []
    while hooks := _autograd._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            _autograd._push_saved_tensors_default_hooks(*hooks)


def strip_override_checks(func: Any) -> Callable[..., Any]:
    """Return a copy of the Python function `func` that skips `__torch_function__` dispatch."""
    scope = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    body = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


class _Override:
    """Patches the attribute `name` of `owner` while any thread is inside the context.

    The patch is global, so `replacement` must keep the original behavior unless `is_enabled`.
    """

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self.original: Any = vars(owner).get(name)
        self._threads: Counter[int] = Counter()
        self._lock = threading.Lock()

    @property
    def is_enabled(self) -> bool:
        return self._threads[threading.get_ident()] > 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        this_thread = Counter([threading.get_ident()])
        with self._lock:
            if not self._threads:
                self.original = vars(self._owner).get(self._name)
                setattr(self._owner, self._name, self._replacement)
            self._threads += this_thread
        try:
            yield
        finally:
            with self._lock:
                self._threads -= this_thread
                if not self._threads and self.original is None:
                    delattr(self._owner, self._name)
                elif not self._threads:
                    setattr(self._owner, self._name, self.original)


def _run_reentrant(function: Any, block: Any, preserve_rng_state: bool, *inputs: Any) -> Any:
    if _reentrant_override.is_enabled:
        return block(*inputs)
    parent: Any = super(torch.utils.checkpoint.CheckpointFunction, function)
    return parent.apply(block, preserve_rng_state, *inputs)


def _create_checkpoint_generator(*args: Any, **kwargs: Any) -> Any:
    if _non_reentrant_override.is_enabled:
        return (None for _ in range(1))
    return _non_reentrant_override.original(*args, **kwargs)


_reentrant_override = _Override(
    torch.utils.checkpoint.CheckpointFunction, "apply", classmethod(_run_reentrant)
)
_GENERATOR_NAME = "_checkpoint_without_reentrant_generator"
if hasattr(torch.utils.checkpoint, f"{_GENERATOR_NAME}_impl"):  # from PyTorch 2.14
    _GENERATOR_NAME += "_impl"
_non_reentrant_override = _Override(
    torch.utils.checkpoint, _GENERATOR_NAME, _create_checkpoint_generator
)


@contextmanager
def suspend_checkpoints() -> Iterator[None]:
    """Run this thread's activation checkpoints, reentrant or not, as plain function calls.

    Otherwise the backward pass would recompute them outside the modes of the forward pass.
    """
    with _reentrant_override(), _non_reentrant_override():
        yield


def are_checkpoints_suspended() -> bool:
    """Return whether this thread is inside `suspend_checkpoints`."""
    return _reentrant_override.is_enabled


_thread_state = threading.local()


def _get_function_attribute(function: Any, name: str) -> Any:
    attribute = type.__getattribute__(function, name)
    if name == "_backward_cls" and _attribute_override.is_enabled:  # `apply` has begun
        _thread_state.applied_function = function if torch.is_grad_enabled() else None
    elif name == "forward" and getattr(_thread_state, "applied_function", None) is function:
        if not is_inside_custom_forward():
            return attribute
        _thread_state.applied_function = None
        return _thread_state.select(function) or attribute
    return attribute


_attribute_override = _Override(
    torch.autograd.function.FunctionMeta, "__getattribute__", _get_function_attribute
)


@contextmanager
def replace_custom_forwards(select: Callable[[Any], Callable[..., Any] | None]) -> Iterator[None]:
    """Run `select(function)`, unless it is None, as each custom `Function`'s forward.

    This applies to this thread, with gradients enabled. `apply` is not dispatched to modes and
    cannot be patched: models keep aliases of it, which from PyTorch 2.14 call C++ directly. But it
    still looks up `_backward_cls` and then `forward` on the class.
    """
    previous_selector = getattr(_thread_state, "select", None)
    _thread_state.select = select
    try:
        with _attribute_override():
            yield
    finally:
        _thread_state.select, _thread_state.applied_function = previous_selector, None


@contextmanager
def suspend_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Remove the gradient hooks of `tensors`, and restore them on exit."""
    suspended = [(hooks, dict(hooks)) for t in tensors if (hooks := t._backward_hooks)]
    try:
        for hooks, _ in suspended:
            hooks.clear()
        yield
    finally:
        for hooks, saved in suspended:
            hooks.update(saved)
