"""Bias and coverage of every trace method at its default settings.

    python benchmarks/trace_coverage.py [--seeds 500]

The reference is the dense Hessian of each trained model, from central differences of gradients
in float64. `structured` runs on the model. The other methods see a matrix only through products,
so they run on the dense one, which gives the same numbers much faster.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from kenian import estimate_trace
from kenian.curvature import TraceEstimate, UnsupportedModelError, estimate_matrix_trace
from kenian.objective import isolate_model
from kenian_workers.models import GPT
from timing import print_table

METHODS = ("hutchinson", "coloring", "hutch++", "xtrace")


def loss_fn(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Recurrent(nn.Module):
    """`structured` has no rule for the GRU, and probes its weights in parameter space."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0])


def iterate_problems() -> Iterator[tuple[str, nn.Module, Tensor, Tensor]]:
    def build_cnn(inner_layer: nn.Module) -> tuple[nn.Module, Tensor, Tensor]:
        layers = nn.Conv2d(1, 6, 3), inner_layer, nn.GELU(), nn.Conv2d(6, 6, 3), nn.GELU()
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 4))
        return model, torch.randn(24, 1, 6, 6).double(), torch.randint(4, (24,))

    torch.manual_seed(0)
    yield "CNN", *build_cnn(nn.Identity())
    yield "CNN, dropout", *build_cnn(nn.Dropout(0.3))
    yield "CNN, BatchNorm", *build_cnn(nn.BatchNorm2d(6))
    tokens = torch.randint(12, (8, 7))
    yield "tied GPT", GPT(12, context=6, width=8, depth=1, heads=2), tokens[:, :-1], tokens[:, 1:]
    yield "GRU", Recurrent(), tokens[:, :-1], tokens[:, 1:]


def train_model(model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        loss_fn(model(inputs), labels).backward()
        optimizer.step()


def compute_dense_hessian(
    model: nn.Module, inputs: Tensor, labels: Tensor, step: float = 1e-5
) -> Tensor:
    weights = parameters_to_vector(model.parameters()).detach()

    def compute_gradient(at: Tensor) -> Tensor:
        vector_to_parameters(at, model.parameters())
        with isolate_model(model, torch.Generator().manual_seed(0)):  # the default dropout mask
            loss = loss_fn(model(inputs), labels)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    shifts = step * torch.eye(len(weights), dtype=weights.dtype)
    columns = [
        compute_gradient(weights + shift) - compute_gradient(weights - shift) for shift in shifts
    ]
    vector_to_parameters(weights, model.parameters())
    return torch.stack(columns) / (2 * step)


def score_method(estimate: Callable[..., TraceEstimate], reference_value: float, seeds: int) -> str:
    """Return the coverage, and in brackets the mean error in standard errors of that mean."""
    try:
        runs = [estimate(seed=seed) for seed in range(seeds)]
    except UnsupportedModelError:
        return "refuses"
    errors = np.array([run.value for run in runs]) - reference_value
    if runs[0].exact:
        return f"exact ({abs(errors).max() / abs(reference_value):.0e})"
    covered = np.mean([run.interval[0] <= reference_value <= run.interval[1] for run in runs])
    return f"{covered:.1%} ({errors.mean() / errors.std(ddof=1) * seeds**0.5:+.1f})"


def measure_rows(seeds: int) -> Iterator[list[str]]:
    for name, model, inputs, labels in iterate_problems():
        train_model(model.double(), inputs, labels)
        hessian = compute_dense_hessian(model, inputs, labels)
        on_model = partial(estimate_trace, model, loss_fn, [(inputs, labels)], sampling_error=False)
        estimators = [partial(estimate_matrix_trace, hessian, method=method) for method in METHODS]
        estimators.append(partial(on_model, method="structured"))
        reference_value = hessian.trace().item()
        yield [
            name,
            *(score_method(estimator, reference_value, seeds) for estimator in estimators),
            on_model().method,
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=500)
    torch.set_num_threads(1)
    print_table(
        ["model", *METHODS, "structured", "`auto` takes"], measure_rows(parser.parse_args().seeds)
    )
