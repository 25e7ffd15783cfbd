"""Workers as Ray actors, each group of them in a placement group."""

from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kenian_services.scheduler.cluster import Cluster, Node, ResourceShape
from kenian_services.scheduler.connection import RayConnection
from kenian_services.scheduler.worker_group import THREAD_BY_METHOD, ClusterLostError, Worker

_OPTIONS: dict[str, Any] = {"concurrency_groups": dict.fromkeys(THREAD_BY_METHOD.values(), 1)}
_RemoteWorker: Any = ray.remote(**_OPTIONS)(Worker)
_MAX_ERROR_CHARACTERS = 300


class RayBackend:
    def __init__(self, connection: RayConnection, scratch: Path) -> None:
        self.is_elastic = not connection.is_embedded
        self.dashboard_url = connection.dashboard_url
        # Only an embedded Ray's workers are sure to share this machine's scratch directory.
        self._temporary_directory = None if self.is_elastic else scratch
        self._node_id = ray.get_runtime_context().get_node_id()
        self._daemons = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.name() in ("raylet", "gcs_server"):
                    self._daemons.append(child)

    def read_cluster(self, nodes_without_gpu: Collection[str]) -> Cluster:
        # Ray notices a dead node only after several health checks, and may block on a dead head.
        if any(_has_exited(daemon) for daemon in self._daemons):
            raise ClusterLostError("the embedded Ray's node or head has died")
        resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        if self._node_id not in resources:
            raise ClusterLostError("the scheduler's own Ray node has died")
        return Cluster(
            tuple(
                Node(
                    amounts.get("CPU", 0),
                    0 if node_id in nodes_without_gpu else amounts.get("GPU", 0),
                    amounts.get("memory", 0),
                )
                for node_id, amounts in resources.items()
            )
        )

    def reserve_workers(
        self, shape: ResourceShape, name: str, nodes_without_gpu: Collection[str]
    ) -> _RayPlacement:
        return _RayPlacement(shape, name, nodes_without_gpu, self._temporary_directory)


class _RayPlacement:
    def __init__(
        self,
        shape: ResourceShape,
        name: str,
        nodes_without_gpu: Collection[str],
        temporary_directory: Path | None,
    ) -> None:
        self._shape, self._name = shape, name
        self._temporary_directory = temporary_directory
        self._actors: list[Any] = []
        bundle = {"CPU": shape.cpus} | ({"GPU": shape.gpus} if shape.gpus else {})
        excluded = ",".join(nodes_without_gpu) if shape.gpus else ""
        selector = {"ray.io/node-id": f"!in({excluded})"} if excluded else {}
        self._group = ray.util.placement_group(
            [bundle] * shape.ranks, strategy="PACK", bundle_label_selector=[selector] * shape.ranks
        )

    def create_workers(self) -> list[dict[str, str]] | None:
        if ray.util.placement_group_table(self._group)["state"] != "CREATED":
            return None
        shape = self._shape
        for rank in range(shape.ranks):
            name = self._name if shape.ranks == 1 else f"{self._name}-rank-{rank}"
            options = _RemoteWorker.options(
                name=name,
                num_cpus=shape.cpus,
                num_gpus=shape.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            self._actors.append(options.remote(name, rank, self._temporary_directory))
        return [{}] * shape.ranks  # Ray sets their variables

    def call_method(
        self, rank: int, method: str, arguments: tuple[object, ...], label: str | None = None
    ) -> Future[Any]:
        options = {"name": label, "concurrency_group": THREAD_BY_METHOD.get(method)}
        remote_method = getattr(self._actors[rank], method)
        if options := {name: value for name, value in options.items() if value}:
            remote_method = remote_method.options(**options)
        future: Future[Any] = remote_method.remote(*arguments).future()
        return future

    def describe_error(self, error: Exception) -> str:
        if isinstance(error, RayActorError):
            return "its Ray actor or its node died"
        cause = error.cause if isinstance(error, RayTaskError) else error
        return " ".join(str(cause).split())[:_MAX_ERROR_CHARACTERS]

    def get_node_ids(self) -> list[str]:
        node_ids = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        return [node_ids[rank] for rank in range(self._shape.ranks)]

    def get_rendezvous_host(self) -> str | None:
        node_ids = self.get_node_ids()
        if len(set(node_ids)) == 1:
            return None
        addresses = {node["NodeID"]: str(node["NodeManagerAddress"]) for node in ray.nodes()}
        return addresses[node_ids[0]]

    def release(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)


def _has_exited(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
