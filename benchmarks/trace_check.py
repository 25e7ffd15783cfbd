"""The share of a default trace that goes to checking second derivatives.

python benchmarks/trace_check.py TEXT_FILE
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from kenian import estimate_trace
from kenian.curvature.operators.routes import find_route
from kenian.curvature.problem import Problem
from kenian.objective import take_rows
from timing import measure_median_seconds, print_table
from trace_efficiency import WORKLOADS, TrainedModel


def measure_row(trained_model: TrainedModel, samples: int) -> list[object]:
    arguments = (
        trained_model.model,
        trained_model.loss_fn,
        [take_rows(trained_model.batch, slice(samples))],
    )
    with Problem(*arguments) as problem:
        total, check = measure_median_seconds(
            {
                "": lambda: estimate_trace(*arguments),
                "check": lambda: find_route(problem, "hessian"),
            },
            rounds=1 if samples > 32 else 3,
        ).values()
    return [
        trained_model.name,
        samples,
        f"{total:.3f} s",
        f"{check:.3f} s",
        f"{check / (total - check):.1%}",
    ]


def measure_rows() -> Iterator[list[object]]:
    for name in (*WORKLOADS, "digits-mlp"):
        trained_model = TrainedModel.load_or_train(name, Path(sys.argv[1]))
        yield from (measure_row(trained_model, samples) for samples in (16, 128))


if __name__ == "__main__":
    print_table(["model", "samples", "trace", "check", "it adds"], measure_rows())
