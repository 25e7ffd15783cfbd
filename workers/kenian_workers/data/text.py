"""Read an uploaded text, split it, and divide its tokens into windows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian_workers.data.splits import Splits
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Selection, Split

MAX_TEXT_BYTES = 1 << 30
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_CHARACTERS = 1 << 20
MIN_DUPLICATE_LINE_LENGTH = 40
"""Shorter lines, such as headings and closing brackets, repeat naturally, so they are kept."""

# About 4,000 characters that end with a word, where tokenizers start a new token anyway.
_TEXT_CHUNK = re.compile(r".{1,4096}(?:(?<=\S)(?= )|\Z)|.{1,4096}", re.DOTALL)

Encoding = Literal[
    "utf-8",
    "utf-16",
    "cp1250",
    "cp1251",
    "cp1252",
    "mac-roman",
    "cp932",
    "cp949",
    "gb18030",
    "big5",
]


def check_file_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise InputError(f"The file has {size:,} bytes, and the limit is {limit:,}.")


def read_text(path: Path, encoding: Encoding) -> str:
    """Return the text of `path`, without a byte-order mark and with `\\n` line endings."""
    check_file_size(path, MAX_TEXT_BYTES)
    remedy = (
        "Save it as UTF-8, or set `encoding`: Windows programs often write cp1252 or utf-16. "
        "Compressed files, workbooks and documents must first be saved as plain text or CSV."
    )
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"The file is not {encoding} text ({error}). {remedy}") from error
    if "\0" in text:
        raise InputError(f"The file is not {encoding} text: it has zero bytes. {remedy}")
    return text


def normalize_text(text: str) -> str:
    """Apply NFC, replace no-break spaces, and strip trailing whitespace from lines."""
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    if " \n" in text or "\t\n" in text:
        text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return text.rstrip().lstrip("\n")


class Passages:
    """A text divided into at least 20 passages. Two are held out: with seed 0, the last two."""

    def __init__(self, text: str) -> None:
        size = max(1, min(int(HELD_OUT_FRACTION * len(text)), MAX_HELD_OUT_CHARACTERS))
        count = max(3, len(text) // size)
        starts = [_find_line_start(text, len(text) - k * size, size // 4) for k in range(1, count)]
        self.texts = [text[a:b] for a, b in pairwise([0, *reversed(starts), len(text)])]
        lines = Counter(chain.from_iterable(map(_get_long_lines, self.texts)))
        self._duplicate_counts = {line: n for line, n in lines.items() if n > 1}

    def hold_out(self, seed: int, notes: list[str]) -> dict[int, str]:
        """Return the validation and test passages by index, without duplicated long lines."""
        count = len(self.texts)
        order = np.random.RandomState(seed).permutation(count) if seed else np.arange(count)
        held_out = {int(index): self.texts[index] for index in order[-2:]}
        validation_lines, test_lines = map(Counter, map(_get_long_lines, held_out.values()))
        counts = validation_lines + test_lines
        duplicates = {line for line, n in counts.items() if self._duplicate_counts.get(line, 0) > n}
        dropped_count = 0
        for index, earlier_lines in zip(
            list(held_out), [duplicates, duplicates | validation_lines.keys()], strict=True
        ):
            lines = held_out[index].split("\n")
            unique_lines = [line for line in lines if line not in earlier_lines]
            held_out[index] = "\n".join(unique_lines)
            dropped_count += len(lines) - len(unique_lines)
        if dropped_count:
            notes.append(
                f"Held-out lines that an earlier split has too ({dropped_count:,}) were left out."
            )
        return held_out


def _get_long_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if len(line) >= MIN_DUPLICATE_LINE_LENGTH]


def _find_line_start(text: str, position: int, max_distance: int) -> int:
    return text.rfind("\n", max(0, position - max_distance), position) + 1 or position


def encode_bytes(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(text, "utf-8"), np.uint8))


def encode_subwords(tokenizer: Any, text: str) -> Tensor:
    """Tokenize a few paragraphs at a time: a tokenizer needs hundreds of bytes for each token."""
    chunks = _TEXT_CHUNK.findall(text)
    batches = (chunks[start : start + 256] for start in range(0, max(1, len(chunks)), 256))
    return torch.from_numpy(np.concatenate([encode_chunks(tokenizer, batch) for batch in batches]))


def encode_chunks(tokenizer: Any, chunks: list[str]) -> NDArray[np.int32]:
    """Return the concatenated tokens of `chunks`, without special tokens."""
    encodings = tokenizer.encode_batch_fast(chunks, add_special_tokens=False)
    return np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)


def make_text_splitter(
    text: str,
    tokenize: Callable[[str], Tensor],
    context: int,
    held_out_tokens: tuple[int, int],
    notes: list[str],
) -> Callable[[int], Splits]:
    """Return `seed -> Splits`, with validation and test subsampled to `held_out_tokens`.

    Training windows are views of the one tokenized text. The notes describe the fixed split.
    """
    passages = Passages(text)
    passage_tokens = [tokenize(passage) for passage in passages.texts]
    offsets = np.cumsum([0, *map(len, passage_tokens)])
    stored = make_token_windows(torch.cat(passage_tokens), context, "train")

    def create_splits(seed: int, notes: list[str]) -> Splits:
        starts, subsampled = torch.arange(stored.size) * context, []
        held_out = passages.hold_out(seed, notes).items()
        for (index, passage), name, max_tokens in zip(
            held_out, Splits._fields[1:], held_out_tokens, strict=True
        ):
            starts = starts[(starts + context < offsets[index]) | (starts >= offsets[index + 1])]
            split = make_token_windows(tokenize(passage), context, name)
            count = min(split.size, max(1, max_tokens // context))
            subsampled.append(split.take(torch.arange(count) * split.size // count))
        return Splits(Selection(stored, starts // context), *subsampled)

    fixed_splits = create_splits(0, notes)

    def get_splits(seed: int) -> Splits:
        for candidate_seed in range(seed, seed + len(passages.texts)) if seed else ():
            with suppress(InputError):  # the passage is mostly duplicate lines
                return create_splits(candidate_seed, [])
        return fixed_splits

    return get_splits


def make_token_windows(tokens: Tensor, context: int, split: str) -> Split:
    """Return non-overlapping windows as views of `tokens`, with the next tokens as targets."""
    if len(tokens) <= context:
        raise InputError(
            f"The text is too short: its {split} split has {len(tokens)} tokens, not counting "
            f"lines that it repeats from an earlier split, and needs {context + 1}. Give more "
            "text or a smaller `context`."
        )
    end = (len(tokens) - 1) // context * context
    return Split(tokens[:end].view(-1, context), tokens[1 : end + 1].view(-1, context))
