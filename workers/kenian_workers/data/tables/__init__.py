"""Convert an uploaded table, as `kenian.tables` reads it, into examples."""

from kenian_workers.data.tables.features import ColumnRoles, read_examples
from kenian_workers.data.tables.texts import read_texts

__all__ = ["ColumnRoles", "read_examples", "read_texts"]
