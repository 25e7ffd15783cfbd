"""Read users' CSV and Parquet tables. Nothing here imports torch.

`read_table` finds the header and the rows of data, and a `Column` reads its cells as numbers,
labels or texts. Ambiguous input raises a `TableError`.
"""

from kenian.tables.columns import Column, Labels
from kenian.tables.errors import TableError, format_list, quote_text
from kenian.tables.numbers import DecimalMark, Floats
from kenian.tables.table import Table, normalize_name, read_names, read_table

__all__ = [
    "Column",
    "DecimalMark",
    "Floats",
    "Labels",
    "Table",
    "TableError",
    "format_list",
    "normalize_name",
    "quote_text",
    "read_names",
    "read_table",
]
