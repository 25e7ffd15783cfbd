"""The scheduler's loop: collect outcomes, plan, dispatch, and do periodic maintenance."""

import json
import logging
import threading
import time
from contextlib import closing, suppress

from kenian_services.scheduler.dispatch import Dispatcher
from kenian_services.scheduler.launch import HEARTBEAT_FILE, STAMPS_FILE, LaunchConfig
from kenian_services.scheduler.planning_threads import PlanningThreads
from kenian_services.scheduler.plugins import PluginWatcher
from kenian_services.scheduler.pool import WorkerPool
from kenian_services.scheduler.worker_group import ClusterLostError
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, StoreUnavailableError
from kenian_services.store.schedulers import SchedulerState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # for jobs from other API processes; local submissions wake the loop
_MAINTENANCE_SECONDS = 1


class Scheduler:
    def __init__(
        self,
        settings: ServiceSettings,
        launch: LaunchConfig,
        pool: WorkerPool,
        wake: threading.Event,
    ) -> None:
        self._store = Store(settings)
        self._settings, self._launch, self._pool, self._wake = settings, launch, pool, wake
        self._plugins = PluginWatcher(launch, pool, settings.home / "plugin-versions")
        self._planning = PlanningThreads(self._store, wake.set)
        self._dispatcher = Dispatcher(self._store, settings, pool, self._plugins, launch.queue)
        self._next_maintenance_at = 0.0
        self._published_stamps: dict[str, str] | None = None

    def run(self, stop: threading.Event, *, drain: bool = True) -> None:
        """Run until `stop` is set. With `drain`, then checkpoint the running trials."""
        with closing(self._store.database):
            try:
                while not stop.is_set():
                    self._wake.clear()
                    try:
                        self._run_iteration()
                        self._wake.wait(0.01 if self._pool.is_placing else _POLL_SECONDS)
                    except StoreUnavailableError as error:
                        log.warning("%s", error)
                        stop.wait(0.5)
            except ClusterLostError:
                with suppress(StoreUnavailableError):  # the leases would otherwise expire later
                    self._release_leases()
                raise
            if drain:
                self._checkpoint_attempts()
                self._release_leases()
                self._store.schedulers.mark_stopped(self._launch.scheduler_id)

    def _run_iteration(self) -> None:
        self._pool.advance_starts()
        if self._plugins.advance_scans() or time.monotonic() > self._next_maintenance_at:
            self._run_maintenance()
        self._dispatcher.advance_attempts()
        self._planning.plan_jobs(self._store.plans.list_due(self._launch.queue))
        self._dispatcher.dispatch_tasks()

    def _run_maintenance(self) -> None:
        store, launch = self._store, self._launch
        (launch.scratch / HEARTBEAT_FILE).write_text("serving" if self._plugins.catalog else "")
        self._pool.refresh_groups(store.jobs.is_active)
        held_leases = [attempt.lease for attempt in self._dispatcher.attempts]
        for lease in store.leases.expire(launch.queue, held_leases):
            log.warning("a lease expired", extra={"job": lease.job_id, "trial": lease.key})
        self._publish_state()
        store.remove_expired()
        for job_id in store.checkpoints.list_job_ids():
            if not store.jobs.is_active(job_id):
                store.checkpoints.discard_job(job_id)
        self._next_maintenance_at = time.monotonic() + _MAINTENANCE_SECONDS

    def _publish_state(self) -> None:
        """Store the catalog and the workers' state, and then write `STAMPS_FILE`."""
        launch, pool, plugins = self._launch, self._pool, self._plugins
        if plugins.catalog is None:
            return
        state = SchedulerState(
            sum(group.shape.ranks for group in pool.started_groups),
            sum(group.shape.ranks for group in pool.groups if group.is_busy),
            plugins.error if pool.started_groups else pool.start_error or plugins.error,
        )
        schedulers = self._store.schedulers
        schedulers.report_state(launch.scheduler_id, launch.queue, plugins.catalog, state)
        schedulers.delete_stale()
        if (stamps := plugins.stamps) != self._published_stamps:
            temporary_path = launch.scratch / f"{STAMPS_FILE}.part"
            temporary_path.write_text(json.dumps(stamps))
            temporary_path.replace(launch.scratch / STAMPS_FILE)
            self._published_stamps = stamps

    def _checkpoint_attempts(self) -> None:
        """Checkpoint the running trials, so that the next scheduler repeats no work."""
        attempts = self._dispatcher.attempts
        resumable_attempts = [
            attempt for attempt in attempts if attempt.is_resumable and not attempt.is_stalled
        ]
        for attempt in resumable_attempts:
            attempt.preempt(force=False)
        deadline = time.monotonic() + self._settings.drain_seconds
        while time.monotonic() < deadline and any(
            attempt in resumable_attempts and attempt.is_resumable and not attempt.is_stopping
            for attempt in attempts
        ):
            self._wake.clear()
            self._dispatcher.advance_attempts()
            self._wake.wait(0.05)

    def _release_leases(self) -> None:
        for attempt in self._dispatcher.attempts:
            self._store.leases.release(attempt.lease)
