"""Open an uploaded table, select the rows that have a target, and split them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kenian.tables import (
    DecimalMark,
    Floats,
    Labels,
    Table,
    TableError,
    normalize_name,
    quote_text,
    read_table,
)
from kenian_workers.data.splits import Rows, check_example_count, group_duplicates, split_rows
from kenian_workers.data.targets import Targets, Task, infer_numeric_targets, make_class_targets
from kenian_workers.data.text import MAX_TEXT_BYTES, Encoding, check_file_size
from kenian_workers.errors import InputError

_REMEDIES = {
    "decimal": " Set `decimal`.",
    "encoding": " Or set `encoding`: Windows programs often write cp1252 or utf-16.",
    "ignore": " Correct or empty the cell, or name the column in `categorical` or `ignore`.",
}


@contextmanager
def open_table(
    path: Path,
    target: str,
    notes: list[str],
    *,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark | None = None,
) -> Iterator[Table]:
    """Yield the table, converting a `TableError` to an `InputError` that names the setting."""
    check_file_size(path, MAX_TEXT_BYTES)

    def has_target(row: list[str]) -> bool:
        return normalize_name(target) in map(normalize_name, row)

    try:
        yield read_table(path.read_bytes(), has_target, notes, encoding=encoding, decimal=decimal)
    except TableError as error:
        raise InputError(f"{error}{_REMEDIES.get(error.setting or '', '')}") from error


def read_targets(
    table: Table, column_index: int, task: Task, verbatim: bool = False
) -> tuple[Table, Targets]:
    """Return the table without rows that lack a target, and the targets."""
    column = table.get_column(column_index)
    name, notes = quote_text(column.name), table.notes
    if verbatim and task == "regression":
        raise InputError(f'`categorical` names the target {name}, but `task` is "regression".')
    content = (
        column.read_verbatim_labels() if verbatim else column.read(numeric=task == "regression")
    )
    has_target = content.codes >= 0 if isinstance(content, Labels) else ~np.isnan(content)
    if not has_target.all():
        if not has_target.any():
            raise InputError(f"The target {name} is empty in every row.")
        first_index = int(has_target.argmin())
        notes.append(
            f"Rows with no {name} ({(~has_target).sum():,}) were left out. The first is row "
            f"{table.rows[first_index]}: {quote_text(column.cells[first_index].as_py() or '')}."
        )
    check_example_count(int(has_target.sum()))
    if isinstance(content, Labels):
        targets = make_class_targets(
            content.codes[has_target], content.names.to_pylist(), name, notes
        )
    else:
        if table.separator and _is_last_value_a_total(content[has_target]):
            last_index = np.flatnonzero(has_target)[-1]
            notes.append(f"Row {table.rows[last_index]} holds the sum of {name} and was left out.")
            has_target[last_index] = False
        task = "regression" if task == "auto" and column.unit == "%" else task
        targets = infer_numeric_targets(content[has_target], task, name, notes)
    return table.filter_rows(has_target), targets


def make_row_splitter(
    table: Table, inputs: Iterable[NDArray[Any]], targets: Targets, group: str | None
) -> Callable[[int], Rows]:
    """Return `seed -> Rows`. Rows with equal `group`, or else equal inputs, share a split."""
    if group is None:
        groups = group_duplicates(inputs, len(table.rows), table.notes)
        return partial(split_rows, groups, targets.strata)
    column = table.get_column(table.find_column(group, "group"))
    codes = column.read_verbatim_labels().codes
    if codes.min() < 0:
        column.raise_cell_error(codes < 0, "leaves the row without a group")
    return partial(split_rows, np.unique(codes, return_index=True)[1][codes], None)


def _is_last_value_a_total(values: Floats) -> bool:
    others, last = values[:-1], values[-1]
    return bool(abs(last) > 2 * np.abs(others).max() and np.isclose(others.sum(), last, 1e-4, 0))
