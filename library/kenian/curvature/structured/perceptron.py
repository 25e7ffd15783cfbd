"""The closed form for multilayer perceptrons.

With z' = W·f(z) for an elementwise f, a sample's Hessian in a layer's outputs follows from the next
layer's: H = diag(f') Wᵀ H' W diag(f') + diag(f'' · ∂L/∂f). A bias's diagonal is that of H, and
a weight's is that times the squared input. The Gauss-Newton term stays factored; the residual term
R is diagonal at the layer where it arises.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.autograd import grad
from torch.autograd.graph import get_gradient_edge

from kenian.curvature.derivatives import require_second_derivative, walk_graph
from kenian.curvature.structured.chunk import Chunk
from kenian.curvature.structured.draws import RandomSource
from kenian.curvature.structured.jacobians import ChannelJacobian, MatrixJacobian
from kenian.curvature.structured.layer_outputs import LayerOutput

_MAX_DENSE_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Perceptron:
    """`activations[k]` is the activation function applied to layer k's output."""

    chunk: Chunk
    layers: list[MatrixJacobian]
    activations: list[Tensor]

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> "Perceptron | None":
        """Return the chunk as a chain of linear layers with one row per sample, or None."""
        layers = [jacobian for jacobian in chunk.jacobians if isinstance(jacobian, MatrixJacobian)]
        biases = [
            jacobian
            for jacobian in chunk.jacobians
            if isinstance(jacobian, ChannelJacobian) and jacobian.inputs is None
        ]
        activations = [*(layer.inputs for layer in layers[1:]), *chunk.loss.outputs]
        edges = [layer_output.edge for layer_output in chunk.layer_outputs]
        is_chain = (
            len(layers) + len(biases)
            == len({jacobian.selection.name for jacobian in chunk.jacobians})
            and len(chunk.jacobians) == len(layers) + len(biases)
            and len(layers) == len(chunk.layer_outputs) == len(activations)
            and all(jacobian.selection.is_full for jacobian in chunk.jacobians)
            and all(
                layer.layer_output.shape[:-1] == (chunk.samples,)
                and activation.numel() == layer.layer_output.shape.numel()
                and walk_graph([activation], edges)[1] == [layer.layer_output.edge]
                for layer, activation in zip(layers, activations, strict=True)
            )
        )
        return cls(chunk, layers, activations) if is_chain else None

    def estimate_cost(self, is_hessian: bool) -> float:
        """Return the cost in Hessian-vector products, each nine multiplications per weight."""
        widths = [layer.layer_output.shape[1] for layer in self.layers]
        cost = sum(a * b for a, b in pairwise(widths)) * widths[-1]
        if is_hessian:
            cost += sum(a * b * (a + b) for a, b in pairwise(widths[:-1])) * (len(widths) > 3)
        return 1 + cost / (9 * sum(layer.selection.parameter.numel() for layer in self.layers))

    def compute_diagonals(
        self, is_hessian: bool, draws: RandomSource
    ) -> dict[LayerOutput, Tensor] | None:
        """Return each sample's diagonal of H by layer; None unless activations are elementwise."""
        chunk, gradient = self.chunk, self.chunk.loss.gradient
        # Lists run from the last layer to the first, whose weight is not needed.
        weights = [_get_weight(layer) for layer in self.layers[:0:-1]]
        slopes: list[Tensor] = []
        second_derivatives = []
        for activation, layer_output in zip(
            self.activations[::-1], chunk.layer_outputs[::-1], strict=True
        ):
            if is_hessian and slopes:
                gradient = (gradient * slopes[-1]) @ weights[len(slopes) - 1]
            try:
                slope, second_derivative = _differentiate_activation(
                    activation, layer_output, is_hessian, draws
                )
            except _NotElementwiseError:
                return None
            slopes.append(slope)
            second_derivatives.append(
                None if second_derivative is None else second_derivative * gradient
            )
        chunk.loss.require_separable(draws)
        diagonals = _compute_gauss_newton_diagonals(chunk.loss.compute_hessians(), slopes, weights)
        if is_hessian:
            max_elements = _MAX_DENSE_ELEMENTS if gradient.is_cpu else _MAX_DENSE_ELEMENTS << 4
            row_count = max(1, max_elements // max(slope.shape[1] for slope in slopes) ** 2)
            for start in range(0, chunk.samples, row_count):
                _add_residual(
                    diagonals, slice(start, start + row_count), slopes, second_derivatives, weights
                )
        return dict(zip(chunk.layer_outputs[::-1], diagonals, strict=True))


def _get_weight(layer: MatrixJacobian) -> Tensor:
    """Return the weight as (outputs, inputs)."""
    weight = layer.selection.parameter.detach()
    return weight.T if layer.transposed else weight


class _NotElementwiseError(Exception):
    pass


def _differentiate_activation(
    activation: Tensor, layer_output: LayerOutput, second_order: bool, draws: RandomSource
) -> tuple[Tensor, Tensor | None]:
    """Return f' and f'' (None for zero) for the elementwise `activation` = f(`layer_output`)."""
    ones = activation.new_ones(layer_output.shape)
    if get_gradient_edge(activation).node is layer_output.edge.node:
        return ones, None
    probe, edges = draws.draw_uniform(*layer_output.shape), [layer_output.edge]

    def compute_diagonal(values: Tensor, create_graph: bool) -> Tensor | None:
        """Return the Jacobian's diagonal. Only a diagonal J has Jᵀv = (Jᵀ1) ⊙ v."""
        sums, probed = (
            grad(values, edges, v.view(values.shape), True, with_graph, allow_unused=True)[0]
            for v, with_graph in [(ones.requires_grad_(), create_graph), (probe, False)]
        )
        if sums is not None:
            error = probed.addcmul(sums.detach(), probe, value=-1).norm()
            if not error <= 100 * torch.finfo(probe.dtype).eps * probed.norm():
                raise _NotElementwiseError
        return sums

    slope = compute_diagonal(activation, second_order)
    if slope is None:
        raise _NotElementwiseError
    require_second_derivative([slope])
    return slope.detach(), compute_diagonal(slope, False) if slope.requires_grad else None


def _compute_gauss_newton_diagonals(
    hessians: Tensor, slopes: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    """Return the diagonal of JᵀΛJ at each layer, with J the Jacobian of the outputs."""
    jacobian = torch.diag_embed(slopes[0])
    diagonals = [hessians.diagonal(dim1=1, dim2=2) * slopes[0].square()]
    for slope, weight in zip(slopes[1:], weights, strict=True):
        jacobian = (jacobian @ weight).mul_(slope[:, None])
        diagonals.append((hessians @ jacobian).mul_(jacobian).sum(1))
    return diagonals


def _add_residual(
    diagonals: list[Tensor],
    rows: slice,
    slopes: list[Tensor],
    second_derivatives: list[Tensor | None],
    weights: list[Tensor],
) -> None:
    """Add the diagonal of R at each layer. R is None while zero, then a diagonal, then full."""
    residual: Tensor | None = None
    for depth, (slope, second_derivative) in enumerate(
        zip(slopes, second_derivatives, strict=True)
    ):
        slope = slope[rows]
        layer_term = None if second_derivative is None else second_derivative[rows]
        if residual is None:
            residual = diagonal = layer_term
        else:
            weight = weights[depth - 1]
            if depth < len(weights):
                left = residual[..., None] * weight if residual.ndim == 2 else residual @ weight
                residual = (left.mT @ weight).mul_(slope[:, None]).mul_(slope[..., None])
                diagonal = residual.diagonal(dim1=1, dim2=2)
            elif residual.ndim == 2:
                diagonal = (residual @ weight.square()) * slope.square()
            else:
                diagonal = (residual @ weight).mul_(weight).sum(1) * slope.square()
            if layer_term is not None:
                diagonal += layer_term
        if diagonal is not None:
            diagonals[depth][rows] += diagonal
