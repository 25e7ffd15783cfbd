"""Operations that are linear in each tensor separately: convolutions, einsum and the like."""

from itertools import combinations_with_replacement
from typing import Any

from torch import Tensor

from kenian.taylor.arguments import find_jets, map_leaves
from kenian.taylor.jet import ORDERS, Jet, Operand, add_into, apply_linear_map, as_jet, lift_to_jet
from kenian.taylor.matrices import multiply_by_weight
from kenian.taylor.registry import Op, register_rule
from kenian.taylor.rules.arithmetic import add_jets


@register_rule(
    """
    einsum tensordot mv dot vdot inner outer kron cross linalg_cross linalg_vecdot linalg_multi_dot
    """
)
def propagate_multilinear(op: Op, *args: Any, **kwargs: Any) -> Jet:
    """Compute order k as the sum of `op` over all choices of the jets' orders that add up to k."""
    jets = find_jets((args, kwargs))
    terms: list[Tensor | None] = [None, None, None]
    for order in ORDERS:
        for jet_indices in combinations_with_replacement(range(len(jets)), order):
            factors = [jet[jet_indices.count(index)] for index, jet in enumerate(jets)]
            if any(factor is None for factor in factors):
                continue
            term = _call_with_factors(op, factors, args, kwargs)
            terms[order] = term if (total := terms[order]) is None else total + term
    return as_jet(terms)


def _call_with_factors(op: Op, factors: list[Any], args: Any, kwargs: Any) -> Tensor:
    remaining = iter(factors)
    args, kwargs = map_leaves(Jet, lambda _: next(remaining), (args, kwargs))
    result: Tensor = op(*args, **kwargs)
    return result


@register_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _propagate_convolution(
    op: Op, x: Operand, weight: Operand, bias: Operand | None = None, *args: Any, **kwargs: Any
) -> Jet:
    def add_term(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        term: Tensor = op(a, b, None, *args, **kwargs)
        return term if total is None else total + term

    weight_shape = lift_to_jet(weight).value.shape
    channels = max(weight_shape[:2])
    rows, width = lift_to_jet(x).value.numel() // channels, weight_shape.numel() // channels
    result = multiply_by_weight(add_term, lift_to_jet(x), lift_to_jet(weight), rows, width)
    if bias is None:
        return as_jet(result)
    unit_sizes = [1] * (len(weight_shape) - 2)
    return as_jet(add_into(result, apply_linear_map(lambda c: c.reshape(-1, *unit_sizes), bias)))


@register_rule("bilinear")
def _propagate_bilinear(
    op: Op, x: Any, input2: Any, weight: Any, bias: Operand | None = None
) -> Jet:
    result = propagate_multilinear(op, x, input2, weight)
    return result if bias is None else add_jets(result, bias)
