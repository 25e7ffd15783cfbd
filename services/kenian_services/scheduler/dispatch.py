"""Decide which job gets a worker group, which groups to start, and which trial to preempt."""

import bisect
import logging
from collections import Counter

from kenian_services.scheduler.attempt import Attempt
from kenian_services.scheduler.clock import get_awake_seconds
from kenian_services.scheduler.cluster import ResourceShape
from kenian_services.scheduler.plugins import PluginWatcher
from kenian_services.scheduler.pool import WorkerPool
from kenian_services.scheduler.worker_group import WorkerGroup
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store
from kenian_services.store.leases import USAGE_TIER_SECONDS, WaitingJob
from kenian_services.store.pins import WorkerCode

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        store: Store,
        settings: ServiceSettings,
        pool: WorkerPool,
        plugins: PluginWatcher,
        queue: str,
    ) -> None:
        self.attempts: list[Attempt] = []
        self._store = store
        self._settings = settings
        self._pool = pool
        self._plugins = plugins
        self._queue = queue
        self._blocked_since: dict[str, float] = {}

    def advance_attempts(self) -> None:
        for attempt in list(self.attempts):
            self._advance_attempt(attempt)

    def dispatch_tasks(self) -> None:
        """Start queued tasks on free workers.

        No attempt may end here, or its workers would be reassigned before its job is planned again.
        """
        while (demand := self._start_next_task()) is None:
            pass
        self._pool.scale_groups(demand)

    def _advance_attempt(self, attempt: Attempt) -> None:
        if attempt.advance():
            self.attempts.remove(attempt)
            self._pool.return_group(attempt.group, is_healthy=attempt.is_group_healthy)

    def _start_next_task(self) -> Counter[ResourceShape] | None:
        """Start the first queued task that has an idle group. If none has, return the demand."""
        pool, demand = self._pool, Counter[ResourceShape]()
        blocked: list[tuple[WaitingJob, ResourceShape]] = []
        starved_shape: ResourceShape | None = None
        for job in self._store.leases.list_waiting(self._queue):
            gpus = pool.cluster.default_gpus if job.gpus is None else job.gpus
            shape = pool.compute_shape(job.cpus, gpus, job.ranks, shares_gpu=job.shares_gpu)
            if not pool.cluster.compute_capacity(shape):
                blocked.append((job, shape))
                continue
            # Reserve freed resources for a job without workers, or a large one would starve.
            if starved_shape and shape != starved_shape and (shape.gpus or not starved_shape.gpus):
                continue
            groups = pool.list_idle_groups(shape)
            if job.gpus is None:  # its model may need a whole GPU, so reuse a warm whole-GPU group
                groups += pool.list_idle_groups(shape._replace(gpus=gpus))
            if groups and self._plugins.is_stale and not job.is_pinned:
                # Wait for the rescan, or the job would pin outdated plug-in code. The entry in
                # `demand` keeps a later job from terminating the group that runs the scan.
                demand[shape] += 0
                continue
            if groups:
                self._start_task(job, gpus, groups[0])
                return None
            demand[shape] += job.queued
            if pool.start_error:
                if not pool.has_started(shape):
                    blocked.append((job, shape))
            elif not (starved_shape or job.running or pool.is_starting(shape) or pool.is_placing):
                starved_shape = shape
                self._preempt_attempt(job, shape)
        self._handle_blocked_jobs(blocked)
        if pool.backend.is_elastic:
            demand.update({shape: 1 for _, shape in blocked if shape not in demand})
        return demand

    def _start_task(self, job: WaitingJob, gpus: float, group: WorkerGroup) -> None:
        assert group.worker_info
        store, plugins = self._store, self._plugins
        if job.gpus is None and not gpus and (error := self._pool.gpu_error):
            store.jobs.add_warning(job.id, f"The job runs on the CPU: {error}")
        code = WorkerCode(plugins.digests | {"Kenian": group.worker_info.code_hash}, plugins.error)
        if claimed := store.leases.claim(job.id, gpus, code, self._pool.backend.dashboard_url):
            group.is_busy = True
            self.attempts.append(Attempt(store, self._settings, plugins, job, *claimed, group))
            self._advance_attempt(self.attempts[-1])

    def _preempt_attempt(self, job: WaitingJob, shape: ResourceShape) -> None:
        """Preempt one long-running attempt whose job comes after `job` in the queue order.

        Only a stalled attempt, or one of lower priority, is stopped without a checkpoint.
        """
        if any(attempt.is_ending_soon for attempt in self.attempts):
            return
        busy_shapes = (group.shape for group in self._pool.groups if group.is_busy)
        if self._pool.cluster.count_free_slots(shape, busy_shapes):
            return

        def get_queue_order(other: WaitingJob, seconds: float = 0) -> tuple[int, int]:
            return -other.priority, bisect.bisect(USAGE_TIER_SECONDS, other.spent_seconds + seconds)

        def should_force(attempt: Attempt) -> bool:
            priority = attempt.job.priority
            return priority < job.priority or (priority == job.priority and attempt.is_stalled)

        def can_checkpoint(attempt: Attempt) -> bool:
            return attempt.is_resumable and not attempt.is_preempted

        def is_candidate(attempt: Attempt) -> bool:
            is_behind = get_queue_order(attempt.job, attempt.elapsed_seconds) > get_queue_order(job)
            return attempt.elapsed_seconds >= self._settings.slice_seconds and (
                should_force(attempt) or (can_checkpoint(attempt) and is_behind)
            )

        candidates = list(filter(is_candidate, self.attempts))
        if shape.gpus:
            candidates = [a for a in candidates if a.group.shape.gpus] or candidates
        if candidates:
            selected = max(
                candidates,
                key=lambda a: (
                    a.is_stalled,
                    can_checkpoint(a),
                    get_queue_order(a.job),
                    -a.elapsed_seconds,
                ),
            )
            selected.preempt(force=should_force(selected))

    def _handle_blocked_jobs(self, blocked: list[tuple[WaitingJob, ResourceShape]]) -> None:
        """Record why each `blocked` job cannot get a worker, and fail it after a timeout."""
        pool, now, blocked_since = self._pool, get_awake_seconds(), {}
        # A cluster without worker nodes is down, so the timeout does not run.
        has_workers = any(node.cpus for node in pool.cluster.nodes)
        for job, shape in blocked:
            timeout = self._settings.fit_seconds
            if pool.cluster.compute_capacity(shape):
                resource, summary, reason = "workers", "it has no worker", pool.start_error
            else:
                resource, summary = "nodes", "it cannot fit"
                timeout *= pool.backend.is_elastic
                reason = f"a trial needs {shape}, but the cluster has {pool.cluster}"
                if shape.gpus and pool.gpu_error:
                    reason += f". {pool.gpu_error}"
            blocked_since[job.id] = self._blocked_since.get(job.id, now) if has_workers else now
            if has_workers and now - blocked_since[job.id] >= timeout:
                self._store.jobs.end_job(job.id, "failed", f"{summary}: {reason}")
                log.warning("%s: %s", summary, reason, extra={"job": job.id})
            elif job.id not in self._blocked_since:
                self._store.leases.set_wait_reason(job.id, f"waiting for {resource}: {reason}")
        self._blocked_since = blocked_since
