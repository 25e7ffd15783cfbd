"""Validate a spec's settings against their schemas in the catalog."""

from collections.abc import Mapping

from kenian_schemas.catalog import Setting, Settings, Value
from kenian_schemas.setting_values import TYPE_DESCRIPTIONS, coerce_setting
from kenian_schemas.specs import Axis, Range
from kenian_schemas.spelling import describe_unknown_name


class SpecError(ValueError):
    """An invalid spec. `field` is the path of the invalid field."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field
        self.message = message


def get_entry[Entry](field: str, kind: str, name: str, entries: Mapping[str, Entry]) -> Entry:
    if name not in entries:
        raise SpecError(field, describe_unknown_name(kind, name, entries))
    return entries[name]


def check_settings(field: str, settings: Settings, schema: Mapping[str, Setting]) -> Settings:
    """Return `settings` coerced to the types in `schema`, so that 1 and 1.0 share a cache key."""
    checked = {}
    for name, value in settings.items():
        path = f"{field}.{name}"
        checked[name] = _check_value(path, value, get_entry(path, "setting", name, schema))
    return checked


def check_search(
    field: str, search: Mapping[str, Axis], schema: Mapping[str, Setting]
) -> dict[str, Axis]:
    checked: dict[str, Axis] = {}
    for name, axis in search.items():
        path = f"{field}.{name}"
        setting = get_entry(path, "setting", name, schema)
        if isinstance(axis, Range):
            if setting.type not in ("int", "float", "any"):
                raise SpecError(path, "a range needs a numeric setting; give a list of values")
            _check_value(f"{path}.low", axis.low, setting)
            _check_value(f"{path}.high", axis.high, setting)
            checked[name] = axis
            continue
        values = [_check_value(f"{path}.{i}", value, setting) for i, value in enumerate(axis)]
        checked[name] = list({repr(value): value for value in values}.values())
    return checked


def fill_defaults(field: str, settings: Settings, schema: Mapping[str, Setting]) -> Settings:
    for name, setting in schema.items():
        if setting.required and name not in settings:
            expected = TYPE_DESCRIPTIONS[setting.type]
            raise SpecError(f"{field}.{name}", f"is required: give {expected}")
    return {name: settings.get(name, setting.default) for name, setting in schema.items()}


def _check_value(field: str, value: Value, setting: Setting) -> Value:
    try:
        return coerce_setting(value, setting)
    except ValueError as error:
        raise SpecError(field, str(error)) from None
