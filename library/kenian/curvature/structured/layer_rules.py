"""The `Recorder` rules for linear, convolution, normalization and embedding layers.

Each rule names its arguments as the torch function does, so that keywords bind.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.linearized.convolution import Geometry, Sizes
from kenian.curvature.linearized.layers import Dense
from kenian.curvature.linearized.normalization import (
    apply_group_norm,
    apply_layer_norm,
    apply_rms_norm,
)
from kenian.curvature.structured.jacobians import (
    ChannelJacobian,
    ConvolutionJacobian,
    Jacobian,
    MatrixJacobian,
)
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.recorder import Recorder, Rule
from kenian.curvature.structured.selection import Selection
from kenian.taylor.matrices import MIN_ONEDNN_MULTIPLICATIONS
from kenian.torch_internals import grouped_matmul

type Function = Callable[..., Tensor]


def _record_affine(
    recorder: Recorder,
    apply: Callable[[Any, Any], Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    weight_jacobian: Callable[[Selection, LayerOutput], Jacobian],
    channels_first: bool = False,
) -> Tensor:
    """Run an affine layer, and record the Jacobians of its `weight` and `bias`."""
    weight, weight_selection = recorder.detach_parameter(weight)
    bias, bias_selection = recorder.detach_parameter(bias)
    output = apply(weight, bias)
    if weight_selection is None and bias_selection is None:
        return output
    output, layer_output = recorder.mark_output(output)
    if weight_selection is not None:
        recorder.jacobians.append(weight_jacobian(weight_selection, layer_output))
    if bias_selection is not None and bias is not None:
        inner = output.shape[2:].numel() if channels_first else 1
        recorder.jacobians.append(
            ChannelJacobian(bias_selection, layer_output, bias.numel(), inner)
        )
    return output


def _transform_rows(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return rows · matrix + bias."""
    requires_grad = matrix.requires_grad or (bias is not None and bias.requires_grad)
    if requires_grad or rows.numel() * matrix.shape[1] < MIN_ONEDNN_MULTIPLICATIONS:
        return functional.linear(rows, matrix.T, bias)
    flat = Dense().apply_layer(rows.reshape(-1, len(matrix)), matrix.T, bias)
    return flat.view(*rows.shape[:-1], -1)


def _has_standard_shapes(matrix: Tensor, bias: Tensor | None, output_dim: int) -> bool:
    return matrix.ndim == 2 and (bias is None or bias.shape == (matrix.shape[output_dim],))


def _record_linear(
    recorder: Recorder, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if not _has_standard_shapes(weight, bias, 0):
        return func(input, weight, bias)
    jacobian = partial(MatrixJacobian, inputs=input, transposed=False)
    return _record_affine(
        recorder, lambda w, b: _transform_rows(input, w.T, b), weight, bias, jacobian
    )


def _record_addmm(
    recorder: Recorder, func: Function, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any
) -> Tensor:
    if scales or not _has_standard_shapes(mat2, input, 1):
        return func(input, mat1, mat2, **scales)
    jacobian = partial(MatrixJacobian, inputs=mat1, transposed=True)
    return _record_affine(recorder, partial(_transform_rows, mat1), mat2, input, jacobian)


def _record_matmul(recorder: Recorder, func: Function, input: Tensor, other: Tensor) -> Tensor:
    weight, selection = recorder.detach_parameter(other)
    if selection is None:
        input_selection = recorder.get_selection(input)
        if input_selection and input_selection.is_full and input.ndim == 2 <= other.ndim:
            return _record_linear(recorder, functional.linear, other.mT, input).mT.contiguous()
        return func(input, other)
    if other.ndim > 2:
        is_stacked = input.ndim == selection.parameter.ndim == other.ndim == 3
        if is_stacked and len(input) == len(other) and other.numel() == selection.parameter.numel():
            return torch.stack(_multiply_experts(recorder, input.unbind(), other))
        return func(input, other)
    if other.ndim == 1:
        column = recorder.set_origin(
            weight[:, None], selection.compose(lambda index: index[:, None])
        )
        return _record_matmul(recorder, torch.matmul, input, column).squeeze(-1)
    if not selection.is_full and weight.T.is_set_to(selection.parameter):
        # An output layer written as `x @ embedding.T` needs no index into the table.
        return _record_linear(recorder, functional.linear, input, selection.parameter)
    jacobian = partial(MatrixJacobian, inputs=input, transposed=True)
    return _record_affine(recorder, partial(_transform_rows, input), other, None, jacobian)


def _multiply_experts(
    recorder: Recorder, inputs: Sequence[Tensor], weights: Tensor
) -> list[Tensor]:
    """Multiply each expert's rows by its matrix in a stack."""
    with recorder:
        return [rows @ weights[expert] for expert, rows in enumerate(inputs)]


def _record_grouped_matmul(
    recorder: Recorder,
    func: Function,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return func(input, mat2, offs, bias, out_dtype)
    *routed, unrouted = input.tensor_split(offs.tolist())
    padding = input.new_zeros(len(unrouted), mat2.shape[2])
    return torch.cat([*_multiply_experts(recorder, routed, mat2), padding])


def _record_convolution(
    recorder: Recorder,
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    apply = partial(func, input, stride=stride, padding=padding, dilation=dilation, groups=groups)
    geometry = Geometry.from_arguments(weight, stride, padding, dilation, groups)
    return _record_any_convolution(recorder, apply, input, weight, bias, geometry, transposed=False)


def _record_transposed_convolution(
    recorder: Recorder,
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    def apply_layer(weight: Tensor, bias: Tensor | None) -> Tensor:
        return func(input, weight, bias, stride, padding, output_padding, groups, dilation)

    geometry = Geometry.from_arguments(weight, stride, padding, dilation, groups)
    return _record_any_convolution(
        recorder, apply_layer, input, weight, bias, geometry, transposed=True
    )


def _record_any_convolution(
    recorder: Recorder,
    apply: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    transposed: bool,
) -> Tensor:
    if input.ndim != weight.ndim:
        return apply(weight, bias)
    jacobian = partial(ConvolutionJacobian, inputs=input, transposed=transposed, geometry=geometry)
    return _record_affine(recorder, apply, weight, bias, jacobian, channels_first=True)


def scale_and_shift(
    recorder: Recorder,
    normalized: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    channels_first: bool = False,
) -> Tensor:
    """Apply a normalization layer's weight and bias, and record their Jacobians."""
    broadcast_index = (..., *[None] * (normalized.ndim - 2 if channels_first else 0))

    def apply_layer(scale: Tensor | None, shift: Tensor | None) -> Tensor:
        scaled = normalized if scale is None else normalized * scale[broadcast_index]
        return scaled if shift is None else scaled + shift[broadcast_index]

    if callable(recorder.get_origin(weight)) or callable(recorder.get_origin(bias)):
        with recorder:  # such as 1 + weight
            return apply_layer(weight, bias)
    inner = normalized.shape[2:].numel() if channels_first else 1
    channels = 0 if weight is None else weight.numel()
    jacobian = partial(ChannelJacobian, channels=channels, inner=inner, inputs=normalized)
    return _record_affine(recorder, apply_layer, weight, bias, jacobian, channels_first)


def _record_normalization(
    apply_norm: Function, recorder: Recorder, _: Function, *args: Any, **kwargs: Any
) -> Tensor:
    return apply_norm(partial(scale_and_shift, recorder), *args, **kwargs)


def _record_channel_norm(
    recorder: Recorder,
    func: Function,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    normalized = func(input, running_mean, running_var, None, None, *args, **kwargs)
    return scale_and_shift(recorder, normalized, weight, bias, channels_first=True)


def _record_prelu(recorder: Recorder, func: Function, input: Tensor, weight: Tensor) -> Tensor:
    positive = input.relu()
    return positive + scale_and_shift(recorder, input - positive, weight, None, input.ndim > 1)


def _record_embedding(
    recorder: Recorder,
    func: Function,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    table, selection = recorder.detach_parameter(weight)
    if selection is None:
        return func(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    output = recorder.mark_elements(func(input, table), selection.select_rows(input))
    if padding_idx is None:
        return output
    is_pad = input == padding_idx % len(table)  # such rows get no gradient
    return torch.where(is_pad[..., None], output.detach(), output) if is_pad.any() else output


LAYER_RULES: dict[Any, Rule] = {
    functional.linear: _record_linear,
    **dict.fromkeys([torch.addmm, Tensor.addmm], _record_addmm),
    **dict.fromkeys(
        [torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _record_matmul
    ),
    **dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _record_convolution),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _record_matmul),
    grouped_matmul: _record_grouped_matmul,
    **dict.fromkeys(
        [functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d],
        _record_transposed_convolution,
    ),
    functional.prelu: _record_prelu,
    functional.layer_norm: partial(_record_normalization, apply_layer_norm),
    functional.rms_norm: partial(_record_normalization, apply_rms_norm),
    functional.group_norm: partial(_record_normalization, apply_group_norm),
    **dict.fromkeys([functional.batch_norm, functional.instance_norm], _record_channel_norm),
    functional.embedding: _record_embedding,
}
