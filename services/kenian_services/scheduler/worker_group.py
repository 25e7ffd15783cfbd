"""A group of warm workers, one per rank, that runs one task at a time on any backend.

This is the only service module that imports `kenian_workers`. It never blocks on a worker.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from kenian_schemas.tasks import Inspection
from kenian_services.scheduler.clock import get_awake_seconds
from kenian_services.scheduler.cluster import Cluster, ResourceShape
from kenian_services.scheduler.launch import StartupError
from kenian_workers.actor import (
    CALLER_REGISTRY,
    CHUNK_BYTES,
    THREAD_BY_METHOD,
    Heartbeat,
    PluginScan,
    TaskFailure,
    TaskRequest,
    TaskResult,
    Worker,
    WorkerInfo,
    get_registry_stamp,
    import_built_ins,
)

__all__ = [
    "CALLER_REGISTRY",
    "CHUNK_BYTES",
    "THREAD_BY_METHOD",
    "ClusterLostError",
    "Heartbeat",
    "PluginScan",
    "TaskFailure",
    "TaskRequest",
    "TaskResult",
    "Worker",
    "WorkerBackend",
    "WorkerGroup",
    "WorkerInfo",
    "WorkerLostError",
    "get_registry_stamp",
    "import_built_ins",
]

_START_TIMEOUT_SECONDS = 600
_group_numbers = itertools.count(1)


class WorkerLostError(Exception):
    """A worker or its node died, or the worker is unusable."""


class ClusterLostError(Exception):
    """The scheduler's own node died, so the scheduler must be restarted."""


class Placement(Protocol):
    """The resources of one group, and the `Worker` of each rank on them."""

    def create_workers(self) -> list[dict[str, str]] | None:
        """Return each new worker's environment variables, or None until resources are free."""

    def call_method(
        self, rank: int, method: str, arguments: tuple[object, ...], label: str | None = None
    ) -> Future[Any]: ...

    def describe_error(self, error: Exception) -> str: ...

    def get_node_ids(self) -> list[str]: ...

    def get_rendezvous_host(self) -> str | None:
        """Return the IP address of rank 0's node, or None if all ranks share that node."""

    def release(self) -> None: ...


class WorkerBackend(Protocol):
    """Where workers run. An elastic cluster may gain nodes, and is shared with others."""

    is_elastic: bool
    dashboard_url: str | None

    def read_cluster(self, nodes_without_gpu: Collection[str]) -> Cluster: ...

    def reserve_workers(
        self, shape: ResourceShape, name: str, nodes_without_gpu: Collection[str]
    ) -> Placement: ...


class WorkerGroup:
    def __init__(
        self,
        shape: ResourceShape,
        scheduler_id: str,
        backend: WorkerBackend,
        wake: Callable[[], None],
        nodes_without_gpu: Collection[str],
    ) -> None:
        self.shape = shape
        self.name = f"kenian-{scheduler_id}-worker-{next(_group_numbers)}"
        self.worker_info: WorkerInfo | None = None
        self.gpu_errors: dict[str, str] = {}  # by node
        self.is_placed = self.is_busy = False
        self._idle_since = get_awake_seconds()
        self._wake = wake
        self._placement = backend.reserve_workers(shape, self.name, nodes_without_gpu)
        self._calls: list[Future[Any]] = []
        self._heartbeats: list[Future[Any]] = []
        self._cleanups: list[Future[Any]] = []
        self._call_batches: Iterator[list[Future[Any]]] = iter(())
        self._is_task_sent = False
        self._files: dict[str, Path] = {}
        self._job_ids: set[str] = set()
        self._run_id = 0

    @property
    def is_idle(self) -> bool:
        return self.worker_info is not None and not self.is_busy

    @property
    def idle_seconds(self) -> float:
        return get_awake_seconds() - self._idle_since

    def advance_start(self) -> WorkerInfo | None:
        """Start the workers once placed. Return rank 0's `WorkerInfo` once all have started."""
        if not self.is_placed:
            if environments := self._placement.create_workers():
                self.is_placed, self._idle_since = True, get_awake_seconds()
                self._calls = [
                    self._call_rank(rank, "start", self.shape.gpus, self.shape.ranks, variables)
                    for rank, variables in enumerate(environments)
                ]
        elif self.has_all_replies():
            for rank, reply in enumerate(replies := self._get_replies(self._calls)):
                if isinstance(reply, TaskFailure):
                    raise (WorkerLostError if reply.is_crash else StartupError)(reply.message)
                if reply.code_hash != replies[0].code_hash:
                    raise StartupError("the nodes have different versions of Kenian")
                if reply.gpu_error:
                    self.gpu_errors[self._placement.get_node_ids()[rank]] = reply.gpu_error
            self.worker_info = replies[0]
            self.mark_idle()
        elif self.idle_seconds > _START_TIMEOUT_SECONDS:
            raise StartupError(f"importing torch takes over {_START_TIMEOUT_SECONDS} s")
        return self.worker_info

    def scan_plugins(self, locations: list[str]) -> Future[list[PluginScan]]:
        """Scan the plug-ins at `locations` on rank 0. This also works while a task runs."""
        return self._call_rank(0, "scan_plugins", locations)

    def begin_task(self, label: str, request: TaskRequest, files: Mapping[str, Path]) -> None:
        """Send the `files` that the workers lack, by the names in `request`, and then the task."""
        self._run_id += 1
        self._job_ids.add(request.job)
        self._call_batches = self._send_task(label, request, files)
        self._calls, self._heartbeats = next(self._call_batches), []

    def get_result(self) -> tuple[TaskResult | TaskFailure, Heartbeat] | None:
        """Return rank 0's outcome once all ranks are done, or a rank's error, with its output."""
        if not self._is_task_sent:
            if self.has_all_replies():
                self._calls = next(self._call_batches)
            return None
        replies: list[tuple[TaskResult | TaskFailure | None, Heartbeat]] = self._get_replies(
            self._calls
        )
        failures = [
            (result, output) for result, output in replies if isinstance(result, TaskFailure)
        ]
        if failures:  # a crash is the cause of its peers' errors
            return max(failures, key=lambda failure: failure[0].is_crash)
        if len(replies) == len(self._calls) and replies[0][0]:
            return replies[0][0], replies[0][1]
        return None

    def has_all_replies(self) -> bool:
        """Return whether every worker has returned from its last call."""
        return len(self._get_replies(self._calls)) == len(self._calls)

    def mark_idle(self) -> None:
        self.is_busy = self._is_task_sent = False
        self._idle_since = get_awake_seconds()
        self._calls, self._heartbeats, self._call_batches = [], [], iter(())

    def release_finished_jobs(self, is_job_active: Callable[[str], bool]) -> None:
        """Free the workers' resources for finished jobs and deleted uploads.

        Raises:
            WorkerLostError: A worker has ended.
        """
        if len(self._get_replies(self._cleanups)) < len(self._cleanups):
            return
        finished_ids = {job_id for job_id in self._job_ids if not is_job_active(job_id)}
        self._job_ids -= finished_ids
        self._cleanups = self._call_all("release_jobs", finished_ids)
        existing_files = {name: path for name, path in self._files.items() if path.exists()}
        if self.is_idle and existing_files != self._files:
            self._files = existing_files
            self._cleanups += self._call_all("retain_files", list(existing_files))

    @property
    def has_pending_heartbeat(self) -> bool:
        return bool(self._heartbeats)

    def request_heartbeat(self, *, checkpoint: bool = False, stop: bool = False) -> None:
        """Request a heartbeat, unless one is pending; a stop is always sent."""
        if stop or not self._heartbeats:
            self._heartbeats = self._call_all("take_heartbeat", self._run_id, checkpoint, stop)

    def take_heartbeat(self) -> Heartbeat | None:
        """Return rank 0's answer to `request_heartbeat`, once every rank has answered."""
        replies: list[Heartbeat] = self._get_replies(self._heartbeats)
        if not replies or len(replies) < len(self._heartbeats):
            return None
        self._heartbeats = []
        return replace(replies[0], output="".join(reply.output for reply in replies))

    def terminate(self) -> None:
        self._placement.release()

    def _send_task(
        self, label: str, request: TaskRequest, files: Mapping[str, Path]
    ) -> Iterator[list[Future[Any]]]:
        """Yield batches of calls. The caller waits for each batch before it takes the next."""
        previous_files, self._files = self._files, dict(files)
        if files or previous_files:
            yield (calls := self._call_all("retain_files", list(files)))
            missing_by_rank = self._get_replies(calls)
            for name, path in files.items():
                if ranks := [rank for rank, names in enumerate(missing_by_rank) if name in names]:
                    for chunk in _read_chunks(path):
                        yield [self._call_rank(r, "receive_chunk", name, chunk) for r in ranks]
        rank_count = 1 if isinstance(request.task, Inspection) else request.task.ranks
        if rank_count > 1:
            host = self._placement.get_rendezvous_host()
            yield (calls := [self._call_rank(0, "open_group", host)])
            request = replace(request, address=self._get_replies(calls)[0])
        self._is_task_sent = True
        yield [
            self._call_rank(rank, "run_task", self._run_id, request, label=label)
            for rank in range(rank_count)
        ]

    def _call_all(self, method: str, *arguments: object) -> list[Future[Any]]:
        return [self._call_rank(rank, method, *arguments) for rank in range(self.shape.ranks)]

    def _call_rank(
        self, rank: int, method: str, *arguments: object, label: str | None = None
    ) -> Future[Any]:
        future = self._placement.call_method(rank, method, arguments, label)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _get_replies(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """Return the replies that have arrived, in rank order."""
        try:
            return [future.result() for future in futures if future.done()]
        except Exception as error:
            raise WorkerLostError(self._placement.describe_error(error)) from error


def _read_chunks(path: Path) -> Iterable[bytes]:
    """Yield the file's content. The last chunk is shorter than `CHUNK_BYTES`, or empty."""
    with path.open("rb") as file:
        while len(chunk := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
            yield chunk
        yield chunk
