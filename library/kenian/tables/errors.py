"""The error for an invalid table, and the formatting of its message."""

from collections.abc import Sequence

MAX_COLUMNS = 10_000


class TableError(ValueError):
    """A table is invalid or ambiguous. `setting` names the option that would resolve it."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


def quote_text(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 60 else text[:59] + "…")


def format_list(items: Sequence[object], max_items: int = 10) -> str:
    remainder = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return (
        ", ".join(quote_text(i) if isinstance(i, str) else str(i) for i in items[:max_items])
        + remainder
    )


def require_cells(row_count: int, column_count: int, max_cells: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > max_cells:
        raise TableError(
            f"The table has {row_count:,} rows and {column_count:,} columns. The limits are "
            f"{MAX_COLUMNS:,} columns and {max_cells:,} cells."
        )
