"""The loop that all estimators share: run rounds of products until `rtol` is met."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kenian.curvature.options import EstimatorOptions
from kenian.curvature.result import Estimate

_MIN_GROWTH = 1.25  # each convergence test may stop on an error bar that is too small


class Round(NamedTuple):
    """Total products, the error over the requested error, and the next round's minimum cost."""

    products: float
    error_ratio: float
    min_products: float = 1


def refine_estimate(
    run_round: Callable[[float], Round],
    estimator_options: EstimatorOptions,
    order: float = 2.0,
    max_growth: float = 2.0,
) -> bool:
    """Run rounds until `rtol` is met or the budget is spent, and return whether it was met.

    `run_round(target)` raises the total of products to `target`. The cost is taken to grow as
    1 / error^`order`.
    """
    latest_round = run_round(estimator_options.first_round_products)
    while (
        latest_round.error_ratio > 1
        and latest_round.products + latest_round.min_products <= estimator_options.max_products
    ):
        growth_to_converge = 1.1 * min(latest_round.error_ratio, 1e6) ** order
        growth = min(max(growth_to_converge, _MIN_GROWTH), max_growth)
        target = max(
            latest_round.products * growth,
            latest_round.products + latest_round.min_products,
        )
        estimator_options.progress.expected = min(
            max(target, latest_round.products * growth_to_converge),
            estimator_options.max_products,
        )
        latest_round = run_round(min(target, estimator_options.max_products))
    return not latest_round.error_ratio > 1


def finish_estimate[E: Estimate](estimate: E, estimator_options: EstimatorOptions) -> E:
    """Add the elapsed time, and a note if `rtol` was not reached."""
    notes = estimate.notes
    if not estimate.converged:
        rtol = estimator_options.rtol
        notes += (f"rtol={rtol:g} was not reached in {estimate.products:,.0f} products.",)
    estimator_options.progress(1.0)
    return replace(estimate, notes=notes, seconds=time.perf_counter() - estimator_options.start)
