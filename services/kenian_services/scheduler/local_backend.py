"""Workers on this machine without Ray: objects in the scheduler's process, called on threads."""

import math
import os
import queue
import shutil
import subprocess
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from kenian_services.scheduler.cluster import Cluster, Node, ResourceShape
from kenian_services.scheduler.worker_group import THREAD_BY_METHOD, Worker
from kenian_services.settings import ServiceSettings

_NODE_ID = "local"


class LocalBackend:
    """With `in_process`, one task runs at a time, in this process unless it has several ranks."""

    is_elastic = False
    dashboard_url: str | None = None

    def __init__(self, settings: ServiceSettings, scratch: Path, *, in_process: bool) -> None:
        self.scratch, self.in_process = scratch, in_process
        self.free_gpus = dict.fromkeys(list_gpu_ids(), 1.0)
        self._cpus = settings.cpus or os.process_cpu_count() or 1
        self._memory = psutil.virtual_memory().available

    def read_cluster(self, nodes_without_gpu: Collection[str]) -> Cluster:
        nodes = (Node(self._cpus, 0 if nodes_without_gpu else len(self.free_gpus), self._memory),)
        return Cluster(nodes, max_group_count=1) if self.in_process else Cluster(nodes)

    def reserve_workers(
        self, shape: ResourceShape, name: str, nodes_without_gpu: Collection[str]
    ) -> _LocalPlacement:
        return _LocalPlacement(self, shape, name)


def list_gpu_ids() -> list[str]:
    """Return the NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    if not shutil.which("nvidia-smi"):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu_id for gpu_id in visible.split(",") if gpu_id and gpu_id != "-1"]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if listing.returncode else listing.stdout.split()


class _LocalPlacement:
    def __init__(self, backend: LocalBackend, shape: ResourceShape, name: str) -> None:
        self._backend, self._shape, self._name = backend, shape, name
        self._workers: list[Worker] = []
        self._gpu_ids: list[str] = []
        self._threads: dict[tuple[int, str | None], _CallThread] = {}

    def create_workers(self) -> list[dict[str, str]] | None:
        shape, free_gpus = self._shape, self._backend.free_gpus
        gpu_fraction, gpu_count = min(1, shape.gpus), math.ceil(shape.gpus)
        usable_ids = [gpu_id for gpu_id, free in free_gpus.items() if free > gpu_fraction - 1e-6]
        if len(usable_ids) < gpu_count * shape.ranks:
            return None
        usable_ids.sort(key=lambda gpu_id: -free_gpus[gpu_id])
        self._gpu_ids = usable_ids[: gpu_count * shape.ranks]
        for gpu_id in self._gpu_ids:
            free_gpus[gpu_id] -= gpu_fraction
        self._workers = [
            Worker(self._name, rank, self._backend.scratch, self._backend.in_process)
            for rank in range(shape.ranks)
        ]
        return [
            {
                "CUDA_VISIBLE_DEVICES": ",".join(
                    self._gpu_ids[rank * gpu_count : (rank + 1) * gpu_count]
                ),
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, int(shape.cpus)))),
                "NCCL_SOCKET_IFNAME": "lo",
            }
            for rank in range(shape.ranks)
        ]

    def call_method(
        self, rank: int, method: str, arguments: tuple[object, ...], label: str | None = None
    ) -> Future[Any]:
        if (key := (rank, THREAD_BY_METHOD.get(method))) not in self._threads:
            self._threads[key] = _CallThread(f"{self._name}-{key[1] or 'task'}")
        return self._threads[key].submit(partial(getattr(self._workers[rank], method), *arguments))

    def describe_error(self, error: Exception) -> str:
        return f"{type(error).__name__}: {error}"

    def get_node_ids(self) -> list[str]:
        return [_NODE_ID] * self._shape.ranks

    def get_rendezvous_host(self) -> None:
        return None

    def release(self) -> None:
        for worker in self._workers:
            worker.close()
        for thread in self._threads.values():
            thread.stop()
        for gpu_id in self._gpu_ids:
            self._backend.free_gpus[gpu_id] += min(1, self._shape.gpus)


class _CallThread:
    """Runs calls in order. Unlike an executor's thread, it cannot keep the program from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: queue.Queue[tuple[Callable[[], object], Future[Any]]] = queue.Queue()
        threading.Thread(target=self._run_calls, name=name, daemon=True).start()

    def submit(self, function: Callable[[], object]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return future

    def stop(self) -> None:
        self._calls.shutdown(immediate=True)

    def _run_calls(self) -> None:
        while True:
            try:
                function, future = self._calls.get()
            except queue.ShutDown:
                return
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else Exception(error))
