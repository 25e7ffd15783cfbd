"""An uploaded table of texts and labels, as tokens for a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenian_workers.data.pool import ExamplePool
from kenian_workers.data.tables import read_texts
from kenian_workers.data.text import Encoding, normalize_text
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

PADDING_ID = -1
MAX_TOKENS = 250_000_000
MAX_CHARACTERS_PER_TOKEN = 32
"""An upper bound on a token's length, used to truncate a text before it is tokenized."""


def read_labelled_texts(
    path: Path,
    columns: Sequence[str],
    target: str,
    group: str | None,
    encoding: Encoding,
    tokenizer: Any,
    max_tokens: int,
    notes: list[str],
) -> ExamplePool:
    """Return a pool with inputs of shape (examples, 2, tokens): token ids and segment ids."""
    texts, targets, get_split_rows = read_texts(
        path, list(columns), target, notes, task="classification", encoding=encoding, group=group
    )
    tokens = _tokenize_texts(texts, tokenizer, max_tokens, notes)
    stored = Split(torch.from_numpy(tokens), targets.to_tensor())
    return ExamplePool(stored, get_split_rows, targets.classes, fit=lambda train: Tensor.long)


def _tokenize_texts(
    texts: list[list[str]], tokenizer: Any, max_tokens: int, notes: list[str]
) -> np.ndarray:
    row_count, truncated_count = len(texts[0]), 0
    if row_count * max_tokens > MAX_TOKENS:
        raise InputError(
            f"{row_count:,} texts of `max_tokens` {max_tokens} are over the limit of "
            f"{MAX_TOKENS:,} tokens."
        )
    tokenizer.enable_truncation(max_tokens)
    tokens = np.full((row_count, 2, max_tokens), PADDING_ID, np.int32)
    for start in range(0, row_count, 1024):
        columns = [
            [
                normalize_text(text)[: MAX_CHARACTERS_PER_TOKEN * max_tokens]
                for text in column[start : start + 1024]
            ]
            for column in texts
        ]
        inputs = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        for row, encoded in enumerate(tokenizer.encode_batch_fast(inputs), start):
            tokens[row, :, : len(encoded)] = encoded.ids, encoded.type_ids
            truncated_count += len(encoded) == max_tokens
    if truncated_count:
        notes.append(
            f"Texts that reach `max_tokens` ({truncated_count:,}) were cut at {max_tokens} tokens."
        )
    return tokens


def trim_padding(tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Trim a batch to the length of its longest text."""
    max_length = int((tokens[:, 0] != PADDING_ID).sum(1).max())
    return tokens[:, :, : max(1, max_length)], labels
