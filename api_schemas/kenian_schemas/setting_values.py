"""Validate a value against a `Setting`, for specs and for a plug-in's `tune`."""

import operator
import re

from kenian_schemas.catalog import ARTIFACT_ID, Setting, Value
from kenian_schemas.spelling import describe_unknown_name

TYPE_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "numbers": "a list of numbers",
    "strings": "a list of strings",
    "artifact": "the id of an upload (sha256:…), as POST /v1/artifacts returns it",
    "hub_model": "a Hugging Face model's name, such as distilbert/distilgpt2",
    "any": "a value",
}
_HUB_NAME_PATTERN = r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?"
_MAX_INTEGER = 2**63


def coerce_setting(value: object, setting: Setting) -> Value:
    """Return `value` converted to `setting.type`. Raise `ValueError` if it is invalid."""
    match setting.type, value:
        case _, None if setting.nullable or setting.type == "any":
            return None
        case "any", int() | float() | str() | list():
            return value
        case "bool", bool():
            return value
        case _, bool():
            pass
        case "float", int() | float():
            return float(_check_bounds(value, setting))
        case "int", int() | float() if value.is_integer():
            return int(_check_bounds(value, setting))
        case "str", str():
            return _check_choice(value, setting)
        case "artifact", str() if re.fullmatch(ARTIFACT_ID, value):
            return value
        case "hub_model", str() if re.fullmatch(_HUB_NAME_PATTERN, value, re.ASCII):
            return value
        case "strings", list() if all(isinstance(item, str) for item in value):
            return [_check_choice(text, setting) for text in _check_length(value, setting)]
        case "numbers", list() if all(isinstance(item, int | float) for item in value):
            return [_check_bounds(number, setting) for number in _check_length(value, setting)]
    raise ValueError(f"expected {TYPE_DESCRIPTIONS[setting.type]}, not {repr(value)[:80]}")


def _check_length[Item](items: list[Item], setting: Setting) -> list[Item]:
    if setting.length not in (None, len(items)):
        raise ValueError(f"expected {setting.length} {setting.type}, not {len(items)}")
    return items


def _check_choice(text: str, setting: Setting) -> str:
    if setting.choices and text not in setting.choices:
        raise ValueError(describe_unknown_name("choice", text, setting.choices))
    return text


def _check_bounds(value: float, setting: Setting) -> float:
    for relation, compare, bound in (
        ("at least", operator.ge, setting.at_least),
        ("above", operator.gt, setting.above),
        ("at most", operator.le, setting.at_most),
        ("below", operator.lt, setting.below),
    ):
        if bound is not None and not compare(value, bound):
            raise ValueError(f"must be {relation} {bound:.10g}, not {repr(value)[:80]}")
    if isinstance(value, int) and abs(value) >= _MAX_INTEGER:
        raise ValueError(f"must be below 2**63 in magnitude, not {repr(value)[:80]}")
    return value
