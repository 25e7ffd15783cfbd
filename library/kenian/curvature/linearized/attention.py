"""Scaled dot-product attention, linearized as one operation."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.curvature.linearized.base import Linearized, Pullback, Pushforward, Tensors
from kenian.torch_internals import softmax_backward


def apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` with a second derivative."""
    batch_shape = query.shape[:-2]
    if enable_gqa:
        key, value = (x.repeat_interleave(batch_shape[-1] // x.shape[-3], -3) for x in (key, value))
    if dropout_p or key.shape[:-2] != batch_shape or value.shape[:-2] != batch_shape:
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale
            )
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -math.inf)
    inputs = [query, key, value]
    if attn_mask is not None and attn_mask.requires_grad:
        inputs.append(attn_mask.expand(*query.shape[:-1], key.shape[-2]))
        attn_mask = None
    operation = _Attention(
        batch_shape, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale
    )
    output = operation(*(operand.reshape(-1, *operand.shape[-2:]) for operand in inputs))
    return output.view(*batch_shape, *output.shape[-2:])


class _Attention(Linearized):
    """softmax(scale · QKᵀ + mask) V, on (heads, tokens, features).

    A mask that is learned, such as a position bias, is a fourth input.
    """

    def __init__(self, batch_shape: torch.Size, mask: Tensor | None, scale: float) -> None:
        self.batch_shape, self.mask, self.scale = batch_shape, mask, scale

    def evaluate(self, *inputs: Tensor) -> Tensor:
        query, key, value, *bias = inputs
        self.input_count = len(inputs)
        self.query, self.key, self.value = query * self.scale, key * self.scale, value.contiguous()
        scores = self.query @ key.mT
        if self.mask is not None:
            scores.view(*self.batch_shape, *scores.shape[1:]).add_(self.mask)
        self.weights = sum(bias, scores).softmax(-1)
        if bias or self.mask is not None:
            self.weights.nan_to_num_(0.0)  # a fully masked row gives zeros
        return self.weights @ self.value

    def compute_vjp(self, cotangent: Tensor) -> Tensors:
        scores = self._apply_softmax_jacobian(cotangent @ self.value.mT)
        input_gradients = (
            scores @ self.key,
            scores.mT @ self.query,
            self.weights.mT @ cotangent,
            scores,
        )
        return input_gradients[: self.input_count]

    def linearize_gradient(self, gradient: Tensor, input_gradients: Tensors) -> Pushforward:
        weights, scale, gradient = self.weights, self.scale, gradient.contiguous()
        centered = gradient @ self.value.mT
        centered -= (weights * centered).sum(-1, keepdim=True)
        score_gradient = weights * centered

        def push_tangent(
            query: Tensor, key: Tensor, value: Tensor, *bias: Tensor
        ) -> tuple[Tensor, Pullback]:
            score_tangent = sum(bias, (query @ self.key.mT).baddbmm_(self.query, key.mT))
            weight_tangent = self._apply_softmax_jacobian(score_tangent)

            def pull_cotangent(cotangent: Tensor) -> Tensors:
                scores = (cotangent @ self.value.mT).baddbmm_(gradient, value.mT)
                scores.mul_(weights).addcmul_(weight_tangent, centered)
                scores.addcmul_(weights, scores.sum(-1, keepdim=True), value=-1)
                return (
                    (scores @ self.key).baddbmm_(score_gradient, key, alpha=scale),
                    (scores.mT @ self.query).baddbmm_(score_gradient.mT, query, alpha=scale),
                    (weights.mT @ cotangent).baddbmm_(weight_tangent.mT, gradient),
                    scores,
                )[: self.input_count]

            return (weight_tangent @ self.value).baddbmm_(weights, value), pull_cotangent

        return push_tangent

    def _apply_softmax_jacobian(self, values: Tensor) -> Tensor:
        """Multiply by the softmax's Jacobian, which is symmetric."""
        return softmax_backward(values, self.weights, -1, values.dtype)
