"""The diagonal of a model's curvature, with a standard error for each entry."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, get_args

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor, nn

from kenian import plotting
from kenian.curvature.driver import Round, finish_estimate, refine_estimate
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.operators.routes import Route, find_route
from kenian.curvature.options import EstimatorOptions, OperatorName, Progress, check_choice
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.curvature.result import Estimate
from kenian.curvature.structured.deflation import Deflation, iterate_single_pairs
from kenian.curvature.structured.diagonal import DiagonalSums
from kenian.curvature.structured.draws import RandomSource
from kenian.curvature.structured.estimator import Estimator
from kenian.objective import LossFn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NORMAL_QUANTILE = float(ndtri(0.975))
_TABLE_INTERVALS = 128
# The t quantile over the normal one, tabulated for 1 / degrees of freedom from 0 to 1.
_T_QUANTILE_RATIOS = (
    stdtrit(1 / np.linspace(1e-9, 1, _TABLE_INTERVALS + 1), 0.975) / _NORMAL_QUANTILE
)
_MIN_ROUND_PRODUCTS = 8


@dataclass(frozen=True, kw_only=True)
class DiagonalEstimate(Estimate):
    """`values` and `stderr` hold a tensor of each parameter's shape, under its name.

    `stderr` describes probe noise, and is 0 where there is none. With few probes it is
    widened as a t interval would be, so that `values ± 1.96 stderr` covers 95% of the entries.
    """

    values: dict[str, Tensor] = field(repr=False)
    stderr: dict[str, Tensor] = field(repr=False)
    method: str
    exact: bool

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw each parameter's median entry and 5th to 95th percentile, and return the axes."""
        entries = {
            name: value.cpu().numpy() for name, value in self.values.items() if value.numel()
        }
        names = plotting.select_largest({name: float(x.sum()) for name, x in entries.items()})
        percentiles = {name: np.percentile(entries[name], [5, 50, 95]).tolist() for name in names}
        return plotting.plot(
            lambda axes: plotting.draw_diagonal(axes, percentiles), axes, rows=len(names)
        )


def estimate_diagonal(
    model: nn.Module,
    loss_fn: LossFn | None,
    batches: Iterable[Any],
    *,
    operator: OperatorName = "hessian",
    budget: int | None = None,
    rtol: float | None = None,
    seed: int = 0,
    rank_independent: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[ProblemOptions],
) -> DiagonalEstimate:
    """Estimate the diagonal of the loss's curvature without bias, over all batches.

    It is exact where the structured estimator has a closed form, or the budget covers a product
    for each parameter.

    Args:
        rtol: Stop once the norm of the entries' 95% half-widths is this fraction of the diagonal's.
        **options: These and the other arguments are those of `estimate_trace`.

    Returns:
        The entries and their standard errors, in each parameter's shape.

    Raises:
        UnsupportedModelError: If no second derivative of the model passes the check.

    Examples:
        >>> batch = torch.tensor([[1.0, 2.0]]), torch.zeros(1, 1)
        >>> estimate_diagonal(nn.Linear(2, 1), nn.MSELoss(), batch).values["weight"]
        tensor([[2., 8.]])
    """
    check_choice("operator", operator, get_args(OperatorName.__value__))
    estimator_options = EstimatorOptions(
        budget=budget, rtol=rtol, seed=int(seed), progress=Progress(progress)
    )
    problem = Problem(
        model, loss_fn, batches, heartbeat=estimator_options.progress.send_heartbeat, **options
    )
    with problem, problem.activate():
        route, notes = find_route(problem, operator), []
        sizes = {name: p.numel() for name, p in problem.parameters.items()}
        create_sums = partial(DiagonalSums, sizes, problem.prototype)
        if not _fits_first_round(problem, estimator_options):
            try:
                route.require_autograd()
                estimator = Estimator(
                    problem, operator, create_sums, estimator_options, rank_independent
                )
                return finish_estimate(
                    _estimate_by_sample(problem, estimator, estimator_options), estimator_options
                )
            except UnsupportedModelError as error:
                notes.append(f"The structured estimator does not apply: {error}")
        estimate = _estimate_from_products(problem, operator, route, create_sums, estimator_options)
    return finish_estimate(replace(estimate, notes=(*notes, *estimate.notes)), estimator_options)


def _fits_first_round(problem: Problem, estimator_options: EstimatorOptions) -> bool:
    """Return whether the first round has a product for each parameter."""
    return problem.size <= estimator_options.first_round_products


def _estimate_by_sample(
    problem: Problem, estimator: Estimator[DiagonalSums], estimator_options: EstimatorOptions
) -> DiagonalEstimate:
    latest_sums: list[DiagonalSums] = []

    def get_error_ratio(total: DiagonalSums) -> float:
        if problem.ranks.size > 1:
            problem.ranks.sum_over_ranks(total.values)
            problem.ranks.sum_over_ranks(total.variances)
            total.variance_errors.copy_(
                problem.ranks.sum_over_ranks(total.variance_errors.double().square_()).sqrt_()
            )
        latest_sums[:] = [total]
        return _compute_error_ratio(total, estimator_options)

    converged = estimator.run_rounds(get_error_ratio)
    return DiagonalEstimate(
        **_split_by_parameter(problem, latest_sums[0]),
        method="structured",
        exact=estimator.exact,
        products=estimator.products,
        converged=converged,
        loss=estimator.loss,
        notes=(*estimator.notes, *problem.notes),
    )


def _estimate_from_products(
    problem: Problem,
    operator: OperatorName,
    route: Route,
    create_sums: Callable[[], DiagonalSums],
    estimator_options: EstimatorOptions,
) -> DiagonalEstimate:
    """Deflate and probe the matrix of all samples. Rounds are weighted by their products."""
    matrix = ModelOperator(problem, operator, route=route)
    matrix.on_progress = estimator_options.progress.report_products
    draws = RandomSource(estimator_options.seed % 2**63, problem.prototype)
    prototype = problem.prototype.new_empty(()).expand(1, matrix.size)
    total, exact = create_sums(), False

    def multiply_vectors(vectors: Tensor) -> Tensor:
        return matrix.multiply(vectors[0]).rows[None]

    def run_round(target: float) -> Round:
        nonlocal total, exact
        prior_products, sums = matrix.products, create_sums()
        deflation = Deflation(
            multiply_vectors, prototype, int(target) - prior_products, draws, matrix.memory
        )
        for vector, image in iterate_single_pairs(deflation.iterate_basis()):
            sums.values.addcmul_(vector[0], image[0])
        if not (exact := deflation.is_complete):
            sums.add_mean(
                (vector * image)[0]
                for vector, image in iterate_single_pairs(deflation.iterate_probes())
            )
        prior_total, total, prior_weight = (
            total,
            create_sums(),
            0 if exact else prior_products / matrix.products,
        )
        total.add(prior_total, prior_weight)
        total.add(sums, 1 - prior_weight)
        return Round(
            matrix.products, _compute_error_ratio(total, estimator_options), _MIN_ROUND_PRODUCTS
        )

    converged = refine_estimate(run_round, estimator_options, max_growth=8)
    return DiagonalEstimate(
        **_split_by_parameter(problem, total),
        method="exact" if exact else "deflated probes",
        exact=exact,
        products=matrix.products,
        converged=converged,
        loss=matrix.loss,
        notes=tuple(matrix.notes),
    )


def _compute_error_ratio(total: DiagonalSums, estimator_options: EstimatorOptions) -> float:
    if estimator_options.rtol is None:
        return 0.0
    noise_variance = float(total.variances.sum(dtype=torch.float64))
    diagonal_norm = math.sqrt(
        max(0.0, float(total.values.double().square().sum()) - noise_variance)
    )
    half_width = _NORMAL_QUANTILE * math.sqrt(noise_variance)
    return estimator_options.compute_error_ratio(diagonal_norm, (-half_width, half_width))


def _split_by_parameter(problem: Problem, total: DiagonalSums) -> dict[str, Any]:
    quantile_ratios = torch.from_numpy(_T_QUANTILE_RATIOS).to(problem.prototype)
    sizes = [p.numel() for p in problem.parameters.values()]
    blocks = (flat.split(sizes) for flat in (total.values, total.variances, total.variance_errors))
    values, stderr = {}, {}
    for (name, p), value, variance, error in zip(problem.parameters.items(), *blocks, strict=True):
        table_indices = (
            (error / variance).nan_to_num_(0).clamp_(0, 1).square_().mul_(_TABLE_INTERVALS).round_()
        )
        values[name] = value.view(p.shape).to(problem.result_dtype)
        stderr[name] = (
            variance.sqrt()
            .mul_(quantile_ratios[table_indices.int()])
            .view(p.shape)
            .to(values[name])
        )
    return {"values": values, "stderr": stderr}
