"""Per-sample curvature matrices, whose products all come from one backward pass."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.structured.coordinates import Coordinates
from kenian.curvature.structured.layer_outputs import backpropagate_to_layers


@dataclass(frozen=True)
class SampleMatrices:
    """The derivative of `gradients`, which hold one (samples, size) tensor per block.

    Each sample is repeated `copies` times consecutively, so one pass gives `copies` products.
    """

    coordinates: Coordinates
    gradients: list[Tensor]
    copies: int = 1

    @cached_property
    def sizes(self) -> list[int]:
        return [gradient.shape[1] for gradient in self.gradients]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of matrices, and their size."""
        return len(self.gradients[0]) // self.copies, sum(self.sizes)

    def select_block(self, parameter_mask: Tensor) -> "SampleMatrices":
        """Return the diagonal block of `parameter_mask`, whose products skip other layers."""
        blocks, is_selected = self.coordinates.blocks, parameter_mask.tolist()
        selected = [i for i, block in enumerate(blocks) if is_selected[block.parameter_index]]
        coordinates = Coordinates([blocks[index] for index in selected], len(parameter_mask))
        return SampleMatrices(
            coordinates, [self.gradients[index] for index in selected], self.copies
        )

    @torch.no_grad()
    def multiply(self, vectors: Tensor) -> Tensor:
        """Return the products with vectors of shape (samples, vectors, coordinates)."""
        samples, count, size = vectors.shape
        if padding := -count % self.copies:
            vectors = functional.pad(vectors, (0, 0, 0, padding))
        images = torch.empty_like(vectors)
        layer_outputs = self.coordinates.layer_outputs
        for vector_block, image in zip(
            vectors.split(self.copies, 1), images.split(self.copies, 1), strict=True
        ):
            cotangents = backpropagate_to_layers(
                self.gradients, vector_block.reshape(-1, size).split(self.sizes, 1), layer_outputs
            )
            blocks = self.coordinates.gather(cotangents)
            for target, block in zip(image.split(self.sizes, 2), blocks, strict=True):
                target.copy_(block.reshape(samples, self.copies, -1))
        return images[:, :count]

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """Return inner products within each parameter, as (samples, vectors, parameters)."""
        blocks = (left * right).split(self.sizes, -1)
        return self.coordinates.sum_by_parameter(block.sum(-1) for block in blocks)
