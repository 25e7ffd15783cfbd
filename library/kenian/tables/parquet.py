"""Read Parquet tables. The footer is checked against the limits before any data is decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa

from kenian.tables.errors import TableError, format_list, require_cells

if TYPE_CHECKING:
    from pyarrow import parquet

BYTES_PER_CELL = 22  # on average, once decoded: 2.2 GB for 100 million cells
BATCH_SIZE_RANGE = (16, 1 << 20)
SCALAR_TYPES = (
    *("integer", "floating", "decimal", "boolean", "null"),
    *("string", "large_string", "string_view", "date", "time", "timestamp", "duration"),
)


def is_parquet(start: bytes) -> bool:
    return start[:4] == b"PAR1" and not start[4:5].decode("latin-1").isprintable()


def read_parquet_names(source: BinaryIO) -> list[str]:
    with _open_file(source) as file:
        return [field.name.strip() for field in file.schema_arrow if _is_scalar(field.type)]


def read_parquet(content: bytes, max_cells: int, notes: list[str]) -> pa.Table:
    with _open_file(pa.BufferReader(content)) as file:
        require_cells(file.metadata.num_rows, file.metadata.num_columns, max_cells)
        names = [field.name for field in file.schema_arrow if _is_scalar(field.type)]
        if nested_names := [
            field.name for field in file.schema_arrow if not _is_scalar(field.type)
        ]:
            notes.append(
                f"Columns of lists, records or bytes left out: {format_list(nested_names)}."
            )
        return _read_batches(file, list(dict.fromkeys(names)), BYTES_PER_CELL * max_cells)


@contextmanager
def _open_file(source: BinaryIO) -> Iterator["parquet.ParquetFile"]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(source) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise TableError(f"The Parquet file is damaged or cut short: {error}") from error


def _is_scalar(column_type: pa.DataType) -> bool:
    column_type = column_type.value_type if pa.types.is_dictionary(column_type) else column_type
    return any(getattr(pa.types, f"is_{name}")(column_type) for name in SCALAR_TYPES)


def _read_batches(file: "parquet.ParquetFile", names: list[str], max_bytes: int) -> pa.Table:
    """Read in batches of bounded size.

    Dictionary-encoded text decodes to far more bytes than the footer declares. No value is longer
    than its column chunk, which bounds the number of rows that is safe to decode at once.
    """
    selected_names, declared_bytes, max_row_bytes = set(names), 0, 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        chunks = [
            x
            for x in map(group.column, range(group.num_columns))
            if x.path_in_schema in selected_names
        ]
        declared_bytes += sum(chunk.total_uncompressed_size for chunk in chunks)
        text_bytes = sum(
            x.total_uncompressed_size for x in chunks if x.physical_type == "BYTE_ARRAY"
        )
        max_row_bytes = max(max_row_bytes, text_bytes)
    _check_decoded_size(declared_bytes, max_bytes)

    batch_size = int(np.clip(max_bytes // max_row_bytes, *BATCH_SIZE_RANGE))
    batches, decoded_bytes = [], 0
    for batch in file.iter_batches(batch_size, columns=names, use_threads=False):
        batches.append(batch)
        decoded_bytes += batch.get_total_buffer_size()
        _check_decoded_size(decoded_bytes, max_bytes)
    if not batches or not names:
        raise TableError("The Parquet file has no rows of numbers or text.")
    return pa.Table.from_batches(batches)


def _check_decoded_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TableError(f"The Parquet file unpacks to over {max_bytes:,} bytes, the limit.")
