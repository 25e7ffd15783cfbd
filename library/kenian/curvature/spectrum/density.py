"""The distribution of all eigenvalues, by stochastic Lanczos quadrature (Ubaru, Chen, Saad, 2017).

Lanczos from random signs z gives the Gauss rule for zᵀf(A)z / n, whose mean is that of f over the
eigenvalues. If the vectors fit in memory they are kept orthogonal. Otherwise the rule stays right,
but spends some of its nodes on repeats of the outliers.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from scipy.special import gdtrib
from torch import Tensor

from kenian import plotting
from kenian.curvature.driver import finish_estimate
from kenian.curvature.intervals import bound_rounding_error
from kenian.curvature.operators.base import Operator, to_floats
from kenian.curvature.operators.factory import open_operator
from kenian.curvature.options import EstimatorOptions, OperatorName, Progress, check_integer
from kenian.curvature.preconditioner import Preconditioner
from kenian.curvature.probes import draw_signs
from kenian.curvature.problem import ProblemOptions
from kenian.curvature.result import Estimate
from kenian.curvature.spectrum.lanczos import Tridiagonal, iterate_lanczos
from kenian.objective import LossFn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type QuadratureRule = tuple[Tensor, Tensor]
"""Nodes and their weights."""

_GRID_POINTS = 512
_QUANTILES = 0.99, 0.01  # they cover 95% or more, since the scale is itself an estimate


class Curve(NamedTuple):
    """A smoothed density, and at each point of the grid a 95% band for the true one."""

    grid: Tensor
    density: Tensor
    low: Tensor
    high: Tensor


@dataclass(frozen=True, kw_only=True)
class SpectralDensity(Estimate):
    """A fraction `weights` of the `size` eigenvalues lies at or near each of the sorted `nodes`.

    If it is `exact`, the nodes are the eigenvalues. `resolution` is the narrowest width of
    smoothing that the steps support.
    """

    nodes: Tensor = field(repr=False)
    weights: Tensor = field(repr=False)
    size: int
    probes: int
    exact: bool
    resolution: float
    shorter_rule: QuadratureRule = field(repr=False)  # from three quarters of the steps

    def smoothed(self, grid: Any = None, width: float | None = None) -> Curve:
        """Return the density smoothed by a Gaussian of deviation `width` (or `resolution`).

        The band allows for the probes' noise and for the quadrature's error.
        """
        width = self.resolution if width is None else width
        if not 0 < width < math.inf:
            raise ValueError(f"width must be a positive number, not {width!r}")
        if grid is None:
            bounds = float(self.nodes[0]) - 4 * width, float(self.nodes[-1]) + 4 * width
            grid = np.linspace(*bounds, _GRID_POINTS)
        grid = torch.as_tensor(grid, dtype=torch.float64, device="cpu")

        def average_kernel(rule: QuadratureRule, power: int = 1) -> Tensor:
            distances = (grid[..., None] - rule[0]) / width
            return torch.matmul(torch.exp(-power / 2 * distances**2), rule[1] / peak**power)

        rule, peak = (self.nodes, self.weights), width * math.sqrt(2 * math.pi)
        density = average_kernel(rule)
        if self.exact:
            return Curve(grid, density, density, density)
        # The estimate is close to a gamma variable, with a variance of at most 2/n times the
        # kernel's over the eigenvalues for each probe. The scale, variance over mean, hardly
        # depends on the weights, so a peak that came out low keeps a wide band.
        ratio = (average_kernel(rule, 2) / density - density).nan_to_num(0.0, 0.0)
        scale = (2 * ratio / (self.size * self.probes)).maximum(1e-8 * density + 1e-300)
        gamma_shapes = (density / scale).clamp(min=1e-12).numpy()
        low, high = (
            scale * torch.as_tensor(gdtrib(1, probability, gamma_shapes))
            for probability in _QUANTILES
        )
        gap = (density - average_kernel(self.shorter_rule)).abs()
        return Curve(grid, density, (low.minimum(density) - gap).clamp(min=0), high + gap)

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the smoothed density and its band on `axes` or a new figure, and return the axes."""
        grid, density, low, high = (column.tolist() for column in self.smoothed())
        curve = plotting.DensityCurve(grid, density, low, high, float(self.nodes[-1]))
        return plotting.plot(lambda axes: plotting.draw_densities(axes, {"": curve}), axes)


def spectral_density(
    model: Any,
    loss_fn: LossFn | None = None,
    batches: Iterable[Any] | None = None,
    *,
    operator: OperatorName = "hessian",
    preconditioner: Preconditioner | None = None,
    steps: int = 64,
    probes: int = 4,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[ProblemOptions],
) -> SpectralDensity:
    """Estimate the distribution of the curvature's eigenvalues from `steps × probes` products.

    A matrix with at most that many rows is diagonalized instead.

    Args:
        model: The model, or an operator of your own as in `top_eigenvalues`.
        preconditioner: As in `top_eigenvalues`.
        steps: Lanczos steps for each probe. More steps resolve finer detail.
        probes: Random start vectors. More probes narrow the confidence band.
        **options: These and the other arguments are those of `estimate_trace`.

    Returns:
        Quadrature nodes and weights. `smoothed()` gives the density with a 95% band.

    Raises:
        UnsupportedModelError: If no second derivative of the model passes the check.

    Examples:
        >>> spectral_density(torch.diag(torch.tensor([1.0, 2.0]))).nodes.tolist()
        [1.0, 2.0]
    """
    check_integer("steps", steps, 2, 10_000)
    check_integer("probes", probes, 1)
    estimator_options = EstimatorOptions(
        budget=steps * probes, rtol=None, seed=int(seed), progress=Progress(progress)
    )
    with open_operator(
        model,
        loss_fn,
        batches,
        operator,
        preconditioner,
        options,
        estimator_options.progress.send_heartbeat,
    ) as matrix:
        return finish_estimate(
            estimate_density(matrix, steps, probes, estimator_options), estimator_options
        )


def estimate_density(
    operator: Operator, steps: int, probes: int, estimator_options: EstimatorOptions
) -> SpectralDensity:
    size = operator.size
    operator.on_progress = estimator_options.progress.report_products
    if exact := size <= estimator_options.max_products and operator.count_fitting_probes(size) >= 4:
        estimator_options.progress.expected = size
        dense = to_floats(operator.multiply(torch.eye(size).to(operator.prototype)).rows)
        values = torch.from_numpy(np.linalg.eigvalsh(dense + dense.T) / 2)
        rule = shorter_rule = values, torch.full_like(values, 1 / size)
    else:
        reorthogonalize = operator.count_fitting_probes(1) >= steps + 4
        groups = np.array_split(
            np.arange(probes),
            math.ceil(probes / operator.count_fitting_probes(reorthogonalize * steps + 4)),
        )
        operator.reserve_vectors(len(groups[0]) * (reorthogonalize * steps + 4))
        runs = [
            run
            for probe_indices in groups
            for run in _run_lanczos(
                operator, probe_indices, steps, reorthogonalize, estimator_options.seed
            )
        ]
        rule, shorter_rule = _average_rules(runs, steps), _average_rules(runs, 3 * steps // 4)
    low, high = rule[0][[0, -1]].tolist()
    is_point = high - low <= bound_rounding_error(np.array([low, high]), operator.epsilon)
    return SpectralDensity(
        nodes=rule[0],
        weights=rule[1],
        size=size,
        probes=probes,
        exact=exact,
        resolution=((abs(high) or 1.0) if is_point else high - low) / steps,
        shorter_rule=shorter_rule,
        products=operator.products,
        loss=operator.loss,
        notes=tuple(operator.notes),
    )


def _run_lanczos(
    operator: Operator, indices: Any, steps: int, reorthogonalize: bool, seed: int
) -> list[Tridiagonal]:
    iterations = iterate_lanczos(
        operator,
        draw_signs(seed, indices.tolist(), operator.size, operator.prototype),
        steps,
        reorthogonalize,
    )
    return deque(iterations, maxlen=1).pop()


def _average_rules(runs: list[Tridiagonal], steps: int) -> QuadratureRule:
    """Return the mean of the Gauss rules from each run's first steps."""
    pairs = [
        eigh_tridiagonal(diagonal[:steps], off_diagonal[:steps][:-1])
        for diagonal, off_diagonal in runs
    ]
    nodes, order = torch.from_numpy(np.concatenate([values for values, _ in pairs])).sort()
    weights = np.concatenate([vectors[0] ** 2 for _, vectors in pairs])
    return nodes, torch.from_numpy(weights / weights.sum())[order]
