"""Per-sample coordinates: parameter space restricted to the span of the sample's gradients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kenian.curvature.structured.jacobians import (
    ElementJacobian,
    Gather,
    Jacobian,
    Scatter,
    scatter_elements,
)
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.tied_head import BlockMaps, split_by_rows


class Block(NamedTuple):
    """Orthonormal coordinates in one parameter, with their `Gather` and `Scatter` maps."""

    parameter_index: int
    gathers: list[tuple[LayerOutput, Gather]]
    scatter: Scatter


@dataclass(frozen=True)
class Coordinates:
    blocks: list[Block]
    parameter_count: int

    @classmethod
    def from_jacobians(cls, jacobians: Iterable[Jacobian], names: Sequence[str]) -> "Coordinates":
        by_name: dict[str, list[Jacobian]] = defaultdict(list)
        for jacobian in jacobians:
            by_name[jacobian.selection.name].append(jacobian)
        blocks = [
            Block(parameter_index, *block_maps)
            for parameter_index, name in enumerate(names)
            if name in by_name
            for block_maps in _build_block_maps(by_name[name])
        ]
        return cls(blocks, len(names))

    @property
    def layer_outputs(self) -> list[LayerOutput]:
        return list(dict.fromkeys(output for block in self.blocks for output, _ in block.gathers))

    def gather(self, cotangents: Mapping[LayerOutput, Tensor]) -> Iterator[Tensor]:
        """Yield each sample's gradient, as one (samples, size) tensor per block."""
        for block in self.blocks:
            first, *others = (
                gather(cotangents[layer_output]) for layer_output, gather in block.gathers
            )
            yield sum(others, first)

    def sum_by_parameter(self, values: Iterable[Tensor]) -> Tensor:
        """Sum one value per block into (..., parameters), in float64 on the CPU."""
        stacked = torch.stack(list(values), -1).to("cpu", torch.float64)
        indices = torch.tensor([block.parameter_index for block in self.blocks])
        return stacked.new_zeros(*stacked.shape[:-1], self.parameter_count).index_add_(
            -1, indices, stacked
        )


def _build_block_maps(jacobians: Sequence[Jacobian]) -> list[BlockMaps]:
    if _is_tied(jacobians):
        if block_maps := split_by_rows(jacobians):
            return block_maps
        return [([(j.layer_output, j.gather()) for j in jacobians], scatter_elements)]
    maps = [(jacobian.layer_output, *jacobian.build_coordinate_maps()) for jacobian in jacobians]
    return [([(layer_output, gather)], scatter) for layer_output, gather, scatter in maps]


def _is_tied(jacobians: Sequence[Jacobian]) -> bool:
    """Return whether a parameter's layers may share an element. Disjoint slices do not."""
    if any(
        jacobian.selection.is_full or isinstance(jacobian, ElementJacobian)
        for jacobian in jacobians
    ):
        return len(jacobians) > 1
    index = torch.cat([jacobian.selection.index.flatten() for jacobian in jacobians])
    return bool(index.bincount().max() > 1)
