"""One pass of 2-jets through a loss."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.contexts import use_eager_mode
from kenian.taylor.custom import intercept_custom_functions
from kenian.taylor.errors import UnsupportedOperationError
from kenian.taylor.jet import Jet, Untracked
from kenian.taylor.mode import JetMode
from kenian.taylor.operation_log import OperationLog
from kenian.taylor.precision import use_exact_float32
from kenian.taylor.seeded_loss import SeededLoss
from kenian.taylor.upcasting import Upcasting

Seed = tuple[Tensor, Tensor, Tensor | None]
"""A parameter that the loss reads, the leaf substituted for it, and its block of the direction."""


def compute_loss_curvature(
    loss: SeededLoss,
    leaves: Sequence[Tensor],
    direction: Sequence[Tensor | None],
    log: OperationLog,
    upcast_to: torch.dtype | None = None,
) -> Tensor:
    """Return uᵀHu of `loss`, differentiable in `leaves`, which replace its parameters."""
    batch = loss.copy_batch(upcast_to or torch.float32)
    if upcast_to is not None:
        pairs = zip(direction, leaves, strict=True)
        direction = [None if block is None else block.to(leaf) for block, leaf in pairs]

    def evaluate_loss() -> Tensor:
        with nullcontext() if upcast_to is None else Upcasting(upcast_to):
            return loss(batch)

    return compute_curvature(
        evaluate_loss, zip(loss.parameters, leaves, direction, strict=True), log
    )


def compute_curvature(
    loss: Callable[[], Tensor], seeds: Iterable[Seed], log: OperationLog | None = None
) -> Tensor:
    """Return the second derivative of `loss()` in t along θ + tu, with its autograd graph."""
    mode = JetMode(log)
    for seed in seeds:
        mode.jets.seed(*seed)
    with use_eager_mode(), use_exact_float32(), torch.enable_grad():
        with intercept_custom_functions(mode), mode:
            value = loss()
        result = mode.jets.read(check_scalar_loss(value))
        mode.jets.release_graph()
        if log is not None:
            log.add_loss(value)
        if isinstance(result, Jet | Untracked) and mode.jets.is_detached(result.value):
            result = result.value
        if isinstance(result, Untracked):
            raise UnsupportedOperationError(result.cause)
        if isinstance(result, Jet) and result.second is not None:
            return 2 * result.second.reshape(())
        # The loss is linear in t. The zero stays in the graph so that `backward()` works.
        value = result.value if isinstance(result, Jet) else result
        return 0 * value.reshape(())


def check_scalar_loss(loss: Any) -> Tensor:
    """Return `loss`, or raise if it is not a floating-point tensor with one element."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"the loss must be one real number, not {loss.dtype} of shape {tuple(loss.shape)}"
        )
    return loss
