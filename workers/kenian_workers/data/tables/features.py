"""Convert a table to splits: select the input columns, split the rows, and encode each column."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kenian.tables import (
    Column,
    DecimalMark,
    Floats,
    Labels,
    Table,
    format_list,
    normalize_name,
    quote_text,
)
from kenian_workers.data.pool import ExamplePool
from kenian_workers.data.tables.encoding import ColumnNotes, FeatureLayout, Inputs, get_raw_values
from kenian_workers.data.tables.examples import make_row_splitter, open_table, read_targets
from kenian_workers.data.targets import MAX_INFERRED_CLASSES, Targets, Task
from kenian_workers.data.text import Encoding
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

_IDENTIFIER = re.compile(
    r"(?i:(?:.*[\W_])?id|index|row|no\.?|nr\.?|#|unnamed: \d+|__index_level_\d+__|)|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that a spec names. All others are inputs, with types inferred from the cells."""

    target: str
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    group: str | None = None


def read_examples(
    path: Path,
    roles: ColumnRoles,
    notes: list[str],
    *,
    task: Task = "auto",
    encoding: Encoding = "utf-8",
    decimal: DecimalMark | None = None,
) -> ExamplePool:
    """Read a table's examples. The `notes` that it appends describe the fixed split."""
    with open_table(path, roles.target, notes, encoding=encoding, decimal=decimal) as table:
        return _build_pool(table, roles, task)


def _build_pool(table: Table, roles: ColumnRoles, task: Task) -> ExamplePool:
    notes = table.notes
    target = table.find_column(roles.target, "target")
    group = None if roles.group is None else table.find_column(roles.group, "group")
    ignored, categorical, numeric = (
        {index for name in getattr(roles, role) for index in table.find_columns(name, role)}
        for role in ("ignore", "categorical", "numeric")
    )
    table, targets = read_targets(table, target, task, target in categorical)
    column_notes: ColumnNotes = defaultdict(list)
    inputs: Inputs = []
    for index in _select_input_columns(table, ignored | {target, group}):
        column = table.get_column(index)
        content = (
            column.read_verbatim_labels() if index in categorical else column.read(index in numeric)
        )
        if index not in categorical | numeric:
            if not isinstance(content, Labels) and _is_identifier(
                table.names[index], column, content, targets
            ):
                content = Labels.from_numbers(content)
            if isinstance(content, Labels) and _is_mostly_distinct(content):
                note = "Left out as row numbers, identifiers or free text"
                column_notes[note].append(column.name)
                continue
        inputs.append((column.name, content))

    get_split_rows = make_row_splitter(
        table, (get_raw_values(content) for _, content in inputs), targets, roles.group
    )
    layout = FeatureLayout(inputs, (rows := get_split_rows(0)).train, column_notes)
    notes.extend(f"{note}: {format_list(names)}." for note, names in column_notes.items())
    if not layout.width:
        raise InputError(" ".join(["No column is left as an input; `numeric` keeps one.", *notes]))
    notes.append(rows.describe_sizes())
    return ExamplePool(
        Split(layout.store(inputs), targets.to_tensor()),
        get_split_rows,
        targets.classes,
        layout.fit,
    )


def _select_input_columns(table: Table, excluded: set[int | None]) -> list[int]:
    """Return the columns not in `excluded`, sorted by name to be independent of file order."""
    indices, first_indices = [], dict[str, int]()
    for index, name in enumerate(table.names):
        if index in excluded or (
            not name and table.cells.column(index).null_count == len(table.rows)
        ):
            continue
        if name and first_indices.setdefault(name, index) != index:
            raise table.create_duplicate_error(first_indices[name], index)
        indices.append(index)
    return sorted(
        indices, key=lambda index: (normalize_name(table.names[index]), table.names[index])
    )


def _is_identifier(name: str, column: Column, values: Floats, targets: Targets) -> bool:
    """Return whether an integer column is an id or a row number, which can leak the target."""
    observed = values[~np.isnan(values)]
    if column.unit or not np.array_equal(observed, observed.round()):
        return False
    if _IDENTIFIER.fullmatch(name):
        return True
    differences = np.diff(np.unique(observed))
    if len(differences) + 1 < max(0.98 * len(observed), len(values) / 2):
        return False
    if np.median(differences) == differences.min():
        return True
    if _is_sorted(observed) and _are_targets_sorted(targets):
        raise InputError(
            f"The rows are in the order of both the target and {quote_text(column.name)}, whose "
            "whole numbers all differ. Name it in `ignore` if it numbers the rows, or else in "
            "`numeric`."
        )
    return False


def _is_sorted(values: Floats) -> bool:
    differences = np.diff(values)
    return bool((differences >= 0).all() or (differences <= 0).all())


def _are_targets_sorted(targets: Targets) -> bool:
    values = targets.values.ravel()
    change_count = int(np.count_nonzero(np.diff(values)))
    return _is_sorted(values) or change_count < 2 * (targets.classes or 0)


def _is_mostly_distinct(labels: Labels) -> bool:
    observed_count = int(np.count_nonzero(labels.codes >= 0))
    return len(labels.names) > max(MAX_INFERRED_CLASSES, observed_count) // 2
