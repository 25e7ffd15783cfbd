"""The scheduler process."""

import logging
import os
import shutil
import sys
import threading

from kenian_services.logs import configure_logs
from kenian_services.scheduler.launch import (
    FATAL_ERROR_FILE,
    FATAL_EXIT_STATUS,
    LaunchConfig,
    StartupError,
    kill_session,
)
from kenian_services.scheduler.local_backend import LocalBackend
from kenian_services.scheduler.pool import WorkerPool
from kenian_services.scheduler.worker_group import ClusterLostError, WorkerBackend
from kenian_services.settings import ServiceSettings

log = logging.getLogger("kenian_services.scheduler")

# The loop reacquires the GIL after each system call. At Python's default interval of 5 ms, one long
# planning pass on another thread would slow every other job down.
_SWITCH_INTERVAL_SECONDS = 1e-4


def run_scheduler(launch: LaunchConfig) -> None:
    settings = ServiceSettings()
    configure_logs(settings.log_level)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    for secret in ("KENIAN_DATABASE_URL", "KENIAN_TOKEN"):  # workers inherit the environment
        os.environ.pop(secret, None)
    wake, stop = threading.Event(), threading.Event()
    threading.Thread(target=_read_pipe, args=(_detach_stdin(), wake, stop), daemon=True).start()
    # Workers take longest to start, so start them before the remaining imports.
    pool = WorkerPool(settings, launch, _create_backend(settings, launch, stop), wake.set)

    from kenian_services.scheduler.loop import Scheduler

    Scheduler(settings, launch, pool, wake).run(stop)


def _create_backend(
    settings: ServiceSettings, launch: LaunchConfig, stop: threading.Event
) -> WorkerBackend:
    if not settings.use_ray:
        return LocalBackend(settings, launch.scratch, in_process=False)

    from kenian_services.scheduler.connection import connect_ray

    connection = connect_ray(settings, launch, stop)

    from kenian_services.scheduler.ray_backend import RayBackend  # Ray is configured only now

    return RayBackend(connection, launch.scratch)


def _detach_stdin() -> int:
    """Move the supervisor's pipe to a descriptor that child processes do not inherit."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return pipe


def _read_pipe(pipe: int, wake: threading.Event, stop: threading.Event) -> None:
    while os.read(pipe, 4096):
        wake.set()
    stop.set()
    wake.set()


def main(launch: LaunchConfig) -> None:
    status = 1
    try:
        run_scheduler(launch)
        status = 0
    except StartupError as error:
        (launch.scratch / FATAL_ERROR_FILE).write_text(str(error))
        status = FATAL_EXIT_STATUS
    except ClusterLostError as error:
        log.error("%s", error)
    except Exception:
        log.exception("the scheduler failed")
    finally:
        kill_session(os.getpid())
        if status != FATAL_EXIT_STATUS:  # the supervisor may be gone, and cannot clean up then
            shutil.rmtree(launch.scratch, ignore_errors=True)
        os._exit(status)  # Ray's exit handlers would wait for the processes that were just killed


if __name__ == "__main__":
    main(LaunchConfig.model_validate_json(sys.argv[1]))
