"""Parse dates and times in common formats as days since 1970."""

from contextlib import suppress
from datetime import datetime
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc

from kenian.tables.numbers import Floats, convert_to_floats

DATE_FORMATS = [
    *(f"%Y{separator}%m{separator}%d" for separator in "-/."),
    *(
        f"{order}{year}"
        for order in (
            *("%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d.%m."),
            *("%d %b ", "%d %B ", "%d-%b-", "%b %d, ", "%B %d, "),
        )
        for year in ("%Y", "%y")
    ),
]
TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
SAMPLE_SIZE = 3


def convert_to_days(timestamps: pa.Array | pa.ChunkedArray) -> Floats:
    microseconds = timestamps.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return convert_to_floats(microseconds) / 86_400e6


def read_dates(texts: pa.Array) -> list[Floats]:
    """Parse `texts` in each format that matches one of the first few; NaN where it fails."""
    examples = texts.drop_null()[:SAMPLE_SIZE]
    if not pc.any(pc.match_substring_regex(examples, r"\d.*\d\d")).as_py():
        return []
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return [convert_to_days(pc.ascii_upper(texts).cast(pa.timestamp("ns", zone)))]
    formats = ["".join(components) for components in product(DATE_FORMATS, TIME_FORMATS)]
    return [
        _read_format(texts, date_format)
        for date_format in formats
        if any(_matches_format(text, date_format) for text in examples.to_pylist())
    ]


def _read_format(texts: pa.Array, date_format: str) -> Floats:
    timestamps = pc.strptime(texts, date_format, "s", error_is_null=True)
    days = convert_to_days(timestamps).copy()
    # Arrow reads 31 February as a day in March.
    may_have_overflowed = pc.and_(
        pc.less_equal(pc.day(timestamps), 3), pc.match_substring_regex(texts, "29|3[01]")
    )
    for index in pc.indices_nonzero(may_have_overflowed).to_pylist():
        if not _matches_format(texts[index].as_py(), date_format):
            days[index] = float("nan")
    return days


def _matches_format(text: str, date_format: str) -> bool:
    # Arrow's parser would accept 24 for %Y; Python's is strict, and too slow for a column.
    if text.count(":") != date_format.count(":") or text.count("/") != date_format.count("/"):
        return False
    try:
        datetime.strptime(text, date_format)
    except ValueError:
        return False
    return True
