"""Train with the trace penalty from dense, distance-1 and distance-2 probes, on paired seeds.

Each arm evaluates zᵀHz six times a step: six dense probes, three sweeps of two colors or two of
three. The target is the worst final validation loss of any penalised run, so all of them reach it.
Equal time is that of the quickest arm on the same seed, in processor time.
"""

import time
from dataclasses import replace

import numpy as np
from study import MODELS, RATE, choose_workload, print_table

from kenian import compare_paired
from kenian_schemas.catalog import Settings
from kenian_schemas.tasks import Training, Trial, TrialOutcome
from kenian_workers.context import Context
from kenian_workers.runner import run_task

STEPS, SEEDS, PRODUCTS_PER_STEP, WEIGHT = 100, 6, 6, 1e-3


def get_penalty_settings(distance: int) -> Settings:
    return {
        "trace_penalty": WEIGHT,
        "trace_penalty_method": "coloring" if distance else "hutchinson",
        "trace_penalty_distance": distance,
        "trace_penalty_probes": PRODUCTS_PER_STEP // (distance + 1),
    }


ARMS = {
    "dense": get_penalty_settings(0),
    "distance 1": get_penalty_settings(1),
    "distance 2": get_penalty_settings(2),
    "no penalty": {},
}


def train_trial(model: str, settings: Settings, seed: int) -> TrialOutcome:
    task = Training(
        workload=choose_workload(model, steps=STEPS, evaluations=10),
        optimizer="adamw",
        trials=[Trial(seed=seed, settings={"lr": RATE, **settings})],
        phase="evaluation",
        packed=False,
    )
    wall, processor = time.perf_counter(), time.process_time()
    run = run_task(task, Context()).trials[0]
    busy = (time.process_time() - processor) / (time.perf_counter() - wall)
    curve = replace(run.curve, seconds=[busy * seconds for seconds in run.curve.seconds])
    return replace(run, curve=curve, train_seconds=busy * run.train_seconds)


def count_steps_to_target(target: float, run: TrialOutcome) -> float:
    """Return the interpolated step at which the best validation loss reaches `target`."""
    best = np.minimum.accumulate(run.curve.validation_loss)
    first = int(np.argmax(best <= target))
    around = slice(max(first - 1, 0), first + 1)
    return float(np.interp(-target, -best[around], run.curve.steps[around]))


def measure_rows(model: str) -> list[list[str]]:
    by_seed = [[train_trial(model, arm, seed) for arm in ARMS.values()] for seed in range(SEEDS)]
    runs = dict(zip(ARMS, zip(*by_seed, strict=True), strict=True))
    target = max(run.validation_loss for row in by_seed for run in row[:-1])
    limits = [min(run.train_seconds for run in row[:-1]) for row in by_seed]
    table = []
    for name, arm in runs.items():
        accuracies = [run.test_accuracy for run in arm]
        dense = [run.test_accuracy for run in runs["dense"]]
        at_equal_time = [
            np.interp(limit, run.curve.seconds, run.curve.validation_loss)
            for limit, run in zip(limits, arm, strict=True)
        ]
        products = PRODUCTS_PER_STEP * np.mean([count_steps_to_target(target, run) for run in arm])
        table.append(
            [
                f"{model}, {name}",
                f"{products:.0f}" if ARMS[name] else "",
                f"{np.median([run.train_seconds for run in arm]):.2f}",
                f"{np.mean(at_equal_time):.4f}" if ARMS[name] else "",
                f"{np.mean(accuracies):.2%}",
                f"{compare_paired(dense, accuracies).p_value:.2f}" if name != "dense" else "",
            ]
        )
    return table


def main() -> None:
    print_table(
        [
            "probes",
            "products to the target",
            "seconds",
            "validation loss at equal time",
            "test accuracy",
            "p against dense",
        ],
        [row for model in MODELS for row in measure_rows(model)],
    )


if __name__ == "__main__":
    main()
