"""Piecewise operations, in forms that stay on one smooth piece under a perturbation.

An input that crossed a breakpoint would make the gradient jump, and the second difference of a jump
is larger than any third derivative.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kenian.taylor import rules  # noqa: F401  (the import fills RULES)
from kenian.taylor.registry import RULES, Op

PIECEWISE_LINEAR = re.compile(
    r"relu|leaky_relu|hardtanh|threshold|abs|absolute|clamp(_min|_max)?|clip|hardshrink|softshrink"
    r"|[af]?(max|min)|maximum|minimum|aminmax|cummax|cummin|topk|sort|kthvalue|median"
    r"|_?(adaptive_)?max_pool[123]d(_with_indices)?|margin_ranking_loss|hinge_embedding_loss"
    r"|round|floor|ceil|trunc|sign|sgn|frac|fake_quantize_per_(tensor|channel)_affine"
)
STEP_FUNCTIONS = frozenset(
    {"round", "floor", "ceil", "trunc", "sign", "gt", "ge", "lt", "le", "argmax"}
)


def _compute_elu(x: Tensor, alpha: float = 1, rate: float = 1) -> Tensor:
    is_positive = x > 0
    return torch.where(is_positive, x, alpha * (rate * x.masked_fill(is_positive, 0)).expm1())


def _compute_celu(x: Tensor, alpha: float = 1) -> Tensor:
    return _compute_elu(x, alpha, 1 / alpha)


_COMPOSITES = """
    relu6 hardsigmoid hardswish prelu rnn_relu rnn_relu_cell l1_loss huber_loss smooth_l1_loss
    multi_margin_loss cosine_embedding_loss triplet_margin_loss
"""
DECOMPOSITIONS: dict[str, Op] = {
    **{name: RULES[name].run for name in _COMPOSITES.split()},
    "relu": lambda x: x.masked_fill(x <= 0, 0),
    "elu": _compute_elu,
    "celu": _compute_celu,
    "selu": lambda x: 1.0507009873554805 * _compute_elu(x, 1.6732632423543772),
}
"""Piecewise operations, decomposed into comparisons and piecewise linear operations."""


def evaluate_linear_piece(
    function: Callable[[Sequence[Tensor]], Any], points: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Any:
    """Evaluate at `inputs` the linear piece of `function` that is active at `points`."""
    leaves = [point.detach().requires_grad_() for point in points]
    result = function(leaves)

    def extend_linearly(value: Tensor) -> Tensor:
        if not value.requires_grad:
            return value
        # The transpose of the backward pass. Forward mode would take a second to import.
        weights = torch.zeros_like(value, requires_grad=True)
        slopes = _compute_gradients((value * weights).sum(), leaves)
        triples = zip(slopes, inputs, points, strict=True)
        # Masked scores are infinite and constant, so their difference is NaN.
        terms = [(slope * (x - point).nan_to_num(0)).sum() for slope, x, point in triples]
        change = torch.stack(terms).sum()
        return value.detach() + _compute_gradients(change, [weights])[0]

    if isinstance(result, Tensor):
        return extend_linearly(result)
    return type(result)([*map(extend_linearly, result)])


def _compute_gradients(value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(value, inputs, create_graph=True, materialize_grads=True)
