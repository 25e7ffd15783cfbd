"""Detect a text's header row and its separator."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from kenian.tables.errors import TableError

SEPARATORS = ",;\t|"
SAMPLE_CHARACTERS = 1 << 20
SAMPLE_ROWS = 100
_NUMBER = re.compile(r"[-+.,\de]*\d%?")

HeaderPredicate = Callable[[list[str]], bool]
"""Whether a row has a name that the caller expects in the header."""


class Header(NamedTuple):
    """A candidate for the header. The first three fields are its score."""

    is_expected: bool
    matching_rows: int
    word_count: int
    names: list[str]
    above: list[list[str]]
    separator: str
    end: int


def find_header(text: str, is_expected_header: HeaderPredicate) -> Header:
    # For each separator, take the row with the most words; the right one gives equal row lengths.
    sample = text[:SAMPLE_CHARACTERS]
    candidates = [
        max(separator_candidates, key=attrgetter("is_expected", "word_count", "matching_rows"))
        for separator in SEPARATORS
        if separator in sample
        and (separator_candidates := list(_list_candidates(sample, separator, is_expected_header)))
    ]
    if not candidates:
        raise TableError(
            "The file holds no table. It needs a header row and at least two columns, separated "
            "by commas, semicolons, tabs or bars."
        )
    header = max(candidates, key=lambda candidate: candidate[:3])
    for row, cells in enumerate(header.above, 1):
        if len(cells) == len(header.names) < 2 * sum(bool(_NUMBER.fullmatch(x)) for x in cells):
            raise TableError(f"Row {row} holds numbers, but the header is below it. Put it first.")
    return header


def _list_candidates(
    sample: str, separator: str, is_expected_header: HeaderPredicate
) -> Iterator[Header]:
    lines = io.StringIO(sample)
    rows, ends = [], []
    with suppress(csv.Error):  # with the wrong separator, a field can exceed the size limit
        for row in islice(
            csv.reader(lines, delimiter=separator, skipinitialspace=True), SAMPLE_ROWS
        ):
            rows.append(list(map(str.strip, row)))
            ends.append(lines.tell())
    extents = [next((n for n in range(len(row), 0, -1) if row[n - 1]), 0) for row in rows]
    max_extent = max(extents[len(rows) // 2 :], default=0) or max(extents, default=0)
    max_filled_by_width: dict[int, int] = {}
    for index, names in enumerate(rows):
        # An index column often has no name, so ignore the first cell. Title rows have more blanks.
        filled_names = list(filter(None, names[1:]))
        has_most_names = len(filled_names) > max_filled_by_width.get(len(names), 0)
        max_filled_by_width[len(names)] = max(
            len(filled_names), max_filled_by_width.get(len(names), 0)
        )
        if has_most_names or (filled_names and index < 10 and is_expected_header(names)):
            word_count = min(
                max_extent - 1, sum(not _NUMBER.fullmatch(name) for name in filled_names)
            )
            matching_rows = sum(
                len(row) == len(names) or extent == extents[index]
                for row, extent in zip(rows, extents, strict=True)
            )
            yield Header(
                is_expected_header(names),
                matching_rows,
                word_count,
                names,
                rows[:index],
                separator,
                ends[index],
            )
