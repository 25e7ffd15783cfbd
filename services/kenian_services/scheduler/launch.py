"""The configuration and files that a supervisor and its scheduler share, and process cleanup."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

FATAL_EXIT_STATUS = 78  # a restart would not help
# Files in the scheduler's scratch directory:
FATAL_ERROR_FILE = "fatal.txt"  # the error message for `FATAL_EXIT_STATUS`
HEARTBEAT_FILE = "heartbeat"  # written every second; empty until the scheduler can run jobs
STAMPS_FILE = "stamps.json"  # the stamp of each plug-in source of the published catalog


class StartupError(Exception):
    """Ray or the workers cannot start, as with a broken plug-in."""


class LaunchConfig(BaseModel):
    scheduler_id: str
    queue: str
    plugins: list[Path]
    dashboard: bool
    scratch: Path = Path()
    is_restart: bool = False  # an earlier scheduler of this service has run


def get_file_stamp(path: str) -> str:
    """Return a value that changes when the file is written, replaced, created or removed."""
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_ctime_ns} {status.st_size} {status.st_ino}"


def kill_session(session_id: int) -> None:
    """Kill all other processes of a session, since Ray's agents outlive a killed driver."""
    for _ in range(10):  # a dying raylet may still start a worker
        killed_count = 0
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == session_id:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        process.kill()
                        killed_count += 1
        if not killed_count:
            return
        time.sleep(0.05)
