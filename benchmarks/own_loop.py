"""The overhead of running a user's loop as a trial, and the time to check its input record.

Times are medians of interleaved runs in one process. Linux only.
"""

import os
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from kenian_schemas.catalog import Choice
from kenian_schemas.fingerprints import get_inspection_task
from kenian_schemas.tasks import Training, Trial
from kenian_workers import register_training
from kenian_workers.catalog import load_installed
from kenian_workers.context import Context
from kenian_workers.inspection.input_records import (
    find_valid_records,
    save_input_record,
    start_recording,
    stop_recording,
)
from kenian_workers.optimizers.building import build_optimizer
from kenian_workers.runner import run_task
from timing import measure_median_seconds, print_table

STEPS, CONTEXT, FILE_BYTES, FILE_COUNT = 300, 256, 8 << 30, 20_000


class Windows(Dataset):
    def __init__(self, path: str) -> None:
        self.tokens = np.memmap(path, np.uint8, "r")

    def __len__(self) -> int:
        return len(self.tokens) // CONTEXT

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.tensor(self.tokens[row * CONTEXT : (row + 1) * CONTEXT], dtype=torch.float32)


def train_model(create_optimizer, path: str, loader_count: int) -> dict[str, float]:
    model = nn.Sequential(nn.Linear(CONTEXT, 256), nn.GELU(), nn.Linear(256, CONTEXT))
    optimizer = create_optimizer(model)
    for batch in islice(DataLoader(Windows(path), 32, num_workers=loader_count), STEPS):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(batch), batch)).backward()
        optimizer.step()
    return {"validation": loss.item(), "test": loss.item()}


@register_training("windows", steps=STEPS)
def train(trial, path="", loader_count=0):
    return train_model(trial.build_optimizer, path, loader_count)


def create_task(path: Path, loader_count: int) -> Training:
    return Training(
        workload=Choice(name="windows", settings={"path": str(path), "loader_count": loader_count}),
        optimizer="adamw",
        trials=[Trial(seed=0, settings={})],
        phase="evaluation",
        packed=False,
    )


def run_recorded(task: Training) -> None:
    start_recording()
    run_task(task, Context())
    save_input_record(task, Context())


def run_unrecorded(path: Path) -> None:
    stop_recording()
    train_model(partial(build_optimizer, choice=Choice(name="adamw", settings={})), str(path), 0)


def measure_all(directory: Path) -> dict[str, float]:
    load_installed()
    with (path := directory / "tokens.bin").open("wb") as file:
        file.truncate(FILE_BYTES)
    task = create_task(path, 0)
    runs = {
        "the loop alone": partial(run_unrecorded, path),
        "as a trial, with its inputs recorded": partial(run_recorded, task),
        "the same, with two DataLoader workers": partial(run_recorded, create_task(path, 2)),
    }
    seconds = measure_median_seconds(runs, 5)
    check_records = partial(find_valid_records, get_inspection_task(task), None)
    assert check_records()
    seconds |= measure_median_seconds({"checking the record of an 8 GiB file": check_records}, 5)
    (directory / "images").mkdir()
    paths = [directory / "images" / str(index) for index in range(FILE_COUNT)]
    for image_path in paths:
        image_path.touch()
    start_recording()
    for image_path in paths:
        image_path.read_bytes()
    assert save_input_record(task, Context()) in check_records()
    return seconds | measure_median_seconds(
        {f"and of {FILE_COUNT:,} small files": check_records}, 5
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["KENIAN_HOME"] = temporary_directory
        measurements = measure_all(Path(temporary_directory))
    reference = measurements["the loop alone"]
    print_table(
        ["", "time", "against the loop alone"],
        ([name, f"{x * 1e3:,.1f} ms", f"{x / reference:.3f}"] for name, x in measurements.items()),
    )
