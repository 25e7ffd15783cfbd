"""Linear layers and scales, linearized."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from kenian.curvature.linearized.base import Linearized, Pullback, Pushforward, Tensors
from kenian.taylor.matrices import add_product


class Bilinear(Linearized):
    """y = B(x, w) + b. A product costs six applications of B, or two if x or w is constant.

    `needs_gradient` marks those of x, w and b that require a gradient, and so are inputs.
    """

    def apply_layer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = x, weight, bias
        self.needs_gradient = [
            operand is not None and operand.requires_grad for operand in operands
        ]
        self.x, self.weight, self._is_weight_leaf = x.detach(), weight.detach(), weight.is_leaf
        self.bias = None if bias is None else bias.detach()
        return self(
            *(operand for operand in operands if operand is not None and operand.requires_grad)
        )

    @abstractmethod
    def apply(self, x: Tensor, weight: Tensor, total: Tensor | None, bias: Tensor | None) -> Tensor:
        """Return B(x, weight), added to `total` in place or else to `bias`."""

    @abstractmethod
    def compute_input_vjp(
        self, cotangent: Tensor, weight: Tensor, total: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def compute_weight_vjp(self, cotangent: Tensor, x: Tensor, total: Tensor | None) -> Tensor: ...

    @abstractmethod
    def compute_bias_vjp(self, cotangent: Tensor) -> Tensor: ...

    def convert_layout(self, values: Tensor) -> Tensor:
        """Return activations or a weight in the layout in which the layer is fastest."""
        return values

    def evaluate(self, *inputs: Tensor) -> Tensor:
        self.x, self.weight = self.convert_layout(self.x), self.convert_layout(self.weight)
        return self.apply(self.x, self.weight, None, self.bias)

    def compute_vjp(self, cotangent: Tensor, skip_weight: bool = False) -> Tensors:
        cotangent, gradients = self.convert_layout(cotangent), []
        if self.needs_gradient[0]:
            gradients.append(self.compute_input_vjp(cotangent, self.weight, None))
        if self.needs_gradient[1] and skip_weight:
            gradients.append(self.weight.new_zeros(()).expand_as(self.weight))
        elif self.needs_gradient[1]:
            gradients.append(self.compute_weight_vjp(cotangent, self.x, None))
        if self.needs_gradient[2]:
            gradients.append(self.compute_bias_vjp(cotangent))
        return tuple(gradients)

    def compute_first_vjp(self, gradient: Tensor) -> Tensors:
        # A parameter's gradient feeds no other operation, so products read only its graph edge.
        return self.compute_vjp(gradient, skip_weight=self._is_weight_leaf)

    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        # The gradient is zero where only the Jacobian is needed.
        has_cross_term = self.needs_gradient[0] and self.needs_gradient[1] and bool(gradient.any())
        gradient = self.convert_layout(gradient)

        def push_tangent(*tangents: Tensor) -> tuple[Tensor, Pullback]:
            remaining_tangents = iter(tangents)
            dx, dw, db = (
                next(remaining_tangents) if flag else None for flag in self.needs_gradient
            )
            output_tangent = None
            if dw is not None or dx is None:
                weight = (
                    torch.zeros_like(self.weight) if dw is None else (dw := self.convert_layout(dw))
                )
                output_tangent = self.apply(self.x, weight, None, db)
            if dx is not None:
                output_tangent = self.apply(
                    dx := self.convert_layout(dx), self.weight, output_tangent, db
                )
            assert output_tangent is not None

            def pull_cotangent(cotangent: Tensor) -> Tensors:
                gradients = self.compute_vjp(cotangent)
                if not has_cross_term or dx is None or dw is None:
                    return gradients
                x, weight, *bias = gradients
                return (
                    self.compute_input_vjp(gradient, dw, x),
                    self.compute_weight_vjp(gradient, dx, weight),
                    *bias,
                )

            return output_tangent, pull_cotangent

        return push_tangent


class Dense(Bilinear):
    """Rows times a weight of shape (outputs, inputs)."""

    def apply(self, x: Tensor, weight: Tensor, total: Tensor | None, bias: Tensor | None) -> Tensor:
        output = add_product(total, x, weight.T)
        return output.add_(bias) if total is None and bias is not None else output

    def compute_input_vjp(self, cotangent: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        return add_product(total, cotangent, weight)

    def compute_weight_vjp(self, cotangent: Tensor, x: Tensor, total: Tensor | None) -> Tensor:
        return add_product(total, cotangent.T, x)

    def compute_bias_vjp(self, cotangent: Tensor) -> Tensor:
        return cotangent.sum(0)


class Scale(Bilinear):
    """A weight and a bias of one shape, which broadcast over the activations."""

    def apply(self, x: Tensor, weight: Tensor, total: Tensor | None, bias: Tensor | None) -> Tensor:
        if total is not None:
            return total.addcmul_(x, weight)
        return x * weight if bias is None else torch.addcmul(bias, x, weight)

    def compute_input_vjp(self, cotangent: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        return self.apply(cotangent, weight, total, None)

    def compute_weight_vjp(self, cotangent: Tensor, x: Tensor, total: Tensor | None) -> Tensor:
        return add_term(total, (cotangent * x).sum_to_size(self.weight.shape))

    def compute_bias_vjp(self, cotangent: Tensor) -> Tensor:
        return cotangent.sum_to_size(self.weight.shape).clone()


def add_term(total: Tensor | None, term: Tensor) -> Tensor:
    """Add `term` to `total` in place, or return `term` if `total` is None."""
    return term if total is None else total.add_(term)


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Compute `functional.linear`, or return `NotImplemented` for unusual shapes."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    rows = Dense().apply_layer(input.reshape(-1, input.shape[-1]), weight, bias)
    return rows.view(*input.shape[:-1], len(weight))
