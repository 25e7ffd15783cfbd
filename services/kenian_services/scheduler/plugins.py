"""Update the catalog when plug-in files change, and store every version that a job may pin.

Scans run on a worker, since plug-ins import torch. Each version is stored under its digest, and a
task is sent the versions that its job has pinned.
"""

import logging
import os
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from kenian_schemas.catalog import Catalog
from kenian_services.scheduler.launch import LaunchConfig, StartupError, get_file_stamp
from kenian_services.scheduler.pool import WorkerPool
from kenian_services.scheduler.worker_group import (
    CALLER_REGISTRY,
    PluginScan,
    WorkerGroup,
    WorkerInfo,
    get_registry_stamp,
)
from kenian_services.store.files import AtomicFile

log = logging.getLogger(__name__)

_RETENTION_SECONDS = 30 * 24 * 3600  # after a version's last use
_RETRY_FACTOR = 20  # a failed plug-in is rescanned after this multiple of the scan time


class _PendingScan(NamedTuple):
    future: Future[list[PluginScan]]
    group: WorkerGroup
    started_at_ns: int


def get_source_stamp(path: str) -> str:
    return get_registry_stamp() if path == CALLER_REGISTRY else get_file_stamp(path)


class PluginWatcher:
    """Rescans a plug-in when one of its sources changes.

    Attributes:
        catalog: The built-ins and the plug-ins; None until the first scan has finished.
        digests: The current version of each `optimizer NAME` and `workload NAME`; "" if built in.
        error: Why a plug-in is missing from `digests`.
        is_stale: Whether a source has changed since its scan.
    """

    def __init__(self, launch: LaunchConfig, pool: WorkerPool, directory: Path) -> None:
        self.catalog: Catalog | None = None
        self.digests: dict[str, str] = {}
        self.error: str | None = None
        self.is_stale = True
        self._launch, self._pool, self._directory = launch, pool, directory
        self._files = [str(path.expanduser().resolve()) for path in launch.plugins]
        self._worker_info: WorkerInfo | None = None
        self._scans: dict[str, PluginScan] = {}
        self._loaded_catalogs: dict[str, Catalog] = {}
        self._stamps: dict[str, dict[str, str]] = {}  # by plug-in, then by path
        self._pending_scan: _PendingScan | None = None
        self._retry_at = 0.0

    @property
    def stamps(self) -> dict[str, str]:
        return {path: stamp for stamps in self._stamps.values() for path, stamp in stamps.items()}

    def advance_scans(self) -> bool:
        """Start or collect a scan. Return whether the catalog has been rebuilt."""
        if (worker_info := self._pool.worker_info) is None:
            return False
        locations = list(dict.fromkeys([*worker_info.entry_points, *self._files]))
        has_changed = self._collect_scan() or worker_info != self._worker_info
        self._worker_info = worker_info
        stale = [location for location in locations if self._has_changed(location)]
        self.is_stale = bool(stale)
        if not stale and time.monotonic() > self._retry_at:  # a package may have been installed
            stale = [location for location in locations if self._scans[location].error]
        if stale and not self._pending_scan and (groups := self._pool.started_groups):
            group = min(groups, key=lambda group: group.is_busy)
            self._pending_scan = _PendingScan(group.scan_plugins(stale), group, time.time_ns())
        if has_changed and self._scans.keys() >= set(locations):
            self._build_catalog(worker_info.catalog, locations)
            return True
        return False

    def store_version(self, digest: str) -> Path:
        """Store a current version, or renew an older one's retention time. Return its path."""
        path = self._directory / digest
        for scan in self._scans.values():
            if scan.plugin.digest == digest and not path.exists():
                with closing(AtomicFile(self._directory)) as file:
                    file.write(scan.plugin.document)
                    file.publish(digest)
        with suppress(FileNotFoundError):
            os.utime(path)
        return path

    def is_caller_defined(self, digest: str) -> bool:
        scan = self._scans.get(CALLER_REGISTRY)
        return scan is not None and scan.plugin.digest == digest

    def _has_changed(self, location: str) -> bool:
        stamps = self._stamps.get(location)
        return stamps is None or any(get_source_stamp(path) != stamps[path] for path in stamps)

    def _collect_scan(self) -> bool:
        if (pending := self._pending_scan) is None:
            return False
        if not pending.future.done() and pending.group in self._pool.groups:
            return False
        self._pending_scan = None
        if not pending.future.done() or pending.future.exception():
            return False  # the pool replaces the worker, and the scan is repeated
        seconds = (time.time_ns() - pending.started_at_ns) / 1e9
        self._retry_at = time.monotonic() + max(1, _RETRY_FACTOR * seconds)
        for scan in pending.future.result():
            location = scan.plugin.location
            self._scans[location] = scan
            if scan.registry_stamp:
                self._stamps[location] = {location: scan.registry_stamp}
                continue
            paths = {location, *scan.plugin.sources, *scan.source_files.values()}
            self._stamps[location] = {
                path: _get_stamp_as_of(path, pending.started_at_ns) for path in paths
            }
        return True

    def _build_catalog(self, built_ins: Catalog, locations: list[str]) -> None:
        optimizers, workloads = dict(built_ins.optimizers), dict(built_ins.workloads)
        digests = {f"optimizer {name}": "" for name in optimizers}
        digests |= {f"workload {name}": "" for name in workloads}
        source_files: dict[str, str] = {}
        errors = []
        for location in sorted(locations, key=lambda location: location == CALLER_REGISTRY):
            scan = self._scans[location]
            if error := scan.error or _describe_conflict(scan, source_files):
                errors.append(error)
            else:
                self._loaded_catalogs[location] = scan.catalog
                source_files |= scan.source_files
                digests = dict.fromkeys(scan.source_files, scan.plugin.digest) | digests
            # Keep a broken plug-in's last catalog, so that a job fails with the load error.
            if catalog := self._loaded_catalogs.get(location):
                optimizers |= catalog.optimizers
                workloads |= catalog.workloads
        errors += [
            f"The optimizer {name!r} reduces to {entry.reduces_to!r}, which is not registered."
            for name, entry in optimizers.items()
            if entry.reduces_to not in (None, *optimizers)
        ]
        if errors and self.catalog is None and not self._launch.is_restart:
            raise StartupError(errors[0])
        if errors and errors[0] != self.error:
            log.error("%s", errors[0])
        self.catalog = Catalog(optimizers=optimizers, workloads=workloads)
        self.digests, self.error = digests, errors[0] if errors else None
        for path in self._directory.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _RETENTION_SECONDS:
                    path.unlink()


def _describe_conflict(scan: PluginScan, source_files: dict[str, str]) -> str | None:
    for name, source_file in scan.source_files.items():
        if source_files.get(name, source_file) != source_file:
            kind, _, key = name.partition(" ")
            return (
                f"The {kind} name {key!r} is taken twice: by {source_files[name]} and by "
                f"{source_file}."
            )
    return None


def _get_stamp_as_of(path: str, time_ns: int) -> str:
    """Return the file's stamp, or one that matches nothing if it has changed since `time_ns`."""
    stamp = get_file_stamp(path)
    with suppress(OSError):
        if time_ns <= os.stat(path).st_ctime_ns <= time.time_ns():
            return "changed during the scan"
    return stamp
