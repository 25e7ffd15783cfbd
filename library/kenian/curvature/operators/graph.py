"""The four curvature matrices of one batch, by autograd.

With J the Jacobian of the predictions in the parameters, three of them are JᵀMJ and differ in M.
A product is the directional derivative of `Graph.first_order_terms`, pulled back to the parameters.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.curvature.derivatives import (
    Product,
    Vector,
    compute_vjp,
    create_jvp,
    require_second_derivative,
    walk_graph,
)
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.linearized.mode import Linearizing
from kenian.curvature.model_loss_split import split_model_and_loss
from kenian.curvature.options import OperatorName
from kenian.curvature.problem import Problem
from kenian.objective import Batch, copy_batch, count_rows, map_tensors
from kenian.taylor.differences import FiniteDifferences
from kenian.taylor.precision import upcast_tensor


@dataclass(frozen=True)
class BatchChunk:
    """Rows of batch `index`, and the name of the matrix to compute on them."""

    problem: Problem
    operator: OperatorName
    index: int
    batch: Batch

    def upcast(self, dtype: torch.dtype) -> "BatchChunk":
        """Return the same chunk with its batch in at least `dtype`."""
        return replace(
            self, batch=map_tensors(lambda tensor: upcast_tensor(tensor, dtype), self.batch)
        )


class Graph:
    """The autograd graph of one forward pass on `chunk`.

    `jvp` needs `create_graph`, and is faster with `linearizing`. For a mean loss, the caller must
    multiply empirical Fisher products by the target count.
    """

    def __init__(
        self,
        chunk: BatchChunk,
        parameters: Sequence[Tensor],
        create_graph: bool,
        linearizing: Linearizing | None = None,
    ) -> None:
        problem, operator, batch = chunk.problem, chunk.operator, copy_batch(chunk.batch)
        self.parameters, self._operator, self._create_graph = parameters, operator, create_graph
        self._sample_count = count_rows(batch) or 1
        # Fused attention has no second derivative. The overrides come last, to see each call first.
        with (
            sdpa_kernel(SDPBackend.MATH),
            linearizing or nullcontext(),
            problem.seed_batch(chunk.index),
        ):
            if operator == "hessian":
                self.evaluation = problem.evaluate(batch)
                self.sources, self._leaves = [self.evaluation.loss], list(parameters)
            else:
                split = split_model_and_loss(problem, batch, operator)
                self.evaluation = split.evaluation
                self.sources, self._leaves = split.sources, split.leaves

    @cached_property
    def gradients(self) -> Vector:
        """The loss's gradient: by the parameters for the Hessian, and otherwise by predictions."""
        loss = self.evaluation.loss
        if self._operator == "hessian":
            return compute_vjp(
                [loss], self._leaves, [torch.ones_like(loss)], keep=self._create_graph
            )
        gradients = compute_vjp([loss], self._leaves, [torch.ones_like(loss)], keep=True)
        if any(s is not None and s.numel() == 1 and not s.requires_grad for s in gradients):
            raise UnsupportedModelError(
                f"operator={self._operator!r} needs the model's predictions, but a number that it "
                "returns is already the loss or a term of it. Return the predictions as well, "
                "compute the loss in loss_fn, or use operator='hessian'"
            )
        return gradients

    @property
    def first_order_terms(self) -> Vector:
        """The tensors that a product differentiates: predictions or `gradients`."""
        return self.sources if self._operator == "empirical_fisher" else self.gradients

    @cached_property
    def jvp(self) -> Product:
        """The function that differentiates `first_order_terms` along a vector, by autograd."""
        gradients, leaves = self.gradients, self._leaves
        require_second_derivative(gradients)
        if self._operator == "hessian":  # edges, since the gradient itself takes a vector's memory
            edges = [
                get_gradient_edge(s) if s is not None and s.requires_grad else None
                for s in gradients
            ]
            return partial(compute_vjp, edges, leaves)
        push_forward = create_jvp(self.sources, self.parameters, gradients)
        if self._operator == "empirical_fisher":
            return push_forward
        return lambda vector: compute_vjp(gradients, leaves, push_forward(vector))

    def complete_product(self, tangents: Vector) -> Vector:
        """Return the product with the matrix, given the result of `jvp`."""
        if self._operator == "hessian":
            return tangents
        if self._operator == "empirical_fisher":
            tangents = _project_on_gradients(self.gradients, tangents, self._sample_count)
        return compute_vjp(self.sources, self.parameters, tangents)

    def list_custom_functions(self) -> list[str]:
        """Return the names of the `autograd.Function`s that the loss passes through."""
        nodes = walk_graph([self.evaluation.loss, *self.sources])[0]
        custom_nodes = (
            n for n in nodes if isinstance(n, torch.autograd.function.BackwardCFunction)
        )
        return sorted({type(node).__name__.removesuffix("Backward") for node in custom_nodes})


def create_differences(
    chunk: BatchChunk, dtype: torch.dtype, scale: float = 1.0, create_graph: bool = False
) -> tuple[FiniteDifferences, Graph]:
    """Return finite differences of `Graph.first_order_terms`, and the unperturbed graph.

    With `create_graph` that graph also serves autograd's products.
    """
    chunk, center = chunk.upcast(dtype), list[Graph]()

    def evaluate_terms(leaves: list[Tensor]) -> Vector:
        graph = Graph(chunk, leaves, create_graph and not center)
        center[:] = center or [graph]
        _ = graph.gradients  # here, since a backward pass may read the model's parameters
        return graph.first_order_terms

    parameters = list(chunk.problem.parameters.values())
    differences = FiniteDifferences(chunk.problem.model, parameters, evaluate_terms, dtype, scale)
    return differences, center[0]


def _project_on_gradients(gradients: Vector, tangents: Vector, sample_count: int) -> Vector:
    """Return gₙ gₙᵀ tₙ for each sample n, where g is the loss's gradient."""
    if any(
        gradient is not None and (not gradient.ndim or len(gradient) % sample_count)
        for gradient in gradients
    ):
        raise UnsupportedModelError(
            "operator='empirical_fisher' needs predictions whose first dimension runs over the "
            f"batch's {sample_count} samples"
        )
    rows = [
        None if gradient is None else gradient.detach().reshape(sample_count, -1)
        for gradient in gradients
    ]
    dots = sum(
        (row * tangent.reshape(sample_count, -1)).sum(1, keepdim=True)
        for row, tangent in zip(rows, tangents, strict=True)
        if row is not None and tangent is not None
    )
    return [
        None if row is None or gradient is None else (row * dots).view(gradient.shape)
        for row, gradient in zip(rows, gradients, strict=True)
    ]
