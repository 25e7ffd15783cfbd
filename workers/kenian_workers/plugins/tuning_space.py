"""Validate the search space that an optimizer declares in `tune`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kenian_schemas.catalog import Interval, Setting, Value
from kenian_schemas.setting_values import coerce_setting
from kenian_workers.errors import PluginError


def read_tune(name: str, axis: object, setting: Setting) -> Interval | list[Value]:
    """Return one entry of `tune` in the catalog's form."""
    parsed: Interval | list[Value]
    if isinstance(axis, Mapping | Interval):
        parsed = _read_interval(name, axis if isinstance(axis, Mapping) else asdict(axis))
        values: list[Value] = [parsed.low, parsed.high]
    elif isinstance(axis, list | tuple) and axis:
        parsed = values = [list(item) if isinstance(item, tuple) else item for item in axis]
    else:
        raise PluginError(f"`tune` needs a list of values or a range for {name!r}, not {axis!r}.")
    for value in values:
        try:
            coerce_setting(value, setting)
        except ValueError as error:
            raise PluginError(f"`tune` gives {name!r} the value {value!r}: {error}") from None
    return parsed


def _read_interval(name: str, fields: Mapping[str, Any]) -> Interval:
    bounds = [fields.get("low"), fields.get("high")]
    has_valid_keys = fields.keys() <= {"low", "high", "log"}
    has_valid_log = isinstance(fields.get("log", False), bool)
    has_valid_bounds = all(isinstance(x, int | float) and math.isfinite(x) for x in bounds)
    if has_valid_keys and has_valid_log and has_valid_bounds:
        interval = Interval(**fields)
        if interval.low < interval.high and (interval.low > 0 or not interval.log):
            return interval
    raise PluginError(
        f'The range of {name!r} in `tune` needs numbers "low" below "high", and above 0 with '
        f'"log": True; got {dict(fields)}.'
    )
