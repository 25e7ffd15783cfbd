"""Rules for activation functions."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.jet import Jet, propagate_linearly
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.taylor.rules.pointwise import register_derivatives

_aten = torch.ops.aten


@register_derivatives("sigmoid special_expit")
def _differentiate_sigmoid(x: Tensor) -> Iterator[Tensor]:
    yield (s := x.sigmoid())
    yield (slope := s * (1 - s))
    yield slope * (1 - 2 * s)
    yield slope * (1 - 6 * slope)


@register_derivatives("tanh")
def _differentiate_tanh(x: Tensor) -> Iterator[Tensor]:
    yield (y := x.tanh())
    yield (slope := 1 - y * y)
    yield -2 * y * slope
    yield slope * (4 - 6 * slope)


def _differentiate_gated(x: Tensor, gate: Iterator[Tensor]) -> Iterator[Tensor]:
    """Differentiate x·s(x), whose k-th derivative is x·s⁽ᵏ⁾ + k·s⁽ᵏ⁻¹⁾."""
    previous_term = next(gate)
    yield x * previous_term
    for order, term in enumerate(gate, start=1):
        yield torch.add(x * term, previous_term, alpha=order)
        previous_term = term


@register_derivatives("silu")
def _differentiate_silu(x: Tensor) -> Iterator[Tensor]:
    return _differentiate_gated(x, _differentiate_sigmoid(x))


@register_derivatives("gelu")
def _differentiate_gelu(x: Tensor, approximate: str = "none") -> Iterator[Tensor]:
    if approximate == "tanh":
        yield from _differentiate_gated(x, _differentiate_tanh_gate(x))
        return
    yield torch.nn.functional.gelu(x)
    yield _aten.gelu_backward(x.new_ones(()).expand_as(x), x)
    # Twice the normal density. On the CPU exp2 is several times faster than exp.
    log2_peak = x.new_full((), math.log2(2 / math.pi) / 2)
    gaussian = torch.addcmul(log2_peak, x, x, value=-0.5 / math.log(2)).exp2_()
    yield (second := torch.addcmul(gaussian, x * x, gaussian, value=-0.5))
    yield (second + gaussian).mul_(x).neg_()


def _differentiate_tanh_gate(x: Tensor) -> Iterator[Tensor]:
    """Differentiate ½(1 + tanh(z/2)) = sigmoid(z) for the cubic z = ax + bx³."""
    a = math.sqrt(8 / math.pi)
    b = 0.044715 * a
    square = x * x
    outer = _differentiate_sigmoid(x * (a + b * square))
    yield next(outer)
    z1, z2 = a + 3 * b * square, 6 * b * x
    yield (s1 := next(outer)) * z1
    yield (s2 := next(outer)) * z1 * z1 + s1 * z2
    yield (next(outer) * z1 * z1 + 3 * s2 * z2) * z1 + 6 * b * s1


@register_derivatives("softplus")
def _differentiate_softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Iterator[Tensor]:
    yield torch.nn.functional.softplus(x, beta, threshold)
    scaled = (x * beta).masked_fill(x * beta > threshold, math.inf)  # softplus(x) = x there
    for order, term in enumerate(_differentiate_sigmoid(scaled)):
        yield term * beta**order


@register_derivatives("log_sigmoid")
def _differentiate_log_sigmoid(x: Tensor) -> Iterator[Tensor]:
    yield torch.nn.functional.logsigmoid(x)
    for order, term in enumerate(_differentiate_sigmoid(-x)):
        yield -term if order % 2 else term


def _differentiate_exponential_unit(
    x: Tensor, alpha: float, scale: float, rate: float
) -> Iterator[Tensor]:
    """Differentiate scale·x for x > 0, and scale·alpha·(exp(rate·x) − 1) otherwise."""
    is_positive, exponent = x > 0, rate * x.clamp(max=0)
    yield scale * torch.where(is_positive, x, alpha * exponent.expm1())
    tail = (scale * alpha * rate * exponent.exp()).masked_fill(is_positive, 0)
    yield tail.masked_fill(is_positive, scale)
    yield rate * tail
    yield rate * rate * tail


@register_derivatives("elu")
def _differentiate_elu(x: Tensor, alpha: float = 1) -> Iterator[Tensor]:
    return _differentiate_exponential_unit(x, alpha, 1, 1)


@register_derivatives("celu")
def _differentiate_celu(x: Tensor, alpha: float = 1) -> Iterator[Tensor]:
    return _differentiate_exponential_unit(x, alpha, 1, 1 / alpha)


@register_derivatives("selu")
def _differentiate_selu(x: Tensor) -> Iterator[Tensor]:
    return _differentiate_exponential_unit(x, 1.6732632423543772, 1.0507009873554805, 1)


@register_rule("relu")
def _propagate_relu(op: Op, x: Jet) -> Jet:
    value = x.value.relu()
    gate = value.detach()
    return propagate_linearly(lambda c: _aten.threshold_backward(c, gate, 0), x, value)


def _propagate_slope(value: Tensor, slope: Tensor, x: Jet) -> Jet:
    return propagate_linearly(slope.mul, x, value)


@register_rule("leaky_relu")
def _propagate_leaky_relu(op: Op, x: Jet, negative_slope: float = 0.01) -> Jet:
    slope = torch.ones_like(x.value).masked_fill(x.value <= 0, negative_slope)
    return _propagate_slope(x.value * slope, slope, x)


@register_rule("hardtanh")
def _propagate_hardtanh(op: Op, x: Jet, min_val: float = -1, max_val: float = 1) -> Jet:
    is_in_range = (x.value > min_val) & (x.value < max_val)
    return _propagate_slope(op(x.value, min_val, max_val), is_in_range, x)


@register_rule("abs absolute")
def _propagate_abs(op: Op, x: Jet) -> Jet:
    return _propagate_slope(x.value.abs(), x.value.detach().sign(), x)


@register_composite("relu6")
def _decompose_relu6(x: Tensor) -> Tensor:
    return torch.nn.functional.hardtanh(x, 0, 6)


@register_composite("hardsigmoid")
def _decompose_hardsigmoid(x: Tensor) -> Tensor:
    return _decompose_relu6(x + 3) / 6


@register_composite("hardswish")
def _decompose_hardswish(x: Tensor) -> Tensor:
    return x * _decompose_hardsigmoid(x)


@register_composite("mish")
def _decompose_mish(x: Tensor) -> Tensor:
    return x * torch.nn.functional.softplus(x).tanh()


@register_composite("prelu")
def _decompose_prelu(x: Tensor, weight: Tensor) -> Tensor:
    channel_shape: Any = (-1, *[1] * (x.ndim - 2)) if x.ndim else ()
    return torch.where(x > 0, x, x * weight.reshape(channel_shape))


@register_composite("glu")
def _decompose_glu(x: Tensor, dim: int = -1) -> Tensor:
    content, gate = x.chunk(2, dim)
    return content * gate.sigmoid()
