"""Estimate a trace from products alone, up to `budget` or until `rtol` is reached."""

from typing import Protocol

import numpy as np
from torch import nn

from kenian.curvature.coloring import build_named_coloring, build_user_coloring, color_pilot
from kenian.curvature.driver import Round, refine_estimate
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.methods.exact import compute_exact_trace
from kenian.curvature.methods.hutchpp import HutchPlusPlus
from kenian.curvature.methods.sweeps import Sweeps
from kenian.curvature.methods.xtrace import MIN_WIDTH, VECTORS_PER_PROBE, XTrace
from kenian.curvature.operators.base import Operator
from kenian.curvature.options import MethodName, TraceOptions
from kenian.curvature.result import BlockEstimate, TraceEstimate, report_trace

_HISTORY_POINTS = 8


class Sampler(Protocol):
    """An estimator that can always be refined. `draws` counts its sweeps or probes so far."""

    @property
    def draws(self) -> int: ...

    @property
    def min_draws(self) -> int:
        """The fewest draws that give an error bar."""

    @property
    def min_products(self) -> int:
        """The products that `min_draws` draws take."""

    def run_products(self, products: int) -> None:
        """Spend up to `products` more, but always make at least one draw."""

    def summarize_draws(self, draws: int) -> BlockEstimate:
        """Return the estimate from the first `draws` draws."""


def estimate_from_products(
    operator: Operator, trace_options: TraceOptions, model: nn.Module | None = None
) -> TraceEstimate:
    method, notes = trace_options.method, []
    operator.on_progress = trace_options.progress.report_products
    if method == "auto":
        method, reason = _select_method(operator, trace_options)
        notes.append(f"auto chose {method}: {reason}.")
    if method == "exact":
        trace_options.progress.expected = operator.size
        rounds = [compute_exact_trace(operator)]
    else:
        rounds = _run_sampler(
            _create_sampler(method, operator, trace_options, model, notes), operator, trace_options
        )
    return report_trace(
        rounds,
        operator.shapes,
        operator.shares,
        operator.epsilon,
        method=method,
        exact=method == "exact",
        converged=trace_options.compute_error_ratio(rounds[-1].value, rounds[-1].compute_interval())
        <= 1,
        loss=operator.loss,
        notes=(*notes, *operator.notes),
    )


def _run_sampler(
    sampler: Sampler, operator: Operator, trace_options: TraceOptions
) -> list[BlockEstimate]:
    """Run `sampler` to the budget or `rtol`, and summarize it at a few draw counts."""
    required_products = operator.products + sampler.min_products
    if trace_options.budget and trace_options.budget < required_products:
        raise UnsupportedModelError(
            f"method={trace_options.method!r} needs a budget of at least {required_products} for "
            f"an error bar here, not {trace_options.budget}"
        )

    def run_round(target: float) -> Round:
        sampler.run_products(max(int(target - operator.products), sampler.min_products))
        if trace_options.rtol is None:
            return Round(operator.products, 0.0)
        summary = sampler.summarize_draws(sampler.draws)
        error_ratio = trace_options.compute_error_ratio(summary.value, summary.compute_interval())
        return Round(operator.products, error_ratio, sampler.min_products)

    refine_estimate(run_round, trace_options)
    checkpoints = np.geomspace(sampler.min_draws, sampler.draws, _HISTORY_POINTS).round()
    return [sampler.summarize_draws(draws) for draws in sorted(set(map(int, checkpoints)))]


def _select_method(operator: Operator, trace_options: TraceOptions) -> tuple[MethodName, str]:
    if operator.size <= trace_options.first_round_products:
        return "exact", "it takes no more products than the budget"
    if trace_options.first_round_products < XTrace.min_products:
        return "hutchinson", "the budget is too small for a sketch"
    if operator.count_fitting_probes(VECTORS_PER_PROBE) < MIN_WIDTH:
        return "hutchinson", "a sketch would not fit in memory"
    return "xtrace", "it removes the largest eigenvalues' noise and assumes nothing of the matrix"


def _create_sampler(
    method: str,
    operator: Operator,
    trace_options: TraceOptions,
    model: nn.Module | None,
    notes: list[str],
) -> Sampler:
    if method == "hutchinson":
        return Sweeps(operator, trace_options.seed)
    if method == "hutch++":
        return HutchPlusPlus(operator, trace_options.seed)
    if method == "xtrace":
        return XTrace(operator, trace_options.seed)
    graph, distance = trace_options.graph, trace_options.distance
    if not isinstance(graph, str):
        coloring, graph = build_user_coloring(graph, operator.size, distance), "given"
    elif graph == "pilot":
        coloring = color_pilot(
            operator, distance, max(1, trace_options.first_round_products // 4), trace_options.seed
        )
    else:
        coloring = build_named_coloring(graph, operator.shapes.values(), model, distance)
    notes.append(
        f"A sweep of the {graph} graph at distance {distance} has {coloring.count} colors."
    )
    return Sweeps(operator, trace_options.seed, coloring)
