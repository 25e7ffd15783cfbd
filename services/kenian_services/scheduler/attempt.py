"""One attempt at a leased task on a worker group: heartbeats, preemption, and its end."""

import logging
from dataclasses import replace

from kenian_schemas.fingerprints import get_inspection_task
from kenian_schemas.tasks import (
    Inspection,
    InspectionOutcome,
    Outcome,
    Task,
    Training,
    TrainingOutcome,
)
from kenian_services.scheduler.clock import get_awake_seconds
from kenian_services.scheduler.plugins import PluginWatcher
from kenian_services.scheduler.task_files import TaskFiles
from kenian_services.scheduler.worker_group import (
    Heartbeat,
    TaskFailure,
    TaskRequest,
    TaskResult,
    WorkerGroup,
    WorkerLostError,
)
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, StoreUnavailableError
from kenian_services.store.leases import Lease, WaitingJob

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.4
_STOP_TIMEOUT_SECONDS = 5  # then the worker is replaced; it kills a hung task itself sooner
_RANK_ERROR_WAIT_SECONDS = 1.5  # a dead rank's peers may report errors before its crash arrives
_MAX_SHARED_GPU_PARAMETERS = 1_000_000


class Attempt:
    """One run of a leased task. `advance` is safe to retry after a database error."""

    def __init__(
        self,
        store: Store,
        settings: ServiceSettings,
        plugins: PluginWatcher,
        job: WaitingJob,
        lease: Lease,
        task: Task,
        group: WorkerGroup,
    ) -> None:
        self.job = job
        self.lease = lease
        self.group = group
        self.is_group_healthy = True
        self.is_resumable = isinstance(task, Training)
        self.is_preempted = False  # release the lease after the next checkpoint
        self._is_forced = False  # also release it without one, when the grace period ends
        self._store = store
        self._settings = settings
        self._plugins = plugins
        self._task = task
        self._files = TaskFiles(store, lease)
        self._has_begun = self._has_more_chunks = False
        self._report_count = 0
        self._result: TaskResult | TaskFailure | None = None
        now = self._began_at = self._grace_ends_at = get_awake_seconds()
        self._requested_at = self._progressed_at = self._saved_at = now
        self._stopped_at: float | None = None
        self._failed_at: float | None = None
        self._log_fields = {
            "job": lease.job_id,
            "trial": lease.key,
            "attempt": lease.attempt,
            "worker": group.name,
        }

    @property
    def elapsed_seconds(self) -> float:
        return get_awake_seconds() - self._began_at

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at is not None

    @property
    def is_ending_soon(self) -> bool:
        """Whether its workers can be expected to be free soon."""
        return self.is_stopping or self._is_forced or get_awake_seconds() < self._grace_ends_at

    @property
    def is_stalled(self) -> bool:
        """Whether progress has timed out. Each fault doubles the timeout, so slow trials finish."""
        timeout = 2 * self._settings.lease_seconds * 2**self.lease.fault_count
        is_loading = isinstance(self._task, Inspection) and not self._report_count  # or downloading
        return not is_loading and get_awake_seconds() - self._progressed_at > timeout

    def preempt(self, *, force: bool) -> None:
        """Release the task at its next checkpoint, or with `force` after the grace period."""
        expects_checkpoint = self.is_resumable and not self.is_preempted and not self.is_stalled
        grace_seconds = self._settings.lease_seconds / 2 if expects_checkpoint else 0
        self.is_preempted, self._is_forced = True, force
        self._grace_ends_at = get_awake_seconds() + grace_seconds

    def advance(self) -> bool:
        """Process pending heartbeats and results. Return whether the attempt has ended."""
        try:
            has_ended = self._advance_state()
        except StoreUnavailableError:
            raise
        except Exception as error:  # one trial's fault must not end the scheduler
            self.is_group_healthy, has_ended = False, True
            is_lost = isinstance(error, WorkerLostError)
            fault = f"{'its worker was lost' if is_lost else type(error).__name__}: {error}"
            log.warning("%s", fault, exc_info=not is_lost, extra=self._log_fields)
            self._store.leases.retry(self.lease, fault)
        if has_ended:
            self._files.close()
        return has_ended

    def _advance_state(self) -> bool:
        if not self._has_begun:
            return not self._begin_task()
        if self._stopped_at is not None:
            self.is_group_healthy = self.group.has_all_replies()
            is_overdue = get_awake_seconds() - self._stopped_at > _STOP_TIMEOUT_SECONDS
            return self.is_group_healthy or is_overdue
        if heartbeat := self.group.take_heartbeat():
            self._handle_heartbeat(heartbeat)
            if self.is_stopping:
                return False
        # A pending heartbeat may hold output, or an artifact's last chunk.
        if self._result is None and (reply := self.group.get_result()):
            if not (self._is_awaiting_ranks(reply[0]) or self.group.has_pending_heartbeat):
                self._result = reply[0]
                self._files.buffer_heartbeat(reply[1])
                if isinstance(reply[0], TaskFailure) and reply[0].is_crash:
                    self._files.buffer_heartbeat(Heartbeat(output=reply[0].traceback or ""))
        elif self._result is None:
            self._request_heartbeat()
        if self._result is not None:
            self._record_result(self._result)
            return True
        unanswered_seconds = get_awake_seconds() - self._requested_at
        timeout = 2 * self._settings.lease_seconds
        if self.group.has_pending_heartbeat and unanswered_seconds > timeout:
            raise WorkerLostError(f"it sent no heartbeat for {unanswered_seconds:.0f} s")
        return False

    def _begin_task(self) -> bool:
        store, lease, task = self._store, self.lease, self._task
        upload_ids = list(store.references.list_uploads(lease.job_id))
        files = {upload_id: store.artifacts.get_path(upload_id) for upload_id in upload_ids}
        errors = [
            f"the upload {upload_id} no longer exists; upload it again"
            for upload_id, path in files.items()
            if not path.exists()
        ]
        inspection = task if isinstance(task, Inspection) else get_inspection_task(task)
        optimizers = inspection.optimizers
        names = [f"workload {task.workload.name}", *(f"optimizer {name}" for name in optimizers)]
        # All pinned versions are stored now, before an edit can replace one that is needed later.
        pinned_digests = {
            name: digest for name, digest in lease.code.items() if digest and name != "Kenian"
        }
        paths = {digest: self._plugins.store_version(digest) for digest in pinned_digests.values()}
        digests = {name: pinned_digests[name] for name in names if name in pinned_digests}
        for name, digest in digests.items():
            files[digest] = paths[digest]
            if not files[digest].exists():
                errors.append(f"the job's copy of the {name} is missing; resume the job")
            if self.group.shape.ranks > 1 and self._plugins.is_caller_defined(digest):
                errors.append(
                    f"the {name} exists only in this process, so `workers_per_trial` must be 1; "
                    "for several ranks, move it to a plug-in file"
                )
        if errors:
            store.leases.fail(lease, errors[0])
            return False
        checkpoint_file = None
        self._files.checkpoint_path.parents[1].mkdir(mode=0o700, exist_ok=True)
        if self._files.checkpoint_path.exists():
            checkpoint_file = f"checkpoint-{lease.task_id}-{lease.attempt}"
            files[checkpoint_file] = self._files.checkpoint_path
        request = TaskRequest(
            job=lease.job_id,
            task=task,
            arm=None if isinstance(task, Inspection) else lease.arm or lease.key,
            upload_ids=upload_ids,
            plugin_files=digests,
            checkpoint_file=checkpoint_file,
            checkpoint_directory=self._files.checkpoint_directory,
            uses_cache=lease.uses_cache,
        )
        self.group.begin_task(f"{lease.job_id} | {lease.key}", request, files)
        self._has_begun = True
        log.debug("trial resumed" if checkpoint_file else "trial started", extra=self._log_fields)
        return True

    def _is_awaiting_ranks(self, result: TaskResult | TaskFailure) -> bool:
        if isinstance(result, TaskResult) or self.group.shape.ranks == 1:
            return False
        self._failed_at = self._failed_at or get_awake_seconds()
        return get_awake_seconds() - self._failed_at < _RANK_ERROR_WAIT_SECONDS

    def _record_result(self, result: TaskResult | TaskFailure) -> None:
        leases, lease = self._store.leases, self.lease
        self._files.flush_buffers()
        if isinstance(result, TaskResult):
            outcome = self._add_shared_gpu_note(result.outcome)
            if isinstance(outcome, InspectionOutcome) and not (
                0 < outcome.parameter_count <= _MAX_SHARED_GPU_PARAMETERS
            ):
                leases.stop_sharing_gpu(lease.job_id)
            if leases.finish(lease, outcome, result.fingerprint, result.input_record):
                self._files.discard_checkpoints()
                log.debug("trial finished", extra=self._log_fields)
            return
        # The other ranks may block forever on the failed one, so a multi-rank group is replaced.
        self.is_group_healthy = self.group.shape.ranks == 1
        if result.is_crash:
            log.warning("%s", result.message, extra=self._log_fields)
            leases.retry(lease, result.message)
        elif result.is_gpu_out_of_memory and self.job.shares_gpu and 0 < self.group.shape.gpus < 1:
            log.info("out of memory on a shared GPU; using whole GPUs", extra=self._log_fields)
            leases.stop_sharing_gpu(lease.job_id)
            leases.release(lease)
        else:
            details = result.traceback or result.message
            log.warning("trial failed: %s", details, extra=self._log_fields)
            leases.fail(lease, f"{lease.key}: {result.message}", result.traceback)

    def _add_shared_gpu_note(self, outcome: Outcome) -> Outcome:
        gpu_fraction = self.group.shape.gpus
        if not (isinstance(outcome, TrainingOutcome) and 0 < gpu_fraction <= 0.5):
            return outcome
        note = (
            f"Times were measured on a GPU that up to {int(1 / gpu_fraction)} workers shared; "
            "set `resources.gpus` to 1 for undisturbed times."
        )
        trials = [replace(trial, fallbacks=[*trial.fallbacks, note]) for trial in outcome.trials]
        return replace(outcome, trials=trials)

    def _handle_heartbeat(self, heartbeat: Heartbeat) -> None:
        leases, now = self._store.leases, get_awake_seconds()
        self._has_more_chunks = heartbeat.artifact_chunk is not None
        if heartbeat.report_count != self._report_count or self._has_more_chunks:
            self._report_count, self._progressed_at = heartbeat.report_count, now
        self._files.buffer_heartbeat(heartbeat)
        chunk = heartbeat.checkpoint_chunk
        is_saved = chunk is not None and self._write_checkpoint(chunk)
        self._files.flush_buffers()
        if not leases.renew(self.lease, heartbeat.progress, checkpointed=is_saved):
            self._stop_task()
        elif is_saved and self.is_preempted:
            leases.release(self.lease)
            log.info("trial checkpointed and released", extra=self._log_fields)
            self._stop_task()

    def _request_heartbeat(self) -> None:
        """Request a heartbeat if one is due, or stop a preempted task after its grace period."""
        leases, now = self._store.leases, get_awake_seconds()
        is_receiving = self._files.is_receiving_checkpoint
        if self._is_forced and now >= self._grace_ends_at and not is_receiving:
            if self.is_stalled:
                leases.retry(self.lease, f"it made no step for {now - self._progressed_at:.0f} s")
            else:
                leases.release(self.lease)
            log.info("trial preempted without a checkpoint", extra=self._log_fields)
            return self._stop_task()
        if self.group.has_pending_heartbeat:
            return None
        interval = 0.05 if now < self._grace_ends_at else _HEARTBEAT_SECONDS
        if is_receiving or self._has_more_chunks or now - self._requested_at >= interval:
            is_due = now - self._saved_at > self._settings.checkpoint_seconds
            is_due = is_due or is_receiving or (self.is_preempted and self.is_resumable)
            self.group.request_heartbeat(checkpoint=is_due and isinstance(self._task, Training))
            self._requested_at = now
        return None

    def _write_checkpoint(self, chunk: bytes) -> bool:
        """Return whether `chunk` completes a checkpoint. An `OSError` only adds a job warning."""
        try:
            if not self._files.write_checkpoint_chunk(chunk):
                return False
        except OSError as error:
            self._saved_at, self.is_resumable = get_awake_seconds(), False
            message = f"A checkpoint could not be saved ({error.strerror})"
            log.warning("%s", message, extra=self._log_fields)
            warning = f"{message}, so a trial that is interrupted has more to repeat."
            self._store.jobs.add_warning(self.lease.job_id, warning)
            return False
        self._saved_at, self.is_resumable = get_awake_seconds(), True
        return True

    def _stop_task(self) -> None:
        self.group.request_heartbeat(stop=True)
        self._stopped_at = get_awake_seconds()
