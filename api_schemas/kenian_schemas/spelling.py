"""The error message for an unknown name."""

import difflib
from collections.abc import Collection


def describe_unknown_name(kind: str, name: str, known: Collection[str]) -> str:
    """Return a message that suggests the closest of `known` to `name`, or else lists them all."""
    truncated = name[:80]
    nearest = difflib.get_close_matches(truncated.lower(), list(known), n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(sorted(known))}"
    return f"unknown {kind} {truncated!r}; {hint}"
