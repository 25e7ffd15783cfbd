"""Render a page's text and tables as Markdown, with users' text escaped."""

import re
from collections.abc import Iterator, Sequence

from kenian_schemas.display.page import Page
from kenian_schemas.display.table import Table, to_single_line

# Besides CommonMark's own syntax: "$" opens a formula on GitHub, and "@" and "://" create links.
_INLINE_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#!@{}^]|:(?=//|\w+:)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+.)=])(?=\s|[-=]|$)")
_EMPHASIS = {"best": "**", "tied": "*"}


def write_markdown(page: Page, title: str) -> str:
    blocks = [f"# {_escape_inline(title)}"]
    for finding in page.list_findings():
        if page.overview and finding.title:
            blocks.append(f"## {_escape_inline(finding.title)}")
        blocks += [_escape_block(finding.sentence), _write_list(finding.notes)]
        blocks += [block for table in finding.tables for block in _write_table(table)]
    if page.methods:
        blocks += ["## Methods", _escape_block(page.methods)]
    blocks += [block for table in page.appendix for block in _write_table(table)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_inline(text: str) -> str:
    return _INLINE_SYNTAX.sub(r"\\\g<0>", to_single_line(text).strip())


def _escape_block(text: str) -> str:
    """Escape text that starts a line, where "1." or "-" would open a list."""
    return _BLOCK_START.sub(r"\1\\\2", _escape_inline(text))


def _write_list(items: Sequence[str]) -> str:
    return "\n".join(f"- {_escape_block(item)}" for item in items)


def _write_table(table: Table) -> Iterator[str]:
    alignments = ["---" if index < table.labels else "---:" for index in range(len(table.header))]
    lines = [list(map(_escape_inline, table.header)), alignments]
    for row_index, row in enumerate(table.referenced_rows):
        if heading := table.get_group_heading(row_index):
            lines.append([f"**{_escape_inline(heading)}**", *[""] * (len(row) - 1)])
        marks = (table.marks.get((row_index, index)) for index in range(len(row)))
        emphases = (_EMPHASIS.get(mark or "", "") for mark in marks)
        lines.append(
            [f"{x}{_escape_inline(cell)}{x}" for cell, x in zip(row, emphases, strict=True)]
        )
    yield f"### {_escape_inline(table.title)}"
    yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    yield _escape_block(table.build_caption("Bold", "Italic"))
    yield _write_list(table.notes)
