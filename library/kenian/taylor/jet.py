"""Truncated power series in t, x₀ + x₁t + x₂t², with tensors for coefficients.

`None` is a zero coefficient, which is skipped in computations. These are Taylor coefficients
(x₂ is half the second derivative), so that a product has no binomial factors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kenian.torch_internals import is_dispatch_watched, is_under_torch_func

type Series = tuple[Tensor | None, Tensor | None, Tensor | None]
type Accumulate = Callable[[Tensor | None, Tensor, Tensor], Tensor]
"""`(total, a, b) -> total + a∘b` for a bilinear ∘. It may overwrite `total`."""

ZERO: Series = (None, None, None)
ORDERS = (0, 1, 2)


class Jet(NamedTuple):
    """A tensor's Taylor coefficients along θ + tu. All have the shape and dtype of `value`.

    They may share memory with other jets' coefficients, so they are never written in place.
    """

    value: Tensor
    first: Tensor | None = None
    second: Tensor | None = None


class Untracked(NamedTuple):
    """A tensor that depends on t, with unknown coefficients. `cause` names the operation."""

    value: Tensor
    cause: str


type Operand = Jet | Tensor


def lift_to_jet(x: Any) -> Jet:
    """Return a jet unchanged, and any other value as a constant jet."""
    return x if isinstance(x, Jet) else Jet(x)


def has_derivatives(x: Series) -> bool:
    """Return whether there is any coefficient beyond the value."""
    return x[1] is not None or x[2] is not None


def as_jet(series: Sequence[Tensor | None]) -> Jet:
    """Return a series as a jet. Its constant term must not be None."""
    value, first, second = series
    assert value is not None
    return Jet(value, first, second)


def map_series(linear: Callable[[Tensor], Tensor], series: Series) -> Series:
    """Apply a linear map to each coefficient."""
    a, b, c = series
    return (
        None if a is None else linear(a),
        None if b is None else linear(b),
        None if c is None else linear(c),
    )


def apply_linear_map(linear: Callable[[Tensor], Tensor], x: Operand) -> Jet:
    """Apply a linear map to a jet or a constant."""
    return as_jet(map_series(linear, lift_to_jet(x)))


def propagate_linearly(linear: Callable[[Tensor], Tensor], x: Jet, value: Tensor) -> Jet:
    """Return the jet of an operation with a known value that is locally the map `linear`."""
    return Jet(value, *map_series(linear, (None, x.first, x.second))[1:])


def add_series(a: Series, b: Series, sign: int = 1) -> Series:
    """Return a + sign·b. A coefficient that only one of them has is not broadcast."""

    def add_coefficients(x: Tensor | None, y: Tensor | None) -> Tensor | None:
        if y is None:
            return x
        if x is None:
            return y if sign == 1 else -y
        return torch.add(x, y, alpha=sign)

    return add_coefficients(a[0], b[0]), add_coefficients(a[1], b[1]), add_coefficients(a[2], b[2])


def add_into(total: Series, term: Series) -> Series:
    """Return total + term in the shape of `total`, which it may overwrite."""
    shape = as_jet(total).value.shape

    def add_term(x: Tensor | None, y: Tensor | None) -> Tensor | None:
        if y is None:
            return x
        if x is None:
            return y.expand(shape).clone()
        return x + y if is_transform_active() else x.add_(y)

    return add_term(total[0], term[0]), add_term(total[1], term[1]), add_term(total[2], term[2])


def select_orders(orders: Sequence[int], series: Series) -> Series:
    """Return `series` with None for each order that is not in `orders`."""
    a, b, c = series
    return a if 0 in orders else None, b if 1 in orders else None, c if 2 in orders else None


def convolve_series(
    accumulate: Accumulate,
    a: Series,
    b: Series,
    orders: Sequence[int] = ORDERS,
    total: Series = ZERO,
) -> Series:
    """Return the given orders of total + a∘b, skipping zero terms. It may overwrite `total`."""
    terms = list(total)
    for order in orders:
        for index in range(order + 1):
            x, y = a[order - index], b[index]
            if x is not None and y is not None:
                terms[order] = accumulate(terms[order], x, y)
    return terms[0], terms[1], terms[2]


def multiply_series(
    a: Series, b: Series, orders: Sequence[int] = ORDERS, total: Series = ZERO
) -> Series:
    """Return the elementwise product."""
    return convolve_series(multiply_add, a, b, orders, total)


def multiply_add(total: Tensor | None, a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """Return total + scale·a·b, computed in one pass."""
    if total is None:
        return a * b if scale == 1 else (a * b).mul_(scale)
    if is_transform_active():  # vmap has no rule for the in-place form
        return torch.addcmul(total, a, b, value=scale)
    return total.addcmul_(a, b, value=scale)


def compose_series(f: Tensor, f1: Tensor, f2: Tensor | None, x: Series) -> Jet:
    """Return f(x(t)), from f and its first two derivatives at x₀."""
    _, first, second = x
    quadratic = None if second is None else f1 * second
    if first is None:
        return Jet(f, None, quadratic)
    if f2 is not None:
        quadratic = multiply_add(quadratic, f2 * first, first, 0.5)
    return Jet(f, f1 * first, quadratic)


def conform_coefficients(series: Series) -> Jet:
    """Broadcast and convert the higher coefficients to the value's shape and dtype."""
    value = as_jet(series).value

    def conform_coefficient(x: Tensor) -> Tensor:
        if x.dtype != value.dtype:
            x = x.to(value.dtype)
        return x if x.shape == value.shape else x.expand(value.shape)

    return propagate_linearly(conform_coefficient, as_jet(series), value)


def is_transform_active() -> bool:
    """Return whether a torch.func transform or a tracer requires out-of-place operations."""
    return is_under_torch_func() or is_dispatch_watched()
