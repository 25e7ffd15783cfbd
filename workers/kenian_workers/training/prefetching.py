"""Load batches in forked processes, ahead of the steps that use them."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from kenian.objective import Batch

TIMED_STEPS = 8
MIN_LOAD_SECONDS = 1e-3  # the cost of passing a batch between processes
MIN_SAVING = 0.1  # of a step's time


class Prefetcher:
    """Calls `load(step)`, a pure function of the step, for mostly consecutive steps.

    Processes start if loading is slow, and stop if they save less than `MIN_SAVING`. Threads
    would share the global generators, which both the data set and the model may use.
    """

    def __init__(self, load: Callable[[int], Batch], step_count: int, process_count: int) -> None:
        self._load, self._step_count, self._next_step = load, step_count, 0
        self._process_count = process_count if sys.platform == "linux" else 0  # fork is safe there
        self._timings: list[tuple[float, float]] = []  # start and duration of each load
        self._serial_period = 0.0
        self._iterator: Iterator[Batch] | None = None

    def __call__(self, step: int) -> Batch:
        if step != self._next_step or step >= self._step_count:
            self._iterator, self._timings = None, []
        if len(self._timings) >= TIMED_STEPS * (1 if self._iterator is None else 4):
            self._update_mode(step)
        start_time, self._next_step = time.perf_counter(), step + 1
        batch = self._load(step) if self._iterator is None else next(self._iterator)
        self._timings.append((start_time, time.perf_counter() - start_time))
        return batch

    def _update_mode(self, step: int) -> None:
        (start_times, durations), self._timings = zip(*self._timings, strict=True), []
        period = median(later - earlier for earlier, later in pairwise(start_times))
        if self._iterator is not None:
            if period > (1 - MIN_SAVING) * self._serial_period:
                self._iterator, self._process_count = None, 0
        elif self._process_count and median(durations) > max(MIN_LOAD_SECONDS, MIN_SAVING * period):
            steps: Any = range(step, self._step_count)
            loader = DataLoader(
                steps,
                batch_size=None,
                num_workers=self._process_count,
                collate_fn=cast(Any, self._load),  # without batching it receives one step
                worker_init_fn=_reopen_files,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
            self._iterator, self._serial_period = iter(loader), period


def _reopen_files(worker_index: int) -> None:
    """Reopen readable files: a fork shares their offsets, so a seek would select wrong rows."""
    import fcntl

    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            flags = fcntl.fcntl(shared := int(link.name), fcntl.F_GETFL) & os.O_ACCMODE
            if shared > 2 and link.is_file() and flags != os.O_WRONLY:
                private = os.open(link, flags)
                os.lseek(private, os.lseek(shared, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(private, shared)
                os.close(private)
