"""Pin a plug-in's Python sources, so that a running job keeps its code when the files change."""

import linecache
import os
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import CodeType

_KENIAN_PACKAGES = {"kenian", "kenian_kernels", "kenian_schemas", "kenian_workers"}
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
_pinned_sources: dict[str, bytes] = {}


def read_source(path: Path) -> bytes:
    """Return the file's content as the current job pinned it, or else as it is on disk."""
    pinned = _pinned_sources.get(str(path))
    return path.read_bytes() if pinned is None else pinned


def get_pinned_sources() -> dict[str, bytes]:
    """Return the pinned content of each file, by path."""
    return dict(_pinned_sources)


@cache
def is_user_source(path: str) -> bool:
    """Return whether `path` lies outside the standard library, installed packages and Kenian."""
    if path.startswith("<"):  # frozen or generated code, unless it was typed at a prompt
        return path.startswith(("<stdin", "<python-input", "<ipython"))
    components = Path(path).parts
    is_installed = path.startswith(_LIBRARY_DIRECTORIES) or "site-packages" in components
    is_kenian = any(
        component in _KENIAN_PACKAGES and Path(*components[: index + 1], "py.typed").exists()
        for index, component in enumerate(components)
    )
    return not (is_installed or is_kenian)


def pin_source(path: str, source: bytes | None = None) -> None:
    """Use `source`, by default the file's content, for `path` in imports, hashes and tracebacks."""
    source = _pinned_sources[path] = read_source(Path(path)) if source is None else source
    with suppress(SyntaxError, UnicodeDecodeError):  # the import reports it
        # linecache never reloads an entry whose modification time is None.
        linecache.cache[path] = (len(source), None, decode_source(source).splitlines(True), path)


@contextmanager
def use_pinned_sources(sources: Mapping[str, bytes]) -> Iterator[None]:
    """Import modules from `sources`, by path, and pin every other user module on first import."""
    get_code = SourceFileLoader.get_code

    def get_pinned_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.path
        if path not in _pinned_sources and is_user_source(path):
            pin_source(path)
        if path not in _pinned_sources or _is_bytecode_usable(path):
            return get_code(loader, name)
        return loader.source_to_code(_pinned_sources[path], path)

    for path, source in sources.items():
        pin_source(path, source)
    SourceFileLoader.get_code = get_pinned_code  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del SourceFileLoader.get_code  # it is inherited
        for path in _pinned_sources:
            linecache.cache.pop(path, None)
        _pinned_sources.clear()


def _is_bytecode_usable(path: str) -> bool:
    """Return whether cached bytecode is certainly current.

    Python validates bytecode by size and whole seconds, which misses a quick edit.
    """
    source, bytecode = Path(path), Path(cache_from_source(path))
    is_fresh = not bytecode.exists() or bytecode.stat().st_mtime_ns > source.stat().st_mtime_ns
    return is_fresh and source.read_bytes() == _pinned_sources[path]
