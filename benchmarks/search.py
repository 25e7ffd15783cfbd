"""How good the tuning is: against Optuna's TPE, against fixed decays, and for other optimizers.

Needs the peer: pip install optuna.
"""

import argparse
import itertools
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np

from kenian.stats import compare_paired
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Training, Trial
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from running import Server
from small_workloads import DATA_DIR, get_small_workloads
from timing import print_table

PLUGIN = Path(__file__).with_name("other_optimizers.py")
SEEDS = list(range(600_000, 600_008))
HELD_OUT = ("wine", "fashion", "gpt")  # the search was developed on digits and friedman
UNKNOWN = {"lr": (1e-5, 1.0), "weight_decay": (1e-4, 1.0)}
FIXED_BETAS = {"params": {"betas": [0.9, 0.999]}}  # TPE searches only the rate and decay
UNTUNED = {"params": {"lr": 1e-3}}


def build_spec(workload: dict, baseline: dict, candidate: dict = UNTUNED) -> dict:
    arms = {"baseline": baseline, "candidates": [candidate]}
    fields = {"workload": workload, "seeds": SEEDS, "tuning": {"shared": False}}
    return {"kind": "benchmark"} | fields | arms


def compute_validation_losses(
    result, submitted: dict, trial_settings: list[tuple[int, dict]]
) -> list[float]:
    """Train the baseline of a result at other settings, on the same seeds and splits."""
    arm, workload = result.arms[0], result.spec.workload
    files = {workload.settings["data"]: Path(submitted["data"])} if "data" in submitted else {}
    losses = []
    for start in range(0, len(trial_settings), 16):
        task = Training(
            workload=Choice(name=workload.name, settings=workload.settings),
            optimizer=arm.optimizer,
            trials=[
                Trial(seed=seed, split=seed, settings=arm.settings | settings)
                for seed, settings in trial_settings[start : start + 16]
            ],
            phase="tuning",
            packed=arm.packed,
        )
        outcomes = run_task(task, Context(artifacts=files)).trials
        losses += [item.validation_loss or math.inf for item in outcomes]
    return losses


def list_lowest_losses(result) -> list[float]:
    points = [point for point in result.arms[0].tuning if point.validation_loss is not None]
    return [min(p.validation_loss for p in points if p.seed == seed) for seed in SEEDS]


def compare_with_tpe(client, workloads: dict) -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ranges = {
        name: {"low": low, "high": high, "log": True} for name, (low, high) in UNKNOWN.items()
    }
    space = {name: optuna.distributions.FloatDistribution(**item) for name, item in ranges.items()}
    rows = []
    for label in HELD_OUT:
        result = client.run(
            build_spec(workloads[label], {"search": ranges} | FIXED_BETAS), progress=False
        )
        kenian_losses, trials = list_lowest_losses(result), len(result.arms[0].tuning) // len(SEEDS)
        studies = [optuna.create_study(sampler=optuna.samplers.TPESampler(seed=s)) for s in SEEDS]
        for _ in range(2 * trials):
            suggestions = [study.ask(space) for study in studies]
            trial_settings = [
                (seed, trial.params) for seed, trial in zip(SEEDS, suggestions, strict=True)
            ]
            losses = compute_validation_losses(result, workloads[label], trial_settings)
            for study, trial, loss in zip(studies, suggestions, losses, strict=True):
                study.tell(trial, loss)
        equal, twice = (
            [min(trial.value for trial in study.trials[:count]) for study in studies]
            for count in (trials, 2 * trials)
        )
        paired = compare_paired(twice, kenian_losses)
        low, high = (end / paired.baseline_mean for end in paired.interval)
        change = f"{paired.relative_difference:+.1%} ({low:+.1%} to {high:+.1%})"
        means = (f"{statistics.fmean(item):.4g}" for item in (kenian_losses, equal, twice))
        rows.append([label, trials, *means, change])
    header = ["workload", "trials", "validation loss", "TPE's", "TPE's with twice the trials"]
    print_table([*header, "against that"], rows)


def compare_with_fixed_decays(client, workloads: dict) -> None:
    decays, rows = (0, 0.03, 0.1, 0.3, 1), []
    for label in ("digits", "friedman"):
        specs = (build_spec(workloads[label], {}, {"params": {"weight_decay": d}}) for d in decays)
        compared = (client.run(spec, progress=False).comparisons[0] for spec in specs)
        rows.append([label, *(f"{c.relative_difference:+.1%}, {c.verdict}" for c in compared)])
    print_table(["AdamW's test loss with a fixed decay of", *map(str, decays)], rows)


def compare_with_grids(client, workloads: dict) -> None:
    """The default search against the one setting of a wide grid that is best over the seeds."""
    rows = []
    for label, (name, rates) in itertools.product(
        ("short digits", "friedman"), {"prodigy": (-3, 5), "lion": (-13, -5)}.items()
    ):
        result = client.run(build_spec(workloads[label], {"optimizer": name}), progress=False)
        grid = [
            {"lr": float(rate), "weight_decay": decay}
            for rate in 2.0 ** np.arange(rates[0], rates[1] + 1)
            for decay in (0.0, 0.1, 0.3, 1.0, 3.0)
        ]
        seeds = SEEDS[:4]
        trial_settings = [(seed, settings) for settings in grid for seed in seeds]
        means = np.reshape(
            compute_validation_losses(result, {}, trial_settings), (len(grid), -1)
        ).mean(1)
        kenian_losses = statistics.fmean(list_lowest_losses(result)[: len(seeds)])
        cells = [(result.arms[0].tuned, kenian_losses), (grid[means.argmin()], means.min())]
        formatted = (f"{s['lr']:.2g}, {s['weight_decay']:.2g}: {loss:.4g}" for s, loss in cells)
        rows.append([label, name, *formatted])
    print_table(["workload", "optimizer", "rate, decay: validation loss", "the grid's best"], rows)


def main() -> None:
    studies = {
        "tpe": compare_with_tpe,
        "decays": compare_with_fixed_decays,
        "others": compare_with_grids,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=studies, default=list(studies))
    options = parser.parse_args()
    load_catalog([PLUGIN])
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(
            Path(directory, "home"), "--no-dashboard", "--plugin", PLUGIN, data_dir=DATA_DIR
        ) as server,
    ):
        for name in options.parts:
            studies[name](server.wait_until_ready().client, get_small_workloads(Path(directory)))


if __name__ == "__main__":
    main()
