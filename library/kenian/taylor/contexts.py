"""Context managers that disable compilation, checkpointing, autocast and saved-tensor hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from kenian.objective.loss import disable_compilation
from kenian.taylor.precision import use_exact_float32
from kenian.torch_internals import (
    are_checkpoints_suspended,
    has_saved_tensor_hooks,
    is_autocasting,
    suspend_checkpoints,
    suspend_saved_tensor_hooks,
    without_autocast,
)


def is_plain_autograd() -> bool:
    """Return whether neither autocast nor saved-tensor hooks are active."""
    return not (has_saved_tensor_hooks() or is_autocasting())


@contextmanager
def use_plain_autograd() -> Iterator[None]:
    """Suspend autocast and saved-tensor hooks, which a model may turn on in its own forward."""
    with without_autocast(), suspend_saved_tensor_hooks():
        yield


@contextmanager
def use_eager_mode() -> Iterator[None]:
    """Run compiled modules eagerly, and activation checkpoints as plain calls."""
    with disable_compilation(), suspend_checkpoints():
        yield


def is_eager() -> bool:
    """Return whether this thread is inside `use_eager_mode`, as in a probe or a product."""
    return are_checkpoints_suspended()


@contextmanager
def use_probe_context(model: nn.Module) -> Iterator[None]:
    """Enable gradients, `use_eager_mode` and full precision for the passes of a probe."""
    with ExitStack() as stack:
        # cuDNN's recurrent layers have no backward pass in evaluation mode and no second one at
        # all, draw dropout masks that cannot be repeated, and move their weights in memory.
        if torch.backends.cudnn.enabled and any(isinstance(m, nn.RNNBase) for m in model.modules()):
            stack.callback(setattr, torch.backends.cudnn, "enabled", True)
            torch.backends.cudnn.enabled = False
        stack.enter_context(torch.inference_mode(False))
        with torch.enable_grad(), without_autocast(), use_exact_float32(), use_eager_mode():
            yield


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Clear each module's `training` flag, and restore the flags one by one on exit."""
    training_modules = [module for module in model.modules() if module.training]
    try:
        for module in training_modules:
            module.training = False
        yield
    finally:
        for module in training_modules:
            module.training = True
