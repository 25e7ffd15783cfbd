"""Dropout: one mask is applied to every coefficient."""

from typing import Any

import torch

from kenian.taylor.jet import Jet, propagate_linearly
from kenian.taylor.registry import Op, register_rule
from kenian.taylor.rules.arithmetic import multiply_jets


@register_rule("dropout feature_dropout")
def _propagate_dropout(op: Op, x: Jet, p: float, train: bool) -> Jet:
    if not train or p == 0:
        return x
    return multiply_jets(x, op(torch.ones_like(x.value), p, train))


@register_rule("alpha_dropout feature_alpha_dropout rrelu")
def _propagate_random_slope(op: Op, x: Jet, *args: Any, **kwargs: Any) -> Jet:
    """Propagate an operation that is affine for a fixed draw. The slope is its sum's gradient."""
    value, vjp = torch.func.vjp(lambda v: op(v, *args, **kwargs), x.value)[:2]
    slope = vjp(torch.ones_like(value))[0].detach()
    return propagate_linearly(slope.mul, x, value)
