"""Read a table from the bytes of its file."""

import difflib
import io
import unicodedata
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kenian.tables.columns import Column
from kenian.tables.delimited import find_data_rows, read_cells
from kenian.tables.errors import TableError, format_list, quote_text, require_cells
from kenian.tables.header import SAMPLE_CHARACTERS, HeaderPredicate, find_header
from kenian.tables.numbers import DecimalMark, detect_decimal_mark
from kenian.tables.parquet import is_parquet, read_parquet, read_parquet_names

MAX_CELLS = 100_000_000
_MAX_SUMMARY_ROWS = 6
_TOTALS = {"total", "totals", "grand total", "sum", "average", "avg", "mean", "summe", "gesamt"}
_OTHER_STATISTICS = {"median", "std", "stdev", "stddev", "sd", "sem", "min", "max", "count"}


@dataclass(frozen=True)
class Table:
    """`rows` are the spreadsheet row numbers, `titles` the lines above the header, and `notes`
    describe skipped content. `mark` is the decimal mark. Parquet has no `separator`."""

    names: list[str]
    cells: pa.Table
    rows: NDArray[np.int64]
    notes: list[str]
    mark: DecimalMark | None = "."
    separator: str | None = None
    titles: list[str] = field(default_factory=list)

    def get_column(self, index: int) -> Column:
        name = self.names[index] or f"column {index + 1}"
        return Column(name, self.cells.column(index), self.rows, self.mark, self.notes)

    def filter_rows(self, mask: NDArray[np.bool_]) -> "Table":
        if mask.all():
            return self
        return replace(self, cells=self.cells.filter(mask), rows=self.rows[mask])

    def find_columns(self, name: str, setting: str) -> list[int]:
        """Return the indices of the columns called `name`, exactly or else once normalized."""
        key = normalize_name(name)
        indices = [index for index, header in enumerate(self.names) if header == name]
        if indices := indices or [
            index for index, header in enumerate(self.names) if normalize_name(header) == key
        ]:
            return indices
        by_key = {normalize_name(header): header for header in self.names if header}
        nearest = difflib.get_close_matches(key, by_key, n=1)
        hint = f" Did you mean {quote_text(by_key[nearest[0]])}?" if nearest else ""
        raise TableError(
            f"`{setting}` names the column {quote_text(name)}, which the table does not have."
            f"{hint} Its header has {format_list(list(by_key.values()), 30)}.",
            setting,
        )

    def find_column(self, name: str, setting: str) -> int:
        first, *duplicates = self.find_columns(name, setting)
        if duplicates:
            raise self.create_duplicate_error(first, duplicates[0])
        return first

    def create_duplicate_error(self, first: int, second: int) -> TableError:
        return TableError(
            f"Columns {first + 1} and {second + 1} are both named {quote_text(self.names[first])}. "
            "Rename or delete one."
        )


def normalize_name(name: str) -> str:
    """Normalize the case, Unicode form and whitespace of `name`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_table(
    content: bytes | str,
    is_expected_header: HeaderPredicate = lambda _: False,
    notes: list[str] | None = None,
    *,
    encoding: str = "utf-8",
    decimal: DecimalMark | None = None,
    max_cells: int = MAX_CELLS,
) -> Table:
    """Read the data rows of a CSV or Parquet file, without titles, comments and totals.

    >>> table = read_table("Prices\\nitem;price\\ntea;1,50\\n# sold out\\nrye;2\\nTotal;3,50\\n")
    >>> table.get_column(table.find_column("Price", "target")).read()
    array([1.5, 2. ])
    """
    notes = [] if notes is None else notes
    if isinstance(content, bytes) and is_parquet(content):
        cells = read_parquet(content, max_cells, notes)
        names = [name.strip() for name in cells.column_names]
        return Table(names, cells, np.arange(1, cells.num_rows + 1), notes, decimal or ".")
    text = _decode_text(content, encoding)
    header = find_header(text, is_expected_header)
    cells = read_cells(text, header, max_cells)
    first_row = len(header.above) + 2
    if titles := [" ".join(filter(None, row)) for row in header.above if any(row)]:
        notes.append(f"The header is row {first_row - 1}; the rows above it were skipped.")
    rows = np.arange(first_row, first_row + cells.num_rows)
    table = Table(header.names, cells, rows, notes, None, header.separator, titles)
    table = _drop_summary_rows(table.filter_rows(find_data_rows(cells, header.names)))
    if not len(table.rows):
        raise TableError("The table has a header and no rows below it.")
    return replace(table, mark=decimal or detect_decimal_mark(table.cells, header.separator))


def read_names(file: io.BufferedReader, encoding: str = "utf-8") -> list[str]:
    """Return a table's column names, from the start of its file."""
    if is_parquet(file.peek(5)):
        names = read_parquet_names(file)
    else:
        names = find_header(_decode_text(file, encoding, SAMPLE_CHARACTERS), lambda _: False).names
    require_cells(0, len(names), MAX_CELLS)
    return list(dict.fromkeys(filter(None, names)))


def _decode_text(
    content: bytes | str | io.BufferedReader, encoding: str, max_characters: int = -1
) -> str:
    if isinstance(content, str):
        content, encoding = content.encode(errors="replace"), "utf-8"
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        text = io.TextIOWrapper(file, encoding).read(max_characters).removeprefix("\ufeff")
        if "\0" in text:
            raise UnicodeError("it has zero bytes")
    except UnicodeError as error:
        raise TableError(
            f"The file is not {encoding} text ({error}). Save it as CSV in UTF-8; a workbook or a "
            "compressed file cannot be read as it is.",
            "encoding",
        ) from None
    return text


def _drop_summary_rows(table: Table) -> Table:
    """Drop final rows that start with a word such as Total, unless another row does too."""
    row_count = data_row_count = len(table.rows)
    for row in range(row_count - 1, max(0, row_count - 1 - _MAX_SUMMARY_ROWS), -1):
        column = next(x for x in table.cells.columns if (x[row].as_py() or "").strip())
        word = normalize_name(column[row].as_py()).strip(":*")
        if (
            word not in _TOTALS | _OTHER_STATISTICS
            or pc.sum(pc.equal(column, column[row])).as_py() > 1
        ):
            break
        data_row_count = row if word in _TOTALS else data_row_count  # alone, Max may be a name
    if data_row_count < row_count:
        rows = format_list(table.rows[data_row_count:].tolist())
        table.notes.append(f"Rows that sum up the others were left out: {rows}.")
    return table.filter_rows(np.arange(row_count) < data_row_count)
