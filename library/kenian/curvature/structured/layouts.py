"""Find the sample layout of each layer output, which also tests that the samples are independent.

If they are, scaling one sample's cotangent scales only that sample's part of each layer's gradient.
If no layout passes this test, the layer is shared by the samples or mixes them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import Node

from kenian.curvature.structured.jacobians import Jacobian
from kenian.curvature.structured.layer_outputs import LayerOutput, Routed, Strided

_REORDERING = re.compile("Index|Gather|Scatter|Select|Sort|Take|Topk")


def may_route(nodes: set[Node]) -> bool:
    """Return whether the graph may order its rows by their values, as a router does."""
    names = {node.name() for node in nodes}
    return any(_REORDERING.search(name) and not name.startswith("Select") for name in names)


def find_layouts(
    layers: Mapping[LayerOutput, Sequence[Jacobian]],
    backpropagate: Callable[[Tensor], Mapping[LayerOutput, Tensor]],
    probe: Tensor,
    scales: Tensor,
) -> dict[LayerOutput, Strided | Routed | None]:
    """Return the layout of each layer output, or None if no layout is consistent.

    `backpropagate` maps a cotangent shaped like `probe`, one row per sample, to the layer outputs.
    """
    samples = len(probe)
    unscaled, scaled = backpropagate(probe), backpropagate(probe * scales[:, None])
    ramped = cache(
        lambda: backpropagate(probe * (1 + torch.arange(samples).to(probe)[:, None] / samples))
    )

    def find_layout(layer_output: LayerOutput, unit_size: int) -> Strided | Routed | None:
        gradient, scaled_gradient = unscaled[layer_output], scaled[layer_output]
        tolerance = 100 * torch.finfo(gradient.dtype).eps * scaled_gradient.norm()

        def is_consistent(factors: Tensor, *shape: int) -> bool:
            error = scaled_gradient.reshape(shape).addcmul(
                gradient.reshape(shape), factors, value=-1
            )
            return not error.norm() > tolerance

        for outer in _iterate_outer_sizes(layer_output.shape, samples):
            is_divisible = layer_output.shape.numel() % (outer * samples * unit_size) == 0
            if is_divisible and is_consistent(scales[:, None], outer, samples, -1):
                return Strided(samples, outer)
        width = layer_output.shape[1:].numel() if unit_size == 1 else unit_size
        indices = _find_sample_indices(
            gradient.reshape(-1, width), ramped()[layer_output].reshape(-1, width), samples
        )
        return Routed(samples, indices) if is_consistent(scales[indices, None], -1, width) else None

    return {
        layer_output: find_layout(
            layer_output, math.lcm(*(jacobian.get_unit_size() for jacobian in jacobians))
        )
        for layer_output, jacobians in layers.items()
    }


def _iterate_outer_sizes(shape: torch.Size, samples: int) -> Iterator[int]:
    """Yield the candidate sizes of the dimensions before the samples'.

    The sample index is the outermost or the innermost factor of a (possibly merged) dimension.
    """
    for axis, size in enumerate(shape):
        if size % samples == 0:
            outer_size = shape[:axis].numel()
            yield outer_size
            if size > samples:
                yield outer_size * size // samples


def _find_sample_indices(unscaled: Tensor, ramped: Tensor, samples: int) -> Tensor:
    """Return each row's sample n, from the factor 1 + n / samples by which its gradient grew."""
    max_index = unscaled.abs().argmax(1, keepdim=True)
    factors = (ramped.gather(1, max_index) / unscaled.gather(1, max_index)).flatten()
    sample_indices = ((factors - 1) * samples).round().clamp(0, samples - 1)
    # A row with a zero gradient can be assigned to any sample.
    default_indices = torch.arange(len(unscaled), device=unscaled.device) % samples
    return torch.where(sample_indices.isnan(), default_indices, sample_indices.nan_to_num().long())
