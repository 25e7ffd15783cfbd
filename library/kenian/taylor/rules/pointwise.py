"""Smooth functions of one variable, each given by its first three derivatives."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.fusion import Orders, run_fused
from kenian.taylor.jet import (
    Jet,
    Series,
    as_jet,
    compose_series,
    is_transform_active,
    multiply_add,
    multiply_series,
)
from kenian.taylor.registry import Op, register_rule
from kenian.taylor.rules.fallback import propagate_by_forward_mode

Derivatives = Callable[[Tensor], Iterator[Tensor]]
"""Yields f, f′, f″ and f‴ at a point. Only the derivatives that are needed are computed."""


@dataclass(frozen=True)
class _Pointwise:
    derivatives: Derivatives
    has_fused_backward: bool

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        x = as_jet(operands[0])
        terms = self.derivatives(x.value)
        f, f1, f2 = next(terms), next(terms), next(terms)
        if not self.has_fused_backward:
            return compose_series(f, f1, f2, x), ()
        # The jet of f′ is all that the backward pass needs. It must not alias the result.
        slope = compose_series(f1.clone() if f1 is f else f1, f2, next(terms), x)
        # (f∘x)′ = (f′∘x)·x′ gives the result from it in fewer passes than a second composition.
        _, first, second = multiply_series((f1, None, None), x, (1, 2))
        if slope.first is not None and x.first is not None:
            second = multiply_add(second, slope.first, x.first, 0.5)
        return (f, first, second), (slope,)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        return (multiply_series(gradient, saved[0], required_orders[0]),)


def apply_pointwise(derivatives: Derivatives, x: Jet) -> Jet:
    """Return the jet of f(x) for the function with these derivatives."""
    return run_fused(
        _Pointwise(derivatives, torch.is_grad_enabled() and not is_transform_active()), x
    )


def register_derivatives(names: str) -> Callable[[Callable[..., Iterator[Tensor]]], Op]:
    """Register `derivatives(x, *options)` as the rule of a pointwise operation."""

    def register_function(derivatives: Callable[..., Iterator[Tensor]]) -> Op:
        @register_rule(names)
        def run_rule(op: Op, x: Jet, *args: Any, **kwargs: Any) -> Jet:
            return apply_pointwise(lambda value: derivatives(value, *args, **kwargs), x)

        return derivatives

    return register_function


def differentiate_power(x: Tensor, exponent: float) -> Iterator[Tensor]:
    """Yield x^`exponent` and its derivatives, with exact zeros that avoid 0·∞ at x = 0."""
    yield x.pow(exponent)
    factor = 1.0
    for order in range(3):
        factor *= exponent - order
        yield factor * x.pow(exponent - order - 1) if factor else torch.zeros_like(x)


def raise_to_power(x: Jet, exponent: float) -> Jet:
    """Raise x to a constant power."""
    return apply_pointwise(lambda value: differentiate_power(value, exponent), x)


@register_rule("pow")
def _propagate_pow(op: Op, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, (int, float)):
        return raise_to_power(x, exponent)
    return propagate_by_forward_mode(op, x, exponent)


@register_derivatives("sqrt")
def _differentiate_sqrt(x: Tensor) -> Iterator[Tensor]:
    return differentiate_power(x, 0.5)


@register_derivatives("rsqrt")
def _differentiate_rsqrt(x: Tensor) -> Iterator[Tensor]:
    return differentiate_power(x, -0.5)


@register_derivatives("reciprocal")
def _differentiate_reciprocal(x: Tensor) -> Iterator[Tensor]:
    return differentiate_power(x, -1)


@register_derivatives("exp")
def _differentiate_exp(x: Tensor) -> Iterator[Tensor]:
    yield from [x.exp()] * 4


@register_derivatives("log")
def _differentiate_log(x: Tensor) -> Iterator[Tensor]:
    yield x.log()
    yield from differentiate_power(x, -1)


@register_derivatives("log1p")
def _differentiate_log1p(x: Tensor) -> Iterator[Tensor]:
    yield x.log1p()
    yield from differentiate_power(1 + x, -1)


@register_derivatives("sin")
def _differentiate_sin(x: Tensor) -> Iterator[Tensor]:
    yield (sine := x.sin())
    yield (cosine := x.cos())
    yield -sine
    yield -cosine


@register_derivatives("cos")
def _differentiate_cos(x: Tensor) -> Iterator[Tensor]:
    yield (cosine := x.cos())
    yield -(sine := x.sin())
    yield -cosine
    yield sine


@register_derivatives("erf special_erf")
def _differentiate_erf(x: Tensor) -> Iterator[Tensor]:
    yield x.erf()
    square = x * x
    yield (gaussian := torch.exp(-square) * (2 / math.sqrt(math.pi)))
    yield -2 * x * gaussian
    yield (4 * square - 2) * gaussian
