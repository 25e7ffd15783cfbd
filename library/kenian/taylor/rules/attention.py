"""Scaled dot-product attention, whose fused kernels have no second derivative in PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.jet import Jet, Operand, apply_linear_map, lift_to_jet
from kenian.taylor.registry import Op, register_rule
from kenian.taylor.rules.arithmetic import add_jets, multiply_jets
from kenian.taylor.rules.dense import multiply_batched
from kenian.taylor.rules.softmax import compute_softmax


@register_rule("scaled_dot_product_attention")
def _propagate_attention(
    op: Op,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Jet:
    prototype = lift_to_jet(query).value
    if enable_gqa:
        key, value = (_repeat_heads(x, prototype.shape[-3]) for x in (key, value))
    factor = 1 / math.sqrt(prototype.shape[-1]) if scale is None else scale
    scores = multiply_batched(
        apply_linear_map(lambda c: c * factor, query), apply_linear_map(lambda c: c.mT, key)
    )
    if is_causal:
        mask = torch.ones(scores.value.shape[-2:], dtype=torch.bool, device=prototype.device).tril()
        scores = add_jets(scores, _convert_mask_to_bias(mask, prototype))
    if attn_mask is not None:
        scores = add_jets(scores, _convert_mask_to_bias(attn_mask, prototype))
    weights = compute_softmax(scores, -1, allow_empty_rows=attn_mask is not None)
    if dropout_p:
        dropout_mask = torch.dropout(torch.ones_like(weights.value), dropout_p, True)
        weights = multiply_jets(weights, dropout_mask)
    return multiply_batched(weights, value)


def _repeat_heads(x: Operand, head_count: int) -> Jet:
    return apply_linear_map(lambda c: c.repeat_interleave(head_count // c.shape[-3], -3), x)


def _convert_mask_to_bias(mask: Operand, prototype: Tensor) -> Operand:
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -math.inf).to(prototype.dtype)
    return mask
