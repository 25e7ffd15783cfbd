"""Layer, group, batch, instance and RMS normalization: one kernel over different dimensions.

PyTorch's own third derivatives are wrong here, because its double backward treats the saved mean
and standard deviation as constants.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.fusion import Orders, run_fused
from kenian.taylor.jet import (
    ZERO,
    Jet,
    Operand,
    Series,
    add_into,
    add_series,
    apply_linear_map,
    as_jet,
    compose_series,
    lift_to_jet,
    map_series,
    multiply_series,
    select_orders,
)
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.taylor.rules.arithmetic import add_jets, multiply_jets
from kenian.taylor.rules.pointwise import raise_to_power


@dataclass
class _Normalize:
    """weight·n + bias, where n is x scaled to unit mean square over `dims`."""

    dims: tuple[int, ...]
    eps: float
    is_centered: bool
    shape: torch.Size  # of the weight and the bias

    def _compute_mean(self, series: Series) -> Series:
        return map_series(lambda c: c.mean(self.dims, keepdim=True), series)

    def forward(self, *operands: Series) -> tuple[Series, Sequence[Series]]:
        x, weight, bias = operands
        if self.is_centered:
            x = add_series(x, self._compute_mean(x), -1)
        variance = as_jet(self._compute_mean(multiply_series(x, x)))
        inverse = 1 / (variance.value + self.eps)
        root = inverse.sqrt()
        scale = compose_series(
            root, -0.5 * root * inverse, 0.75 * root * inverse * inverse, variance
        )
        normalized = multiply_series(x, scale)
        return add_into(multiply_series(normalized, weight), bias), (normalized, scale, weight)

    def backward(
        self, saved: Sequence[Series], gradient: Series, required_orders: Sequence[Orders]
    ) -> Sequence[Series]:
        normalized, scale, weight = saved
        grad_weight = map_series(
            lambda c: c.sum_to_size(self.shape),
            multiply_series(gradient, normalized, required_orders[1]),
        )
        grad_bias = map_series(
            lambda c: c.sum_to_size(self.shape), select_orders(required_orders[2], gradient)
        )
        grad_normalized = multiply_series(gradient, weight)
        projection = map_series(
            torch.neg, self._compute_mean(multiply_series(grad_normalized, normalized))
        )
        if self.is_centered:
            grad_normalized = add_series(grad_normalized, self._compute_mean(grad_normalized), -1)
        grad_x = multiply_series(normalized, projection, total=grad_normalized)
        return multiply_series(grad_x, scale, required_orders[0]), grad_weight, grad_bias


def _normalize_jet(
    x: Operand,
    view_shape: Sequence[int],
    dims: tuple[int, ...],
    affine: tuple[Operand | None, Operand | None, Sequence[int]],
    eps: float,
    is_centered: bool = True,
) -> Jet:
    """Normalize `x` as `view_shape`. `affine` is the weight, the bias and their shape."""
    weight, bias, shape = affine
    value = lift_to_jet(x).value
    gain = lift_to_jet(value.new_ones(shape) if weight is None else weight)
    result = run_fused(
        _Normalize(dims, eps, is_centered, torch.Size(shape)),
        apply_linear_map(lambda c: c.reshape(view_shape), x),
        apply_linear_map(lambda c: c.reshape(shape), gain),
        ZERO if bias is None else apply_linear_map(lambda c: c.reshape(shape), bias),
    )
    return apply_linear_map(lambda c: c.reshape(value.shape), result)


def _normalize_last_dimensions(
    x: Operand, shape: Any, weight: Any, bias: Any, eps: float, is_centered: bool
) -> Jet:
    size = lift_to_jet(x).value.shape
    if size[len(size) - len(shape) :] != tuple(shape):
        raise ValueError(f"cannot normalize a tensor of shape {tuple(size)} over {tuple(shape)}")
    width = torch.Size(shape).numel()
    view_shape = (size.numel() // width, width)
    return _normalize_jet(x, view_shape, (1,), (weight, bias, (width,)), eps, is_centered)


@register_rule("layer_norm")
def _propagate_layer_norm(
    op: Op,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Jet:
    return _normalize_last_dimensions(x, normalized_shape, weight, bias, eps, is_centered=True)


@register_rule("rms_norm")
def _propagate_rms_norm(
    op: Op, x: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Jet:
    eps = torch.finfo(lift_to_jet(x).value.dtype).eps if eps is None else eps
    return _normalize_last_dimensions(x, normalized_shape, weight, None, eps, is_centered=False)


@register_rule("group_norm")
def _propagate_group_norm(
    op: Op,
    x: Operand,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Jet:
    size = lift_to_jet(x).value.shape
    channels = (num_groups, size[1] // num_groups)
    view_shape = (size[0], *channels, size[2:].numel())
    return _normalize_jet(x, view_shape, (2, 3), (weight, bias, (*channels, 1)), eps)


def _create_channel_rule(dims: tuple[int, ...]) -> Op:
    def run_rule(
        op: Op,
        x: Operand,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        uses_batch_statistics: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Jet:
        """Read running statistics, and leave them unchanged."""
        size = lift_to_jet(x).value.shape
        if uses_batch_statistics:
            view_shape = (*size[:2], size[2:].numel())
            return _normalize_jet(x, view_shape, dims, (weight, bias, (size[1], 1)), eps)
        gain = raise_to_power(
            add_jets(running_var, lift_to_jet(running_var).value.new_full((), eps)), -0.5
        )
        gain = gain if weight is None else multiply_jets(gain, weight)
        shift = apply_linear_map(torch.neg, multiply_jets(running_mean, gain))
        shift = shift if bias is None else add_jets(shift, bias)
        gain, shift = (
            apply_linear_map(lambda c: c.reshape(-1, *[1] * len(size[2:])), series)
            for series in (gain, shift)
        )
        return add_jets(multiply_jets(x, gain), shift)

    return run_rule


register_rule("batch_norm")(_create_channel_rule((0, 2)))
register_rule("instance_norm")(_create_channel_rule((2,)))


@register_composite("_weight_norm")
def _decompose_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    other_dims = [axis for axis in range(v.ndim) if axis != dim]
    square = v.square().sum(other_dims, keepdim=True) if other_dims else v.square()
    return v * (g * square.rsqrt())
