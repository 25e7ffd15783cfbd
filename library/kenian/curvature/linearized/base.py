"""Operations whose Hessian products reuse the terms that do not depend on the vector.

Autograd's own double backward recomputes exponentials and statistics for every product. Here an
operation is linearized once. A product then crosses it twice: forward with a tangent ẋ, and
backward with a cotangent λ, where Jᵀλ and the operation's curvature M·ẋ are formed together.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type Tensors = tuple[Tensor, ...]
type Pullback = Callable[[Tensor], Tensors]
type Pushforward = Callable[..., tuple[Tensor, Pullback]]


class Linearized(ABC):
    """An operation at fixed inputs, whose first and second derivatives are exact."""

    pending_pullback: Pullback | None = None

    @abstractmethod
    def evaluate(self, *inputs: Tensor) -> Tensor:
        """Compute the output, and save the tensors that the derivatives need."""

    @abstractmethod
    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        """Return Jᵀλ."""

    def compute_first_vjp(self, gradient: Tensor) -> Tensors:
        """Return Jᵀḡ for the graph's backward pass. Values that no product reads may be omitted."""
        return self.compute_vjp(gradient)

    @abstractmethod
    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        """Given ḡ and Jᵀḡ, return ẋ ↦ (J·ẋ, λ ↦ Jᵀλ + M·ẋ), with M the Hessian of <ḡ, output>."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        output: Tensor = _Forward.apply(self, *inputs)[0]
        return output


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Linearized, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = operation.evaluate(*(value.detach() for value in inputs)).detach()
        # The token makes a product run `_Backward`, which sets the pullback, before this node.
        token = output.new_zeros(())
        ctx.operation = operation
        ctx.save_for_backward(token)
        return output, token

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        operation = ctx.operation
        if torch.is_grad_enabled():
            apply: Callable[..., Tensors] = _Backward.apply
            return None, *apply(operation, cotangent, *ctx.saved_tensors)
        pullback = operation.pending_pullback or operation.compute_vjp
        operation.pending_pullback = None
        return None, *pullback(cotangent)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Linearized, gradient: Tensor, _: Tensor) -> Tensors:
        gradient = gradient.detach()
        input_gradients = operation.compute_first_vjp(gradient)
        ctx.operation = operation
        ctx.pushforward = operation.linearize_gradient(gradient, input_gradients)
        return tuple(value.detach() for value in input_gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[None, Tensor, None]:
        output_tangent, ctx.operation.pending_pullback = ctx.pushforward(*tangents)
        return None, output_tangent, None
