"""A table of plain text. Each output format does its own escaping."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

Mark: TypeAlias = Literal["best", "tied"]


@dataclass(frozen=True)
class Table:
    """The first `labels` columns are text, and the others are aligned as numbers.

    `groups` and `note_references` are empty or hold one entry for each row: its group heading, and
    its references to `notes`, such as "[1,3]". `marks` is keyed by (row index, column index).
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    labels: int = 1
    groups: Sequence[str] = ()
    marks: Mapping[tuple[int, int], Mark] = field(default_factory=dict)
    notes: Sequence[str] = ()
    note_references: Sequence[str] = ()

    @property
    def referenced_rows(self) -> list[Sequence[str]]:
        """The rows, with each one's note references appended to its first cell."""
        references = self.note_references or [""] * len(self.rows)
        return [
            [f"{name} {reference}" if reference else name, *cells]
            for (name, *cells), reference in zip(self.rows, references, strict=True)
        ]

    def get_group_heading(self, row_index: int) -> str:
        """Return the heading of the group that starts at `row_index`, or "" if none does."""
        if not self.groups or (row_index and self.groups[row_index - 1] == self.groups[row_index]):
            return ""
        return self.groups[row_index]

    def build_caption(self, best_style: str, tied_style: str) -> str:
        """Return the caption with a legend that names the style of each mark in use."""
        legend = {
            "best": f"{best_style}: the best mean.",
            "tied": f"{tied_style}: not significantly worse than the best.",
        }
        legend_entries = (text for mark, text in legend.items() if mark in self.marks.values())
        return " ".join([self.caption, *legend_entries]).strip()

    def to_plain_text(self) -> "Table":
        """Return the table with its groups and marks written into the cells, without notes."""
        header, rows = list(self.header), [list(row) for row in self.rows]
        for (row_index, column_index), mark in self.marks.items():
            rows[row_index][column_index] = f"({mark}) {rows[row_index][column_index]}"
        if self.groups:
            header = ["", *header]
            rows = [[self.get_group_heading(index), *row] for index, row in enumerate(rows)]
        table = Table(self.title, header, rows, self.caption)
        return replace(table, labels=self.labels + bool(self.groups))


def transpose_columns(*columns: Sequence[str]) -> list[Sequence[str]]:
    """Return the rows of a table that is given by its columns."""
    return list(zip(*columns, strict=True))


def to_single_line(text: str) -> str:
    """Replace line breaks and the control characters that XML rejects with spaces."""
    if text.isprintable():
        return text
    control_categories = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        " " if char in "\ufffe\uffff" or unicodedata.category(char) in control_categories else char
        for char in text
    )
