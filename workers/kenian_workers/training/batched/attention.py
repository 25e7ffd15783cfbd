"""Run attention under `vmap` as one fused call, with the slots folded into the batch dimension.

Under `vmap` PyTorch loops over the slots on a CPU. On a GPU it cannot see that the inputs require
gradients, and omits the log-sum-exp that the backward pass needs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class FoldAttention(TorchFunctionMode):
    """Folds each call without a mask or dropout, and leaves the others to `vmap`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_plain = options.get("attn_mask") is None and not options.get("dropout_p")
        if func is scaled_dot_product_attention and len(args) == 3 and is_plain:
            return _Attention.apply(*args, options)
        return func(*args, **options)


class _Attention(torch.autograd.Function):
    """Only its `vmap` rule runs, on plain tensors, so autograd needs no backward method."""

    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        return scaled_dot_product_attention(query, key, value, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        tensors = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(args[:3], in_dims, strict=False)
        ]
        query, key, value = (tensor.flatten(0, 1) for tensor in tensors)
        output = scaled_dot_product_attention(query, key, value, **args[3])
        return torch.unflatten(output, 0, (info.batch_size, -1)), 0
