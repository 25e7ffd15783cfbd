"""Compressed coordinates for a language model's embedding that is also its output layer.

A sample looks up few rows of the table. Only those are shared by layers and have cross terms;
every other row is used only by the output layer, and is compressed like any weight.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kenian.curvature.structured.jacobians import (
    ElementJacobian,
    Gather,
    Jacobian,
    MatrixJacobian,
    Scatter,
    rank_distinct_values,
    scale_input_gradient,
)
from kenian.curvature.structured.layer_outputs import LayerOutput

BlockMaps = tuple[list[tuple[LayerOutput, Gather]], Scatter]


def split_by_rows(jacobians: Sequence[Jacobian]) -> list[BlockMaps] | None:
    """Split into the looked-up rows and the rest, given at most one following output layer."""
    lookups = [
        (j.layer_output, j.layer_output.arrange_by_sample(j.selection.ids).long())
        for j in jacobians
        if isinstance(j, ElementJacobian) and j.selection.ids is not None
    ]
    last = jacobians[-1]
    has_head = isinstance(last, MatrixJacobian) and not last.transposed and last.selection.is_full
    if len(jacobians) < 2 or len(lookups) + has_head != len(jacobians):
        return None
    vocabulary_size, width = last.selection.parameter.shape
    ids = torch.cat([ids for _, ids in lookups], 1)
    slots, rows = rank_distinct_values(ids)

    def gather_lookup(layer_output: LayerOutput, slots: Tensor, cotangent: Tensor) -> Tensor:
        vectors = layer_output.arrange_by_sample(cotangent, width)
        gradient = vectors.new_zeros(*rows.shape, width)
        return gradient.scatter_add_(1, slots[..., None].expand_as(vectors), vectors).flatten(1)

    def scatter_rows(total: Tensor, left: Tensor, right: Tensor) -> None:
        total.view(-1, width).index_add_(0, rows.flatten(), (left * right).reshape(-1, width))

    slots_by_lookup = slots.split([ids.shape[1] for _, ids in lookups], 1)
    gathers: list[tuple[LayerOutput, Gather]] = [
        (layer_output, partial(gather_lookup, layer_output, lookup_slots))
        for (layer_output, _), lookup_slots in zip(lookups, slots_by_lookup, strict=True)
    ]
    if not isinstance(last, MatrixJacobian):
        return [(gathers, scatter_rows)]
    inputs = last.get_input_rows(scale_input_gradient(last.inputs))
    is_filled = inputs.new_zeros(rows.shape).scatter_(1, slots, 1)[..., None]
    is_unused = inputs.new_ones(len(ids), vocabulary_size).scatter_(1, ids, 0)[:, None]
    gather_head, scatter_head = last.build_coordinate_maps()

    def gather_head_used_rows(cotangent: Tensor) -> Tensor:
        logits = last.layer_output.arrange_by_sample(cotangent, vocabulary_size)
        selected = logits.gather(2, rows[:, None].expand(-1, logits.shape[1], -1))
        return (selected.mT @ inputs * is_filled).flatten(1)

    def gather_head_unused_rows(cotangent: Tensor) -> Tensor:
        return (gather_head(cotangent).view(len(ids), -1, vocabulary_size) * is_unused).flatten(1)

    return [
        ([*gathers, (last.layer_output, gather_head_used_rows)], scatter_rows),
        ([(last.layer_output, gather_head_unused_rows)], scatter_head),
    ]
