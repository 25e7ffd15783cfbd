"""Ranks as processes, since threads would share torch's generator and default process group."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from kenian_workers.process.group import join_group, open_group


class RankProcesses:
    """Warm processes that join a new group for each call, as the service's actors do."""

    def __init__(self, size, directory):
        spawn = multiprocessing.get_context("spawn")
        self.processes = [ProcessPoolExecutor(1, spawn, _bind_to_loopback) for _ in range(size)]
        self.pids = [
            future.result() for future in [process.submit(os.getpid) for process in self.processes]
        ]
        self.directory = directory

    def start(self, size, function, *arguments, address=None):
        """Start `function(group, *arguments)` on each of `size` ranks."""
        address = self.processes[0].submit(open_group, address or self.directory).result()
        return [
            process.submit(_call_in_group, address, rank, size, function, arguments)
            for rank, process in enumerate(self.processes[:size])
        ]

    def call(self, *arguments, **options):
        return [future.result(timeout=120) for future in self.start(*arguments, **options)]

    def close(self):
        for process, pid in zip(self.processes, self.pids, strict=True):
            os.kill(pid, 9)  # a failed test may have left it in a collective
            process.shutdown(cancel_futures=True)


def _bind_to_loopback():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def _call_in_group(address, rank, size, function, arguments):
    with join_group(address, rank, size, "cpu") as group:
        return function(group, *arguments)
