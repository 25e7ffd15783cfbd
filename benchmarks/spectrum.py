"""The spectral density against three peers, and the cost of a product.

    pip install --no-deps curvlinops-for-pytorch hessian-eigenthings pyhessian einops einconv \
        backpack-for-pytorch unfoldNd linear_operator jaxtyping wadler_lindig
    python benchmarks/spectrum.py TEXT_FILE [WORKLOAD ...]

All take the same number of quadrature steps from one probe. `sharpness.py` times eigenvalues.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import curvlinops
import hessian_eigenthings as eigenthings
import numpy as np
import pyhessian
import torch
from curvlinops.papyan2020traces.spectrum import fast_lanczos
from scipy.sparse.linalg import eigsh
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian import curvature_operator, spectral_density
from kenian.objective import take_rows
from timing import print_table
from trace_efficiency import WORKLOADS, TrainedModel
from trace_peer import MeanLoss

STEPS = 32
SAMPLES = {"fashion-vit": 16, "text-gpt": 8, "fashion-cnn": 128}
use_math_attention = partial(sdpa_kernel, SDPBackend.MATH)


class Comparison:
    def __init__(self, trained_model: TrainedModel) -> None:
        self.model, self.loss_fn = trained_model.model, trained_model.loss_fn
        self.batch = trained_model.batch
        self.arguments = self.model, self.loss_fn, [self.batch]
        self.matrix = curvature_operator(*self.arguments)
        self.start = np.random.default_rng(0).standard_normal(self.matrix.shape[0], np.float32)
        self.top_eigenvalue = eigsh(self.matrix.to_scipy(), 1, which="LA", tol=1e-5)[0]

    def open_curvlinops(self) -> Any:
        loss, parameters = MeanLoss(self.loss_fn), list(self.model.parameters())
        return curvlinops.HessianLinearOperator(
            self.model, loss, parameters, [self.batch], check_deterministic=False
        )

    def open_eigenthings(self, method: str) -> Any:
        loss = eigenthings.supervised_loss(self.loss_fn)
        return eigenthings.HessianOperator(deepcopy(self.model), [self.batch], loss, method=method)

    def open_pyhessian(self) -> Any:
        return pyhessian.hessian(deepcopy(self.model), self.loss_fn, self.batch, cuda=False)

    def measure_densities(self) -> dict[str, tuple[float, float]]:
        """Return each tool's seconds, and the relative error of its largest node."""

        def run_quadrature(method: str) -> Any:
            matrix = self.open_eigenthings(method)
            result = eigenthings.spectral_density(matrix, num_runs=1, lanczos_steps=STEPS)
            return result.raw_eigenvalues

        def decompose_matrix(matrix: torch.Tensor, eigenvectors: bool) -> Any:
            """Replace `torch.eig`, which PyHessian calls and PyTorch has removed."""
            values, vectors = torch.linalg.eigh(matrix)
            return values[:, None], vectors

        runs = {
            "Kenian": lambda: spectral_density(*self.arguments, steps=STEPS, probes=1).nodes,
            "curvlinops": lambda: fast_lanczos(self.open_curvlinops(), STEPS)[0],
            "eigenthings": lambda: run_quadrature("autograd"),
            "eigenthings, differences": lambda: run_quadrature(_DIFFERENCES),
            "PyHessian": lambda: self.open_pyhessian().density(iter=STEPS, n_v=1)[0],
        }
        with mock.patch.object(torch, "eig", decompose_matrix, create=True):
            timings = {name: _time_products(name, run) for name, run in runs.items()}
        return {
            name: (seconds, abs(np.asarray(nodes).max() / self.top_eigenvalue[-1] - 1))
            for name, (seconds, nodes) in timings.items()
        }

    def measure_products(self) -> list[str]:
        parameters, vector = list(self.model.parameters()), torch.from_numpy(self.start)
        blocks = vector.split([parameter.numel() for parameter in parameters])
        blocks = [block.view_as(p) for block, p in zip(blocks, parameters, strict=True)]

        def compute_gradient(**options: bool) -> Any:
            loss = self.loss_fn(self.model(self.batch[0]), self.batch[1])
            return torch.autograd.grad(loss, parameters, **options)

        with use_math_attention():
            graph = compute_gradient(create_graph=True)
        multiply_retained = partial(
            torch.autograd.grad, graph, parameters, blocks, retain_graph=True
        )
        runs = lambda: self.matrix @ vector, multiply_retained, compute_gradient
        product_seconds, retained_seconds, gradient_seconds = np.median(
            [[_time_call(run)[0] for run in runs] for _ in range(5)], 0
        )
        return [
            f"{1e3 * product_seconds:.0f} ms",
            f"{product_seconds / gradient_seconds:.1f}",
            f"{retained_seconds / product_seconds:.2f}×",
        ]


_DIFFERENCES = "finite_difference"


def _time_call(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = run()
    return time.process_time() - start, result


def _time_products(name: str, run: Callable[[], Any]) -> tuple[float, Any]:
    """Finite differences need one derivative only, and so may use fused attention."""
    with nullcontext() if "differences" in name else use_math_attention():
        return _time_call(run)


@cache
def get_comparison(name: str) -> Comparison:
    trained_model = TrainedModel.load_or_train(name, Path(sys.argv[1]))
    return Comparison(
        replace(trained_model, batch=take_rows(trained_model.batch, slice(SAMPLES[name])))
    )


def compare_densities(
    names: Iterable[str], run: Callable[[Comparison], Any]
) -> Iterator[list[object]]:
    for name in names:
        runs = run(get_comparison(name))
        for tool, (seconds, error) in runs.items():
            yield [
                name,
                tool,
                f"{seconds:.2f} s",
                f"{seconds / runs['Kenian'][0]:.2f}",
                f"{error:.0e}",
            ]


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # times are processor time
    names = sys.argv[2:] or WORKLOADS
    for name in names:  # the first call of each pays for imports
        with use_math_attention():
            get_comparison(name).open_curvlinops() @ torch.from_numpy(get_comparison(name).start)
    rows = ([name, *get_comparison(name).measure_products()] for name in names)
    print_table(["model", "a product", "in gradients", "against autograd's kept graph"], rows)
    header = ["model", "density by", "time", "over Kenian's", "error"]
    print_table(header, compare_densities(names, Comparison.measure_densities))


if __name__ == "__main__":
    main()
