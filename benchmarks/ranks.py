"""Two ranks against one, with a thread each: Kenian's probe, and its training, on a 2M ViT."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Trial
from kenian_workers import Split, Workload, register_workload
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.models import ViT
from kenian_workers.process.group import join_group, open_group
from kenian_workers.training.trainer import LearnerFactory
from timing import print_table

PROBE_INTERVAL = 10
ROUNDS = 3


@register_workload("vit", steps=1000, batch_size=128)
def build_vit() -> Workload:
    """Return random images of 64 patches; the values do not change the time."""
    data = Split(torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,)))
    return Workload(
        build_model=lambda: ViT((3, 32, 32), 10, width=208, depth=4, heads=4),
        loss_fn=torch.nn.functional.cross_entropy,
        train=data,
        validation=data,
        test=data,
    )


def measure_seconds(address: str, rank: int) -> dict[int, tuple[float, float]]:
    """Return, by rank count, the seconds of a probe and the mean seconds of a step.

    The two configurations alternate at each step. Rank 1 is idle while rank 0 runs alone.
    """
    torch.set_num_threads(1)
    loaded_workload = load_workload(Choice(name="vit", settings={}), Context())
    trials = [Trial(seed=0, settings={"probe_interval": PROBE_INTERVAL, "gate": "none"})]
    with join_group(address, rank, 2, "cpu") as group:
        learners = {}
        for rank_count, rank_group in [(2, group), (1, None)][: 2 - rank]:
            factory = LearnerFactory(
                replace(loaded_workload, group=rank_group), "kenian", packed=False
            )
            learners[rank_count] = factory.create_learner(factory.create_setups(trials))
        times: dict[int, list[float]] = {1: [], 2: []}
        for step in range(1 + ROUNDS * PROBE_INTERVAL):
            for ranks in times:
                distributed.barrier()
                start = time.perf_counter()
                if ranks in learners:
                    learners[ranks].run_step(step)
                times[ranks].append(time.perf_counter() - start)
    results = {}
    for ranks, (_, *seconds) in times.items():
        probe_seconds = statistics.mean(seconds[PROBE_INTERVAL - 1 :: PROBE_INTERVAL])
        baseline = statistics.median(seconds)
        results[ranks] = probe_seconds - baseline, statistics.mean(seconds)
    return results


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(2, spawn) as pool:
        results, _ = pool.map(measure_seconds, [open_group(Path(directory))] * 2, range(2))
    print_table(
        ["", "one rank", "two ranks", "speed-up"],
        (
            [
                name,
                f"{single_seconds:.2f} s",
                f"{pair_seconds:.2f} s",
                f"{single_seconds / pair_seconds:.2f}×",
            ]
            for name, single_seconds, pair_seconds in zip(
                ("probe", "training step"), results[1], results[2], strict=True
            )
        ),
    )
