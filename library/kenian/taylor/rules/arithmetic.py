"""Elementwise sums, products and quotients."""

from typing import Any

import torch
from torch import Tensor

from kenian.taylor.jet import (
    Jet,
    Operand,
    add_series,
    as_jet,
    conform_coefficients,
    lift_to_jet,
    map_series,
    multiply_series,
    select_orders,
)
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.taylor.rules.pointwise import raise_to_power


def add_jets(a: Operand, b: Operand) -> Jet:
    """Return a + b, with broadcasting."""
    return conform_coefficients(add_series(lift_to_jet(a), lift_to_jet(b)))


def multiply_jets(a: Operand, b: Operand) -> Jet:
    """Return a·b, with broadcasting. Either may be a plain number."""
    return as_jet(multiply_series(lift_to_jet(a), lift_to_jet(b)))


def _add_weighted(value: Tensor, a: Any, b: Any, weight: float) -> Jet:
    """Return the jet of a + weight·b, whose value is given."""
    left, right = select_orders((1, 2), lift_to_jet(a)), select_orders((1, 2), lift_to_jet(b))
    if abs(weight) != 1:
        right, weight = map_series(lambda c: c * weight, right), 1
    return conform_coefficients((value, *add_series(left, right, int(weight))[1:]))


@register_rule("add", supports_complex=True)
def _propagate_add(op: Op, x: Any, other: Any, *, alpha: float = 1) -> Jet:
    value = op(lift_to_jet(x).value, lift_to_jet(other).value, alpha=alpha)
    return _add_weighted(value, x, other, alpha)


@register_rule("sub subtract", supports_complex=True)
def _propagate_subtract(op: Op, x: Any, other: Any, *, alpha: float = 1) -> Jet:
    value = op(lift_to_jet(x).value, lift_to_jet(other).value, alpha=alpha)
    return _add_weighted(value, x, other, -alpha)


@register_rule("rsub", supports_complex=True)
def _propagate_rsub(op: Op, x: Any, other: Any, *, alpha: float = 1) -> Jet:
    value = op(lift_to_jet(x).value, lift_to_jet(other).value, alpha=alpha)
    return _add_weighted(value, other, x, -alpha)


@register_rule("mul multiply", supports_complex=True)
def _propagate_multiply(op: Op, x: Any, other: Any) -> Jet:
    return multiply_jets(x, other)


@register_rule("square")
def _propagate_square(op: Op, x: Jet) -> Jet:
    return raise_to_power(x, 2)


@register_rule("div divide true_divide")
def _propagate_divide(op: Op, x: Any, other: Any, *, rounding_mode: str | None = None) -> Jet:
    numerator, denominator = lift_to_jet(x), lift_to_jet(other)
    if rounding_mode is not None:
        return Jet(op(numerator.value, denominator.value, rounding_mode=rounding_mode))
    # Long division: each coefficient of x = quotient·other gives the next one of the quotient.
    quotient: list[Tensor | None] = [numerator.value / denominator.value, None, None]
    for order in (1, 2):
        lower_orders = multiply_series(
            (quotient[0], quotient[1], None), (None, *denominator[1:]), [order]
        )
        remainder = add_series(
            (numerator[order], None, None), (lower_orders[order], None, None), -1
        )[0]
        quotient[order] = None if remainder is None else remainder / denominator.value
    return conform_coefficients((quotient[0], quotient[1], quotient[2]))


@register_rule("floor ceil round trunc sign zero floor_divide bernoulli normal uniform")
def _propagate_piecewise_constant(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Treat step functions and random draws as constants, except `normal` of a varying mean."""
    overwrites_input = getattr(op, "__name__", "") != "normal"
    if not overwrites_input or any(isinstance(item, Jet) for item in (*args, *kwargs.values())):
        return NotImplemented
    return Jet(op(x.value, *args, **kwargs))


@register_composite("addcmul")
def _decompose_addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(x, tensor1 * tensor2, alpha=value)


@register_composite("addcdiv")
def _decompose_addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(x, tensor1 / tensor2, alpha=value)


@register_composite("lerp")
def _decompose_lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return x + (end - x) * weight
