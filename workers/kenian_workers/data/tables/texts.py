"""Read a table's free-text columns and their targets."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kenian.tables import format_list, normalize_name
from kenian_workers.data.splits import Rows
from kenian_workers.data.tables.examples import make_row_splitter, open_table, read_targets
from kenian_workers.data.targets import Targets, Task
from kenian_workers.data.text import Encoding
from kenian_workers.errors import InputError


def read_texts(
    path: Path,
    text: Sequence[str],
    target: str,
    notes: list[str],
    *,
    task: Task = "auto",
    encoding: Encoding = "utf-8",
    group: str | None = None,
) -> tuple[list[list[str]], Targets, Callable[[int], Rows]]:
    """Return the columns named in `text`, the targets, and `seed -> Rows`.

    Duplicates of a text, ignoring case and spacing, stay in one split.
    """
    with open_table(path, target, notes, encoding=encoding) as table:
        text_indices = [table.find_column(name, "text") for name in text]
        target_index = table.find_column(target, "target")
        if target_index in text_indices:
            raise InputError("`text` and `target` name the same column.")
        has_text = np.any(
            [list(map(bool, table.get_column(index).read_texts())) for index in text_indices],
            axis=0,
        )
        if not has_text.any():
            raise InputError(f"Every row is empty in {format_list(text)}.")
        if empty_rows := table.rows[~has_text].tolist():
            notes.append(f"Rows with no text were left out: {format_list(empty_rows)}.")
        table, targets = read_targets(table.filter_rows(has_text), target_index, task)
        columns = [table.get_column(index).read_texts() for index in text_indices]
        text_ids: dict[str, int] = {}
        codes = (
            np.array([text_ids.setdefault(normalize_name(x), len(text_ids)) for x in column])
            for column in columns
        )
        get_split_rows = make_row_splitter(table, codes, targets, group)
    notes.append(get_split_rows(0).describe_sizes())
    return columns, targets, get_split_rows
