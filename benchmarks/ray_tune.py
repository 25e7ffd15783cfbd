"""AdamW against Kenian on friedman-mlp: a warm service, and as many trials under Ray Tune.

Both get two CPUs and a Ray that is already up. Needs the peer: pip install "ray[tune]".
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from kenian_services.scheduler.connection import LOOPBACK_ONLY, NO_TELEMETRY, create_private_home
from running import start_warm_service
from timing import print_table

ROUNDS = 3


def time_service(grid, tuning_seeds, seeds):
    search = {"lr": sorted({point["lr"] for point in grid})}
    spec = {
        "kind": "benchmark",
        "workload": {"name": "friedman-mlp"},
        "baseline": {"search": search},
        "candidates": [{"optimizer": "kenian", "params": {"correction_cap": None}}],
        "seeds": len(seeds),
        "tuning": {"shared": True, "seeds": len(tuning_seeds), "trials": len(grid), "widenings": 0},
        "cache": False,
    }
    times = []
    with start_warm_service() as server:
        for _ in range(ROUNDS):
            start = time.perf_counter()
            result = server.client.run(spec, progress=False)
            times.append(time.perf_counter() - start)
    return result.provenance.trials, statistics.median(times), result.comparisons[0].baseline_mean


def train_trial(config):
    import torch

    from kenian_schemas.catalog import Choice
    from packs import run_plain_trial

    torch.set_num_threads(1)
    workload = Choice(name="friedman-mlp", settings={"steps": config["steps"]})
    return {"loss": run_plain_trial(workload, *config["trial"])}


def time_tune(directory, arms, grid, tuning_seeds, seeds):
    import ray
    from ray import tune

    def run_trials(trials, steps=1000):
        results = tune.Tuner(
            train_trial,
            param_space={"trial": tune.grid_search(trials), "steps": steps},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=directory, verbose=0),
        ).fit()
        losses = {repr(tuple(result.config["trial"])): result.metrics["loss"] for result in results}
        return [losses[repr(trial)] for trial in trials]

    ray.init(
        address="local",
        num_cpus=2,
        resources={"TPU": 0},
        include_dashboard=False,
        _temp_dir=directory,
        logging_level="ERROR",
    )
    run_trials([(arm, grid[0], 0, False) for arm in arms], steps=20)
    start = time.perf_counter()
    tuning = [(arm, point, seed, False) for arm in arms for point in grid for seed in tuning_seeds]
    scored = list(zip(tuning, run_trials(tuning), strict=True))
    evaluation = []
    for arm in arms:
        best = min(grid, key=lambda p, arm=arm: sum(v for t, v in scored if t[:2] == (arm, p)))
        evaluation += [(arm, best, seed, True) for seed in seeds]
    losses = run_trials(evaluation)
    seconds = time.perf_counter() - start
    ray.shutdown()
    return len(tuning) + len(evaluation), seconds, statistics.mean(losses[: len(seeds)])


def main():
    from packs import ARMS, EVALUATION_SEEDS, GRID, TUNING_SEEDS

    service_row = time_service(GRID, TUNING_SEEDS, EVALUATION_SEEDS)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        benchmark_directory = str(Path(__file__).parent)
        os.environ.update(
            NO_TELEMETRY | LOOPBACK_ONLY | create_private_home(Path(directory)),
            PYTHONPATH=benchmark_directory,
        )
        tune_row = time_tune(directory, ARMS, GRID, TUNING_SEEDS, EVALUATION_SEEDS)
    print_table(
        ["", "trials", "time", "against the service", "AdamW's test loss"],
        (
            [
                name,
                trials,
                f"{seconds:.1f} s",
                f"{seconds / service_row[1]:.1f}×",
                f"{loss:.4f}",
            ]
            for name, (trials, seconds, loss) in (
                ("Kenian's service", service_row),
                ("Ray Tune", tune_row),
            )
        ),
    )


if __name__ == "__main__":
    main()
