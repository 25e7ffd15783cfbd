"""Data that needs no download: generated, or shipped with Python and scikit-learn."""

from functools import partial
from importlib.metadata import distribution

import numpy as np
import torch

from kenian_workers.data.pool import ExamplePool
from kenian_workers.data.splits import Rows, split_rows
from kenian_workers.plugins.workload import Split

FRIEDMAN_FEATURES = 10
FRIEDMAN_HELD_OUT_ROWS = (1000, 4000)
FRIEDMAN_SPARE_ROWS = 100_000
"""Rows that the fixed split leaves unused, so that the splits of two seeds barely overlap."""


def generate_friedman(train_size: int, noise: float) -> ExamplePool:
    """Generate Friedman-1: 10 sin(π x₀x₁) + 20 (x₂ − ½)² + 10 x₃ + 5 x₄ + noise; 10 features."""

    def sample_split(seed: int, size: int) -> Split:
        generator = np.random.RandomState(seed)  # NumPy never changes this generator's stream
        x = generator.uniform(size=(size, FRIEDMAN_FEATURES))
        y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
        y += 10 * x[:, 3] + 5 * x[:, 4] + noise * generator.standard_normal(size)
        return Split(torch.from_numpy(x), torch.from_numpy(y[:, None]))

    sizes = (train_size, *FRIEDMAN_HELD_OUT_ROWS, FRIEDMAN_SPARE_ROWS)
    splits = [sample_split(seed, size) for seed, size in enumerate(sizes)]
    stored = Split(*map(torch.cat, zip(*splits, strict=True)))

    def get_split_rows(seed: int) -> Rows:
        row_count = stored.size
        order = np.random.RandomState(seed).permutation(row_count) if seed else np.arange(row_count)
        return Rows(*np.split(order, np.cumsum(sizes[:3]))[:3])

    return ExamplePool(stored, get_split_rows, None)


def load_digits() -> ExamplePool:
    """Load the 1,797 digits of E. Alpaydin and C. Kaynak, as uint8 of shape (1, 8, 8)."""
    # Importing scikit-learn to call its loader takes longer than a trial on this data.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",", dtype=np.uint8)
    pixels, labels = table[:, :-1], table[:, -1].astype(np.int64)
    stored = Split(torch.from_numpy(pixels).reshape(-1, 1, 8, 8), torch.from_numpy(labels))
    return ExamplePool(stored, partial(split_rows, np.arange(len(table)), labels, held_out=0.2), 10)


def load_python_reference() -> str:
    """Return the text of Python's `help()` topics, without repeated paragraphs."""
    from pydoc_data.topics import topics

    paragraphs = (
        paragraph.strip("\n") for key in sorted(topics) for paragraph in topics[key].split("\n\n")
    )
    return "\n\n".join(dict.fromkeys(paragraphs))
