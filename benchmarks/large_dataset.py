"""Shuffled batches of a Dataset ten times the memory cap: the trainer, and plain DataLoader loops.

Each runs in a process of its own. The trainer is also killed midway, and resumed. Linux only.
"""

import multiprocessing
import os
import resource
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Training, Trial
from kenian_workers import Workload, register_workload
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from timing import print_table

MEMORY_LIMIT_BYTES, ROW_BYTES, BATCH_SIZE = 1280 << 20, 3 * 160 * 160, 32
ROW_COUNT = 10 * MEMORY_LIMIT_BYTES // ROW_BYTES
STEPS = 500


class Images(Dataset):
    """Reads each image from a sparse file, which takes no disk, and draws its class into it."""

    def __init__(self, path: str, rows: int) -> None:
        self.file, self.rows = os.open(path, os.O_RDONLY), rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        pixels = bytearray(os.pread(self.file, ROW_BYTES, row * ROW_BYTES))
        pixels[row % 10 * 160] = row % 256
        return torch.frombuffer(pixels, dtype=torch.uint8).view(3, 160, 160), row % 10


class Model(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Flatten(), nn.Linear(ROW_BYTES // 16, 64), nn.GELU(), nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images[:, :, :40, :40] / 255)


@register_workload("images", batch_size=BATCH_SIZE, evaluations=1)
def build_workload(path: str) -> Workload:
    train, held_out = Images(path, ROW_COUNT), Images(path, BATCH_SIZE)
    return Workload(
        build_model=Model,
        loss_fn=nn.CrossEntropyLoss(),
        train=train,
        validation=held_out,
        test=held_out,
    )


def run_data_loader(path: str, steps: int, loaders: int) -> float:
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    context = "fork" if loaders else None
    loader = DataLoader(
        Images(path, ROW_COUNT),
        BATCH_SIZE,
        True,
        num_workers=loaders,
        multiprocessing_context=context,
    )
    for _, (images, labels) in zip(range(steps), loader, strict=False):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(images), labels)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return loss.item()


def run_trainer(path: str, steps: int, scenario: str = "") -> float:
    checkpoint, fractions = Path(f"{path}.checkpoint"), [0.0]

    def save_and_kill(saved: Path) -> None:
        saved.rename(checkpoint)
        for loader in multiprocessing.active_children():
            loader.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    context = Context(
        report_progress=fractions.append,
        is_checkpoint_due=lambda: scenario == "killed" and steps == STEPS and fractions[-1] > 0.5,
        save_checkpoint=save_and_kill,
        temporary_directory=checkpoint.parent,
        resume_path=checkpoint if scenario == "resumed" and steps == STEPS else None,
    )
    choice, trials = (
        Choice(name="images", settings={"path": path, "steps": steps}),
        [Trial(seed=0, settings={})],
    )
    task = Training(
        workload=choice, optimizer="adamw", trials=trials, phase="evaluation", packed=False
    )
    return run_task(task, context).trials[0].test_loss


def measure_loop(loop, path: str, option: object) -> tuple[list[float], list[int], float]:
    """Wall and processor seconds, the peak MiB after a few steps and after all, and the loss."""
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    peaks = []
    for steps in (50, STEPS):
        start = time.perf_counter(), sum(os.times()[:4])
        loss = loop(path, steps, option)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    return [time.perf_counter() - start[0], sum(os.times()[:4]) - start[1]], peaks, loss


def measure_in_subprocess(*arguments: object) -> tuple[list[float], list[int], float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_loop, *arguments).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/images"
        with Path(path).open("wb") as file:
            file.truncate(ROW_COUNT * ROW_BYTES)
        with suppress(BrokenProcessPool):
            measure_in_subprocess(run_trainer, path, "killed")
        resumed = measure_in_subprocess(run_trainer, path, "resumed")[
            2
        ]  # the two halves also fill the page cache
        loops = {
            "trainer": (run_trainer, ""),
            "DataLoader": (run_data_loader, 0),
            "DataLoader, one worker": (run_data_loader, 1),
        }
        measurements = {
            name: measure_in_subprocess(loop, path, option)
            for name, (loop, option) in loops.items()
        }
    trainer_result = measurements["trainer"]
    print_table(
        ["loop", "wall time", "processor time", "peak MiB after 50 steps", f"after {STEPS}"],
        (
            [name, *(f"{x:.1f} s" for x in times), *peaks]
            for name, (times, peaks, _) in measurements.items()
        ),
    )
    print(f"Test loss: {trainer_result[2]!r}; killed midway and resumed: {resumed!r}")
