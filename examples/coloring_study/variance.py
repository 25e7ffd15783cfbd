"""Dense against colored probes of a trained model's Hessian, at equal products and equal time.

Every run has a budget of 48 products, a pilot's included. A method's variance is the mean of the
variances that its runs report, which is far steadier than the spread of as many values. Variance
times seconds compares them at equal time, since a sweep's variance falls as 1/M.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from study import MODELS, RATE, choose_workload, print_table

from kenian import estimate_trace
from kenian.curvature import TraceEstimate
from kenian_schemas.catalog import Choice
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.training import train_model

SAMPLES, BUDGET, SEEDS = 64, 48, 16
GRAPHS = ("chain", "grid", "architecture", "pilot")
ESTIMATORS: dict[str, dict[str, object]] = {
    "dense": {"method": "hutchinson"},
    **{
        f"{graph}, distance {distance}": {
            "method": "coloring",
            "graph": graph,
            "distance": distance,
        }
        for graph in GRAPHS
        for distance in (1, 2)
    },
    "XTrace": {"method": "xtrace"},
}


def measure_variances(name: str) -> list[list[str]]:
    """For each estimator: its variance over that of dense probes, by products and by time."""
    loaded_workload = load_workload(choose_workload(name, steps=500), Context())
    model = train_model(
        loaded_workload, Choice(name="adamw", settings={"lr": RATE}), 0, lambda _: None
    )
    problem = (
        model,
        loaded_workload.definition.loss_fn,
        [loaded_workload.load_batch(loaded_workload.get_split("train"), slice(SAMPLES))],
    )

    def run_estimator(seed: int, options: dict[str, object]) -> TraceEstimate:
        start = time.process_time()  # which other work on the machine does not inflate
        trace = estimate_trace(*problem, budget=BUDGET, seed=seed, sampling_error=False, **options)
        return replace(trace, seconds=time.process_time() - start)

    runs = [
        [run_estimator(seed, options) for options in ESTIMATORS.values()] for seed in range(SEEDS)
    ]
    variances = np.array([[run.stderr**2 for run in row] for row in runs])
    products = np.mean([[run.products for run in row] for row in runs], 0)
    seconds = np.median([[run.seconds for run in row] for row in runs], 0)
    ratios = variances.mean(0) / variances[:, 0].mean()
    errors = (variances - ratios * variances[:, :1]).std(0, ddof=1) / variances[:, 0].mean()
    return [
        [
            f"{ratio * spent / products[0]:.2f} ± {error / SEEDS**0.5:.2f}",
            f"{ratio * elapsed / seconds[0]:.2f}",
        ]
        for ratio, error, spent, elapsed in zip(ratios, errors, products, seconds, strict=True)
    ]


def main() -> None:
    torch.set_num_threads(1)
    print_table(
        ["variance / dense", *(f"{m}, equal {b}" for m in MODELS for b in ("products", "time"))],
        [
            [label, *mlp, *vit]
            for label, mlp, vit in zip(ESTIMATORS, *map(measure_variances, MODELS), strict=True)
        ],
    )


if __name__ == "__main__":
    main()
