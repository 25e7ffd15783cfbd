"""The cross-entropy of a linear head, computed without allocating all logits at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kenian.torch_internals import are_checkpoints_suspended, is_under_torch_func

MAX_CPU_LOGITS = 1 << 22
MAX_GPU_LOGITS = 1 << 27
"""The logit count per chunk. A GPU matmul needs thousands of rows for full throughput."""


def compute_linear_cross_entropy(features: Tensor, head: nn.Linear, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `head(features)`, for a `head` without a bias.

    Logits that exceed one chunk are computed a chunk of rows at a time. Slices, curvature and
    `torch.func` keep every intermediate tensor anyway, so they use `F.cross_entropy`.
    """
    max_logits = MAX_CPU_LOGITS if features.is_cpu else MAX_GPU_LOGITS
    chunk_rows = max(1, max_logits // head.out_features)
    if labels.numel() <= chunk_rows or _needs_plain_operations():
        return F.cross_entropy(head(features).flatten(0, -2), labels.flatten())
    inputs = features.flatten(0, -2), head.weight, labels.flatten()
    total: Tensor = _ChunkedLoss.apply(*inputs, chunk_rows, torch.is_grad_enabled())
    return total / labels.numel()


def _needs_plain_operations() -> bool:
    return not torch.compiler.is_compiling() and (
        are_checkpoints_suspended() or is_under_torch_func()
    )


class _ChunkedLoss(torch.autograd.Function):
    """The summed loss. The forward pass computes each chunk's gradients from its logits.

    The backward pass recomputes nothing, so the cost is three matmuls, as without chunks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        labels: Tensor,
        chunk_rows: int,
        needs_grad: bool,
    ) -> Tensor:
        device_type = features.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else features.dtype
        sum_dtype = torch.promote_types(weight.dtype, torch.float32)
        cast_weight, total = weight.to(dtype), features.new_zeros((), dtype=sum_dtype)
        feature_grads, weight_grad = [], torch.zeros_like(weight) if needs_grad else None
        for rows, targets in zip(features.split(chunk_rows), labels.split(chunk_rows), strict=True):
            rows, targets = rows.to(dtype), targets[:, None]
            log_probabilities = (rows @ cast_weight.T).log_softmax(1, dtype=sum_dtype)
            total = total - log_probabilities.gather(1, targets).sum()
            if weight_grad is not None:
                logit_grad = log_probabilities.exp_()
                logit_grad.scatter_(1, targets, logit_grad.gather(1, targets) - 1)
                logit_grad = logit_grad.to(dtype)
                feature_grads.append(logit_grad @ cast_weight)
                if dtype == weight.dtype:
                    weight_grad.addmm_(logit_grad.T, rows)
                else:
                    weight_grad += logit_grad.T @ rows
        if needs_grad:
            ctx.save_for_backward(features, weight, labels, torch.cat(feature_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, labels, feature_grad, weight_grad = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the stored gradients are not differentiable
            probabilities = (features @ weight.T).softmax(1)
            logit_grad = probabilities - F.one_hot(labels, len(weight))
            feature_grad, weight_grad = logit_grad @ weight, logit_grad.T @ features
        feature_grad = feature_grad.to(features.dtype) * output_grad
        return feature_grad, weight_grad * output_grad, None, None, None
