"""One-pass text workloads whose runs take a fraction of a second, and have little noise."""

import torch
from torch import nn

from kenian_workers import Split, Workload, register_workload
from kenian_workers.data.bundled import load_python_reference
from kenian_workers.models import GPT

VOCABULARY = 32  # the commonest characters; the last id stands for all others


def load_windows(length: int, stride: int) -> list[torch.Tensor]:
    """Return windows of character ids for training, validation and test, from separate passages."""
    text = torch.tensor([*" ".join(load_python_reference().lower().split()).encode()])
    ranks = text.bincount().argsort(descending=True, stable=True).argsort()
    tokens = ranks[text].clamp(max=VOCABULARY - 1)
    passages = tokens[: len(tokens) // 512 * 512].view(-1, 512)
    remainders = torch.arange(len(passages)) % 8
    masks = remainders > 1, remainders == 0, remainders == 1
    return [passages[rows].unfold(1, length, stride).flatten(0, 1) for rows in masks]


@register_workload("char-mlp", rates=[3e-3, 1e-2, 3e-2], steps=100, batch_size=32, evaluations=1)
def build_char_mlp(width: int = 32, windows: int = 4096) -> Workload:
    """The next character from the last four, in less than one pass over Python's reference."""
    train, *held_out = load_windows(5, 1)
    thinned = [train[:: len(train) // windows], *(w[:: len(w) * 4 // windows] for w in held_out)]
    splits = [Split(w[:, :-1].clone(), w[:, -1].clone()) for w in thinned]
    return Workload(
        build_model=lambda: nn.Sequential(
            nn.Embedding(VOCABULARY, 8),
            nn.Flatten(),
            nn.Linear(32, width),
            nn.GELU(),
            nn.Linear(width, VOCABULARY),
        ),
        loss_fn=nn.CrossEntropyLoss(),
        **dict(zip(("train", "validation", "test"), splits, strict=True)),
        pack_width=32,
    )


@register_workload("char-gpt", rates=[3e-3, 1e-2, 3e-2], steps=30, batch_size=8, evaluations=1)
def build_char_gpt() -> Workload:
    """A one-block transformer of width 8 on the same text."""
    train, *held_out = load_windows(9, 8)
    splits = [
        Split(w[:, :-1], w[:, 1:]) for w in (train[::64], *(w[:: len(w) // 64] for w in held_out))
    ]
    return Workload(
        build_model=lambda: GPT(VOCABULARY, context=8, width=8, depth=1, heads=1, dropout=0.0),
        loss_fn=lambda logits, targets: nn.functional.cross_entropy(
            logits.flatten(0, -2), targets.flatten()
        ),
        **dict(zip(("train", "validation", "test"), splits, strict=True)),
        pack_width=32,
    )
