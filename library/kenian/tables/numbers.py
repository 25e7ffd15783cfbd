"""Parse numbers in common formats: 1,234.5 and 1.234,5, (12) and 12-, $5, 5% and 5 kg.

Units are not converted, so 5% is 5.
"""

from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

DecimalMark = Literal[".", ","]
Floats = NDArray[np.float64]

MARKS: tuple[DecimalMark, DecimalMark] = (".", ",")
SAMPLE_CELLS = 20_000
MAX_UNIT_LENGTH = 13
# Not an Arrow array: creating one imports pandas, which would slow down the service's start.
COMMON_MISSING_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "?", "-")

_DIGITS_TO_TWO = str.maketrans("13456789", "22222222")
_DIGITS = {
    ".": r"(?:[1-9]\d{0,2}(?:[, '’]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)(?:\.\d*)?|\.\d+",
    ",": r"(?:[1-9]\d{0,2}(?:[. '’]\d{3})+|\d+)(?:,\d+)?|,\d+",
}
_NUMBER = (  # an export may put an apostrophe before a sign, to escape it from formula parsing
    r"^'?(?P<open>\(?)(?P<sign>[-+−–]?)(?P<currency>\p{Sc}?) ?(?P<inner>[-−(]?)"
    r"(?P<digits>DIGITS)(?P<exponent>(?:e[-+]?\d+)?)"
    r" ?(?P<unit>(?:%|\p{Sc}|[°LETTERS][LETTERS/]*[23]?)?)(?P<close>[-)]?)$"
).replace("LETTERS", r"a-z\x{d8}-\x{1fff}\x{3040}-\x{d7ff}")  # \pL compiles ten times slower
PATTERNS = {mark: _NUMBER.replace("DIGITS", _DIGITS[mark]) for mark in MARKS}


class ParsedNumbers(NamedTuple):
    """Values, NaN where a text is not a number, and the unit written beside each."""

    values: Floats
    units: pa.Array


def detect_decimal_mark(cells: pa.Table, separator: str) -> DecimalMark | None:
    """Return the decimal mark that the first rows' unambiguous values use, if there is one."""
    row_count = min(200, max(10, SAMPLE_CELLS // cells.num_columns))
    head = [chunk for column in cells.slice(0, row_count).columns for chunk in column.chunks]
    # The patterns are slow and treat digits 1 to 9 alike, so map those to 2 and deduplicate.
    joined = "\0".join(pc.unique(pa.concat_arrays(head)).drop_null().to_pylist())
    texts = pc.utf8_trim_whitespace(pa.array(set(joined.translate(_DIGITS_TO_TWO).split("\0"))))
    matches_point, matches_comma = (
        pc.match_substring_regex(texts, pattern) for pattern in PATTERNS.values()
    )
    uses_point = pc.any(pc.and_not(matches_point, matches_comma), min_count=0).as_py()
    uses_comma = pc.any(pc.and_not(matches_comma, matches_point), min_count=0).as_py()
    if uses_point != uses_comma:
        return "." if uses_point else ","
    has_commas = pc.any(pc.and_(matches_comma, pc.match_substring(texts, ","))).as_py()
    return "." if separator == "," and not has_commas else None


def cast_simple_numbers(cells: pa.ChunkedArray, mark: DecimalMark | None) -> Floats | None:
    """Cast a column that holds only bare numbers and common missing markers, quickly."""
    for sample in (cells.slice(0, 64), cells):  # a failing cast is slow, so try a few cells first
        values = _cast_cells(sample, mark)
        if values is None:
            break
    return values


def _cast_cells(cells: pa.ChunkedArray, mark: DecimalMark | None) -> Floats | None:
    if mark != "." and pc.any(pc.match_substring(cells, ".")).as_py():
        return None
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        return convert_to_floats(cells)
    cells = pc.ascii_trim_whitespace(cells)
    with suppress(pa.ArrowInvalid):
        is_missing = pc.is_in(cells, pa.array(COMMON_MISSING_MARKERS))
        return convert_to_floats(pc.if_else(is_missing, None, cells))
    return None


def convert_to_floats(cells: pa.Array | pa.ChunkedArray) -> Floats:
    return np.asarray(cells.cast(pa.float64(), safe=False))


def read_numbers(texts: pa.Array, mark: DecimalMark) -> ParsedNumbers:
    """Parse lower-case, normalized `texts` with the decimal mark `mark`."""
    match = pc.extract_regex(texts, PATTERNS[mark])
    groups = {field.name: pc.struct_field(match, field.name) for field in match.type}
    digits = pc.replace_substring_regex(groups["digits"], rf"[^\d{mark}]", "")
    digits = pc.replace_substring(digits, ",", ".")
    values = convert_to_floats(pc.binary_join_element_wise(digits, groups["exponent"], ""))
    signs = pc.binary_join_element_wise(
        *(groups[x] for x in ("open", "sign", "inner", "close")), ""
    )
    factor = np.select(
        [_is_in(signs, "", "+"), _is_in(signs, "-", "−", "–", "()")], [1.0, -1.0], np.nan
    )
    factor[np.asarray(pc.utf8_length(groups["unit"]).fill_null(0)) > MAX_UNIT_LENGTH] = np.nan
    units = pc.binary_join_element_wise(groups["currency"], groups["unit"], "")
    return ParsedNumbers(values * factor, units)


def _is_in(texts: pa.Array, *choices: str) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(texts, pa.array(choices)))
