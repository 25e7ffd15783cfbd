"""Encode columns as a matrix: scaled numbers, missing-value flags, and one-hot categories."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kenian.tables import Floats, Labels
from kenian_workers.data.scaling import Scaler
from kenian_workers.data.splits import Indices
from kenian_workers.errors import InputError

MAX_CATEGORIES = 100
MAX_INPUT_VALUES = 500_000_000
BLOCK_ROWS = 4000
BLOCK_VALUES = 1 << 16

Inputs = list[tuple[str, Floats | Labels]]
ColumnNotes = defaultdict[str, list[str]]
"""For each preprocessing note, the names of the columns that it applies to."""


def get_raw_values(content: Floats | Labels) -> NDArray[Any]:
    return content.codes if isinstance(content, Labels) else content


class FeatureLayout:
    """The mapping from a table's columns to the model's input features.

    The fixed split's training rows determine the feature count, so that one model fits every split.
    Scales and categories are fitted on each split's training rows.
    """

    def __init__(self, inputs: Inputs, train_rows: Indices, column_notes: ColumnNotes) -> None:
        self.width = 0
        self._used_indices: list[int] = []
        self._numeric_features: dict[int, int] = {}  # from a stored column to its feature index
        self._missing_flag_features: dict[int, int] = {}
        self._category_features: dict[int, range] = {}
        for index, (name, content) in enumerate(inputs):
            first_feature, column = self.width, len(self._used_indices)
            values = get_raw_values(content)
            if isinstance(content, Labels):
                count = len(_sort_by_frequency(values[train_rows]))
                if count > 1:
                    self.width += min(count, MAX_CATEGORIES)
                    self._category_features[column] = range(first_feature, self.width)
                    note = "Read as categories"
                    if count > MAX_CATEGORIES:
                        note = f"Only the {MAX_CATEGORIES} commonest categories count"
                    column_notes[note].append(name)
                _check_value_count(len(values), self.width)
            else:
                observed = _drop_missing(values[train_rows])
                if has_variance := _has_variance(observed):
                    self._numeric_features[column] = self.width
                    self.width += 1
                if np.isnan(values).any() if has_variance else 0 < len(observed) < len(train_rows):
                    self._missing_flag_features[column] = self.width
                    self.width += 1
                    note = "Gaps were filled with the training mean, and flagged"
                    column_notes[note].append(name)
            if self.width == first_feature:
                column_notes["Left out as empty or constant"].append(name)
            else:
                self._used_indices.append(index)

    def store(self, inputs: Inputs) -> Tensor:
        """Stack the used columns: numbers with NaN if missing, and category codes."""
        columns = [get_raw_values(inputs[index][1]) for index in self._used_indices]
        stored = torch.empty(len(columns[0]), len(columns), dtype=torch.float64)
        for start in range(0, len(stored), BLOCK_ROWS):
            block = np.stack([x[start : start + BLOCK_ROWS] for x in columns], dtype=np.float64)
            stored[start : start + BLOCK_ROWS] = torch.from_numpy(block).T
        return stored

    def fit(self, train: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the encoder of stored rows. A feature absent or constant in `train` is 0."""
        columns = train.numpy().T
        mean, deviation = torch.zeros(2, len(self._numeric_features), dtype=torch.float64)
        for index, column in enumerate(self._numeric_features):
            observed = _drop_missing(columns[column].copy())
            mean[index], deviation[index] = (
                (observed.mean(), observed.std()) if _has_variance(observed) else (0, np.inf)
            )
        one_hots = [
            (column, feature, int(code))
            for column, features in self._category_features.items()
            for feature, code in zip(
                features,
                np.sort(_sort_by_frequency(columns[column])[: len(features)]),
                strict=False,
            )
        ]
        category_columns, features, codes = torch.tensor(one_hots, dtype=torch.long).view(-1, 3).T
        numeric_indices, flag_indices = (
            torch.tensor([list(mapping), list(mapping.values())], dtype=torch.long)
            for mapping in (self._numeric_features, self._missing_flag_features)
        )
        scale, block_rows = Scaler(mean, deviation), max(64, BLOCK_VALUES // self.width)

        def encode_inputs(stored: Tensor) -> Tensor:
            if len(self._numeric_features) == self.width:
                return scale(stored).nan_to_num_()
            inputs = torch.zeros(len(stored), self.width)
            for start in range(0, len(stored), block_rows):  # a block fits in the CPU cache
                block = slice(start, start + block_rows)
                rows, output = stored[block], inputs[block]
                scaled = scale(rows.index_select(1, numeric_indices[0])).nan_to_num_()
                is_missing = rows.index_select(1, flag_indices[0]).isnan()
                is_category = rows.index_select(1, category_columns) == codes
                output.index_copy_(1, numeric_indices[1], scaled)
                output.index_copy_(1, flag_indices[1], is_missing.float())
                output.index_copy_(1, features, is_category.float())
            return inputs

        return encode_inputs


def _sort_by_frequency(codes: NDArray[Any]) -> NDArray[Any]:
    """Return the codes that occur, most frequent first. A missing value has the code -1."""
    counts = np.bincount(codes.astype(np.intp) + 1)
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)] - 1


def _drop_missing(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _has_variance(values: Floats) -> bool:
    return bool(len(values) and values.min() < values.max())


def _check_value_count(row_count: int, feature_count: int) -> None:
    if row_count * feature_count > MAX_INPUT_VALUES:
        raise InputError(
            f"After one-hot encoding the table has over {MAX_INPUT_VALUES:,} values, "
            "the limit. Name some text columns in `ignore`."
        )
