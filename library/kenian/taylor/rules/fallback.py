"""Slower generic rules that nest PyTorch's forward-mode AD.

It is silently wrong for some operations (`layer_norm`, `linalg.solve`), so it is used only for
those listed here, each of which the contract suite compares with finite differences.
"""

from typing import Any

import torch
from torch import Tensor

from kenian.taylor.arguments import find_jets, get_values, map_leaves, zip_results
from kenian.taylor.jet import Jet
from kenian.taylor.registry import Op, register_rule


@register_rule(
    """
    tan asin acos atan atan2 sinh cosh asinh acosh atanh expm1 exp2 log2 log10 logit erfc erfinv
    sinc lgamma digamma hypot xlogy special_ndtr special_log_ndtr special_entr
    remainder fmod frac nan_to_num
    clamp clip clamp_min clamp_max maximum minimum fmax fmin amax amin median
    threshold hardshrink softshrink nansum nanmean logcumsumexp
    inverse linalg_inv linalg_solve_triangular linalg_cholesky linalg_matrix_exp
    matrix_exp linalg_matrix_power cov
    poisson_nll_loss margin_ranking_loss hinge_embedding_loss
    """
)
def propagate_by_forward_mode(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Differentiate t -> op(x₀ + x₁t + x₂t²) twice at zero."""

    def evaluate_at(t: Tensor) -> Any:
        def evaluate_jet(x: Jet) -> Tensor:
            value_at_t = x.value if x.first is None else x.value + t * x.first
            return value_at_t if x.second is None else value_at_t + t * t * x.second

        return op(*map_leaves(Jet, evaluate_jet, args), **map_leaves(Jet, evaluate_jet, kwargs))

    def compute_slope(t: Tensor) -> Any:
        return torch.func.jvp(evaluate_at, (t,), (one,))[1]

    value = op(*get_values(args), **get_values(kwargs))
    prototype = find_jets((args, kwargs))[0].value
    one = torch.ones((), dtype=prototype.dtype, device=prototype.device)
    first, second = torch.func.jvp(compute_slope, (0 * one,), (one,))[:2]
    if isinstance(second, Tensor):
        return zip_results(value, first, second / 2)
    return zip_results(value, first, [coefficient / 2 for coefficient in second])
