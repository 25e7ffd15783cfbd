"""The content of a result's page, independent of the output format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kenian_schemas.display.table import Table


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Section:
    """A titled group of figures and tables.

    A format with figures fills `charts` according to `topic`, and shows `text` above them. A format
    without figures shows `fallback_tables` instead. `collapsed_tables` open on a click.
    """

    title: str
    topic: str = ""
    text: str = ""
    tables: Sequence[Table] = ()
    fallback_tables: Sequence[Table] = ()
    collapsed_tables: Sequence[Table] = ()
    charts: Sequence[Any] = ()


@dataclass(frozen=True)
class Finding:
    """A conclusion in one sentence, its caveats, and the evidence for it."""

    sentence: str
    verdict: str | None = None
    notes: Sequence[str] = ()
    facts: Sequence[Fact] = ()
    sections: Sequence[Section] = ()
    title: str = ""
    under_tuned: Sequence[str] = ()

    @property
    def charts(self) -> Iterator[Any]:
        return (chart for section in self.sections for chart in section.charts)

    @property
    def plain_tables(self) -> list[Table]:
        """The tables for a terminal or a notebook, starting with the facts."""
        tables = [Table("", (), self.facts, labels=3)]
        for section in self.sections:
            tables += [*section.fallback_tables, *section.tables]
        return [table.to_plain_text() for table in tables if table.rows]

    @property
    def tables(self) -> list[Table]:
        """Each table once: a collapsed table replaces an excerpt that has the same title."""
        tables_by_title = {
            table.title: table
            for section in self.sections
            for table in (*section.tables, *section.collapsed_tables)
        }
        return list(tables_by_title.values())


@dataclass(frozen=True)
class Page:
    """One finding for each comparison, and an `overview` if there are several.

    `methods` and `appendix` describe a benchmark's setup for a paper.
    """

    findings: Sequence[Finding]
    overview: Finding | None = None
    methods: str = ""
    appendix: Sequence[Table] = ()
    provenance: Sequence[Table] = ()
    spec: str = ""
    file_names: Sequence[str] = ()

    def list_findings(self, max_findings: int | None = None) -> list[Finding]:
        """Return the overview, if any, and the first `max_findings` findings."""
        return [*([self.overview] if self.overview else []), *self.findings[:max_findings]]
