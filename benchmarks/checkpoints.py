"""The increase in a trial process's peak memory from a checkpoint. Linux only."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Training, Trial
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from timing import print_table


def measure_peaks(optimizer: str) -> list[int]:
    """Return the peak MiB after a tiny trial, one of 17M parameters, and that with checkpoints."""
    peaks, paths = [], []
    for width, due in ((8, True), (4096, False), (4096, True)):
        settings = {"width": width, "steps": 4, "evaluations": 1, "batch_size": 16}
        task = Training(
            workload=Choice(name="digits-mlp", settings=settings),
            optimizer=optimizer,
            trials=[Trial(seed=0, settings={})],
            phase="tuning",
            packed=False,
        )
        is_due = iter([False, False, due, due])
        run_task(task, Context(is_checkpoint_due=is_due.__next__, save_checkpoint=paths.append))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    assert len([Path.unlink(path) for path in paths]) == 4
    return peaks


def measure_row(optimizer: str) -> list[object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        idle, trial, saving = pool.submit(measure_peaks, optimizer).result()
    added = (saving - trial) / (trial - idle)
    return [f"`{optimizer}`", f"{trial - idle} MiB", f"{saving - idle} MiB", f"{added:.0%}"]


if __name__ == "__main__":
    print_table(
        ["optimizer", "trial", "with checkpoints", "added"],
        map(measure_row, ["adamw", "kenian", "sgd"]),
    )
