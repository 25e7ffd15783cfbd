"""The variance of curvlinops' trace estimators, from one pool of Hessian-vector products.

A run at 128 products takes a minute, too long to repeat for many seeds. But every product that
Hutchinson, Hutch++, XTrace or XDiag asks for is with a probe w or with a combination of the Hw.
So a pool of probes, multiplied twice, answers any run that draws its probes from the pool. Half
the squared difference of two runs on disjoint probes is an unbiased estimate of the variance.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import curvlinops
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.objective import Batch, LossFn
from timing import measure_median_seconds

POOL_SIZE = 128
TOTAL_PAIRS, PARAMETER_PAIRS = 200, 6
SHAPES = [(4, 8), (8, 4), (32, 8), (64, 8), (256, 16)]
"""Samples and vectors in one call. The peer is timed at its fastest, which fits the cache."""

Estimator = Callable[..., Tensor]


def compute_relative_errors(budgets: Sequence[int]) -> list[float]:
    """Return the relative errors of the total variance and of each budget's by parameter."""
    pairs = [TOTAL_PAIRS, *map(_count_parameter_pairs, budgets)]
    return [(2 / POOL_SIZE + 2 / count) ** 0.5 for count in pairs]


def _count_parameter_pairs(products: int) -> int:
    return PARAMETER_PAIRS * 2 * POOL_SIZE // products


class MeanLoss(nn.Module):
    """Wraps `loss_fn`, since curvlinops needs a module with a `reduction` attribute."""

    reduction = "mean"

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss_fn(outputs, targets)


class Peer:
    def __init__(self, model: nn.Module, loss_fn: LossFn, batch: Batch) -> None:
        self.model, self.loss, self.batch = model, MeanLoss(loss_fn), batch
        self.sizes = [parameter.numel() for parameter in model.parameters()]
        times: dict[tuple[int, int], float] = {}
        for shape in SHAPES:
            times[shape] = min(self.time_product(shape, rounds=1) for _ in range(3))
            if times[shape] > max(0.2, 1.2 * min(times.values())):
                break  # larger shapes are only slower for a large model, and costly to time
        self.shape = min(times, key=times.__getitem__)

    def multiply(
        self, vectors: Tensor, shape: tuple[int, int], samples: int | None = None
    ) -> Tensor:
        inputs, targets = (tensor[:samples].split(shape[0]) for tensor in self.batch)
        hessian = curvlinops.HessianLinearOperator(
            self.model,
            self.loss,
            list(self.model.parameters()),
            list(zip(inputs, targets, strict=True)),
            check_deterministic=False,
        )
        with sdpa_kernel(SDPBackend.MATH):  # the default attention has no second derivative
            return torch.cat([hessian @ block for block in vectors.split(shape[1], 1)], 1)

    def time_product(self, shape: tuple[int, int] | None = None, rounds: int = 7) -> float:
        """Return the seconds of one product over the whole batch, from two calls."""
        shape = shape or self.shape
        samples = min(2 * shape[0], len(self.batch[0]))
        call = partial(self.multiply, torch.ones(sum(self.sizes), shape[1]), shape, samples)
        seconds = measure_median_seconds({"call": call}, rounds)["call"]
        return seconds * len(self.batch[0]) / samples / shape[1]

    def compute_variances(self, budgets: Sequence[int], cache: Path) -> dict[str, Any]:
        """Return the trace, and each estimator's variance by budget, in total and by parameter.

        These follow from the weights and the data alone, and are cached under a hash of them.
        """
        digest = hashlib.sha256(repr((POOL_SIZE, TOTAL_PAIRS, PARAMETER_PAIRS, budgets)).encode())
        for tensor in [*self.model.parameters(), *self.batch]:
            digest.update(tensor.detach().numpy().tobytes())
        path = cache / f"peer-{digest.hexdigest()[:16]}.json"
        if not path.exists():
            pool = self.build_pool()
            variances = {
                n: [pool.compute_total_variances(n), pool.compute_parameter_variances(n)]
                for n in budgets
            }
            path.write_text(json.dumps({"trace": pool.estimate_trace(), **variances}))
        return json.loads(path.read_text())

    def build_pool(self) -> "ProbePool":
        generator = torch.Generator().manual_seed(0)
        probes = torch.randint(2, (sum(self.sizes), POOL_SIZE), generator=generator) * 2.0 - 1
        images = self.multiply(probes, self.shape)
        span = torch.linalg.qr(images).Q
        images = torch.cat([images, self.multiply(span, self.shape)], 1)
        return ProbePool(torch.cat([probes, span], 1), images, self.sizes)


class ReplayMatrix:
    """A symmetric matrix that is known on the span of `vectors`."""

    def __init__(self, vectors: Tensor, images: Tensor) -> None:
        self.vectors, self.images = vectors, images
        self.shape, self.device, self.dtype = (len(vectors),) * 2, vectors.device, vectors.dtype
        self.inverse = torch.linalg.inv(vectors.double().T @ vectors.double())

    def __matmul__(self, block: Tensor) -> Tensor:
        return self.images @ (self.inverse @ (self.vectors.T @ block).double()).to(self.dtype)

    def adjoint(self) -> "ReplayMatrix":
        return self

    def run(self, estimator: Estimator, products: int, probes: Sequence[int]) -> Tensor:
        """Run a curvlinops `estimator`, with the pool's `probes` as its random vectors."""
        columns = self.vectors[:, list(probes)].T.contiguous()
        with mock.patch.object(
            sys.modules[estimator.__module__], "random_vector", side_effect=columns
        ):
            return estimator(self, products)


class ProbePool:
    def __init__(self, vectors: Tensor, images: Tensor, sizes: list[int]) -> None:
        self.full, self.sizes = ReplayMatrix(vectors, images), sizes
        # A total does not change under rotation, so it can be replayed in few dimensions.
        basis = torch.linalg.qr(torch.cat([vectors, images[:, POOL_SIZE:]], 1).double()).Q
        self.reduced = ReplayMatrix(basis.T @ vectors.double(), basis.T @ images.double())
        self.generator = torch.Generator().manual_seed(1)

    def estimate_trace(self) -> float:
        """Return XTrace's estimate from all probes."""
        return float(self.reduced.run(curvlinops.xtrace, 2 * POOL_SIZE, range(POOL_SIZE)))

    def compute_total_variances(self, products: int) -> dict[str, float]:
        half, third = products // 2, products // 3
        pairs = partial(self._compute_variance, self.reduced.run, TOTAL_PAIRS)
        return {
            "Hutchinson": pairs(curvlinops.hutchinson_trace, half, half) * half / products,
            # Hutch++ is unbiased for any sketch, so a pair of runs may share theirs.
            "Hutch++": pairs(curvlinops.hutchpp_trace, 3 * third, third, shared_count=third),
            "XTrace": pairs(curvlinops.xtrace, products, half),
        }

    def compute_parameter_variances(self, products: int) -> dict[str, float]:
        """Return each diagonal estimator's variance, summed over the parameters."""

        def run_estimator(estimator: Estimator, count: int, probes: Sequence[int]) -> Tensor:
            diagonal = self.full.run(estimator, count, probes)
            return torch.stack([block.sum() for block in diagonal.split(self.sizes)])

        terms = (self.full.vectors[:, :POOL_SIZE] * self.full.images[:, :POOL_SIZE]).split(
            self.sizes
        )
        pairs = _count_parameter_pairs(products)
        return {
            "Hutchinson": sum(float(block.sum(0).var()) for block in terms) / products,
            "XDiag": self._compute_variance(
                run_estimator, pairs, curvlinops.xdiag, products, products // 2
            ),
        }

    def _compute_variance(
        self,
        run: Callable[[Estimator, int, Sequence[int]], Tensor],
        pairs: int,
        estimator: Estimator,
        products: int,
        probe_count: int,
        shared_count: int = 0,
    ) -> float:
        total = 0.0
        for _ in range(pairs):
            order = torch.randperm(POOL_SIZE, generator=self.generator).tolist()
            first, second = (
                run(estimator, products, order[:shared_count] + order[start : start + probe_count])
                for start in (shared_count, shared_count + probe_count)
            )
            total += float((first - second).square().sum()) / 2
        return total / pairs
