"""A scheduler's worker groups: started on demand, kept warm, and terminated to free resources."""

import logging
import time
from collections.abc import Callable, Mapping

from kenian_services.scheduler.clock import get_awake_seconds
from kenian_services.scheduler.cluster import ResourceShape
from kenian_services.scheduler.launch import LaunchConfig, StartupError
from kenian_services.scheduler.worker_group import (
    WorkerBackend,
    WorkerGroup,
    WorkerInfo,
    WorkerLostError,
)
from kenian_services.settings import ServiceSettings

log = logging.getLogger(__name__)

_WARM_GROUP_COUNT = 2
_MAX_CONCURRENT_STARTS = 16
_IDLE_TIMEOUT_SECONDS = 600
_MAX_FAILED_STARTS = 4  # consecutive failures, after which `start_error` is set
_MAX_BACKOFF_SECONDS = 60  # between starts that fail, while a job waits


class WorkerPool:
    """`worker_info` describes the newest workers, and `start_error` is why workers cannot start."""

    def __init__(
        self,
        settings: ServiceSettings,
        launch: LaunchConfig,
        backend: WorkerBackend,
        wake: Callable[[], None],
    ) -> None:
        self.backend = backend
        self.groups: list[WorkerGroup] = []
        self.worker_info: WorkerInfo | None = None
        self.start_error: str | None = None
        self._gpu_errors: dict[str, str] = {}  # by node
        self.cluster = backend.read_cluster(self._gpu_errors)
        self._settings = settings
        self._launch = launch
        self._wake = wake
        self._failed_start_count, self._failed_at = 0, 0.0
        self.scale_groups({})
        while self.is_placing:  # Ray keeps its prestarted worker processes for only 1 s
            time.sleep(0.005)
            self.advance_starts()

    @property
    def is_placing(self) -> bool:
        """Whether a group requested within the last second is still waiting for placement."""
        return any(not group.is_placed and group.idle_seconds < 1 for group in self.groups)

    @property
    def started_groups(self) -> list[WorkerGroup]:
        return [group for group in self.groups if group.worker_info]

    @property
    def gpu_error(self) -> str | None:
        cause = next(iter(self._gpu_errors.values()), None)
        return cause and f"PyTorch cannot use the GPU ({cause})."

    def compute_shape(
        self, cpus: float, gpus: float, ranks: int, *, shares_gpu: bool
    ) -> ResourceShape:
        """Return the shape of the group that a job's trials get."""
        cpus = max(cpus, self.cluster.min_cpus)
        if gpus and shares_gpu:
            gpus = self.cluster.compute_gpu_share(cpus, self._settings.workers_per_gpu)
        return ResourceShape(cpus, gpus, ranks)

    def list_idle_groups(self, shape: ResourceShape) -> list[WorkerGroup]:
        return [group for group in self.groups if group.is_idle and group.shape == shape]

    def has_started(self, shape: ResourceShape) -> bool:
        return any(group.shape == shape for group in self.started_groups)

    def is_starting(self, shape: ResourceShape) -> bool:
        return any(g.is_placed and not g.worker_info and g.shape == shape for g in self.groups)

    def return_group(self, group: WorkerGroup, *, is_healthy: bool) -> None:
        group.mark_idle()
        if not is_healthy or self._is_outdated(group):
            self._terminate_group(group)

    def advance_starts(self) -> None:
        # Only the service's first start raises on failure; later failures are retried.
        is_first_start = self.worker_info is None and not self._launch.is_restart
        for group in [group for group in self.groups if not group.worker_info]:
            try:
                if worker_info := group.advance_start():
                    self._register_group(group, worker_info)
            except (WorkerLostError, StartupError) as error:
                log.warning("a worker did not start: %s", error, extra={"worker": group.name})
                self._terminate_group(group)
                self._failed_start_count += 1
                self._failed_at = get_awake_seconds()
                is_fatal = isinstance(error, StartupError)
                if is_fatal or self._failed_start_count >= _MAX_FAILED_STARTS:
                    self.start_error = f"workers do not start: {error}"
                    if is_first_start:
                        raise StartupError(self.start_error) from error

    def refresh_groups(self, is_job_active: Callable[[str], bool]) -> None:
        """Read the cluster's nodes again, clean up after finished jobs, and end idle workers."""
        self.cluster = self.backend.read_cluster(self._gpu_errors)
        for group in self.started_groups:
            try:
                group.release_finished_jobs(is_job_active)
            except WorkerLostError as error:
                if group.is_idle:  # otherwise its attempt reports it
                    log.warning("an idle worker ended: %s", error, extra={"worker": group.name})
                    self._terminate_group(group)
        for index, group in enumerate([group for group in self.groups if group.is_idle]):
            # An autoscaler can remove a node only when it holds no worker.
            is_autoscaled_gpu = self.backend.is_elastic and group.shape.gpus
            is_surplus = index >= _WARM_GROUP_COUNT or is_autoscaled_gpu
            if is_surplus and group.idle_seconds > _IDLE_TIMEOUT_SECONDS:
                self._terminate_group(group)

    def scale_groups(self, demand: Mapping[ResourceShape, int]) -> None:
        """Request up to `demand[shape]` more groups of each shape, in the order of `demand`."""
        max_backoff = _MAX_BACKOFF_SECONDS if demand else _IDLE_TIMEOUT_SECONDS
        backoff = min(2**self._failed_start_count, max_backoff)
        if not demand and not self.started_groups:
            gpus = 0 if self.backend.is_elastic else self.cluster.default_gpus
            default = self.compute_shape(1, gpus, 1, shares_gpu=True)
            demand = {default: min(_WARM_GROUP_COUNT, self.cluster.compute_capacity(default) or 1)}
        first_shape = next(iter(demand), None)
        for group in [group for group in self.groups if not group.is_placed]:
            # A pending request would take the resources that are freed for the first shape.
            is_stale = group.shape != first_shape and group.idle_seconds > 1
            if is_stale or (self.worker_info and group.shape not in demand):
                self._terminate_group(group)
        if self.start_error and get_awake_seconds() - self._failed_at < backoff:
            return
        for shape, count in demand.items():
            pending = [g for g in self.groups if g.shape == shape and not g.worker_info]
            count = min(count, 1 if self.start_error else _MAX_CONCURRENT_STARTS) - len(pending)
            if shape == first_shape:
                self._free_resources(shape, count, pending)
            # One request beyond the cluster's size tells an autoscaler to add nodes.
            may_exceed_capacity = self.backend.is_elastic and shape == first_shape
            may_exceed_capacity = may_exceed_capacity and all(group.is_placed for group in pending)
            for _ in range(min(count, self._count_free_slots(shape) or may_exceed_capacity)):
                self.groups.append(
                    WorkerGroup(
                        shape, self._launch.scheduler_id, self.backend, self._wake, self._gpu_errors
                    )
                )

    def terminate_groups(self) -> None:
        for group in list(self.groups):
            self._terminate_group(group)

    def _register_group(self, group: WorkerGroup, worker_info: WorkerInfo) -> None:
        self._failed_start_count, self.start_error, self.worker_info = 0, None, worker_info
        if group.gpu_errors:
            self._gpu_errors.update(group.gpu_errors)
            self.cluster = self.backend.read_cluster(self._gpu_errors)
            log.warning("%s", self.gpu_error, extra={"worker": group.name})
            group.shape = group.shape._replace(gpus=0)  # it computes on the CPU, so it can stay
            if group.shape.ranks > 1:  # another rank's GPU may work
                self._terminate_group(group)
        for other in [other for other in self.groups if other.is_idle and self._is_outdated(other)]:
            self._terminate_group(other)

    def _is_outdated(self, group: WorkerGroup) -> bool:
        info, newest_info = group.worker_info, self.worker_info
        return bool(info and newest_info and info.code_hash != newest_info.code_hash)

    def _terminate_group(self, group: WorkerGroup) -> None:
        if group in self.groups:
            self.groups.remove(group)
            group.terminate()

    def _count_free_slots(self, shape: ResourceShape) -> int:
        return self.cluster.count_free_slots(shape, (group.shape for group in self.groups))

    def _free_resources(self, shape: ResourceShape, count: int, pending: list[WorkerGroup]) -> None:
        """Terminate idle groups of other shapes until `count` groups of `shape` fit."""
        if not self.cluster.compute_capacity(shape):
            return
        is_blocked = any(not group.is_placed and group.idle_seconds > 1 for group in pending)
        for group in [group for group in self.groups if group.is_idle and group.shape != shape]:
            if is_blocked or self._count_free_slots(shape) < count:
                self._terminate_group(group)
