"""`estimate_diagonal` against curvlinops' XDiag, as 1 / (mean squared error × time).

    pip install --no-deps curvlinops-for-pytorch==3.0.1 einops einconv linear_operator
    python benchmarks/diagonal_efficiency.py [--samples 64] [--runs 3] [WORKLOAD ...]

Both are unbiased, so the mean squared error is the variance between runs, summed over the entries.
The two take turns at 32 products of the Hessian, and times are the whole call's.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import curvlinops
import torch
from torch import Tensor

from kenian import estimate_diagonal
from kenian.objective import take_rows
from timing import print_table
from trace_efficiency import WORKLOADS, TrainedModel
from trace_peer import Peer

PRODUCTS = 32


class Hessian:
    """The peer's operator, at the sizes of batch and block with which it is fastest."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.shape, self.device, self.dtype = (sum(peer.sizes),) * 2, "cpu", torch.float32

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.peer.multiply(vectors, self.peer.shape)

    def adjoint(self) -> "Hessian":
        return self


def compare_estimators(trained_model: TrainedModel, runs: int) -> list[object]:
    hessian, errors = Hessian(trained_model.create_peer()), []

    def run_kenian(seed: int) -> Tensor:
        diagonal = estimate_diagonal(
            trained_model.model,
            trained_model.loss_fn,
            [trained_model.batch],
            budget=PRODUCTS,
            seed=seed,
        )
        errors.append(torch.cat([block.flatten() for block in diagonal.stderr.values()]))
        return torch.cat([block.flatten() for block in diagonal.values.values()])

    def run_peer(seed: int) -> Tensor:
        torch.manual_seed(seed)
        return curvlinops.xdiag(hessian, PRODUCTS)

    def time_estimate(estimate: Callable[[int], Tensor], seed: int) -> tuple[Tensor, float]:
        start = time.process_time()
        return estimate(seed), time.process_time() - start

    results = zip(
        *([time_estimate(run_kenian, seed), time_estimate(run_peer, seed)] for seed in range(runs)),
        strict=True,
    )
    values, cells, costs = [], [], []
    for result in results:
        values.append(torch.stack([value for value, _ in result]))
        variance, seconds = float(values[-1].var(0).sum()), statistics.median(s for _, s in result)
        cells.append(f"{variance**0.5 / float(values[0].mean(0).norm()):.1%} in {seconds:.1f} s")
        costs.append(variance * seconds)
    is_consistent = (values[0][0] - values[0][1]).abs() <= 1.96 * errors[0].hypot(errors[1])
    coverage = float(is_consistent[errors[0] > 0].float().mean())
    return [trained_model.name, *cells, f"{costs[1] / costs[0]:.0f}×", f"{coverage:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    trained_models = (TrainedModel.load_or_train(name) for name in arguments.workloads)
    print_table(
        [
            "workload",
            "Kenian's error",
            "XDiag's error",
            "efficiency",
            "two runs within their errors",
        ],
        (
            compare_estimators(
                replace(s, batch=take_rows(s.batch, slice(arguments.samples))), arguments.runs
            )
            for s in trained_models
        ),
    )


if __name__ == "__main__":
    main()
