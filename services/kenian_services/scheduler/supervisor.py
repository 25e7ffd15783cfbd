"""Keep a scheduler running beside the API: as a child process, or as a thread."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kenian_services.scheduler.launch import (
    FATAL_ERROR_FILE,
    FATAL_EXIT_STATUS,
    HEARTBEAT_FILE,
    STAMPS_FILE,
    LaunchConfig,
    StartupError,
    get_file_stamp,
    kill_session,
)
from kenian_services.settings import SHARED_QUEUE, ServiceSettings

log = logging.getLogger(__name__)

_MAX_TEMP_DIRECTORY_BYTES = 24  # Ray's socket paths, below this directory, must fit in 107 bytes
_EXIT_TIMEOUT_SECONDS = 10
_MAX_EARLY_EXITS = 3
_WATCHDOG_SECONDS = 120


class Supervisor(ABC):
    """Runs a scheduler. `failure` is the error message once it has failed permanently."""

    def __init__(self, launch: LaunchConfig, settings: ServiceSettings) -> None:
        self.launch = launch
        self.failure: str | None = None
        self._settings = settings
        self._scratch: Path | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._supervise_scheduler, name="scheduler", daemon=True
        )
        self._thread.start()

    @property
    def is_serving(self) -> bool:
        """Whether a scheduler is running and has had a worker; false during a restart."""
        return self._read_stamps() is not None

    def get_catalog_version(self) -> str | None:
        """Return the stored catalog's plug-in stamps as JSON, or None during a rescan."""
        document = self._read_stamps() or "{}"
        if all(self._get_stamp(path) == stamp for path, stamp in json.loads(document).items()):
            return document
        self.wake()
        return None

    @abstractmethod
    def wake(self) -> None:
        """Make the scheduler look for work now."""

    @abstractmethod
    def stop(self, *, gracefully: bool) -> None:
        """Stop the scheduler. A graceful stop checkpoints running trials and requeues them."""

    @abstractmethod
    def _supervise_scheduler(self) -> None: ...

    def _get_stamp(self, path: str) -> str:
        return get_file_stamp(path)

    def _read_stamps(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._scratch / STAMPS_FILE).read_text() if self._scratch else None
        return None

    @contextmanager
    def _create_scratch_directory(self) -> Iterator[Path]:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_DIRECTORY_BYTES
        scratch = Path(tempfile.mkdtemp(prefix="kenian-", dir=None if is_short else "/tmp"))
        self._scratch = scratch
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


class ThreadSupervisor(Supervisor):
    """Runs the scheduler and its trials on threads of the caller's process, without Ray."""

    def __init__(self, launch: LaunchConfig, settings: ServiceSettings) -> None:
        from kenian_services.scheduler.worker_group import import_built_ins

        import_built_ins()
        self._wake = threading.Event()
        super().__init__(launch, settings)

    def wake(self) -> None:
        self._wake.set()

    def stop(self, *, gracefully: bool) -> None:
        self._stopping.set()
        self._wake.set()
        self._thread.join()

    def _get_stamp(self, path: str) -> str:
        from kenian_services.scheduler.plugins import get_source_stamp

        return get_source_stamp(path)

    def _supervise_scheduler(self) -> None:
        from kenian_services.scheduler.local_backend import LocalBackend
        from kenian_services.scheduler.loop import Scheduler
        from kenian_services.scheduler.pool import WorkerPool

        with self._create_scratch_directory() as scratch:
            launch, settings = self.launch.model_copy(update={"scratch": scratch}), self._settings
            backend = LocalBackend(settings, scratch, in_process=True)
            pool = WorkerPool(settings, launch, backend, self.wake)
            try:
                Scheduler(settings, launch, pool, self._wake).run(self._stopping, drain=False)
            except StartupError as error:
                self.failure = str(error)
            except Exception as error:
                log.exception("the scheduler failed")
                self.failure = f"the scheduler failed: {error!r}"
            finally:
                pool.terminate_groups()


class ProcessSupervisor(Supervisor):
    """Restarts a scheduler process that exits or hangs.

    The child reads its standard input: a byte wakes it, and EOF stops it. So it also stops, and
    shuts down its Ray, when this process is killed.
    """

    def __init__(
        self, launch: LaunchConfig, settings: ServiceSettings, environment: dict[str, str]
    ) -> None:
        self._environment = environment
        self._has_served = False
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        super().__init__(launch, settings)

    def wake(self) -> None:
        with self._lock, suppress(OSError, ValueError):  # a full pipe has woken it already
            if self._child and self._child.stdin:
                self._child.stdin.write(b".")

    def stop(self, *, gracefully: bool) -> None:
        with self._lock:
            self._stopping.set()
            child = self._child
            if child and child.stdin:
                child.stdin.close()
        try:
            self._thread.join(gracefully * (self._settings.drain_seconds + _EXIT_TIMEOUT_SECONDS))
        finally:
            if child:
                child.kill()
            self._thread.join()

    def _supervise_scheduler(self) -> None:
        early_exit_count = 0
        while not self._stopping.is_set():
            start = time.monotonic()
            status = self._run_child()
            if self.failure or self._stopping.is_set():
                return
            early_exit_count = early_exit_count + 1 if time.monotonic() - start < 60 else 0
            if early_exit_count >= _MAX_EARLY_EXITS and self.launch.queue != SHARED_QUEUE:
                self.failure = f"the scheduler exits repeatedly, last with status {status}"
                return
            log.warning("the scheduler ended with status %s; starting another", status)
            self._stopping.wait(min(0.5 * early_exit_count, 3))

    def _run_child(self) -> int | None:
        with self._create_scratch_directory() as scratch:
            changes = {"scratch": scratch, "is_restart": self._has_served}
            argument = self.launch.model_copy(update=changes).model_dump_json()
            with self._lock:
                if self._stopping.is_set():
                    return None
                child = self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __package__, argument],
                    stdin=subprocess.PIPE,
                    stdout=sys.__stderr__,  # standard output is for results alone
                    bufsize=0,
                    env=self._environment,
                    start_new_session=True,
                )
                assert child.stdin
                os.set_blocking(child.stdin.fileno(), False)
            status = self._wait_for_child(child, scratch / HEARTBEAT_FILE)
            with self._lock:
                child.stdin.close()
            kill_session(child.pid)
            if status == FATAL_EXIT_STATUS:
                self.failure = (scratch / FATAL_ERROR_FILE).read_text()
            return status

    def _wait_for_child(self, child: subprocess.Popen[bytes], heartbeat_path: Path) -> int:
        """Return the child's exit status, and kill it if its heartbeat file stops changing.

        Some Ray calls block forever on a lost head. The watchdog counts polls, not wall time, so
        that a suspended machine does not trigger it.
        """
        last_mtime_ns, missed_count = None, 0
        while True:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(1)
            with suppress(FileNotFoundError):  # it is still starting
                status = heartbeat_path.stat()
                missed_count = missed_count + 1 if status.st_mtime_ns == last_mtime_ns else 0
                last_mtime_ns = status.st_mtime_ns
                self._has_served |= status.st_size > 0
            if missed_count > _WATCHDOG_SECONDS:
                log.warning("no scheduler heartbeat for %s s; killing it", _WATCHDOG_SECONDS)
                child.kill()
