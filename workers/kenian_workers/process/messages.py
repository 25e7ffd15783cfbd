"""The messages between the scheduler, a worker and its task processes."""

import hashlib
import json
import traceback
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from kenian_schemas.catalog import Catalog
from kenian_schemas.tasks import Curve, Outcome, Task
from kenian_workers.errors import InputError
from kenian_workers.reproducibility.sources import is_user_source

CHUNK_BYTES = 4 << 20
"""Files are sent in chunks, so that neither a process nor Ray's object store holds a whole one."""

CALLER_REGISTRY = "<caller>"
"""The pseudo-location of the caller's registrations outside plug-in files, as in a notebook."""

_GPU_MEMORY_ERRORS = ("OutOfMemoryError", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class Plugin:
    """One version of a plug-in.

    Attributes:
        location: The file's absolute path, or an entry point's `module:attribute`.
        sources: The content of its file and of the user modules that it imports, by path. They are
            decoded as Latin-1, which maps every byte.
    """

    location: str
    sources: dict[str, str]

    @cached_property
    def document(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.document).hexdigest()

    @classmethod
    def read_file(cls, path: Path) -> "Plugin":
        return cls(**json.loads(path.read_bytes()))

    def encode_sources(self) -> dict[str, bytes]:
        return {path: text.encode("latin-1") for path, text in self.sources.items()}


@dataclass(frozen=True)
class PluginScan:
    """A plug-in's catalog, or the `error` with which it fails to load.

    Attributes:
        source_files: The file that registered each `optimizer NAME` and `workload NAME`.
        registry_stamp: For `CALLER_REGISTRY`, the value of `get_registry_stamp` at the scan.
    """

    plugin: Plugin
    catalog: Catalog = field(default_factory=lambda: Catalog(optimizers={}, workloads={}))
    source_files: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    registry_stamp: str | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """A started worker's built-in catalog, Kenian's code hash, and the installed plug-ins."""

    catalog: Catalog
    code_hash: str
    entry_points: list[str]
    gpu_error: str | None = None


@dataclass(frozen=True)
class TaskRequest:
    """A task, and the names of the files that the scheduler has sent for it.

    Attributes:
        plugin_files: The `Plugin` document of each `optimizer NAME` and `workload NAME` in the
            task that is not built in.
        address: The rendezvous address; None for one rank.
        checkpoint_directory: A directory on the scheduler's disk, which the worker may not share.
        uses_cache: Whether the job may reuse an earlier job's results for the same inputs.
    """

    job: str
    task: Task
    arm: str | None = None
    upload_ids: list[str] = field(default_factory=list)
    plugin_files: dict[str, str] = field(default_factory=dict)
    checkpoint_file: str | None = None
    address: str | None = None
    checkpoint_directory: Path | None = None
    uses_cache: bool = False


@dataclass(frozen=True)
class LocalTask:
    """A `TaskRequest` with its files on the worker's disk, and the worker's device and rank."""

    job: str
    task: Task
    arm: str | None
    artifacts: Mapping[str, Path]
    plugin_files: Mapping[str, Path]
    resume: Path | None
    address: str | None
    checkpoint_directory: Path
    temporary_directory: Path
    device: str
    gpu_count: int
    rank: int
    uses_cache: bool = False
    cache_namespace: str = ""  # if not empty, only tasks with the same one share results


@dataclass(frozen=True)
class TaskResult:
    outcome: Outcome
    fingerprint: str | None = None
    input_record: str | None = None


@dataclass(frozen=True)
class TaskFailure:
    """A task's error. An `InputError` has no traceback. After a crash the task may be retried."""

    message: str
    traceback: str | None = None
    is_gpu_out_of_memory: bool = False
    is_crash: bool = False

    @classmethod
    def from_error(cls, error: BaseException) -> "TaskFailure":
        """Describe `error`, with the innermost line of the user's code that led to it."""
        text = "".join(traceback.format_exception(error))
        is_out_of_memory = any(marker in text for marker in _GPU_MEMORY_ERRORS)
        if isinstance(error, InputError):
            return cls(str(error), None, is_out_of_memory)
        message = f"{type(error).__name__}: {error}"
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if is_user_source(frame.filename):
                message += f" ({frame.filename}, line {frame.lineno}, in {frame.name})"
                break
        return cls(message, text, is_out_of_memory)


@dataclass(frozen=True)
class Heartbeat:
    """A task's state, and its output since the last heartbeat.

    `report_count` grows unless the task hangs. A chunk below `CHUNK_BYTES` is its file's last.
    """

    progress: float = 0.0
    report_count: int = 0
    output: str = ""
    curves: dict[int, Curve] = field(default_factory=dict)
    checkpoint_chunk: bytes | None = None
    artifact_chunk: bytes | None = None
