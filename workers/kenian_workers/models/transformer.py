"""Pre-norm GELU transformers: a vision transformer and a decoder with tied embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

INITIAL_STD = 0.02


class Attention(nn.Module):
    """Multi-head self-attention over (batch, tokens, width)."""

    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
        self.num_heads = heads
        self.causal = causal
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, token_count, width = x.shape
        qkv = self.qkv(x).view(batch_size, token_count, 3, self.num_heads, width // self.num_heads)
        query, key, value = (projection.transpose(1, 2) for projection in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        output: Tensor = self.out(attended.transpose(1, 2).reshape(batch_size, token_count, width))
        return output


class Block(nn.Module):
    """Attention, then a feed-forward layer four times as wide, each on a residual branch."""

    def __init__(self, width: int, heads: int, dropout: float, *, causal: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, causal=causal)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.gelu = nn.GELU()
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))
        return output


class Transformer(nn.Module):
    """The base of `ViT` and `GPT`: learned positions, a stack of blocks and a final norm."""

    def __init__(
        self, token_count: int, width: int, depth: int, heads: int, dropout: float, *, causal: bool
    ) -> None:
        super().__init__()
        self.positions = nn.Embedding(token_count, width)
        self.blocks = nn.Sequential(
            *(Block(width, heads, dropout, causal=causal) for _ in range(depth))
        )
        self.norm = nn.LayerNorm(width)

    def encode(self, x: Tensor) -> Tensor:
        batch_size, token_count, _ = x.shape
        # A look-up for each sample gives every layer a batch dimension, as per-sample traces need.
        position_ids = torch.arange(token_count, device=x.device).expand(batch_size, token_count)
        encoded: Tensor = self.norm(self.blocks(x + self.positions(position_ids)))
        return encoded

    def initialize(self) -> None:
        """Draw every matrix from N(0, `INITIAL_STD`²), and zero every bias."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=INITIAL_STD)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)


class ViT(Transformer):
    """Maps (batch, channels, rows, columns) to (batch, outputs), with mean pooling of patches."""

    def __init__(
        self,
        image_shape: Sequence[int],
        outputs: int,
        *,
        patch: int = 4,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        channels, rows, columns = image_shape
        if rows % patch or columns % patch:
            raise ValueError(f"patch ({patch}) must divide the images' size ({rows}×{columns})")
        token_count = (rows // patch) * (columns // patch)
        super().__init__(token_count, width, depth, heads, dropout, causal=False)
        self.patch = patch
        self.embedding = nn.Linear(channels * patch * patch, width)
        self.head = nn.Linear(width, outputs)
        self.initialize()

    def forward(self, images: Tensor) -> Tensor:
        batch_size, channels, rows, columns = images.shape
        size = self.patch
        grid = images.reshape(batch_size, channels, rows // size, size, columns // size, size)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(batch_size, -1, channels * size * size)
        outputs: Tensor = self.head(self.encode(self.embedding(patches)).mean(1))
        return outputs


class GPT(Transformer):
    """Maps (batch, tokens) to next-token logits (batch, tokens, vocabulary).

    The output layer shares the embedding's weight.
    """

    def __init__(
        self,
        vocabulary: int,
        *,
        context: int = 64,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(context, width, depth, heads, dropout, causal=True)
        self.embedding = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        self.initialize()

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encode(self.embedding(tokens)))
        return logits
