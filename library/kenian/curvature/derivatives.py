"""Traverse an autograd graph, and multiply by its Jacobian where any block may be None."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from kenian.curvature.errors import NoSecondDerivativeError
from kenian.taylor.differences import Vector as Vector

type Product = Callable[[Vector], Vector]

_MISSING_DERIVATIVE_PATTERN = re.compile(
    "not implemented|(not support|differentiate).*(double|twice)"
)


def compute_vjp(
    outputs: Sequence[Tensor | GradientEdge | None],
    inputs: Sequence[Tensor | GradientEdge | None],
    weights: Vector,
    keep: bool = False,
) -> Vector:
    """Return the gradient of Σ <weight, output>. With `keep` it can be differentiated again."""
    pairs = [
        (output, weight)
        for output, weight in zip(outputs, weights, strict=True)
        if output is not None and weight is not None and getattr(output, "requires_grad", True)
    ]
    valid_inputs: list[Any] = [tensor for tensor in inputs if tensor is not None]
    if not pairs or not valid_inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    try:
        gradients = iter(
            torch.autograd.grad(
                roots, valid_inputs, seeds, retain_graph=True, create_graph=keep, allow_unused=True
            )
        )
    except RuntimeError as error:
        if not (
            isinstance(error, NotImplementedError) or _MISSING_DERIVATIVE_PATTERN.search(str(error))
        ):
            raise
        raise NoSecondDerivativeError(f"the model has no second derivative: {error}") from error
    return [None if tensor is None else next(gradients) for tensor in inputs]


def require_second_derivative(gradients: Vector) -> None:
    """Raise on a `once_differentiable` error node, which autograd would silently skip."""
    nodes = walk_graph(gradient for gradient in gradients if gradient is not None)[0]
    if any(node.name() == "torch::autograd::Error" for node in nodes):
        raise NoSecondDerivativeError(
            "the model has no second derivative: it calls an autograd function that is "
            "marked once_differentiable"
        )


def create_jvp(outputs: Vector, inputs: Vector, used: Vector) -> Product:
    """Return the product with J for the outputs in `used`, as the pullback of u -> Jᵀu."""
    cotangents = [None if u is None else torch.zeros_like(u, requires_grad=True) for u in used]
    transposed = compute_vjp(outputs, inputs, cotangents, keep=True)
    require_second_derivative(transposed)
    return lambda vector: compute_vjp(transposed, cotangents, vector)


def walk_graph[End: Tensor | GradientEdge](
    roots: Iterable[Tensor], ends: Collection[End] = ()
) -> tuple[set[Node], list[End]]:
    """Return the graph's nodes between `roots` and `ends`, and the `ends` that are reachable."""
    ends_by_edge = {_get_edge(end): end for end in ends}
    pending = [_get_edge(root) for root in roots if root.requires_grad]
    nodes, reached = set(), set()
    while pending:
        edge = pending.pop()
        if edge in ends_by_edge:
            reached.add(edge)
        elif edge[0] not in nodes:
            nodes.add(edge[0])
            pending += [(node, slot) for node, slot in edge[0].next_functions if node is not None]
    return nodes, [end for edge, end in ends_by_edge.items() if edge in reached]


def _get_edge(endpoint: Tensor | GradientEdge) -> tuple[Node, int]:
    edge = get_gradient_edge(endpoint) if isinstance(endpoint, Tensor) else endpoint
    return edge.node, edge.output_nr
