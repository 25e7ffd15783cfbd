"""Random vectors that depend only on a seed and an index, so every rank and device agrees."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ESTIMATE, SKETCH, PILOT, CHECK, LANCZOS = range(5)
"""Independent streams of one seed."""


def draw_signs(
    seed: int, indices: Iterable[int], size: int, prototype: Tensor, stream: int = ESTIMATE
) -> Tensor:
    """Return `size` signs for each index, with the dtype and device of `prototype`."""
    words = np.stack([_draw_words(seed, stream, index, size) for index in indices])
    bits = np.unpackbits(words.view(np.uint8), axis=1, count=size)
    return torch.from_numpy(bits).to(prototype.device).to(prototype.dtype).mul_(2).sub_(1)


def fill_uniform(row: Tensor, seed: int, index: int) -> Tensor:
    """Fill `row` with centered uniform values, to a norm of about 1, and return it.

    Unlike random signs, such a vector is almost never orthogonal to a fixed one.
    """
    integers = _draw_words(seed, LANCZOS, index, 32 * len(row)).view("<i4")[: len(row)]
    return row.copy_(torch.from_numpy(integers).to(row.device)).mul_((3 / len(row)) ** 0.5 / 2**31)


def _draw_words(seed: int, stream: int, index: int, bit_count: int) -> NDArray[np.uint64]:
    words = np.random.PCG64([seed % 2**64, stream, index]).random_raw(-(-bit_count // 64))
    return words.astype("<u8", copy=False)
