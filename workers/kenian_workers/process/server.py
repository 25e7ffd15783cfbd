"""The child's side of a `TaskProcess`: run the functions that the worker sends, and fork.

A template process runs this module as `python -m`, with its file descriptors as arguments.
"""

import faulthandler
import fcntl
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from pathlib import Path
from typing import NoReturn

from kenian_schemas.tasks import Curve
from kenian_workers.process.channel import TaskStopped
from kenian_workers.process.messages import TaskFailure

SYNC_SECONDS = 0.05
"""The interval at which a task sends its progress and reads the worker's requests."""

_original_exit = os._exit


class RemoteChannel:
    """A `Channel` that forwards to the worker's `TaskChannel`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._next_report_at = self._next_poll_at = 0.0
        self._should_stop = False
        self._checkpoint_request = self._served_request = 0

    def report_progress(self, fraction: float) -> None:
        if (now := time.monotonic()) >= self._next_report_at:
            self._next_report_at = now + SYNC_SECONDS
            self._send_event("set_progress", float(fraction))
            self._read_requests()
        if self._should_stop:
            raise TaskStopped

    def report_curve(self, trial_index: int, curve: Curve) -> None:
        self._send_event("report_curve", trial_index, curve)

    def is_checkpoint_due(self) -> bool:
        if time.monotonic() >= self._next_poll_at:
            self._read_requests()
        return self._checkpoint_request not in (0, self._served_request)

    def save_checkpoint(self, path: Path) -> None:
        self._served_request = self._checkpoint_request
        self._send_event("save_checkpoint", path)

    def save_artifact(self, path: Path) -> None:
        self._send_event("save_artifact", path)

    def _send_event(self, method: str, *arguments: object) -> None:
        with self._lock:
            self._connection.send((method, arguments))

    def _read_requests(self) -> None:
        self._next_poll_at = time.monotonic() + SYNC_SECONDS
        with self._lock:
            while self._connection.poll():
                _, (self._should_stop, self._checkpoint_request) = self._connection.recv()


def serve_requests(descriptors: list[int]) -> NoReturn:
    """Serve the worker's requests until it closes the connection.

    Args:
        descriptors: The connection, and the pipes for output, crash reports and parent death.
    """
    try:
        connection = _set_up_process(*descriptors)
        while True:
            kind, payload = connection.recv()
            if kind == "fork":
                connection.send(("result", _fork_server(connection, descriptors)))
            elif kind == "call":  # any other message is a late request to a finished task
                _handle_call(connection, *payload)
    except (EOFError, ConnectionError):
        _original_exit(0)
    except BaseException:
        traceback.print_exc(file=open(descriptors[2], "w", buffering=1))  # noqa: SIM115
        _original_exit(1)


def _handle_call(
    connection: Connection, name: str, arguments: tuple[object, ...], has_channel: bool
) -> None:
    try:
        from kenian_workers.process import execution  # imports torch, which may fail

        channel = (RemoteChannel(connection),) if has_channel else ()
        result = getattr(execution, name)(*arguments, *channel)
    except TaskStopped:
        result = None
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        result = TaskFailure.from_error(error)
    connection.send(("result", result))


def _set_up_process(
    connection: int, output: int, crash_report: int, parent_pipe: int
) -> Connection:
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the mask of a Ray thread is inherited
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for descriptor in (connection, output, crash_report, parent_pipe):
        os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # When the worker dies, the pipe's write end closes and the kernel kills this process
        # group. A thread that waited for that would make the process unsafe to fork.
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
        # With forkserver, each DataLoader worker would import torch again, at every epoch.
        multiprocessing.set_start_method("fork", force=True)
    faulthandler.enable(crash_report, all_threads=False)
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(crash_report, all_threads=False)
        _original_exit(status)

    os._exit = exit_with_stack
    return Connection(connection)


def _fork_server(connection: Connection, descriptors: list[int]) -> int:
    """Fork a child that serves the descriptors that the worker sends next. Return its id."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
        child_descriptors = recvfds(duplicate, len(descriptors))
    gc.freeze()  # a collection in the child would otherwise copy every page that holds an object
    if not (pid := os.fork()):
        gc.enable()
        connection.close()
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        serve_requests(child_descriptors)
    for descriptor in child_descriptors:
        os.close(descriptor)
    return pid


if __name__ == "__main__":
    gc.disable()  # the template only imports and forks, and collections take a fifth of that
    serve_requests([int(argument) for argument in sys.argv[1:]])
