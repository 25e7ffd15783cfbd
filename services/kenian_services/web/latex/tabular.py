"""Lay out a table as `tabular` environments that fit a column, or else the page's width.

Widths are in em of the tables' 9-point font, and are those of the article class.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kenian_schemas.display.table import Table
from kenian_services.web.latex.text import (
    escape_text,
    estimate_line_count,
    estimate_min_width,
    estimate_width,
)

COLUMN_WIDTH, TEXT_WIDTH = 24.6, 37.1  # of a two-column and a one-column page
COLUMN_GAP = 0.9
_MIN_TEXT_WIDTH = 9.0  # of a wrapped column of text
_MAX_NUMBER_WIDTH = 12.0
_BOLD_FACTOR = 1.16
_MARK_COMMANDS = {"best": r"\textbf", "tied": r"\underline"}


class Block(NamedTuple):
    """LaTeX that must stay on one page, and its estimated number of lines."""

    source: str
    line_count: float


class _Column(NamedTuple):
    """Widths in em: unwrapped, with only the header wrapped, preferred minimum, and minimum."""

    natural: float
    body: float
    compact: float
    minimum: float


def fits_one_column(table: Table) -> bool:
    return _sum_widths([column.body for column in _measure_columns(table)]) <= COLUMN_WIDTH


def build_tabulars(table: Table, line_width: float, max_lines: float) -> Iterator[Block]:
    """Yield the table as blocks of at most `max_lines`, each with the header.

    Headers and text wrap first, and then cells at their spaces. Only if that is not enough are the
    columns split between several blocks.
    """
    columns = _measure_columns(table)
    for indices in _split_columns(columns, line_width, repeat_first=table.labels > 0):
        widths = _allocate_widths([columns[index] for index in indices], line_width)
        yield from _build_blocks(
            table, dict(zip(indices, widths, strict=True)), line_width, max_lines
        )


def _measure_columns(table: Table) -> list[_Column]:
    columns = []
    rows = table.referenced_rows
    for index, heading in enumerate(table.header):
        cells = [
            (row[index], _BOLD_FACTOR if table.marks.get((row_index, index)) == "best" else 1)
            for row_index, row in enumerate(rows)
        ]
        cell_width = max((scale * estimate_width(text) for text, scale in cells), default=0)
        minimum = max(scale * estimate_min_width(text) for text, scale in [*cells, (heading, 1)])
        natural = max(cell_width, estimate_width(heading))
        body = max(cell_width, minimum, min(estimate_width(heading) / 3, _MIN_TEXT_WIDTH))
        limit = _MIN_TEXT_WIDTH if index < table.labels else _MAX_NUMBER_WIDTH
        compact = max(minimum, min(body, limit))
        columns.append(_Column(natural, body, compact, compact if index == 0 else minimum))
    return columns


def _sum_widths(widths: Sequence[float]) -> float:
    return sum(widths) + COLUMN_GAP * (len(widths) - 1)


def _split_columns(
    columns: Sequence[_Column], line_width: float, repeat_first: bool
) -> Iterator[list[int]]:
    """Yield the column indices of each block: all, or as few even groups as can fit."""
    repeated = [0] if repeat_first else []
    others = list(range(len(repeated), len(columns)))
    for size in range(len(others), 0, -1):
        size = -(-len(others) // -(-len(others) // size))
        groups = [repeated + others[start : start + size] for start in range(0, len(others), size)]
        widths = ([columns[index].minimum for index in group] for group in groups)
        if max(map(_sum_widths, widths)) <= line_width:
            yield from groups
            return
    yield repeated


def _allocate_widths(columns: Sequence[_Column], line_width: float) -> list[float]:
    """Return the widest of the columns' four layouts that fits, with the spare width shared out."""
    layouts = list(zip(*columns, strict=True))
    index = next((i for i, widths in enumerate(layouts) if _sum_widths(widths) <= line_width), -1)
    if index == 0:
        return list(layouts[0])
    widths, targets = list(layouts[index]), layouts[index - 1]
    free_width = max(0.0, line_width - _sum_widths(widths))
    # Widen the columns with the smallest deficit first, so that the fewest columns wrap.
    order = sorted(range(len(widths)), key=lambda column: targets[column] - widths[column])
    for position, column in enumerate(order):
        extra = min(targets[column] - widths[column], free_width / (len(order) - position))
        widths[column], free_width = widths[column] + extra + 1e-6, free_width - extra
    return widths


def _build_blocks(
    table: Table, widths: dict[int, float], line_width: float, max_lines: float
) -> Iterator[Block]:
    table_width = min(line_width, max(_sum_widths(list(widths.values())), COLUMN_WIDTH))

    def wrap_cell(text: str, width: float, alignment: str, anchor: str, command: str = "") -> Block:
        scale = _BOLD_FACTOR if command == _MARK_COMMANDS["best"] else 1
        line_count = estimate_line_count(text, width / scale + 1e-6)
        if line_count == 1:
            return Block(f"{command}{{{escape_text(text)}}}" if command else escape_text(text), 1)
        source = escape_text(text, allow_breaks=True)
        if command:  # an underline cannot span a line break
            source = " ".join(f"{command}{{{word}}}" for word in source.split(" "))
        side = r"\raggedright" if alignment == "l" else r"\raggedleft"
        box = rf"\parbox[{anchor}]{{{width / line_width:.3f}\linewidth}}"
        return Block(rf"{box}{{{side}\strut {source}\strut}}", line_count)

    def build_row(texts: Sequence[str], row_index: int) -> Block:
        cells = []
        for index, width in widths.items():
            mark = table.marks.get((row_index, index))
            anchor, command = "b" if row_index < 0 else "t", _MARK_COMMANDS.get(mark or "", "")
            cells.append(wrap_cell(texts[index], width, alignments[index], anchor, command))
        source = " & ".join(cell.source for cell in cells)
        return Block(rf"  {source} \\", max(cell.line_count for cell in cells))

    def build_group_row(text: str) -> Block:
        source, line_count = wrap_cell(text, table_width, "l", "t")
        cell = rf"\multicolumn{{{len(widths)}}}{{@{{}}l@{{}}}}{{\itshape {source}}}"
        return Block(rf"  \addlinespace[0.3em]{cell} \\", line_count)

    def finish_block(rows: Sequence[Block]) -> Block:
        lines = [
            rf"\fittable{{\begin{{tabular}}{{@{{}}{''.join(alignments.values())}@{{}}}}",
            *(r"  \toprule", header.source, r"  \midrule"),
            *(row.source for row in rows),
            *(r"  \bottomrule", r"\end{tabular}}\par\medskip"),
        ]
        return Block("\n".join(lines), count_lines(rows))

    def count_lines(rows: Sequence[Block]) -> float:
        group_count = sum(r"\addlinespace" in row.source for row in rows)
        return header.line_count + 2 + sum(row.line_count for row in rows) + 0.3 * group_count

    alignments = {index: "l" if index < table.labels else "r" for index in widths}
    header = build_row(table.header, -1)
    rows: list[Block] = []
    for row_index, texts in enumerate(table.referenced_rows):
        heading = table.get_group_heading(row_index)
        new_rows = [*([build_group_row(heading)] if heading else []), build_row(texts, row_index)]
        if rows and count_lines(rows + new_rows) > max_lines:
            yield finish_block(rows)
            rows = (
                [build_group_row(table.groups[row_index])] if table.groups and not heading else []
            )
        rows += new_rows
    yield finish_block(rows)
