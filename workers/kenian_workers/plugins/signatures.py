"""Convert a builder's signature to catalog settings, and stored settings to its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from kenian.introspection import read_signature
from kenian_schemas.catalog import Setting, Settings, SettingType
from kenian_workers.errors import InputError, PluginError
from kenian_workers.plugins.settings import Artifact, Bounds, HubModel, SplitSeed

_SCALAR_TYPES: dict[object, SettingType] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Artifact: "artifact",
    HubModel: "hub_model",
}
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Keyword:
    """One argument of a builder: its catalog entry, and the type details that JSON loses."""

    setting: Setting
    is_tuple: bool = False
    prefers_int: bool = False

    def restore_value(self, value: Any, artifacts: Mapping[str, Path]) -> object:
        """Convert a stored value to the type that the builder expects."""
        if isinstance(value, list):
            return tuple(value) if self.is_tuple else list(value)
        if value is not None and self.setting.type == "artifact":
            if value not in artifacts:
                raise InputError(f"The upload {value} is not available to this worker.")
            return artifacts[value]
        if self.prefers_int and isinstance(value, float) and value.is_integer():
            return int(value)
        return value


def read_keywords(builder: Callable[..., object], skip: int = 0) -> dict[str, Keyword]:
    """Describe the arguments after the first `skip`.

    An argument whose default is not JSON-serializable is not a setting, and keeps that default.
    """
    parameters = _list_parameters(builder)
    if len(parameters) < skip:
        raise PluginError(f"{builder.__qualname__} must take the model or trial as an argument.")
    return {
        parameter.name: _read_keyword(parameter)
        for parameter in parameters[skip:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and (parameter.default is _EMPTY or _is_json_value(parameter.default))
        and parameter.annotation is not SplitSeed
    }


def find_split_keyword(builder: Callable[..., object]) -> str | None:
    """Return the name of the builder's `SplitSeed` parameter, or None."""
    return next((p.name for p in _list_parameters(builder) if p.annotation is SplitSeed), None)


def bind_arguments(
    keywords: Mapping[str, Keyword], settings: Settings, artifacts: Mapping[str, Path]
) -> dict[str, Any]:
    """Return the arguments for `keywords`, from `settings` or else from their defaults."""
    arguments = {}
    for name, keyword in keywords.items():
        if keyword.setting.required and name not in settings:
            raise InputError(f"The setting {name!r} is required.")
        arguments[name] = keyword.restore_value(
            settings.get(name, keyword.setting.default), artifacts
        )
    return arguments


def _list_parameters(builder: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(builder, eval_str=True).parameters.values())
    except NameError:  # an annotation names a type that is imported only for type checkers
        return [
            parameter.replace(annotation=_resolve_annotation(parameter.annotation, builder))
            for parameter in read_signature(builder).parameters.values()
        ]


def _resolve_annotation(annotation: object, builder: Callable[..., object]) -> object:
    """Evaluate one postponed annotation of a builder, or drop it if it names an unknown type."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, getattr(builder, "__globals__", {}))
    except NameError:
        return _EMPTY


def _is_json_value(default: object) -> bool:
    if isinstance(default, list | tuple):
        return any(all(isinstance(item, kind) for item in default) for kind in (int | float, str))
    return isinstance(default, bool | int | float | str | None)


def _read_keyword(parameter: inspect.Parameter) -> Keyword:
    default = parameter.default
    if parameter.annotation is _EMPTY:
        keyword = _read_default(default)
    else:
        keyword = _read_annotation(parameter.annotation)
    if default is _EMPTY:
        return replace(keyword, setting=replace(keyword.setting, required=True))
    setting = replace(
        keyword.setting,
        default=list(default) if isinstance(default, tuple) else default,
        nullable=keyword.setting.nullable or default is None,
    )
    return replace(keyword, setting=setting)


def _read_default(default: object) -> Keyword:
    if isinstance(default, list | tuple):
        kind: SettingType = "strings" if default and isinstance(default[0], str) else "numbers"
        return Keyword(Setting(type=kind), is_tuple=isinstance(default, tuple))
    if type(default) is int and default in (0, 1):  # as in `weight_decay=0`, which takes 0.01 too
        return Keyword(Setting(type="float"), prefers_int=True)
    return Keyword(Setting(type=_SCALAR_TYPES.get(type(default), "any")))


def _read_annotation(annotation: Any) -> Keyword:
    while isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        keyword = _read_annotation(arguments[0])
        bounds = next((asdict(item) for item in arguments if isinstance(item, Bounds)), {})
        return replace(keyword, setting=replace(keyword.setting, **bounds))
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        keyword = _read_annotation(members[0] if len(members) == 1 else Any)
        return replace(keyword, setting=replace(keyword.setting, nullable=NoneType in arguments))
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return Keyword(Setting(type="str", choices=list(arguments)))
    if origin in (tuple, list, Sequence) and arguments:
        item = _read_annotation(arguments[0]).setting
        if item.type in ("int", "float", "str"):
            has_fixed_length = origin is tuple and ... not in arguments
            setting = replace(
                item,
                type="strings" if item.type == "str" else "numbers",
                length=len(arguments) if has_fixed_length else None,
            )
            return Keyword(setting, is_tuple=origin is tuple)
    return Keyword(Setting(type=_SCALAR_TYPES.get(annotation, "any")))
