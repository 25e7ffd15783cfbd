"""Statistics for runs paired by seed. Nothing here imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from kenian.stats.paired import PairedComparison, Verdict, compare_family, compare_paired
from kenian.stats.power import describe_seed_shortage, get_min_seeds
from kenian.stats.wording import describe_family, describe_verdict

if TYPE_CHECKING:
    from kenian.stats.table import TableComparison, compare_table
    from kenian.tables import TableError

__all__ = [
    "PairedComparison",
    "TableComparison",
    "TableError",
    "Verdict",
    "compare_family",
    "compare_paired",
    "compare_table",
    "describe_family",
    "describe_seed_shortage",
    "describe_verdict",
    "get_min_seeds",
]


def __getattr__(name: str) -> object:
    """Import the table readers on first use, since only they need Arrow."""
    if name not in __all__:
        raise AttributeError(f"module 'kenian.stats' has no attribute {name!r}")
    return getattr(import_module("kenian.stats.table"), name)
