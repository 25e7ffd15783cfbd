"""A JSON parser for specs, which rejects duplicate keys, NaN and excessive nesting."""

import json
from typing import Any

from pydantic_core import from_json


def parse_json(text: str | bytes) -> Any:
    """Return the parsed document, or raise a `ValueError` with the position or duplicate key."""
    document = from_json(text, allow_inf_nan=False)
    json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> None:
    keys = set()
    for key, _ in pairs:
        if key in keys:
            raise ValueError(f"the key {key[:80]!r} is given twice")
        keys.add(key)
