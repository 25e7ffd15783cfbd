"""Smooth activations and the log-softmax, linearized."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.linearized.base import Linearized, Pullback, Pushforward, Tensors

SMOOTH_ACTIVATIONS: list[Callable[..., Tensor]] = [
    functional.gelu,
    functional.mish,
    functional.silu,
    functional.softplus,
]


def apply_activation(
    func: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Return an elementwise `func`, with a cheap second derivative unless it works in place."""
    if kwargs.get("inplace") or not input.requires_grad:
        return func(input, *args, **kwargs)
    return _Pointwise(lambda values: func(values, *args, **kwargs))(input)


class _Pointwise(Linearized):
    """An activation, through its first and second derivative at each element."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def evaluate(self, *inputs: Tensor) -> Tensor:
        with torch.enable_grad():
            self.input = inputs[0].requires_grad_()
            self.output = self.function(self.input)
        return self.output

    @cached_property
    def first_derivative(self) -> Tensor:
        ones = torch.ones_like(self.output)
        return torch.autograd.grad(self.output, self.input, ones, create_graph=True)[0]

    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        return (cotangent * self.first_derivative,)

    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        first_derivative = self.first_derivative.detach()
        (second_derivative,) = torch.autograd.grad(
            self.first_derivative, self.input, gradient, retain_graph=True
        )

        def push_tangent(tangent: Tensor) -> tuple[Tensor, Pullback]:
            return tangent * first_derivative, lambda cotangent: (
                (cotangent * first_derivative).addcmul_(second_derivative, tangent),
            )

        return push_tangent


class LogSoftmax(Linearized):
    """The log-softmax along the last dimension."""

    def evaluate(self, *inputs: Tensor) -> Tensor:
        output = inputs[0].log_softmax(-1)
        self.probabilities = output.exp()
        return output

    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        return (
            torch.addcmul(cotangent, self.probabilities, cotangent.sum(-1, keepdim=True), value=-1),
        )

    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        probabilities, total = self.probabilities, gradient.sum(-1, keepdim=True)

        def push_tangent(tangent: Tensor) -> tuple[Tensor, Pullback]:
            output_tangent = tangent - torch.linalg.vecdot(probabilities, tangent)[..., None]

            def pull_cotangent(cotangent: Tensor) -> Tensors:
                curvature_term = torch.addcmul(
                    cotangent.sum(-1, keepdim=True), output_tangent, total
                )
                return (
                    torch.addcmul(
                        cotangent, probabilities, curvature_term, value=-1, out=curvature_term
                    ),
                )

            return output_tangent, pull_cotangent

        return push_tangent
