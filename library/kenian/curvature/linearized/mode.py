"""Replace a model's common operations by their linearized forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kenian.curvature.linearized.activations import SMOOTH_ACTIVATIONS, LogSoftmax, apply_activation
from kenian.curvature.linearized.attention import apply_attention
from kenian.curvature.linearized.convolution import apply_convolution
from kenian.curvature.linearized.layers import Scale, apply_linear
from kenian.curvature.linearized.normalization import (
    Standardize,
    apply_group_norm,
    apply_layer_norm,
    apply_rms_norm,
)
from kenian.torch_internals import strip_override_checks

type Function = Callable[..., Any]


class Linearizing(TorchFunctionMode):
    """A rule returns `NotImplemented` for a call that it does not cover.

    The operations save tensors outside autograd, so their sizes are passed to `add_bytes`.
    """

    def __init__(self, add_bytes: Callable[[int], None] = lambda size: None) -> None:
        super().__init__()
        self._add_bytes = add_bytes

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self:
                return strip_override_checks(func)(*args, **kwargs)
        if (rule := _RULES.get(func)) is not None and torch.is_grad_enabled():
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            is_plain = all(x.layout == torch.strided and not x.is_complex() for x in tensors)
            if is_plain and any(x.requires_grad for x in tensors) and tensors[0].numel():
                result = rule(*args, **kwargs)
                if result is not NotImplemented:
                    self._add_bytes(
                        _count_saved_elements(func, tensors, result) * result.element_size()
                    )
                    return result
        return func(*args, **kwargs)


def _count_saved_elements(func: Function, inputs: list[Tensor], output: Tensor) -> int:
    """Estimate the saved elements: twice the input and output, and thrice attention's scores."""
    element_count = 2 * (inputs[func is torch.addmm].numel() + output.numel())
    if func is functional.scaled_dot_product_attention:
        element_count += 3 * output.shape[:-1].numel() * inputs[1].shape[-2]
    return element_count


def _apply_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
    return NotImplemented if options else apply_linear(mat1, mat2.T, input)


def _apply_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, channels_first: bool
) -> Tensor:
    trailing = [1] * (x.ndim - 2) * channels_first
    weight, bias = (p if p is None else p.view(*p.shape, *trailing) for p in (weight, bias))
    if weight is None:
        return x if bias is None else x + bias
    return Scale().apply_layer(x, weight, bias)


def _apply_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply batch normalization. The running statistics are copies, and are not updated."""
    if training or running_mean is None or running_var is None:
        width = input.numel() // input.shape[1]
        normalized = (
            Standardize.from_width(input.transpose(0, 1), width, eps).transpose(0, 1).contiguous()
        )
        return _apply_affine(normalized, weight, bias, True)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return _apply_affine(input, scale, (0 if bias is None else bias) - running_mean * scale, True)


def _apply_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Apply ReLU without the all-zero second derivative that autograd would add."""
    mask = (input > 0).to(input.dtype)
    return input.mul_(mask) if inplace else input * mask


def _apply_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Any:
    if input.ndim != 2 or target.is_floating_point() or options.pop("label_smoothing", 0.0):
        return NotImplemented
    return functional.nll_loss(LogSoftmax()(input), target, weight, **options)


_RULES: dict[Any, Function] = {
    functional.linear: apply_linear,
    torch.addmm: _apply_addmm,
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], apply_convolution),
    functional.layer_norm: partial(apply_layer_norm, _apply_affine),
    functional.rms_norm: partial(apply_rms_norm, _apply_affine),
    functional.group_norm: partial(apply_group_norm, _apply_affine),
    functional.batch_norm: _apply_batch_norm,
    **{
        func: partial(apply_activation, func)
        for func in (*SMOOTH_ACTIVATIONS, torch.tanh, torch.sigmoid)
    },
    **dict.fromkeys([functional.relu, torch.relu, Tensor.relu], _apply_relu),
    functional.scaled_dot_product_attention: apply_attention,
    functional.cross_entropy: _apply_cross_entropy,
}
