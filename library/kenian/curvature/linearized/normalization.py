"""Normalization layers, linearized up to their weight and bias, which an `Affine` applies."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from kenian.curvature.linearized.base import Linearized, Pullback, Pushforward, Tensors
from kenian.torch_internals import get_saved_argument

type Affine = Callable[[Tensor, Tensor | None, Tensor | None, bool], Tensor]
"""`(x, weight, bias, channels_first) -> x · weight + bias`."""

_INPUT_ONLY = (True, False, False)


def apply_layer_norm(
    affine: Affine,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    normalized = Standardize.from_width(input, torch.Size(normalized_shape).numel(), eps)
    return affine(normalized, weight, bias, False)


def apply_group_norm(
    affine: Affine,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    normalized = Standardize.from_width(input, input.shape[1:].numel() // num_groups, eps)
    return affine(normalized, weight, bias, True)


def apply_rms_norm(
    affine: Affine,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    rows = input.flatten(-len(normalized_shape))
    mean_squares = rows.detach().square().mean(-1, keepdim=True)
    scale = mean_squares.add_(torch.finfo(input.dtype).eps if eps is None else eps).rsqrt_()
    return affine(RootMeanSquare(scale)(rows).view_as(input), weight, None, False)


class Standardize(Linearized):
    """Subtract the mean of each row and divide by its deviation."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    @classmethod
    def from_width(cls, values: Tensor, width: int, eps: float) -> Tensor:
        """Standardize each run of `width` consecutive elements."""
        return cls(eps)(values.reshape(-1, width)).view(values.shape)

    def evaluate(self, *inputs: Tensor) -> Tensor:
        self.input = inputs[0].contiguous()
        self.width: Sequence[int] = self.input.shape[1:]
        self.output, self.mean, self.scale = torch.native_layer_norm(
            self.input, self.width, None, None, self.eps
        )
        return self.output.clone()  # the model may change its copy in place

    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        input_gradients = torch.ops.aten.native_layer_norm_backward.default(
            cotangent, self.input, self.width, self.mean, self.scale, None, None, _INPUT_ONLY
        )
        return (input_gradients[0],)

    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        normalized, factor = self.output, -self.scale / self.width[0]
        alignment = _compute_row_dot(normalized, gradient) * factor

        def push_tangent(tangent: Tensor) -> tuple[Tensor, Pullback]:
            (output_tangent,) = self.compute_vjp(tangent)  # the Jacobian is symmetric
            curvature_term = output_tangent * alignment
            curvature_term.addcmul_(
                input_gradients[0], _compute_row_dot(normalized, tangent) * factor
            )
            curvature_term.addcmul_(normalized, _compute_row_dot(output_tangent, gradient) * factor)
            return output_tangent, lambda cotangent: (
                curvature_term.add_(self.compute_vjp(cotangent)[0]),
            )

        return push_tangent


class RootMeanSquare(Standardize):
    """Multiply each row by `scale`, which is (its mean square + eps)^-½."""

    def __init__(self, scale: Tensor) -> None:
        self.scale = scale.detach()

    def evaluate(self, *inputs: Tensor) -> Tensor:
        self.width, self.output = inputs[0].shape[-1:], inputs[0] * self.scale
        self._radial = self.output * (self.scale / -self.width[0])
        return self.output.clone()

    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        return (
            (cotangent * self.scale).addcmul_(
                self._radial, _compute_row_dot(self.output, cotangent)
            ),
        )

    @staticmethod
    def is_scale_of(values: Tensor, scale: Tensor) -> bool:
        """Return whether `scale` is `rsqrt(values.pow(2).mean(-1, keepdim=True) + eps)`."""
        if not values.requires_grad or scale.shape != (*values.shape[:-1], 1):
            return False
        chain, edge = [], (scale.grad_fn, 0)
        for kind in ("Rsqrt", "Add", "Mean", "Pow"):
            if (node := edge[0]) is None or not node.name().startswith(f"{kind}Backward"):
                return False
            edge, *others = node.next_functions
            if any(other is not None for other, _ in others):
                return False
            chain.append(node)
        source = get_gradient_edge(values)
        return (
            edge == (source.node, source.output_nr)
            and scale.dtype == values.dtype
            and get_saved_argument(chain[3], "exponent") == 2
            and get_saved_argument(chain[2], "keepdim") is True
            and get_saved_argument(chain[2], "dim") in [(values.ndim - 1,), (-1,), (2**64 - 1,)]
        )


def _compute_row_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
