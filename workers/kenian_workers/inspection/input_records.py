"""Save the list of a task's inputs, and check later whether they are unchanged.

The inputs are known only after the task has run, so its cache key cannot include them. The worker
saves them as an input record, and the store keeps the record's id with the outcome. A later job may
reuse the outcome only if its inspection finds that record valid. A lost record only prevents reuse.
"""

import hashlib
import json
import logging
import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kenian_schemas.fingerprints import get_inspection_task
from kenian_schemas.tasks import Inspection, Task
from kenian_workers.context import Context
from kenian_workers.data.storage import get_home_directory
from kenian_workers.reproducibility.input_recorder import (
    InputRecorder,
    get_recorder,
    start_recording,
    stop_recording,
)
from kenian_workers.reproducibility.input_signatures import MISSING, InputKind, compute_signature
from kenian_workers.reproducibility.sources import read_source

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["find_valid_records", "save_input_record", "start_recording", "stop_recording"]

MAX_RECORDS, MAX_DIRECTORIES = 128, 1024
"""The limits on records per (workload, optimizer) pair, and on the number of such pairs."""

_LAUNCHER_VARIABLES = {"CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"}
_UNOBSERVED_START_METHODS = (
    "multiprocessing.popen_spawn_posix",
    "multiprocessing.popen_forkserver",
)

type Entry = tuple[InputKind, str, str]
"""An input's kind, name and signature."""

logger = logging.getLogger(__name__)


def save_input_record(task: Task, context: Context) -> str | None:
    """Save the inputs that plug-ins have read in this process. Call on every rank, after the task.

    Earlier tasks' inputs count too, since a plug-in may keep their content in memory.

    Returns:
        The record's id; None if the cache key covers all inputs. If an input cannot be checked
        later, the id is one that is never valid.
    """
    inspection = task if isinstance(task, Inspection) else get_inspection_task(task)
    directory = _get_record_directory(inspection.workload.name, inspection.optimizers)
    if directory is None:
        return None
    recorder = get_recorder()
    entries: list[Entry] = [("untracked", "its inputs were not recorded", "")]
    if recorder is not None:
        entries = _list_entries(recorder, context)
    entries = sorted(set(_gather_entries(entries, context.group)))
    if not entries:
        return None
    if reason := next((name for kind, name, _ in entries if kind == "untracked"), None):
        logger.info("Other jobs cannot reuse this task: %s.", reason)
        return uuid.uuid4().hex
    document = json.dumps(entries)
    record_id = hashlib.sha256(f"{directory.name}{document}".encode()).hexdigest()[:32]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        temporary_path = directory / uuid.uuid4().hex
        temporary_path.write_text(document)
        temporary_path.replace(directory / f"{record_id}.json")
        for record in sorted(directory.glob("*.json"), key=os.path.getmtime)[:-MAX_RECORDS]:
            record.unlink(missing_ok=True)
        for stale in sorted(directory.parent.iterdir(), key=os.path.getmtime)[:-MAX_DIRECTORIES]:
            shutil.rmtree(stale, ignore_errors=True)
    except OSError as error:
        logger.warning("Other jobs may not reuse this task: %s", error)
    return record_id


def find_valid_records(task: Inspection, job: str | None) -> list[str]:
    """Return the ids of the saved records whose inputs are all unchanged."""
    if (recorder := get_recorder()) is None:
        return []
    optimizer_lists = [[], *([name] for name in task.optimizers), task.optimizers]
    directories = {_get_record_directory(task.workload.name, names) for names in optimizer_lists}
    # Every task inspects its workload first, but only a job's first inspection needs the ids.
    validate = _validate_records if job else _validate_records.__wrapped__
    return sorted(
        record_id
        for directory in directories
        if directory is not None
        for record_id in validate(directory, recorder, job)
    )


def are_recorded_inputs_current() -> bool:
    """Return whether every input that plug-ins read in this process is known to be unchanged."""
    if (recorder := get_recorder()) is None:
        return False
    return all(
        kind == "variable" or (kind != "untracked" and compute_signature(kind, name) == expected)
        for kind, name, expected in _list_entries(recorder, Context())
    )


@lru_cache(maxsize=64)
def _validate_records(directory: Path, recorder: InputRecorder, job: str | None) -> list[str]:
    @cache
    def get_signature(kind: InputKind, name: str) -> str:
        is_variable = kind == "variable"
        return _hash_variable(recorder, name) if is_variable else compute_signature(kind, name)

    record_ids = []
    for record in directory.glob("*.json"):
        with suppress(FileNotFoundError, ValueError):  # pruned meanwhile, or truncated by a crash
            entries = json.loads(record.read_text())
            if all(get_signature(kind, name) == expected for kind, name, expected in entries):
                record_ids.append(record.stem)
    return record_ids


def _get_record_directory(workload: str, optimizers: Iterable[str]) -> Path | None:
    """Return the record directory of these plug-ins, working directory and Python environment."""
    from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS

    items: list[Any] = [WORKLOADS[workload], *(OPTIMIZERS[name] for name in optimizers)]
    sources = sorted({str(item.source) for item in items if not item.is_built_in})
    if not sources:
        return None
    scope = json.dumps([workload, sources, str(Path.cwd()), sys.prefix])
    return get_home_directory() / "input-records" / hashlib.sha256(scope.encode()).hexdigest()[:32]


def _list_entries(recorder: InputRecorder, context: Context) -> list[Entry]:
    recorder.merge_journal()
    directories = [context.checkpoint_directory, context.temporary_directory]
    # An upload is named by its digest in the task's settings.
    excluded = tuple(str(path) for path in (*directories, *context.artifacts.values()) if path)
    entries: list[Entry] = [
        ("untracked", "it starts processes by spawn or forkserver", "")
        for module in _UNOBSERVED_START_METHODS
        if module in sys.modules and module not in recorder.preloaded_modules
    ]
    for (kind, name), signature in list(recorder.inputs.items()):
        if kind == "variable":
            if name not in _LAUNCHER_VARIABLES:
                entries.append((kind, name, _hash_variable(recorder, name)))
        elif kind == "external":
            if not recorder.has_declared_inputs:
                entries.append(("untracked", name, ""))
        elif not name.startswith(excluded):
            entries.append((kind, name, signature))
            if kind == "content" and _has_changed(name, signature):
                entries.append(("untracked", f"{name} changed while the job ran", ""))
    return entries


def _has_changed(path: str, signature: str) -> bool:
    """Return whether a recorded input has changed.

    A change to a large file needs no check: its timestamps never revert to the recorded ones.
    """
    if compute_signature("content", path) != signature:
        return True
    is_pinnable = path.endswith(".py") and signature != MISSING
    return is_pinnable and hashlib.sha256(read_source(Path(path))).hexdigest() != signature


def _hash_variable(recorder: InputRecorder, name: str) -> str:
    """Hash the variable's value from before the plug-in was loaded, as it may be a secret."""
    return hashlib.sha256(json.dumps(recorder.environment.get(name)).encode()).hexdigest()


def _gather_entries(entries: list[Entry], group: "ProcessGroup | None") -> list[Entry]:
    if group is None:
        return entries
    from torch import distributed

    entries_by_rank: list[list[Entry]] = [[] for _ in range(group.size())]
    distributed.all_gather_object(entries_by_rank, entries, group)
    return [entry for rank_entries in entries_by_rank for entry in rank_entries]
