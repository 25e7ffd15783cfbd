"""Rules with a hand-written backward pass, as one autograd node each.

When the loss's second-order coefficient is differentiated, the gradients of y₂, y₁ and y₀ are the
Taylor coefficients in t of the ordinary gradient, in that order. So the backward pass of a rule is
the operation's ordinary backward formula, evaluated on series.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kenian.taylor.jet import ORDERS, Jet, Series, as_jet, is_transform_active

Orders = tuple[int, ...]


class Kernel(Protocol):
    """A rule's forward and backward passes. Under torch.func, autograd differentiates `forward`."""

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        """Return the result, and the series that `backward` needs."""

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        """Return each operand's gradient, at least in the requested orders."""


def run_fused(kernel: Kernel, *operands: Series) -> Jet:
    """Run `kernel`, with its hand-written backward unless a transform or `no_grad` is active."""
    if is_transform_active() or not torch.is_grad_enabled():
        return as_jet(kernel.forward(*operands)[0])
    return as_jet(_Fused.apply(kernel, *flatten_series(operands)))


def flatten_series(operands: Sequence[Series]) -> list[Tensor | None]:
    """Return all coefficients in one list, three for each series."""
    return [coefficient for series in operands for coefficient in series]


def unflatten_series(flat: Sequence[Any]) -> list[tuple[Any, Any, Any]]:
    """Group `flat` into series of three coefficients: the inverse of `flatten_series`."""
    return list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))


def check_no_create_graph() -> None:
    """Raise in a backward pass with `create_graph=True`. `once_differentiable` misses some uses."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "uᵀHu from the Taylor engine can be differentiated once, not with create_graph=True"
        )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *coefficients: Tensor | None) -> Series:
        result, saved = kernel.forward(*unflatten_series(coefficients))
        ctx.kernel = kernel
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*flatten_series(saved))
        return result[0], result[1], result[2]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        check_no_create_graph()
        required_orders = [
            tuple(order for order in ORDERS if needs_grad[2 - order])
            for needs_grad in unflatten_series(ctx.needs_input_grad[1:])
        ]
        results = ctx.kernel.backward(
            unflatten_series(ctx.saved_tensors), gradients[::-1], required_orders
        )
        return None, *(
            series[order] if order in orders else None
            for series, orders in zip(results, required_orders, strict=True)
            for order in reversed(ORDERS)
        )
