"""Token shards in the format of llm.c and modded-nanogpt, read without loading them.

A shard is 256 little-endian int32 words (`MAGIC`, `VERSION`, the token count, zeros) and then the
tokens as uint16.
"""

import hashlib
import mmap
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian_workers.data.splits import Splits
from kenian_workers.data.storage import get_dataset_directory
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024
TOKEN_DTYPE = np.dtype("<u2")
SAMPLED_TOKENS = 2048
"""This many of a shard's first and last tokens are validated and hashed when it is opened."""

_DATASET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,127}")


@dataclass(frozen=True)
class Shard:
    """A validated shard. `stamp` is its size and modification time when it was opened."""

    path: Path
    token_count: int
    stamp: tuple[int, int]
    vocabulary: int

    @classmethod
    def open(cls, path: Path, vocabulary: int) -> "Shard":
        """Read the header of `path`, and raise `InputError` if it does not describe the file."""
        try:
            with path.open("rb") as file:
                header, status = file.read(HEADER_BYTES), os.fstat(file.fileno())
        except OSError as error:
            raise _make_shard_error(path, f"cannot be read: {error.strerror}") from error
        if len(header) < HEADER_BYTES:
            raise _make_shard_error(
                path, f"has {len(header)} bytes, less than the {HEADER_BYTES} of its header"
            )
        magic, version, token_count = struct.unpack_from("<iiI", header)
        if (magic, version) != (MAGIC, VERSION):
            raise _make_shard_error(
                path,
                f"starts with the int32 words {magic} and {version}, not {MAGIC} and {VERSION}. "
                "Only uint16 tokens after a header of 256 little-endian int32 words are supported",
            )
        if status.st_size != (expected := HEADER_BYTES + token_count * TOKEN_DTYPE.itemsize):
            raise _make_shard_error(
                path,
                f"has {status.st_size:,} bytes, but the {token_count:,} tokens that its header "
                f"declares need {expected:,}. Copy or download it again",
            )
        return cls(path, token_count, (status.st_size, status.st_mtime_ns), vocabulary)

    def read_windows(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """Return `length` tokens from each position in `starts`, as rows.

        Each window is mapped only while it is copied. A persistent mapping would count against
        the address space limit, and its pages against the resident size.
        """
        windows = np.empty((len(starts), length), np.int64)
        try:
            with self.path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != self.stamp:
                    raise _make_shard_error(self.path, "changed during the job. Submit it again")
                for window, start in zip(windows, starts, strict=True):
                    position = HEADER_BYTES + start * TOKEN_DTYPE.itemsize
                    padding = position % mmap.ALLOCATIONGRANULARITY
                    size, offset = padding + length * TOKEN_DTYPE.itemsize, position - padding
                    with mmap.mmap(
                        file.fileno(), size, access=mmap.ACCESS_READ, offset=offset
                    ) as mapping:
                        window[:] = np.frombuffer(mapping, TOKEN_DTYPE, length, padding)
        except OSError as error:
            raise _make_shard_error(self.path, f"cannot be read: {error.strerror}") from error
        if (max_token_id := int(windows.max(initial=0))) >= self.vocabulary:
            raise _make_shard_error(
                self.path,
                f"has the token id {max_token_id}, but `vocabulary` is {self.vocabulary}. Set "
                "`vocabulary` to at least the tokenizer's size",
            )
        return windows

    def compute_version(self) -> bytes:
        """Return a digest of the name, `stamp`, and the first and last `SAMPLED_TOKENS` tokens."""
        length = min(SAMPLED_TOKENS, self.token_count)
        sample = self.read_windows([0, self.token_count - length], length)
        return hashlib.sha256(f"{self.path.name} {self.stamp}".encode() + sample.tobytes()).digest()


class TokenWindows:
    """A split of consecutive windows of `context` tokens. The targets are shifted by one token.

    No window spans two shards. `rows` selects a range of the concatenated shards' windows.
    """

    def __init__(self, shards: Sequence[Shard], context: int, rows: slice = slice(None)) -> None:
        self._shards = [shard for shard in shards if shard.token_count > context]
        self._context = context
        counts = [(shard.token_count - 1) // context for shard in self._shards]
        self._first_windows = np.cumsum([0, *counts])
        self._rows = range(self._first_windows[-1])[rows]
        self.size = len(self._rows)
        versions = b"".join(shard.compute_version() for shard in self._shards)
        self.data_version = hashlib.sha256(
            f"{context} {self._rows}".encode() + versions
        ).hexdigest()

    def take(self, rows: slice | Tensor) -> Split:
        if isinstance(rows, slice):
            selected = self._rows[rows]
            indices = np.arange(selected.start, selected.stop, selected.step)
        else:
            indices = rows.numpy().astype(np.int64) + self._rows.start
        shard_indices = np.searchsorted(self._first_windows, indices, side="right") - 1
        starts = (indices - self._first_windows[shard_indices]) * self._context
        windows = np.empty((len(indices), self._context + 1), np.int64)
        for index in np.unique(shard_indices):
            is_in_shard = shard_indices == index
            windows[is_in_shard] = self._shards[index].read_windows(
                starts[is_in_shard].tolist(), self._context + 1
            )
        tokens = torch.from_numpy(windows)
        return Split(tokens[:, :-1], tokens[:, 1:])


def load_shards(
    dataset: str, vocabulary: int, context: int, evaluation_tokens: int, notes: list[str]
) -> Splits:
    """Open the shards in the directory `dataset` of `KENIAN_DATA_DIR`.

    Validation is the first `evaluation_tokens` of the `*_val_*.bin` shards, or half of them if
    they are shorter than twice that. The test split is as many tokens after those.

    Raises:
        InputError: If `dataset` is not a plain name, or shards are missing or invalid.
    """
    if not _DATASET_NAME.fullmatch(dataset):
        raise InputError(
            f"`dataset` must be the name of a directory in KENIAN_DATA_DIR, not a path: up to 128 "
            f"letters, digits and _.+- characters, starting with a letter or digit. It is "
            f"{dataset!r}."
        )
    train_shards, held_out_shards = (
        _open_shards(dataset, split, vocabulary) for split in ("train", "val")
    )
    train_paths = {shard.path.resolve() for shard in train_shards}
    if shared := train_paths & {shard.path.resolve() for shard in held_out_shards}:
        raise _make_shard_error(min(shared), "is both a training and a validation shard")
    train, held_out = (TokenWindows(shards, context) for shards in (train_shards, held_out_shards))
    for name, split, min_size in (("training", train, 1), ("validation", held_out, 2)):
        if split.size < min_size:
            raise InputError(
                f"The {name} shards of {dataset!r} hold {split.size} windows of {context + 1} "
                f"tokens, and at least {min_size} are needed. Use a smaller `context`."
            )
    size = min(held_out.size // 2, max(1, evaluation_tokens // context))
    notes.append(
        f"{dataset!r} has {train.size * context:,} training tokens in {len(train_shards)} shards. "
        f"Validation and test use {size * context:,} tokens each."
    )
    validation = TokenWindows(held_out_shards, context, slice(size))
    return Splits(train, validation, TokenWindows(held_out_shards, context, slice(size, 2 * size)))


def _open_shards(dataset: str, split: str, vocabulary: int) -> list[Shard]:
    directory, pattern = get_dataset_directory(dataset), f"*_{split}_*.bin"
    if not directory.is_dir():
        raise InputError(
            f"The worker's data directory has no directory {dataset!r}. Set KENIAN_DATA_DIR on the "
            f"workers to the directory that contains {dataset}/."
        )
    # Hidden files include the ._* metadata files that macOS adds to a copy.
    paths = sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))
    if not paths:
        raise InputError(f"The data set {dataset!r} has no token shards named {pattern}.")
    return [Shard.open(path, vocabulary) for path in paths]


def _make_shard_error(path: Path, problem: str) -> InputError:
    return InputError(f"The token shard {path.parent.name}/{path.name} {problem}.")
