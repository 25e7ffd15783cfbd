"""Layer outputs, at which gradients are read, and the layout of the samples in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from kenian.curvature.derivatives import compute_vjp


@dataclass(frozen=True)
class Strided:
    """A layout in which the tensor reshapes to (`outer`, `samples`, -1)."""

    samples: int = 1
    outer: int = 1

    def arrange_by_sample(self, values: Tensor) -> Tensor:
        if self.outer == 1:
            return values
        return values.reshape(self.outer, self.samples, -1).transpose(0, 1)


class Routed:
    """A layout in which row i belongs to sample `sample_indices[i]`, as in an expert layer."""

    def __init__(self, samples: int, sample_indices: Tensor) -> None:
        self.samples, self._row_count = samples, len(sample_indices)
        counts = sample_indices.bincount(minlength=samples)
        slots = torch.arange(int(counts.max()), device=sample_indices.device)
        is_filled = slots < counts[:, None]
        row_indices = ((counts.cumsum(0) - counts)[:, None] + slots) * is_filled
        self._row_index = sample_indices.argsort(stable=True)[row_indices.flatten()]
        self._is_filled = is_filled.view(-1, 1)

    def arrange_by_sample(self, values: Tensor) -> Tensor:
        """Return each sample's rows, padded with zeros to the longest."""
        rows = values.reshape(self._row_count, -1)
        return rows.index_select(0, self._row_index) * self._is_filled


@dataclass(eq=False)
class LayerOutput:
    edge: GradientEdge
    shape: torch.Size
    layout: Strided | Routed = Strided()

    @property
    def samples(self) -> int:
        return self.layout.samples

    def arrange_by_sample(self, values: Tensor, *trailing: int) -> Tensor:
        """Arrange the layer's output or input as (samples, -1, *trailing)."""
        return self.layout.arrange_by_sample(values).reshape(self.samples, -1, *trailing)


def backpropagate_to_layers(
    roots: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    layer_outputs: Sequence[LayerOutput],
    create_graph: bool = False,
) -> dict[LayerOutput, Tensor]:
    """Return the gradient of Σ <cotangent, root> at each layer output."""
    gradients = compute_vjp(
        roots, [layer_output.edge for layer_output in layer_outputs], cotangents, create_graph
    )
    return {
        layer_output: roots[0].new_zeros(layer_output.shape) if value is None else value
        for layer_output, value in zip(layer_outputs, gradients, strict=True)
    }
