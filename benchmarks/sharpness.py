"""Top eigenvalues against three peers: tracked along a run, and the top five in a first call.

    pip install --no-deps curvlinops-for-pytorch hessian-eigenthings pyhessian einops einconv \
        backpack-for-pytorch unfoldNd linear_operator jaxtyping wadler_lindig
    python benchmarks/sharpness.py TEXT_FILE [--device cuda] [--size small] [--models ViT ...]

Each model trains with AdamW, and is measured on the same samples at each checkpoint. Each Lanczos
gets the cheapest setting that keeps its worst error within the target, which a user could not know
beforehand. The rows marked `warm` reuse the previous eigenvector; for hessian-eigenthings that
takes a loop of the user's own around its low-level Lanczos. All run in IEEE float32.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import hessian_eigenthings as eigenthings
import numpy as np
import pyhessian
import torch
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian import CurvatureMonitor, curvature_operator, top_eigenvalues
from kenian.taylor.precision import use_exact_float32
from sharpness_models import SIZES, CrossEntropy, load_inputs, train_checkpoints
from timing import print_table

TRACKING_ACCURACY, TOP_FIVE_ACCURACY = 1e-2, 1e-4
TOLERANCES = (0.2, 0.1, 0.05, 0.02, 1e-2, 3e-3, 1e-3, 1e-4)
MAX_STEPS = 50
LOSS = CrossEntropy()
METHODS = {"autograd": "eigenthings", "finite_difference": "eigenthings, differences"}

type Solver = Callable[[], Iterable[Any]]
"""Yields the eigenvalues at each checkpoint in turn."""


class Comparison:
    """One model's checkpoints, and each tool as a generator over them."""

    def __init__(self, model: nn.Module, batch: Any, checkpoints: list[Any], k: int) -> None:
        self.model, self.batch, self.checkpoints, self.k = model, batch, checkpoints, k
        self.device = batch[0].device
        size = sum(parameter.numel() for parameter in model.parameters())
        self.start = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(self.device)
        step_count = MAX_STEPS if k > 1 else MAX_STEPS // 3
        self.tridiagonals = [
            self.run_lanczos(matrix, self.start, step_count)[0] for matrix in self.open_kenian()
        ]
        self.reference = list(self.read_cold_values(step_count))

    def load_checkpoints(self) -> Iterator[nn.Module]:
        for state in self.checkpoints:
            self.model.load_state_dict(state)
            yield self.model

    def open_kenian(self) -> Iterator[Any]:
        """Yield Kenian's operator, for the reference and a quick search of the peers' settings.

        Its vectors are float64: a float32 inner product over ResNet-18 is off by about 1e-4.
        """
        for model in self.load_checkpoints():
            with curvature_operator(model, LOSS, self.batch) as matrix:
                wrapper = eigenthings.LambdaOperator(
                    lambda vector, matrix=matrix: (matrix @ vector).double(),
                    matrix.shape[0],
                    device=self.device,
                    dtype=torch.float64,
                )
                wrapper.to_scipy = matrix.to_scipy
                yield wrapper

    def open_eigenthings(self, method: str) -> Iterator[Any]:
        loss = eigenthings.supervised_loss(LOSS)
        for model in self.load_checkpoints():
            yield eigenthings.HessianOperator(model, [self.batch], loss, method=method)

    def open_curvlinops(self) -> Iterator[Any]:
        for model in self.load_checkpoints():
            parameters = list(model.parameters())
            yield HessianLinearOperator(
                model, LOSS, parameters, [self.batch], check_deterministic=False
            )

    def run_lanczos(self, matrix: Any, start: Tensor, step_count: int) -> tuple[Tensor, Any]:
        result = eigenthings.lanczos_tridiagonal(matrix, start.to(matrix.dtype), step_count)
        off_diagonal = result.betas[: len(result.alphas) - 1]
        return (result.alphas.diag() + off_diagonal.diag(-1)).double().cpu(), result.basis

    def read_cold_values(self, step_count: int) -> Iterator[Tensor]:
        for matrix in self.tridiagonals:
            yield torch.linalg.eigvalsh(matrix[:step_count, :step_count])[-self.k :]

    def solve_cold(self, matrices: Callable[[], Any], step_count: int) -> Iterator[Any]:
        for matrix in matrices():
            result = eigenthings.lanczos(matrix, k=self.k, max_iter=step_count, which="LA", seed=0)
            yield result.eigenvalues.cpu()

    def solve_warm(self, matrices: Callable[[], Any], step_count: int) -> Iterator[Any]:
        vector = self.start
        for index, matrix in enumerate(matrices()):
            tridiagonal, basis = self.run_lanczos(matrix, vector, step_count if index else 16)
            values, vectors = torch.linalg.eigh(tridiagonal)
            vector = sum(w * row for w, row in zip(vectors[:, -1].tolist(), basis, strict=False))
            yield values[-1:]

    def solve_arpack(self, matrices: Callable[[], Any], tolerance: float) -> Iterator[Any]:
        vector, basis_size = self.start.cpu().numpy(), 20 if self.k > 1 else 5
        for matrix in matrices():
            values, vectors = eigsh(
                matrix.to_scipy(), self.k, which="LA", tol=tolerance, ncv=basis_size, v0=vector
            )
            vector = vectors[:, -1]
            yield values

    def solve_pyhessian(self) -> Iterator[Any]:
        for model in self.load_checkpoints():
            hessian = pyhessian.hessian(deepcopy(model), LOSS, self.batch, cuda=self.start.is_cuda)
            yield hessian.eigenvalues(maxIter=20, top_n=self.k)[0]

    def solve_kenian(self, **options: float) -> Iterator[Any]:
        monitor = CurvatureMonitor(self.model, LOSS, self.batch, **options)
        self.product_count = 0.0
        for model in self.load_checkpoints():
            if self.k == 1:
                result = monitor.measure()
                values = [result.sharpness]
            else:
                result = top_eigenvalues(model, LOSS, self.batch, self.k, **options)
                values = result.values
            self.product_count += result.products
            yield values

    def compute_errors(self, results: Iterable[Any]) -> Iterator[float]:
        for values, expected in zip(results, self.reference, strict=True):
            yield float(np.abs(np.sort(np.asarray(values)) / expected.numpy() - 1).max())

    def iterate_solvers(self, accuracy: float) -> Iterator[tuple[str, Solver]]:
        def select_cheapest(solve: Callable[[Any], Iterable[Any]], settings: Any) -> Any:
            for setting in settings:
                if all(error <= accuracy for error in self.compute_errors(solve(setting))):
                    break
            return setting

        rtol = select_cheapest(lambda rtol: self.solve_kenian(rtol=rtol), TOLERANCES)
        yield f"Kenian, rtol={rtol}", partial(self.solve_kenian, rtol=rtol)
        yield "Kenian's defaults", self.solve_kenian
        steps = select_cheapest(self.read_cold_values, range(self.k, MAX_STEPS))
        variants = [(f"{steps} steps", self.solve_cold, steps)]
        if self.k == 1:
            steps = select_cheapest(partial(self.solve_warm, self.open_kenian), range(2, 17))
            variants.append((f"warm, {steps} steps", self.solve_warm, steps))
        for label, solve, steps in variants:
            for method, name in METHODS.items():
                matrices = partial(self.open_eigenthings, method)
                yield f"{name}, {label}", partial(solve, matrices, steps)
        yield "PyHessian", self.solve_pyhessian
        tolerance = select_cheapest(partial(self.solve_arpack, self.open_kenian), TOLERANCES)
        label = f"curvlinops + SciPy, {'warm, ' * (self.k == 1)}tol={tolerance}"
        yield label, partial(self.solve_arpack, self.open_curvlinops, tolerance)

    def measure(self, accuracy: float) -> Iterator[list[object]]:
        """Yield a row for each tool. On a CPU the time is the process's, on one thread."""
        clock = time.perf_counter if self.start.is_cuda else time.process_time
        baseline = None
        for name, solve in self.iterate_solvers(accuracy):
            # Finite differences need one derivative only, and so may use fused attention.
            with nullcontext() if "differences" in name else sdpa_kernel(SDPBackend.MATH):
                start = clock()
                error = max(self.compute_errors(solve()))
                seconds = clock() - start
            baseline = baseline or seconds
            if name.startswith("Kenian"):
                name += f", {self.product_count / len(self.checkpoints):.1f} products"
            verdict = "" if error <= accuracy else " (misses)"
            yield [name, f"{seconds:.2f} s", f"{seconds / baseline:.2f}", f"{error:.0e}{verdict}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file, for the GPT")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--size", default="small", choices=list(SIZES))
    parser.add_argument("--models", nargs="+", default=["ViT", "GPT", "ResNet-18"])
    parser.add_argument("--tasks", nargs="+", default=["tracking", "top-five"])
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--points", type=int, default=50, help="checkpoints of the run")
    parser.add_argument("--interval", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--cache", type=Path, default=Path("sharpness-inputs.pt"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    inputs = load_inputs(options.text, options.cache)
    for name in options.models:
        model, batch, checkpoints = train_checkpoints(name, inputs, options)
        tasks = {
            "tracking": (checkpoints, 1, TRACKING_ACCURACY),
            "top-five": (checkpoints[-1:], 5, TOP_FIVE_ACCURACY),
        }
        for task in options.tasks:
            states, k, accuracy = tasks[task]
            size = sum(parameter.numel() for parameter in model.parameters())
            header = [f"{name} ({size / 1e6:.2f}M), {task}", "time", "over Kenian's", "worst error"]
            with use_exact_float32():
                print_table(header, Comparison(model, batch, states, k).measure(accuracy))
            print()


if __name__ == "__main__":
    main()
