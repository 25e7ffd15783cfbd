"""Parse a column as numbers (including dates), labels or texts."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kenian.tables.dates import convert_to_days, read_dates
from kenian.tables.errors import TableError, quote_text
from kenian.tables.numbers import (
    MARKS,
    DecimalMark,
    Floats,
    cast_simple_numbers,
    convert_to_floats,
    read_numbers,
)

MAX_MAGNITUDE = 1e30
MISSING_MARKERS = ("", "na", "n/a", "n.a.", "nan", "<na>", "null", "?", "\\n", "#n/a", "#nv")
NUMERIC_MISSING_MARKERS = (
    *("none", "missing", "-", "--", "–", "—", ".", "nat"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)


class Labels(NamedTuple):
    """Each row's index in the sorted `names`, or −1 where it is missing."""

    codes: NDArray[np.int32]
    names: pa.Array

    @classmethod
    def from_numbers(cls, values: Floats) -> "Labels":
        names, codes = np.unique(values, return_inverse=True)
        codes[np.isnan(values)] = -1
        return cls(codes.astype(np.int32), pa.array(names[~np.isnan(names)]))


@dataclass
class Column:
    """A column's cells, and the row numbers that error messages cite.

    Each distinct text is read once.
    """

    name: str
    cells: pa.ChunkedArray
    rows: NDArray[np.int64]
    mark: DecimalMark | None
    notes: list[str]
    unit: str = ""
    """The unit beside the numbers. Parsing sets it."""

    def read(self, numeric: bool = False) -> Floats | Labels:
        """Return numbers (NaN if missing) if `numeric` or most cells parse; else labels."""
        if pa.types.is_date(cell_type := self.cells.type) or pa.types.is_timestamp(cell_type):
            self.unit = "date"
            return convert_to_days(self.cells)
        values = self._cast_numbers()
        if values is None and (values := self._parse_numbers(numeric, allow_dates=True)) is None:
            return self._read_folded_labels()
        if (is_too_large := np.abs(values) > MAX_MAGNITUDE).any():
            self.raise_cell_error(
                is_too_large, f"is infinite or over {MAX_MAGNITUDE:g}. Correct or empty the cell"
            )
        return values

    def read_numbers(self) -> Floats:
        """Return the cells as numbers of any magnitude, NaN where missing. Dates are errors."""
        values = self._cast_numbers()
        values = self._parse_numbers(True, allow_dates=False) if values is None else values
        assert values is not None
        return values

    def has_numbers(self) -> bool:
        if not re.search(r"\d", " ".join(self._dictionary[1].to_pylist())):
            return False
        if (values := self._cast_numbers()) is not None:
            return not np.isnan(values).all()
        texts = pc.utf8_lower(self._normalized_texts)
        return any(not np.isnan(read_numbers(texts, mark).values).all() for mark in MARKS)

    def read_texts(self) -> list[str]:
        """Return each cell's text without surrounding whitespace."""
        codes, distinct = self._dictionary
        return [*pc.utf8_trim_whitespace(distinct).take(codes).to_pylist()]

    def read_verbatim_labels(self) -> Labels:
        """Return one label for each distinct spelling. Only an empty cell is missing."""
        return self._encode_labels(
            _replace_with_null(pc.utf8_trim_whitespace(self._dictionary[1]), ("",))
        )

    @cached_property
    def _dictionary(self) -> tuple[NDArray[np.int32], pa.Array]:
        encoded = (
            self.cells.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
        )
        return np.asarray(encoded.indices), encoded.dictionary.cast(pa.string())

    @cached_property
    def _normalized_texts(self) -> pa.Array:
        texts = self._dictionary[1]
        if not pc.all(pc.string_is_ascii(texts)).as_py():
            # Arrow's composed forms leave accents decomposed, so all are decomposed.
            texts = pc.replace_substring_regex(texts, r"(\d)(\p{No})", r"\1^\2")  # 10² is not 102
            texts = pc.utf8_normalize(texts, "NFKD")
        return pc.utf8_trim(texts, ' \t\n"')

    def _read_folded_labels(self) -> Labels:
        """Ignore case and a final full stop, except in labels of one letter."""
        lower = _replace_with_null(pc.utf8_lower(self._normalized_texts), MISSING_MARKERS)
        is_word = pc.greater(pc.utf8_length(lower), 1)
        labels = self._encode_labels(
            pc.if_else(is_word, pc.utf8_rtrim(lower, "."), self._normalized_texts)
        )
        spelling_count = len(pc.unique(self._normalized_texts.filter(lower.is_valid())))
        if merged_count := spelling_count - len(labels.names):
            self.notes.append(
                f"In {quote_text(self.name)}, spellings that differ only in case or a full stop "
                f"({merged_count:,}) were merged. `categorical` keeps them apart."
            )
        return labels

    def _encode_labels(self, texts: pa.Array) -> Labels:
        names = pc.unique(texts).drop_null().sort()
        return Labels(
            np.asarray(pc.index_in(texts, names).fill_null(-1))[self._dictionary[0]], names
        )

    def _cast_numbers(self) -> Floats | None:
        if pa.types.is_temporal(dtype := self.cells.type):
            return convert_to_floats(self.cells.cast(f"int{dtype.bit_width}"))
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
            return convert_to_floats(self.cells)
        return cast_simple_numbers(self.cells, self.mark) if pa.types.is_string(dtype) else None

    def _parse_numbers(self, numeric: bool, allow_dates: bool) -> Floats | None:
        codes = self._dictionary[0]
        texts = _replace_with_null(
            pc.utf8_lower(self._normalized_texts), MISSING_MARKERS + NUMERIC_MISSING_MARKERS
        )
        if not (numeric or pc.any(pc.match_substring_regex(texts, r"\d")).as_py()):
            return None
        counts = np.bincount(codes, minlength=len(texts)) * np.asarray(texts.is_valid())

        def count_parsed(values: Floats) -> int:
            return int(counts[~np.isnan(values)].sum())

        candidates = [_parse_in_common_unit(texts, counts, mark) for mark in MARKS]
        candidates.sort(key=lambda candidate: -count_parsed(candidate[0]))
        (values, self.unit), (alternative, _) = candidates
        if count_parsed(values) == count_parsed(alternative) and self.mark == ",":
            values = alternative
        # 3.160 is ambiguous only if another cell, such as 950, has no point.
        all_have_points = pc.all(pc.match_substring(texts, ".")).as_py()
        if count_parsed(alternative) != count_parsed(values) or self.mark or all_have_points:
            alternative = values
        ambiguity = ("is read differently with a decimal point and a decimal comma", "decimal")
        if allow_dates and 2 * count_parsed(values) <= counts.sum():
            days = sorted(read_dates(texts), key=count_parsed, reverse=True)
            if days and count_parsed(days[0]) > count_parsed(values):
                values = days[0]
                alternative = [x for x in days if count_parsed(x) == count_parsed(values)][-1]
                self.unit = "date"
                ambiguity = (
                    "could have the day or the month first. Write it like 2024-01-31",
                    "ignore",
                )
        if 2 * count_parsed(values) <= counts.sum() and not numeric:
            return None
        if (is_unparsed := np.isnan(values) & (counts > 0)).any():
            kind = "number or date" if allow_dates else "number"
            self.raise_cell_error(is_unparsed[codes], f"is not a {kind} like the others", "ignore")
        if (is_ambiguous := (values != alternative) & (counts > 0)).any():
            self.raise_cell_error(is_ambiguous[codes], *ambiguity)
        return values[codes]

    def raise_cell_error(
        self, is_invalid: NDArray[np.bool_], problem: str, setting: str | None = None
    ) -> NoReturn:
        first, count = int(is_invalid.argmax()), int(is_invalid.sum())
        count_note = f" {count:,} cells of the column have this fault." if count > 1 else ""
        raise TableError(
            f"Column {quote_text(self.name)}, row {self.rows[first]}: "
            f"{quote_text(self.cells[first].as_py() or '')} {problem}.{count_note}",
            setting,
        )


def _parse_in_common_unit(
    texts: pa.Array, counts: NDArray[np.intp], mark: DecimalMark
) -> tuple[Floats, str]:
    """Return the values and their most common unit. A value in another unit is NaN."""
    values, units = read_numbers(texts, mark)
    encoded = units.fill_null("").dictionary_encode()
    unit_codes = np.asarray(encoded.indices)
    most_common_code = np.bincount(unit_codes, counts * ~np.isnan(values), minlength=1).argmax()
    unit_name = encoded.dictionary[most_common_code].as_py()
    return np.where(unit_codes == most_common_code, values, np.nan), unit_name


def _replace_with_null(texts: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    return pc.if_else(pc.is_in(texts, pa.array(markers)), None, texts)
