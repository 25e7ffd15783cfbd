"""The worker, which receives files, runs one task at a time, and concurrently serves heartbeats.

It is a Ray actor, or an object in the scheduler's process. It imports no torch itself: an executor
runs its tasks. The methods in `THREAD_BY_METHOD` are called on other threads than the rest.
"""

import math
import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from kenian_workers.process.channel import TaskChannel
from kenian_workers.process.directory import WorkerDirectory
from kenian_workers.process.in_process import (
    InProcessExecutor,
    get_registry_stamp,
    import_built_ins,
)
from kenian_workers.process.isolation import IsolatedExecutor
from kenian_workers.process.messages import (
    CALLER_REGISTRY,
    CHUNK_BYTES,
    Heartbeat,
    LocalTask,
    PluginScan,
    TaskFailure,
    TaskRequest,
    TaskResult,
    WorkerInfo,
)

__all__ = [
    "CALLER_REGISTRY",
    "CHUNK_BYTES",
    "THREAD_BY_METHOD",
    "Heartbeat",
    "PluginScan",
    "TaskFailure",
    "TaskRequest",
    "TaskResult",
    "Worker",
    "WorkerInfo",
    "get_registry_stamp",
    "import_built_ins",
]

THREAD_BY_METHOD = {"take_heartbeat": "control", "scan_plugins": "scan", "release_jobs": "cleanup"}


class Worker:
    """The scheduler replaces a worker if one of its methods raises an exception.

    With `in_process`, plug-in scans and single-rank tasks run in this process.
    """

    def __init__(
        self, name: str, rank: int, temporary_directory: Path | None, in_process: bool = False
    ) -> None:
        self._name = name
        self._rank = rank
        self._in_process = in_process
        self._device, self._gpu_count = "cpu", 0
        self._channels: dict[int, TaskChannel] = {}
        self._directory = WorkerDirectory(temporary_directory)
        self._caller_executor = InProcessExecutor()
        self._executor: InProcessExecutor | IsolatedExecutor = self._caller_executor

    def __repr__(self) -> str:
        return self._name

    def start(
        self, gpus: float, rank_count: int, variables: Mapping[str, str]
    ) -> WorkerInfo | TaskFailure:
        """Import torch and probe the GPU. `variables` are added to task processes' environment."""
        self._directory.remove_orphans()
        if rank_count > 1 or not self._in_process:
            environment = {**os.environ, **variables}
            if home := environment.get("KENIAN_USER_HOME"):  # Ray runs with a private HOME
                environment["HOME"] = home
            self._executor = IsolatedExecutor(environment)
        started = self._executor.start(use_gpu=gpus > 0)
        if isinstance(started, TaskFailure):
            return started
        if gpus and not started.gpu_error:
            self._device, self._gpu_count = "cuda", math.ceil(gpus)
        return replace(started, entry_points=[CALLER_REGISTRY]) if self._in_process else started

    def scan_plugins(self, locations: list[str]) -> list[PluginScan]:
        scanner = self._caller_executor if self._in_process else self._executor
        return [scanner.scan_plugin(location) for location in locations]

    def release_jobs(self, jobs: Collection[str]) -> None:
        """Free the processes and files of jobs that have ended."""
        self._executor.release_jobs(jobs)
        self._directory.remove_orphans()
        for job in jobs:
            shutil.rmtree(self._directory.path / job, ignore_errors=True)

    def retain_files(self, names: Collection[str]) -> list[str]:
        """Remove all received files except `names`, and return the names that are missing."""
        return self._directory.retain_files(names)

    def receive_chunk(self, name: str, chunk: bytes) -> None:
        self._directory.append_chunk(name, chunk, is_last=len(chunk) < CHUNK_BYTES)

    def open_group(self, host: str | None) -> str:
        """Return the next task's rendezvous address: a port of `host`, or a file if it is None."""
        return self._executor.open_group(host or self._directory.path)

    def run_task(
        self, run_id: int, request: TaskRequest
    ) -> tuple[TaskResult | TaskFailure | None, Heartbeat]:
        """Return the result, or None if the task was stopped, and the remaining output."""
        channel = self._channels.setdefault(run_id, TaskChannel())
        self._channels.pop(run_id - 1, None)
        local_task = self._localize_request(request)
        try:
            result = self._executor.run_task(local_task, channel)
            if isinstance(result, TaskResult):
                channel.wait_for_artifacts()
        finally:
            channel.close_files()
            if local_task.resume:
                local_task.resume.unlink(missing_ok=True)
        output, curves = channel.take_output()
        # A rank that stops breaks the group, so the resulting errors of its peers are ignored.
        return None if channel.should_stop else result, Heartbeat(output=output, curves=curves)

    def take_heartbeat(self, run_id: int, request_checkpoint: bool, stop: bool) -> Heartbeat:
        channel = self._channels.setdefault(run_id, TaskChannel())
        return channel.take_heartbeat(request_checkpoint, stop)

    def close(self) -> None:
        """Stop the task, end its processes and remove its files. A Ray actor is killed instead."""
        for channel in list(self._channels.values()):
            channel.take_heartbeat(stop=True)
        self._executor.close()
        self._directory.remove()

    def _localize_request(self, request: TaskRequest) -> LocalTask:
        get_path = self._directory.get_file_path
        checkpoint_directory = request.checkpoint_directory
        # The scheduler creates the directory of all checkpoints, so it exists on a shared disk.
        if not (checkpoint_directory and checkpoint_directory.parents[1].is_dir()):
            checkpoint_directory = self._directory.path / request.job
        return LocalTask(
            job=request.job,
            task=request.task,
            arm=request.arm,
            artifacts={upload_id: get_path(upload_id) for upload_id in request.upload_ids},
            plugin_files={name: get_path(file) for name, file in request.plugin_files.items()},
            resume=get_path(request.checkpoint_file) if request.checkpoint_file else None,
            address=request.address,
            checkpoint_directory=checkpoint_directory,
            temporary_directory=self._directory.path,
            device=self._device,
            gpu_count=self._gpu_count,
            rank=self._rank,
            uses_cache=request.uses_cache,
        )
