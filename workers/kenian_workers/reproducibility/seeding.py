"""Seeds for each purpose of a trial's random draws, which are reseeded at every step.

The draws for one purpose therefore cannot shift those for another, and a checkpoint needs no
generator state.
"""

import hashlib
import random
from typing import Literal

import numpy as np
import torch

Purpose = Literal[
    "data",
    "split",
    "weights",
    "building",
    "order",
    "augmentation",
    "dropout",
    "optimizer",
    "penalty",
    "evaluation",
]


def derive_seed(seed: int, purpose: Purpose) -> int:
    """Return the base seed for `purpose`; step n uses this plus n."""
    digest = hashlib.sha256(f"{purpose} {seed}".encode()).digest()
    return int.from_bytes(digest[:7])


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_globally(seed: int) -> None:
    """Seed the global generators of PyTorch, NumPy and `random`."""
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
