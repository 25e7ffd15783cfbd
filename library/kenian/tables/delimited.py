"""Parse the cells below the header of a delimited text file, and find the rows with data."""

import csv
import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from kenian.tables.errors import TableError, quote_text, require_cells
from kenian.tables.header import Header

BLOCK_BYTES = 1 << 22
_EMPTY_CELL = r"^\s*(:?-{2,}:?|```\w*)?\s*$"  # nothing, or a Markdown rule or code fence


def read_cells(text: str, header: Header, max_cells: int) -> pa.Table:
    """Parse the rows below the header. A cell is a string, or null where it is empty."""
    body = pa.py_buffer(text.encode())[len(text[: header.end].encode()) :]
    characters = np.frombuffer(body, np.uint8)
    line_count = int(np.count_nonzero(characters[:-1] == ord("\n"))) + 1
    require_cells(line_count, len(header.names), max_cells)
    # Arrow is fast, but rejects uneven rows, and an unclosed quote merges the rows below it.
    last_line = text[text.rfind("\n", 0, -1) :]
    with suppress(pa.ArrowInvalid):
        cells = _parse_csv(body, header)
        if cells.num_rows == line_count and not last_line.count('"') % 2:
            return cells
    try:
        return _parse_csv(pa.py_buffer(_pad_rows(text, header).encode() or b"\n"), header)
    except pa.ArrowInvalid:
        raise TableError(f"A row is over the limit of {BLOCK_BYTES:,} bytes.") from None


def find_data_rows(cells: pa.Table, names: list[str]) -> NDArray[np.bool_]:
    """Return a mask that excludes empty rows, rules, comments and repeats of the header."""

    def match_pattern(pattern: str, _: int, texts: pa.Array) -> pa.Array:
        return pc.match_substring_regex(texts, pattern)

    def is_comment(index: int, texts: pa.Array) -> pa.Array:
        return match_pattern(_EMPTY_CELL if index else r"^\s*#", index, texts)

    def is_name(index: int, texts: pa.Array) -> pa.Array:
        return pc.equal(pc.utf8_trim(texts, ' \t"\ufeff'), names[index])

    is_data = np.ones(cells.num_rows, bool)
    for predicate in (partial(match_pattern, _EMPTY_CELL), is_comment, is_name):
        is_data[_find_matching_rows(cells, predicate)] = False
    return is_data


def _find_matching_rows(
    cells: pa.Table, predicate: Callable[[int, pa.Array], pa.Array]
) -> NDArray[np.intp]:
    rows = np.arange(cells.num_rows)
    for index in range(cells.num_columns):
        texts = cells.column(index).take(rows) if index else cells.column(0)
        if not len(rows := rows[np.asarray(predicate(index, texts.fill_null("")))]):
            break
    return rows


def _parse_csv(body: pa.Buffer, header: Header) -> pa.Table:
    names = list(map(str, range(len(header.names))))
    return arrow_csv.read_csv(
        body,
        arrow_csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _pad_rows(text: str, header: Header) -> str:
    """Pad the rows to the header's width. A short row is valid only if most rows end as early,
    as with an optional last column; otherwise any of its cells could be the missing one."""
    source, output, width = io.StringIO(text), io.StringIO(), len(header.names)
    source.seek(header.end)
    writer = csv.writer(output, delimiter=header.separator, lineterminator="\n")
    row, row_counts_by_extent = len(header.above) + 1, [0] * (width + 1)
    uneven_rows: dict[int, tuple[int, str]] = {}
    try:
        for cells in csv.reader(
            source, delimiter=header.separator, skipinitialspace=True, strict=True
        ):
            row += 1
            if len(cells) != width and "".join(cells[:1]).startswith(("#", "```")):
                cells = ["#"]
            elif "".join(cells if len(cells) < width else cells[width:]).strip():
                uneven_rows.setdefault(len(cells), (row, header.separator.join(cells)))
            cells = cells[:width] + [""] * (width - len(cells))
            row_counts_by_extent[next((n for n in range(width, 0, -1) if cells[n - 1]), 0)] += 1
            writer.writerow(cells)
    except csv.Error as error:
        raise TableError(
            f"Row {row + 1} has a quotation mark that is not closed where its cell ends ({error}). "
            'Inside a quoted cell, write it twice: "5"" pipe".'
        ) from None
    for count, (row, row_text) in uneven_rows.items():
        longer_row_count = sum(row_counts_by_extent[count + 1 :])
        if count > width or longer_row_count > sum(row_counts_by_extent[1 : count + 1]):
            raise TableError(
                f"Row {row} has {count} cells and the header has {width}: {quote_text(row_text)}. "
                f"Delete it if it is no data, and quote any value that holds {header.separator!r}."
            )
    return output.getvalue()
