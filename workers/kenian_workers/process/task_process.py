"""The worker's handle on a child process that runs the functions of `execution`."""

import codecs
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import sendfds
from pathlib import Path
from typing import Any

import psutil

from kenian_workers.process.channel import TaskChannel
from kenian_workers.process.messages import TaskFailure
from kenian_workers.process.server import SYNC_SECONDS
from kenian_workers.reproducibility.sources import is_user_source

STOP_TIMEOUT_SECONDS = 2
_PIPE_BYTES = 1 << 20
_STACK_FRAME = re.compile(r'^ *File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)


class TaskProcess:
    """A process in a separate process group, which is killed when the worker dies.

    Args:
        parent: The idle process to fork, or None to start a new interpreter.
        environment: A new interpreter's environment variables.

    Attributes:
        baseline_bytes: `get_anonymous_bytes` after its first task, for its owner to set.
    """

    def __init__(
        self, parent: "TaskProcess | None" = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self.parent = parent
        self.baseline_bytes: int | None = None
        self._lock = threading.RLock()
        own_socket, child_socket = socket.socketpair()
        self._connection = Connection(own_socket.detach())
        self._output, child_output = os.pipe()
        self._crash_report, child_crash_report = os.pipe()
        child_parent_pipe, self._parent_pipe = os.pipe()
        os.set_blocking(self._output, False)
        os.set_blocking(self._crash_report, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._popen: subprocess.Popen[bytes] | None = None
        descriptors = [child_socket.detach(), child_output, child_crash_report, child_parent_pipe]
        try:
            if parent:
                pid = parent._fork_child(descriptors)
            else:
                module = f"{__package__}.server"
                self._popen = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", module, *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=descriptors,
                )
                pid = self._popen.pid
        except BaseException:
            self._close_descriptors()
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._process = psutil.Process(pid)

    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return not self._connection.closed and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def is_forkable(self) -> bool:
        """Return whether a fork would be a working and independent copy.

        A fork loses all other threads (CUDA's, OpenMP's, a loader's), and shares file offsets
        and writable shared memory.
        """
        with suppress(psutil.Error, OSError):
            return (
                self._process.num_threads() == 1
                and not self._process.open_files()
                and b" rw-s " not in Path(f"/proc/{self._process.pid}/maps").read_bytes()
            )
        return False

    def get_anonymous_bytes(self) -> int:
        """Return the resident memory, without mapped files where the platform reports them."""
        with suppress(psutil.Error):
            memory = self._process.memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
        return 0

    def call_function(
        self,
        name: str,
        *arguments: object,
        channel: TaskChannel | None = None,
        timeout: float = math.inf,
    ) -> Any:
        """Call `execution.<name>(*arguments)`, followed by a `Channel` if `channel` is given.

        Returns:
            The function's result, a `TaskFailure` if it raised, crashed or exceeded `timeout`,
            or None if `channel` stopped it.
        """
        with self._lock:
            try:
                self._connection.send(("call", (name, arguments, channel is not None)))
                return self._wait_for_result(channel, timeout)
            except (EOFError, ConnectionError):
                self._read_output(channel)
                return self._describe_crash()

    def kill(self) -> int | None:
        """Kill the process and its descendants. Return its exit code, negative for a signal."""
        if self._process.is_running():  # a zombie counts, and keeps its id from being reused
            with suppress(psutil.Error):
                for process in [*self._process.children(recursive=True), self._process]:
                    with suppress(psutil.Error):
                        process.kill()
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._lock:
            if self._connection.closed:
                return None
            self._close_descriptors()
        if self._popen:
            return self._popen.wait()
        if self.parent and self.parent.is_alive():
            exit_code = self.parent.call_function("reap_child", self._process.pid)
            return exit_code if isinstance(exit_code, int) else None
        return None

    def _fork_child(self, descriptors: list[int]) -> int:
        with self._lock:
            self._connection.send(("fork", None))
            fileno = self._connection.fileno()
            with socket.fromfd(fileno, socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
                sendfds(duplicate, descriptors)
            return int(self._wait_for_result(None, math.inf))

    def _wait_for_result(self, channel: TaskChannel | None, timeout: float) -> Any:
        deadline, sent_requests = time.monotonic() + timeout, (False, 0)
        while time.monotonic() < deadline:
            ready = wait([self._connection, self._output], SYNC_SECONDS)
            self._read_output(channel)
            if self._connection in ready:
                method, payload = self._connection.recv()
                if method == "result":
                    self._read_output(channel)
                    return payload
                getattr(channel, method)(*payload)
            elif not (self.is_alive() or self._connection.poll()):
                raise EOFError  # a process that it forked may hold the connection open
            if channel and sent_requests != (channel.should_stop, channel.checkpoint_request):
                sent_requests = (channel.should_stop, channel.checkpoint_request)
                self._connection.send(("request", sent_requests))
                if channel.should_stop:
                    deadline = min(deadline, time.monotonic() + STOP_TIMEOUT_SECONDS)
        self.kill()
        return None if sent_requests[0] else TaskFailure(f"it did not finish within {timeout:g} s")

    def _read_output(self, channel: TaskChannel | None) -> None:
        with suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._output, _PIPE_BYTES))
            if channel and text:
                channel.append_output(text)

    def _describe_crash(self) -> TaskFailure:
        """Return a `TaskFailure` with the signal or exit status, and `faulthandler`'s frames."""
        report = ""
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while self.is_alive() and time.monotonic() < deadline:  # it is still exiting
            time.sleep(0.005)
        with suppress(BlockingIOError):
            report = os.read(self._crash_report, _PIPE_BYTES).decode(errors="replace")
        exit_code = self.kill()
        if exit_code is None:
            message = "the trial's process ended"
        elif exit_code >= 0:
            message = f"the trial's process exited with status {exit_code}"
        else:
            names = {member.value: member.name for member in signal.Signals}
            message = f"the trial's process was killed by {names.get(-exit_code, -exit_code)}"
        if exit_code == -signal.SIGKILL:
            message += ", which the kernel sends when memory runs out"
        frames = [
            f"{path}, line {line}, in {function}"
            for path, line, function in _STACK_FRAME.findall(report)
            if is_user_source(path)
        ]
        if frames:
            message += f" ({'; called from '.join(frames[:5])})"
        return TaskFailure(
            message, report.partition("\nExtension modules")[0] or None, is_crash=True
        )

    def _close_descriptors(self) -> None:
        self._connection.close()
        for descriptor in (self._output, self._crash_report, self._parent_pipe):
            os.close(descriptor)
