"""The structured trace estimator against curvlinops, as 1 / (mean squared error × time).

    pip install --no-deps curvlinops-for-pytorch==3.0.1 einops einconv linear_operator
    python benchmarks/trace_efficiency.py [--text FILE] [--cpu-time] [SECTION ...]

Every estimator is unbiased, so its mean squared error is its variance. The peer's variance comes
from `trace_peer`, and its time is that of its products alone. Kenian's time is the whole call.
Its variance is the one it reports, which the section `seeds` compares with the spread over seeds.
Trained weights and the peer's variances are cached: the first run takes about half an hour on one
core, and later ones less than half of that.
"""

import argparse
import hashlib
import math
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from kenian import estimate_trace
from kenian.curvature.result import TraceEstimate
from kenian.objective import Batch, LossFn
from kenian_schemas.catalog import Choice
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.training import train_model
from timing import measure_median_seconds, print_table
from trace_peer import Peer, compute_relative_errors

SAMPLES = 256
PRODUCTS = (32, 128)
WORKLOADS = ("fashion-vit", "text-gpt", "fashion-cnn")
SEEDS = 40
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "kenian/trace-efficiency"


@dataclass(frozen=True)
class TrainedModel:
    """A workload trained by its own recipe, and the first samples of its training data."""

    name: str
    model: nn.Module
    loss_fn: LossFn
    batch: Batch

    @classmethod
    def load_or_train(cls, name: str, text: Path | None = None) -> "TrainedModel":
        uploads = {"text": text} if text and name == "text-gpt" else {}
        choice = Choice(name=name, settings={"data": "text"} if uploads else {})
        loaded_workload = load_workload(choice, Context(artifacts=uploads))
        batch = loaded_workload.load_batch(loaded_workload.get_split("train"), slice(SAMPLES))
        model = loaded_workload.build_model(0).eval()
        digest = hashlib.sha256(
            f"{model}{loaded_workload.recipe}".encode() + batch[0].numpy().tobytes()
        )
        path = CACHE / f"{name}-{digest.hexdigest()[:16]}.pt"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            adamw = Choice(name="adamw", settings={"lr": 3e-3})
            torch.save(train_model(loaded_workload, adamw, 0, lambda _: None).state_dict(), path)
        model.load_state_dict(torch.load(path))
        return cls(name, model, loaded_workload.definition.loss_fn, batch)

    def estimate_trace(
        self, budget: int = 32, seed: int = 0, operator: str = "hessian"
    ) -> TraceEstimate:
        options = {"operator": operator, "method": "structured", "budget": budget, "seed": seed}
        return estimate_trace(self.model, self.loss_fn, [self.batch], **options)

    def create_peer(self) -> Peer:
        return Peer(self.model, self.loss_fn, self.batch)


def measure_efficiencies(trained_model: TrainedModel) -> Iterator[list[object]]:
    peer = trained_model.create_peer()
    accuracy = peer.compute_variances(PRODUCTS, CACHE)
    small_batch = tuple(block[:2] for block in trained_model.batch)
    replace(trained_model, batch=small_batch).estimate_trace(
        budget=5
    )  # the peer has been warmed up too
    budget_factor = 1.0
    for products in PRODUCTS:
        for _ in range(3):  # adjust the budget until Kenian's time is at most the peer's
            prior_seconds, start = peer.time_product(), time.perf_counter()
            estimate = trained_model.estimate_trace(round(products * budget_factor))
            seconds = time.perf_counter() - start
            product_equivalents = seconds / statistics.mean([prior_seconds, peer.time_product()])
            budget_factor *= products / product_equivalents
            if product_equivalents < 1.15 * products:
                break
        variances_reported = (
            estimate.stderr**2,
            sum(error**2 for error in estimate.per_parameter_stderr.values()),
        )
        peer_variances = accuracy[str(products)]
        cells = []
        for variance, variances in zip(variances_reported, peer_variances, strict=True):
            best = min(variances, key=variances.__getitem__)
            cells.append(
                f"{variances[best] * products / (variance * product_equivalents):.0f}× ({best})"
            )
        yield [
            trained_model.name,
            products,
            f"{seconds:.1f} s = {product_equivalents:.0f}",
            f"{estimate.value:.1f} ± {estimate.stderr:.2g}",
            f"{accuracy['trace']:.1f} ± {math.sqrt(min(peer_variances[0].values())):.2g}",
            *cells,
        ]


def time_exact_traces() -> Iterator[list[object]]:
    cases = [("fashion-mlp", "hessian"), ("digits-mlp", "hessian"), ("fashion-mlp", "ggn")]
    for name, operator in [*cases, ("fashion-cnn", "ggn"), ("fashion-vit", "ggn")]:
        trained_model = TrainedModel.load_or_train(name)
        peer, call = (
            trained_model.create_peer(),
            partial(trained_model.estimate_trace, 3, 0, operator),
        )
        assert call().exact
        vectors = torch.ones(sum(peer.sizes), 3)
        multiply_three = partial(peer.multiply, vectors, (peer.shape[0] * peer.shape[1] // 4, 3))
        seconds = measure_median_seconds(
            {"exact": call, "three": multiply_three}, 3 if "vit" in name else 15
        )
        ratios = seconds["exact"] * 3 / seconds["three"], seconds["exact"] / peer.time_product()
        yield [name, operator, f"{1000 * seconds['exact']:.1f} ms", *(f"{r:.1f}" for r in ratios)]


def measure_seed_spread() -> Iterator[list[object]]:
    trained_model = TrainedModel.load_or_train("fashion-cnn")
    runs = [trained_model.estimate_trace(seed=seed) for seed in range(SEEDS)]
    reported = math.sqrt(statistics.mean(run.stderr**2 for run in runs))
    spread = statistics.stdev(run.value for run in runs)
    yield [
        trained_model.name,
        SEEDS,
        f"{reported:.3f}",
        f"{spread:.3f} ± {spread / (2 * SEEDS) ** 0.5:.3f}",
    ]


def main() -> None:
    all_sections = [*WORKLOADS, "exact", "seeds"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(all_sections)}; all by default"
    )
    parser.add_argument("--text", type=Path, help="the text on which text-gpt trains")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        time.perf_counter = time.process_time
    sections = arguments.sections or all_sections
    if unknown := set(sections) - set(all_sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    if names := [name for name in WORKLOADS if name in sections]:
        trained_models = (TrainedModel.load_or_train(name, arguments.text) for name in names)
        print_table(
            [
                "workload",
                "products",
                "Kenian's time, in products",
                "Kenian",
                "peer",
                "total",
                "by parameter",
            ],
            (
                row
                for trained_model in trained_models
                for row in measure_efficiencies(trained_model)
            ),
        )
        errors = ", ".join(f"{error:.0%}" for error in compute_relative_errors(PRODUCTS))
        print(
            f"\nStandard errors of the ratios, in total and by parameter at each size: {errors}\n"
        )
    if "exact" in sections:
        header = [
            "workload",
            "operator",
            "exact in",
            "products, three at a time",
            "products, in bulk",
        ]
        print_table(header, time_exact_traces())
        print()
    if "seeds" in sections:
        print_table(
            ["workload", "seeds", "reported error", "spread over seeds"], measure_seed_spread()
        )


if __name__ == "__main__":
    main()
