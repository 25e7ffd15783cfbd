"""Load the built-ins and the plug-ins, and build this process's catalog.

In this module, a name is `optimizer NAME` or `workload NAME`.
"""

import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from kenian_schemas.catalog import Catalog
from kenian_workers.errors import PluginError
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS, Registered
from kenian_workers.reproducibility.hashes import hash_kenian_code, hash_text, mark_loaded
from kenian_workers.reproducibility.sources import get_pinned_sources, read_source

ENTRY_POINT_GROUP = "kenian.plugins"

_should_load_entry_points = True


def load_catalog(plugin_files: Sequence[Path] = ()) -> Catalog:
    """Load the built-ins, every installed plug-in and `plugin_files`, each at most once.

    Raises:
        PluginError: A plug-in cannot be loaded, or names an optimizer that is not registered.
    """
    load_installed()
    for file in plugin_files:
        load_plugin(str(file.expanduser().resolve()))
    catalog = get_catalog(get_items())
    for name, entry in catalog.optimizers.items():
        if entry.reduces_to not in (None, *catalog.optimizers):
            raise PluginError(
                f"The optimizer {name!r} reduces to {entry.reduces_to!r}, which is not registered."
            )
    return catalog


@cache
def load_installed() -> None:
    """Register the built-ins and the plug-ins that installed packages declare as entry points."""
    hash_kenian_code()
    import_module("kenian_workers.optimizers.built_in")
    import_module("kenian_workers.workloads")
    for location in list_entry_points() if _should_load_entry_points else []:
        load_plugin(location)


def disable_entry_points() -> None:
    """Make `load_installed` skip plug-ins, in a process that loads them on demand."""
    global _should_load_entry_points
    _should_load_entry_points = False


def list_entry_points() -> list[str]:
    return sorted({entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)})


def load_plugin(location: str, must_register: bool = True) -> set[str]:
    """Load a plug-in from an absolute path or an entry point's value. Return the new names.

    Raises:
        PluginError: Loading fails, or `must_register` is set and the file registers nothing.
    """
    earlier_names = set(get_items())
    if Path(location).is_absolute():
        _load_file(Path(location), must_register)
    else:
        with _register_atomically(location):
            metadata.EntryPoint(location, location, ENTRY_POINT_GROUP).load()
    return get_items().keys() - earlier_names


def get_catalog(names: Collection[str]) -> Catalog:
    optimizers, workloads = (
        {k: item.entry for k, item in registry.items.items() if f"{registry.kind} {k}" in names}
        for registry in _get_registries()
    )
    return Catalog(optimizers=optimizers, workloads=workloads)


def get_built_in_catalog() -> Catalog:
    return get_catalog(get_items().keys() - list_plugin_names())


def list_plugin_names() -> set[str]:
    return {name for name, item in get_items().items() if not item.is_built_in}


def get_source_files(names: Collection[str]) -> dict[str, str]:
    """Return the file that registered each name."""
    return {name: str(item.source) for name, item in get_items().items() if name in names}


def unregister_names(names: Collection[str]) -> None:
    for registry in _get_registries():
        registry.items = {
            k: item for k, item in registry.items.items() if f"{registry.kind} {k}" not in names
        }


def _load_file(file: Path, must_register: bool) -> None:
    module_name = f"kenian_plugin_{hash_text(str(file))[:16]}"
    if module_name in sys.modules:
        return
    if not (str(file) in get_pinned_sources() or file.is_file()):
        raise PluginError(f"The plug-in file {file} does not exist.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that its sibling files shadow no package
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(file)
    item_count = len(get_items())
    try:
        with _register_atomically(str(file)):
            exec(compile(read_source(file), file, "exec"), module.__dict__)
            if must_register and len(get_items()) == item_count:
                raise PluginError(
                    "It registers nothing. Decorate a builder with @register_optimizer(name) or "
                    "@register_workload(name)."
                )
    except PluginError:
        del sys.modules[module_name]
        raise


@contextmanager
def _register_atomically(location: str) -> Iterator[None]:
    """If the block raises, undo its registrations and raise a `PluginError` with the line."""
    earlier_names = set(get_items())
    try:
        yield
    except (Exception, SystemExit) as error:
        unregister_names(get_items().keys() - earlier_names)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == location]
        position = f"{location}, line {lines[-1]}," if lines else location
        cause = error if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
        raise PluginError(f"The plug-in {position} cannot be loaded. {cause}") from error
    for source in {item.source for name, item in get_items().items() if name not in earlier_names}:
        mark_loaded(source)  # hash it now, before the file can be edited


def _get_registries() -> tuple[Any, Any]:
    return OPTIMIZERS, WORKLOADS


def get_items() -> dict[str, Registered[Any]]:
    """Return every registered optimizer and workload, by name."""
    return {
        f"{registry.kind} {name}": item
        for registry in _get_registries()
        for name, item in list(registry.items.items())
    }
