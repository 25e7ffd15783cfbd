"""Compare trace estimators on shared seeds, at equal product counts and at equal time."""

import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from kenian.curvature import TraceEstimate, UnsupportedModelError
from kenian_schemas.trace_tasks import Estimator, EstimatorRuns

type RunEstimator = Callable[[Estimator, int, int], TraceEstimate]
"""`run(estimator, budget, seed)`."""

_CALIBRATION_ROUNDS = 3
_TIME_TOLERANCE = 0.1
_MAX_BUDGET_GROWTH = 4  # per calibration round


def count_planned_runs(estimators: Sequence[Estimator], seed_count: int) -> int:
    """Return the approximate number of runs that `compare_estimators` makes."""
    runs_per_estimator = 2 * seed_count + 1 + _CALIBRATION_ROUNDS
    return len(estimators) * runs_per_estimator + _CALIBRATION_ROUNDS if estimators else 0


def compare_estimators(
    run: RunEstimator, estimators: Sequence[Estimator], budget: int, seeds: Sequence[int]
) -> list[EstimatorRuns]:
    """Run each estimator at `budget`, and at the budget that matches Hutchinson's time.

    Times include set-up. The estimators are interleaved, so that machine load affects all equally.
    """
    if not estimators:
        return []
    calibration_seed = max(seeds) + 1
    warmup_estimates: dict[Estimator, TraceEstimate] = {}
    refusals: dict[Estimator, str] = {}
    for estimator in estimators:  # this also warms them up
        try:
            warmup_estimates[estimator] = run(estimator, budget, calibration_seed)
        except UnsupportedModelError as error:
            refusals[estimator] = str(error)

    def run_on_seeds(budgets: dict[Estimator, int]) -> dict[Estimator, list[TraceEstimate]]:
        runs: dict[Estimator, list[TraceEstimate]] = {estimator: [] for estimator in budgets}
        for seed in seeds:
            for estimator, estimates in runs.items():
                # The exact method is slow, and independent of the seed.
                is_cached = estimates and estimator.method == "exact"
                estimates.append(
                    estimates[0] if is_cached else run(estimator, budgets[estimator], seed)
                )
        return runs

    by_products = run_on_seeds(dict.fromkeys(warmup_estimates, budget))
    reference = Estimator(method="hutchinson")
    seconds = _compute_median_seconds(
        by_products.get(reference)
        or [run(reference, budget, calibration_seed) for _ in range(_CALIBRATION_ROUNDS)]
    )
    budgets = {
        estimator: _calibrate_budget(seconds, run, estimator, budget, runs, calibration_seed)
        for estimator, runs in by_products.items()
    }
    new_budgets = {estimator: size for estimator, size in budgets.items() if size != budget}
    by_time = by_products | run_on_seeds(new_budgets)
    bases: dict[Literal["products", "time"], dict[Estimator, list[TraceEstimate]]]
    bases = {"products": by_products, "time": by_time}
    return [
        EstimatorRuns(
            estimator=estimator,
            basis=basis,
            values=[estimate.value for estimate in runs.get(estimator, [])],
            products=[estimate.products for estimate in runs.get(estimator, [])],
            seconds=[estimate.seconds for estimate in runs.get(estimator, [])],
            refusal=refusals.get(estimator),
        )
        for basis, runs in bases.items()
        for estimator in estimators
    ]


def _calibrate_budget(
    target_seconds: float,
    run: RunEstimator,
    estimator: Estimator,
    budget: int,
    runs: list[TraceEstimate],
    seed: int,
) -> int:
    """Return the budget that takes about `target_seconds`, or the nearest supported one."""
    for _ in range(_CALIBRATION_ROUNDS):
        ratio = target_seconds / _compute_median_seconds(runs)
        if runs[0].exact or abs(ratio - 1) < _TIME_TOLERANCE:
            break
        next_budget = max(2, round(budget * min(ratio, _MAX_BUDGET_GROWTH)))
        try:
            runs, budget = [run(estimator, next_budget, seed)], next_budget
        except UnsupportedModelError:
            break
    return budget


def _compute_median_seconds(runs: Sequence[TraceEstimate]) -> float:
    return statistics.median(estimate.seconds for estimate in runs)
