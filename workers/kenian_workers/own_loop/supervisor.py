"""Run a command, and kill all its descendants when it exits or when standard input closes.

The worker holds the other end of that pipe, so the tree also ends if the worker is killed. A
process group is not enough: torchrun starts each rank in a separate session.
"""

import ctypes
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def kill_descendants() -> None:
    """Kill descendants until none is alive, since one may fork while the others are killed."""
    is_any_alive = True
    while is_any_alive:
        is_any_alive = False
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    is_any_alive = True


def supervise_command(arguments: list[str]) -> int:
    """Return the command's exit status, as a shell would report it."""
    set_process_option(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay descendants of this process
    command = subprocess.Popen(
        arguments,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: set_process_option(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )

    def kill_at_end_of_input() -> None:
        with open(0, "rb", buffering=0, closefd=False) as standard_input:
            standard_input.read()
        kill_descendants()

    threading.Thread(target=kill_at_end_of_input, daemon=True).start()
    status = command.wait()
    kill_descendants()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise_command(sys.argv[1:]))
