"""Training, validation and test splits. They depend only on the data and the split seed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Examples

MIN_EXAMPLES = 20
MAX_VALIDATION_ROWS = 10_000
MAX_TEST_ROWS = 50_000

Indices = NDArray[np.intp]


class Splits(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples


class Rows(NamedTuple):
    """The row indices of each split, shuffled."""

    train: Indices
    validation: Indices
    test: Indices

    def describe_sizes(self) -> str:
        train, validation, test = map(len, self)
        return f"{train:,} examples train, {validation:,} validate and {test:,} test."


def check_example_count(count: int) -> None:
    if count < MIN_EXAMPLES:
        raise InputError(
            f"The data has {count} usable examples. Training, validation and test need at least "
            f"{MIN_EXAMPLES} in total."
        )


def split_rows(
    groups: Indices, classes: NDArray[Any] | None, seed: int = 0, held_out: float = 0.15
) -> Rows:
    """Return a random split, stratified by `classes`, that keeps each group of rows together.

    `groups[i]` is the first row of row i's group. Validation and test each get the fraction
    `held_out` of the groups, up to `MAX_VALIDATION_ROWS` and `MAX_TEST_ROWS`. A class with too few
    groups to split stays in training.
    """
    check_example_count(len(groups))
    order = np.random.RandomState(seed).permutation(len(groups))
    first_rows = order[groups[order] == order]
    strata = np.zeros(len(first_rows), np.int16) if classes is None else classes[first_rows]
    by_stratum = np.argsort(strata.astype(np.int16), kind="stable")
    sizes = np.bincount(strata)
    rank = np.arange(len(first_rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    quantile = np.empty(len(groups))
    quantile[first_rows[by_stratum]] = (rank + 0.5) / np.repeat(sizes, sizes)

    validation_fraction = min(held_out, MAX_VALIDATION_ROWS / len(groups))
    test_fraction = min(held_out, MAX_TEST_ROWS / len(groups))
    row_quantiles = quantile[groups[order]]
    is_validation = row_quantiles < validation_fraction
    is_train = row_quantiles >= validation_fraction + test_fraction
    rows = Rows(order[is_train], order[is_validation], order[~is_validation & ~is_train])
    if not all(map(len, rows)):
        raise InputError(
            f"The data is too small to split: no class has over {sizes.max()} distinct examples "
            "or groups, and examples with equal inputs stay in one split. Check the target and "
            "`group`; a `group` of row numbers allows equal inputs in different splits."
        )
    return rows


def group_duplicates(columns: Iterable[NDArray[Any]], row_count: int, notes: list[str]) -> Indices:
    """Return, for each row, the first row with equal inputs, so that duplicates share a split.

    Each of `columns` has the rows along its first dimension.
    """
    generator = np.random.RandomState(0)
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        flat = np.ascontiguousarray(column).reshape(row_count, -1)
        bits = flat.view(f"u{flat.itemsize}")
        if flat.itemsize == 8:  # round numbers differ only in high bits, which a product would lose
            bits = bits.view(np.uint32)
        weights = generator.randint(2**64, size=bits.shape[1], dtype=np.uint64)
        hashes += np.einsum("ij,j->i", bits, weights)
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if duplicate_count := row_count - len(first_rows):
        notes.append(
            f"Examples that repeat another's inputs ({duplicate_count:,}) stay in its split."
        )
    return first_rows[inverse]
