"""Run planning passes on threads, so that a long one delays only its own job."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from kenian_services.planning.job_state import JobError
from kenian_services.store import Store, StoreUnavailableError

log = logging.getLogger(__name__)

_MAX_THREAD_COUNT = 8
_SLOW_PASS_SECONDS = 1
_JOIN_TIMEOUT_SECONDS = 0.05


class PlanningThreads:
    """Runs at most one pass per job, and only one among the jobs whose last pass was slow."""

    def __init__(self, store: Store, wake: Callable[[], None]) -> None:
        self._store, self._wake = store, wake
        self._running_ids: set[str] = set()
        self._slow_ids: set[str] = set()

    def plan_jobs(self, job_ids: Iterable[str]) -> None:
        """Start a planning pass for each eligible job, and wait up to `_JOIN_TIMEOUT_SECONDS`.

        Most passes end within that time, so their jobs keep their warm workers.
        """
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for job_id in job_ids:
            must_wait = job_id in self._slow_ids and self._slow_ids & self._running_ids
            if must_wait or job_id in self._running_ids:
                continue
            if len(self._running_ids) >= _MAX_THREAD_COUNT:
                return
            self._running_ids.add(job_id)
            thread = threading.Thread(target=self._run_pass, args=(job_id,), daemon=True)
            thread.start()
            thread.join(max(0, deadline - time.monotonic()))

    def _run_pass(self, job_id: str) -> None:
        start = time.thread_time()
        try:
            self._plan_job(job_id)
        except StoreUnavailableError as error:
            log.warning("%s", error)
            time.sleep(0.5)
        finally:
            if time.thread_time() - start > _SLOW_PASS_SECONDS:
                self._slow_ids.add(job_id)
            else:
                self._slow_ids.discard(job_id)
            self._running_ids.remove(job_id)
            self._wake()

    def _plan_job(self, job_id: str) -> None:
        try:
            if history := self._store.plans.load_history(job_id):
                plan = history.compute_plan()
                self._store.plans.apply(history, plan)
                if plan.result:
                    log.info("job succeeded", extra={"job": job_id})
        except StoreUnavailableError:
            raise
        except JobError as error:
            self._store.jobs.end_job(job_id, "failed", str(error))
        except Exception as error:  # one job's fault must not stop the others
            log.exception("planning failed", extra={"job": job_id})
            self._store.jobs.end_job(job_id, "failed", f"planning failed: {error!r}")
