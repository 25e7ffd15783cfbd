"""Hashes of tensors and of code, for a result's provenance and for the trial cache's key."""

import ast
import hashlib
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import invalidate_caches, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from kenian_workers.reproducibility.input_recorder import get_recorder
from kenian_workers.reproducibility.sources import read_source

_KENIAN_PACKAGES = ("kenian_kernels", "kenian", "kenian_workers")
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
_CHUNK_ELEMENTS = 1 << 18

COMMAND_FILES: dict[Path, dict[str, list[Path]]] = {}
"""For each plug-in file and each command that it registers, the files among the arguments."""

_loaded_hashes: dict[Path, str] = {}


def hash_text(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Hash types, shapes and values, whatever the layout. A strided view is copied in chunks."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            rows = torch.atleast_1d(tensor.detach())
            for chunk in rows.split(max(1, _CHUNK_ELEMENTS // rows[0].numel())):
                values = torch.empty(chunk.numel(), dtype=chunk.dtype)
                values.view(chunk.shape).copy_(chunk)
                digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_weights(model: nn.Module) -> str:
    return hash_tensors([*model.parameters(), *model.buffers()])


@cache
def hash_kenian_code() -> str:
    """Hash the kernels, the library and the workers, as they were at the first call."""
    files = (file for name in _KENIAN_PACKAGES for file in _list_sources(_locate_module(name)))
    return hash_text(*map(_hash_file, files))


@cache
def hash_plugin(file: Path) -> str:
    """Hash a file and its static imports, as they were at the first call.

    An installed package is hashed by its version. Any other module is hashed by its source,
    together with its transitive imports.
    """
    if not file.is_file():
        return uuid.uuid4().hex  # typed at a prompt: no other process can have the same code
    return _find_dependencies(file).compute_hash()


def list_plugin_sources(file: Path) -> list[Path]:
    """List `file`, its commands' files, and the sources that they import outside site-packages."""
    return _find_dependencies(file).files


def mark_loaded(file: Path) -> None:
    """Hash a plug-in file that has just been executed, so that other jobs can reuse its trials.

    They cannot if it imports a user module that was loaded earlier, whose state is unknown.
    """
    dependencies, recorder = _find_dependencies(file), get_recorder()
    _loaded_hashes.pop(file, None)
    if file.is_file() and not (recorder and recorder.preloaded_modules & dependencies.modules):
        _loaded_hashes[file] = dependencies.compute_hash()


def are_loaded_hashes_current() -> bool:
    """Return whether plug-ins are loaded, and their packages are still the installed ones."""
    invalidate_caches()
    return bool(_loaded_hashes) and all(
        _find_dependencies(file).compute_hash() == expected
        for file, expected in _loaded_hashes.items()
    )


def hash_user_code(file: Path, job: str | None) -> str:
    """Hash the code that `file` registered, for the cache key of a trial of `job`.

    Code that a notebook or a script registered by itself can depend on any variable of that
    process, so its hash is valid for one job only.
    """
    return _loaded_hashes.get(file) or hash_text(hash_plugin(file), job or "")


@dataclass
class _Dependencies:
    """Source files and their top-level modules, and the versions of installed packages."""

    files: list[Path]
    modules: set[str] = field(default_factory=set)
    versions: list[str] = field(default_factory=list)

    def compute_hash(self) -> str:
        return hash_text(*map(_hash_file, self.files), *self.versions)


def _find_dependencies(file: Path) -> _Dependencies:
    scripts = [script for files in COMMAND_FILES.get(file, {}).values() for script in files]
    script_directories = [str(script.parent) for script in scripts]
    dependencies = _Dependencies([path for path in (file, *scripts) if path.is_file()])
    visited = {*_KENIAN_PACKAGES, *sys.stdlib_module_names}
    for source in dependencies.files:  # the loop appends to this list
        for name in _list_imported_packages(source):
            if name in visited:
                continue
            visited.add(name)
            locations = _locate_module(name, script_directories)
            if locations and all(map(_is_installed, locations)) and (version := _get_version(name)):
                dependencies.versions.append(f"{name} {version}")
            elif sources := _list_sources(locations):
                dependencies.modules.add(name)
                dependencies.files += sources
    return dependencies


def _hash_file(file: Path) -> str:
    return hashlib.sha256(read_source(file)).hexdigest()


@lru_cache(maxsize=4096)
def _parse_imports(source: bytes) -> list[ast.AST]:
    """Return the import statements, also those inside functions. Expressions are not visited."""
    try:
        nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):
        return []  # not Python, or a file that cannot be imported
    for node in nodes:  # the loop appends to this list
        for block in ("body", "orelse", "handlers", "finalbody", "cases"):
            nodes += getattr(node, block, ())
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _list_imported_packages(file: Path) -> Iterator[str]:
    """Yield the top-level package of each of the file's imports."""
    for node in _parse_imports(read_source(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level:
            packages = [parent for parent in file.parents if (parent / "__init__.py").is_file()]
            yield from (package.name for package in packages[-1:])
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def _locate_module(name: str, script_directories: Sequence[str] = ()) -> list[Path]:
    """Return the file or the directories of a top-level module, without importing it."""
    spec = PathFinder.find_spec(name, list(script_directories))
    try:
        if spec is None or spec.origin is None:  # a directory without `__init__.py` comes last
            spec = find_spec(name) or spec
    except ValueError:  # such as `__main__`
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [Path(directory) for directory in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.origin else []


def _list_sources(locations: Iterable[Path]) -> list[Path]:
    files = (file for location in locations for file in (location, *sorted(location.rglob("*"))))
    return [file for file in files if file.suffix in _SOURCE_SUFFIXES and file.is_file()]


def _is_installed(location: Path) -> bool:
    is_in_purelib = location.is_relative_to(sysconfig.get_path("purelib"))
    return is_in_purelib or "site-packages" in location.parts


def _get_version(module: str) -> str:
    try:
        distributions = [metadata.distribution(module)]
    except metadata.PackageNotFoundError:  # the two names differ, as for sklearn
        # `packages_distributions` parses every row of every RECORD, which takes seconds.
        prefixes = (f"\n{module}/", f"\n{module}.")
        distributions = [
            distribution
            for distribution in metadata.distributions()
            if any(map(f"\n{distribution.read_text('RECORD')}".__contains__, prefixes))
        ]
    return " ".join(sorted(map(_identify_distribution, distributions)))


def _identify_distribution(distribution: metadata.Distribution) -> str:
    """Identify a distribution; one from a path or from git by its files' digests."""
    version = distribution.version.partition("+")[0]  # without the build, such as +cpu
    if distribution.read_text("direct_url.json") is None:
        return version
    rows = (distribution.read_text("RECORD") or "").splitlines()
    # Metadata, scripts and bytecode differ between installations of the same code.
    code_rows = [row for row in rows if not re.search(r"^\.\./|-info/|\.pyc,", row)]
    return hash_text(version, *sorted(code_rows))
