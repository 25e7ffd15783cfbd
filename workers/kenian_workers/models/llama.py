"""A Llama-style decoder that returns its own next-token loss."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kenian_workers.models.chunked_loss import compute_linear_cross_entropy

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0


class RotaryEmbedding(nn.Module):
    """Rotates features i and i + head_size / 2 at position t by t · ROPE_BASE^(-2i / head_size)."""

    cos: Tensor
    sin: Tensor

    def __init__(self, context: int, head_size: int) -> None:
        super().__init__()
        # NumPy, because these operations on the meta device would import PyTorch's compiler.
        angles = np.outer(
            np.arange(context), ROPE_BASE ** -(np.arange(0, head_size, 2) / head_size)
        )
        cos, sin = np.cos(angles), np.sin(angles)
        for name, halves in {"cos": (cos, cos), "sin": (-sin, sin)}.items():
            table = np.concatenate(halves, axis=1, dtype=np.float32)[:, None]
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Rotate `x`, shaped (batch, tokens, heads, head_size)."""
        length, half = x.shape[1], x.shape[-1] // 2
        return x * self.cos[:length] + x.roll(half, -1) * self.sin[:length]


class LlamaBlock(nn.Module):
    """Causal attention with QK-norm and RoPE, then SwiGLU, each on a pre-norm residual branch.

    Every projection is a separate matrix, so that Muon and SOAP precondition each separately.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        multiple = 64 if width >= 256 else 8
        hidden_size = multiple * math.ceil(8 * width / 3 / multiple)  # 8 · width² weights in all
        self.attention_norm = nn.RMSNorm(width, NORM_EPS)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.query_norm = nn.RMSNorm(width // heads, NORM_EPS)
        self.key_norm = nn.RMSNorm(width // heads, NORM_EPS)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, NORM_EPS)
        self.gate = nn.Linear(width, hidden_size, bias=False)
        self.up = nn.Linear(width, hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, width, bias=False)

    def forward(self, x: Tensor, rotate: RotaryEmbedding) -> Tensor:
        normed, shape = self.attention_norm(x), (*x.shape[:2], self.num_heads, -1)
        # Under autocast the norms run in the residual stream's float32.
        query = rotate(self.query_norm(self.query(normed).view(shape).to(x.dtype)))
        key = rotate(self.key_norm(self.key(normed).view(shape).to(x.dtype)))
        value = self.value(normed).view(shape)
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal=True
        )
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        normed = self.mlp_norm(x)
        output: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return output


class Llama(nn.Module):
    """A decoder with RMSNorm, RoPE, QK-norm, SwiGLU, an untied head and no biases.

    Args:
        vocabulary: The number of token ids.
        context: The maximum sequence length.
        width: The size of the residual stream.
        depth: The number of blocks.
        heads: The number of attention heads. `width / heads` must be an even integer.

    Raises:
        ValueError: If `width` is not a multiple of `2 * heads`.

    Examples:
        >>> tokens = torch.randint(256, (2, 9))
        >>> Llama(256, context=8, width=16)(tokens[:, :-1], labels=tokens[:, 1:]).shape
        torch.Size([])
    """

    def __init__(
        self, vocabulary: int, *, context: int = 64, width: int = 64, depth: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(
                f"width ({width}) must be a multiple of twice heads ({heads}), because RoPE "
                "rotates pairs of features"
            )
        self.embedding = nn.Embedding(vocabulary, width)
        self.rotary = RotaryEmbedding(context, width // heads)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads) for _ in range(depth))
        self.norm = nn.RMSNorm(width, NORM_EPS)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # the standard deviation is 0.02 at width 768
                scale = 2 * depth if name.endswith(("out.weight", "down.weight")) else 1
                nn.init.normal_(weight, std=(3 * scale * weight.shape[1]) ** -0.5)

    def encode(self, tokens: Tensor) -> Tensor:
        """Return the head's inputs, shaped (batch, tokens, width)."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.rotary)
        features: Tensor = self.norm(x)
        return features

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy. `labels[i, t]` is the token after `tokens[i, t]`."""
        return compute_linear_cross_entropy(self.encode(tokens), self.head, labels)
