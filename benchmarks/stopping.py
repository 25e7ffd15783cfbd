"""The steps that early stopping saves in wide sweeps, and the stopped trials' final losses."""

import math
from itertools import product

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Training, Trial
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from timing import print_table

TINY_GPT = {"context": 16, "width": 32, "depth": 1, "heads": 2, "batch_size": 16, "steps": 200}
RATES = [1e-3 * 3**power for power in range(9)]
SWEEPS = [  # workload, its settings, optimizer, seeds, and whether they are packed
    ("digits-mlp", {}, "adamw", 3, True),
    ("friedman-mlp", {"steps": 400}, "adamw", 3, True),
    ("friedman-mlp", {"steps": 200}, "sgd", 2, True),
    ("digits-mlp", {"steps": 200}, "schedule-free-adamw", 2, True),
    ("text-gpt", TINY_GPT, "adamw", 1, False),
]


def run_sweep(name: str, settings: dict, optimizer: str, seeds: int, packed: bool) -> list[object]:
    workload, steps, total_cost, stopped, ratios = (
        Choice(name=name, settings=settings),
        0,
        0.0,
        0,
        [],
    )

    def run_trials(trials: list[Trial], phase: str) -> list:
        task = Training(
            workload=workload, optimizer=optimizer, trials=trials, phase=phase, packed=packed
        )
        return run_task(task, Context()).trials if trials else []

    for seed in range(seeds):
        points = [{"lr": lr, "weight_decay": decay} for lr, decay in product(RATES, (0.01, 0.3))]
        trials = [Trial(seed=seed, split=seed, settings=point) for point in points]
        outcomes = run_trials(trials, "tuning")
        best = min(outcome.validation_loss for outcome in outcomes if not outcome.diverged)
        stopped_trials = [
            trial for trial, outcome in zip(trials, outcomes, strict=True) if outcome.stopped
        ]
        full_runs = run_trials(stopped_trials, "evaluation")
        ratios += [(outcome.validation_loss or math.inf) / best for outcome in full_runs]
        stopped += len(stopped_trials)
        total_cost += sum(outcome.gradient_evaluations for outcome in outcomes)
        steps += sum(
            outcome.gradient_evaluations
            for outcome in full_runs + [x for x in outcomes if not x.stopped]
        )
    best_ratio = f"{min(ratios):.2f}×" if ratios else ""
    counts = f"{stopped} of {seeds * len(points)}"
    return [f"`{name}`", f"`{optimizer}`", counts, f"{1 - total_cost / steps:.0%}", best_ratio]


if __name__ == "__main__":
    headings = ["workload", "optimizer", "stopped", "steps saved", "best stopped loss / winner's"]
    print_table(headings, (run_sweep(*sweep) for sweep in SWEEPS))
