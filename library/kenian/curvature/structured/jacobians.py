"""The Jacobian of a layer's output in a parameter, for each kind of layer, one sample at a time.

Each use of a parameter in an operation that is linear in it has one `Jacobian`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.linearized.convolution import Geometry
from kenian.curvature.structured.compression import Compression
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.selection import Selection

type Gather = Callable[[Tensor], Tensor]
"""The transposed Jacobian: from a cotangent at a layer output to (samples, coordinates)."""

type Scatter = Callable[[Tensor, Tensor, Tensor], object]
"""`scatter(total, left, right)` maps `left` and `right` from (samples, coordinates) to parameter
elements, and adds their elementwise product, summed over the samples, to the flat `total`."""


@dataclass(eq=False)
class Jacobian(ABC):
    selection: Selection
    layer_output: LayerOutput

    @abstractmethod
    def gather(self) -> Gather:
        """Return the map to the parameter's elements, where tied layers' gradients are summed."""

    @abstractmethod
    def build_coordinate_maps(self) -> tuple[Gather, Scatter]:
        """Return the maps for an orthonormal basis of an untied parameter's gradients."""

    @abstractmethod
    def get_unit_size(self) -> int:
        """Return how many consecutive output elements must belong to one sample."""


@dataclass(eq=False)
class ProductJacobian(Jacobian):
    """A weight whose gradient is BᵀA, or AᵀB if `transposed`, with one row of A and B per token."""

    inputs: Tensor
    transposed: bool

    @abstractmethod
    def get_input_rows(self, inputs: Tensor) -> Tensor:
        """Return A, as (samples, ..., tokens, features)."""

    @abstractmethod
    def get_output_rows(self, cotangent: Tensor) -> Tensor:
        """Return B, as (samples, ..., tokens, outputs)."""

    def gather(self) -> Gather:
        inputs = self.get_input_rows(scale_input_gradient(self.inputs))

        def gather_gradient(cotangent: Tensor) -> Tensor:
            rows = self.get_output_rows(cotangent)
            gradient = inputs.mT @ rows if self.transposed else rows.mT @ inputs
            return self.selection.scatter_to_parameter(gradient.flatten(1))

        return gather_gradient

    def build_coordinate_maps(self) -> tuple[Gather, Scatter]:
        compression = Compression(self.get_input_rows(self.inputs.detach()))

        def scatter_products(total: Tensor, left: Tensor, right: Tensor) -> None:
            products = compression.multiply_elements(left, right)
            self.selection.add(total, products if self.transposed else products.mT)

        def gather_gradient(cotangent: Tensor) -> Tensor:
            return (compression.factor @ self.get_output_rows(cotangent)).flatten(1)

        return gather_gradient, scatter_products


@dataclass(eq=False)
class MatrixJacobian(ProductJacobian):
    """output = inputs · weightᵀ, or inputs · weight if `transposed`."""

    def get_unit_size(self) -> int:
        return self.layer_output.shape[-1]

    def get_input_rows(self, inputs: Tensor) -> Tensor:
        return self.layer_output.arrange_by_sample(inputs, inputs.shape[-1])

    def get_output_rows(self, cotangent: Tensor) -> Tensor:
        return self.layer_output.arrange_by_sample(cotangent, self.get_unit_size())


@dataclass(eq=False)
class ConvolutionJacobian(ProductJacobian):
    """A matrix product in each group of channels, with the patches of the input as its tokens.

    If `transposed`, each input position is paired with a patch of the output.
    """

    geometry: Geometry

    def get_unit_size(self) -> int:
        return self.layer_output.shape[1:].numel()

    def get_input_rows(self, inputs: Tensor) -> Tensor:
        return self._arrange_by_group(inputs if self.transposed else self._extract_patches(inputs))

    def get_output_rows(self, cotangent: Tensor) -> Tensor:
        return self._arrange_by_group(
            self._extract_patches(cotangent) if self.transposed else cotangent
        )

    @property
    def _positions(self) -> torch.Size:
        return (self.inputs.shape if self.transposed else self.layer_output.shape)[2:]

    def _extract_patches(self, images: Tensor) -> Tensor:
        """Return the input's patches, as (images, channels, *kernel, *positions)."""
        kernel, strides, padding, dilations, _ = self.geometry
        patches = functional.pad(images, [side for pair in padding[::-1] for side in pair])
        windows = zip(kernel, strides, dilations, self._positions, strict=True)
        for axis, (size, stride, dilation, position_count) in enumerate(windows, start=2):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            patches = patches.narrow(axis, 0, position_count)  # output padding can add windows
        ndim = len(kernel)
        return patches.permute(0, 1, *range(2 + ndim, 2 + 2 * ndim), *range(2, 2 + ndim))

    def _arrange_by_group(self, values: Tensor) -> Tensor:
        """Reshape to (samples, groups, positions, features); a sample may hold several images."""
        values = values.reshape(len(values), self.geometry.groups, -1, self._positions.numel())
        return (
            self.layer_output.arrange_by_sample(values, *values.shape[1:])
            .permute(0, 2, 3, 1, 4)
            .flatten(3)
            .mT
        )


@dataclass(eq=False)
class ChannelJacobian(Jacobian):
    """A bias or, with `inputs`, a scale, that is constant over `inner` consecutive elements."""

    channels: int
    inner: int
    inputs: Tensor | None = None

    def get_unit_size(self) -> int:
        return self.channels * self.inner

    def gather(self) -> Gather:
        inputs = None if self.inputs is None else scale_input_gradient(self.inputs)
        return lambda cotangent: self.selection.scatter_to_parameter(
            self._sum_by_sample(cotangent, inputs)
        )

    def build_coordinate_maps(self) -> tuple[Gather, Scatter]:
        inputs = None if self.inputs is None else self.inputs.detach()
        return (
            lambda cotangent: self._sum_by_sample(cotangent, inputs),
            lambda total, left, right: self.selection.add(total, (left * right).sum(0)),
        )

    def _sum_by_sample(self, cotangent: Tensor, inputs: Tensor | None) -> Tensor:
        weighted = cotangent if inputs is None else cotangent * inputs
        if self.inner == 1:
            return self.layer_output.arrange_by_sample(weighted, self.channels).sum(1)
        return self.layer_output.arrange_by_sample(weighted, self.channels, self.inner).sum((1, 3))


@dataclass(eq=False)
class ElementJacobian(Jacobian):
    """The output consists of parameter elements, as for an embedding, class token or scale."""

    def get_unit_size(self) -> int:
        return 1 if self.selection.ids is None else self.layer_output.shape[-1]

    def gather(self) -> Gather:
        return self._build_gather(self._get_index(), self.selection.parameter.numel())

    def build_coordinate_maps(self) -> tuple[Gather, Scatter]:
        index = self._get_index()
        if self.selection.parameter.numel() <= index.shape[1]:
            return self._build_gather(index, self.selection.parameter.numel()), scatter_elements
        slots, elements = rank_distinct_values(index)
        return (
            self._build_gather(slots, elements.shape[1]),
            lambda total, left, right: total.index_add_(
                0, elements.flatten(), (left * right).flatten()
            ),
        )

    def _get_index(self) -> Tensor:
        return self.layer_output.arrange_by_sample(
            self.selection.index.expand(self.layer_output.shape)
        )

    def _build_gather(self, index: Tensor, size: int) -> Gather:
        layer_output, length = self.layer_output, index.shape[1]
        if length % size == 0 and (index == torch.arange(length, device=index.device) % size).all():
            return (
                layer_output.arrange_by_sample
                if length == size
                else lambda c: layer_output.arrange_by_sample(c, size).sum(1)
            )
        return lambda c: c.new_zeros(layer_output.samples, size).scatter_add_(
            1, index, layer_output.arrange_by_sample(c)
        )


def scatter_elements(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Implement `Scatter` for coordinates that are the parameter's elements."""
    total += (left * right).sum(0)


def scale_input_gradient(inputs: Tensor) -> Tensor:
    """Return `inputs` with its gradient doubled, for the `gather` of a layer with a tied weight.

    The inputs can depend on that weight, which adds C + Cᵀ to its Hessian. Differentiating
    `gather` in the inputs gives C; twice that has the same diagonal.
    """
    return 2 * inputs - inputs.detach() if inputs.requires_grad else inputs


def rank_distinct_values(index: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's rank among its row's distinct values, and those values, zero-padded."""
    sorted_index, order = index.sort(1)
    ranks = functional.pad(sorted_index[:, 1:] != sorted_index[:, :-1], (1, 0)).cumsum(1)
    values = index.new_zeros(len(index), int(ranks.max()) + 1).scatter_(1, ranks, sorted_index)
    return torch.empty_like(index).scatter_(1, order, ranks), values
