"""Convolutions, linearized."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kenian.curvature.linearized.layers import Bilinear, add_term, apply_linear

type Sizes = int | Sequence[int]

_MAX_DENSE_POSITIONS = 4  # the dense matrix is up to this many times as large as the weight


def apply_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """Compute a batched convolution with symmetric padding, or return `NotImplemented`."""
    geometry = Geometry.from_arguments(weight, stride, padding, dilation, groups)
    if input.ndim != weight.ndim or any(before != after for before, after in geometry.padding):
        return NotImplemented
    convolution = Convolution(geometry)
    position_count = input.shape[2:].numel()
    if groups == 1 and position_count <= min(_MAX_DENSE_POSITIONS, weight.shape[2:].numel() - 1):
        return _convolve_as_dense_layer(convolution, input, weight, bias)
    return convolution.apply_layer(input, weight, bias).contiguous()  # the model may `view` it


def _convolve_as_dense_layer(
    convolution: "Convolution", input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Convolve a feature map that is smaller than the kernel, without multiplying its padding.

    On 32-pixel images, ResNet's last two stages need 4/9 and 1/9 of their multiplications.
    """

    def create_unit_impulses(shape: torch.Size) -> Tensor:
        identity = torch.eye(shape.numel(), dtype=weight.dtype, device=weight.device)
        return identity.view(-1, 1, *shape)

    # 1 where a kernel element connects an input position to an output position.
    connections = convolution.apply(
        create_unit_impulses(input.shape[2:]), create_unit_impulses(weight.shape[2:]), None, None
    )
    matrix = torch.einsum("oik,qkp->opiq", weight.flatten(2), connections.flatten(2))
    biases = None if bias is None else bias.repeat_interleave(matrix.shape[1])
    output: Tensor = apply_linear(input.flatten(1), matrix.flatten(2).flatten(0, 1), biases)
    return output.view(len(input), len(weight), *connections.shape[2:])


class Geometry(NamedTuple):
    """A convolution's settings along each axis. `padding` holds (before, after) pairs."""

    kernel: Sequence[int]
    stride: list[int]
    padding: list[tuple[int, int]]
    dilation: list[int]
    groups: int

    @classmethod
    def from_arguments(
        cls, weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
    ) -> Self:
        """Build the geometry from the arguments of `conv1d`, `conv2d` or `conv3d`."""
        kernel = weight.shape[2:]

        def expand_to_axes(setting: Sizes) -> list[int]:
            values = [setting] if isinstance(setting, int) else list(setting)
            return values * (len(kernel) // len(values))

        if padding == "same":
            spans = [
                axis_dilation * (size - 1)
                for axis_dilation, size in zip(expand_to_axes(dilation), kernel, strict=True)
            ]
            padding_pairs = [(span // 2, span - span // 2) for span in spans]
        else:
            padding_pairs = [
                (side, side) for side in expand_to_axes(0 if isinstance(padding, str) else padding)
            ]
        return cls(kernel, expand_to_axes(stride), padding_pairs, expand_to_axes(dilation), groups)


class Convolution(Bilinear):
    """Avoids autograd's double backward, which swaps the batch and channel axes and is slow."""

    def __init__(self, geometry: Geometry) -> None:
        _, stride, padding_pairs, dilation, groups = geometry
        padding = [before for before, _ in padding_pairs]
        self._settings = stride, padding, dilation, False, [0] * len(stride), groups

    def convert_layout(self, values: Tensor) -> Tensor:
        return values.contiguous(memory_format=torch.channels_last) if values.ndim == 4 else values

    def apply(self, x: Tensor, weight: Tensor, total: Tensor | None, bias: Tensor | None) -> Tensor:
        bias = bias if total is None else None
        return add_term(total, torch.convolution(x, weight, bias, *self._settings))

    def compute_input_vjp(self, cotangent: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        return add_term(total, self._run_backward(cotangent, self.x, weight, 0))

    def compute_weight_vjp(self, cotangent: Tensor, x: Tensor, total: Tensor | None) -> Tensor:
        return add_term(total, self._run_backward(cotangent, x, self.weight, 1))

    def compute_bias_vjp(self, cotangent: Tensor) -> Tensor:
        return cotangent.sum([0, *range(2, cotangent.ndim)])

    def _run_backward(
        self, cotangent: Tensor, x: Tensor, weight: Tensor, gradient_index: int
    ) -> Tensor:
        mask = [index == gradient_index for index in range(3)]
        backward = torch.ops.aten.convolution_backward.default
        gradient: Tensor = backward(cotangent, x, weight, None, *self._settings, mask)[
            gradient_index
        ]
        return gradient
