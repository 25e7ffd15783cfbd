"""A seeded permutation whose memory use is bounded for any size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_STORED_ROWS = 1 << 20
FEISTEL_ROUNDS = 6


class Permutation:
    """A permutation of `range(size)`, read by slices.

    Up to `MAX_STORED_ROWS` it is an array. Above that, a Feistel network computes each slice.
    """

    def __init__(self, size: int, entropy: Sequence[int]) -> None:
        generator = np.random.default_rng(entropy)
        self._size, self._half_bits = size, ((size - 1).bit_length() + 1) // 2
        self._stored = generator.permutation(size) if size <= MAX_STORED_ROWS else None
        self._keys = generator.integers(2**64, size=FEISTEL_ROUNDS, dtype=np.uint64)

    def __getitem__(self, positions: slice) -> NDArray[np.int64]:
        if self._stored is not None:
            return self._stored[positions]
        values = self._encrypt_values(np.arange(*positions.indices(self._size), dtype=np.uint64))
        # Cycle walking: the network permutes a power of 4, so out-of-range values are re-encrypted.
        while (is_outside := values >= self._size).any():
            values[is_outside] = self._encrypt_values(values[is_outside])
        return values.astype(np.int64)

    def _encrypt_values(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bit_count = self._half_bits
        left, right = values >> bit_count, values & ((1 << bit_count) - 1)
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (64 - bit_count))
        return (left << bit_count | right).astype(np.uint64)
