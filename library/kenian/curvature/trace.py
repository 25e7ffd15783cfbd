"""The entry points: the trace of a model's curvature, or of a matrix."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from torch import distributed, nn

from kenian.curvature.driver import finish_estimate
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.methods.trace import estimate_from_products
from kenian.curvature.operators.matrix import MatrixOperator, wrap_matrix
from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.operators.routes import Route, find_route
from kenian.curvature.options import (
    DEFAULT_BUDGET,
    DEFAULT_MEMORY,
    MethodName,
    OperatorName,
    Progress,
    TraceOptions,
    check_choice,
    check_integer,
)
from kenian.curvature.problem import Problem, Subset
from kenian.curvature.result import TraceEstimate
from kenian.curvature.structured.trace import estimate_by_sample
from kenian.objective import CountFn, LossFn

_MIN_CLOSED_FORM_SIZE = 2_000  # parameters, beyond which `exact` looks for a closed form first
_MIN_SAMPLING_BATCHES = 16  # the spread of fewer batches can be off by a factor of several
_SAMPLING_BUDGETS = (12, DEFAULT_BUDGET)  # some models need more than the first


def estimate_trace(
    model: nn.Module,
    loss_fn: LossFn | None,
    batches: Iterable[Any],
    *,
    operator: OperatorName = "hessian",
    parameters: Subset = None,
    method: MethodName = "auto",
    budget: int | None = None,
    rtol: float | None = None,
    seed: int = 0,
    graph: Any = "chain",
    distance: int = 1,
    count_fn: CountFn | None = None,
    per_batch_loss: bool = False,
    dropout_seed: int = 0,
    process_group: "distributed.ProcessGroup | None" = None,
    rank_independent: bool = False,
    sampling_error: bool = True,
    memory: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> TraceEstimate:
    """Estimate the trace of the loss's curvature in the trainable parameters, over all batches.

    The model runs in its current mode and in at least single precision. Its weights, gradients,
    buffers and the global random state stay as they are.

    Args:
        loss_fn: Takes the outputs and the targets. None if the model returns its own loss.
        batches: Pairs `(inputs, targets)`, or with `loss_fn=None` mappings of the model's keyword
            arguments. They are read once, and weighted by their target counts.
        operator: `hessian`; `ggn`, the Gauss-Newton matrix; `fisher`, with the expectation over
            the model's own labels in closed form; or `empirical_fisher`, with the given labels.
        parameters: Restricts the matrix to some parameters or modules, given or named.
        method: `auto` takes the best one that is valid for the model, and says which in `notes`.
            Another raises `UnsupportedModelError` where it does not apply.
        budget: The maximum number of Hessian-vector products: 32, or 10,000 with `rtol`. `exact`
            ignores it.
        rtol: Stop once the 95% interval's half-width is this fraction of the value.
        seed: Seeds the probes.
        graph: For coloring: `chain`, `grid`, `architecture`, `pilot`, an adjacency matrix over
            the flattened parameters, or a vector of colors.
        distance: For coloring: coordinates this close in the graph get different colors.
        count_fn: Counts a batch's targets, in place of the loss's detected divisor.
        per_batch_loss: Accept several batches of a loss that is no sum over samples, such as a
            contrastive one. The matrix is then that of the weighted mean of the batches' losses.
        dropout_seed: Fixes the dropout masks and a loader's order, and so the matrix itself.
        process_group: Ranks that each pass their shard of the data, and all get the whole trace.
            A model wrapped in `DistributedDataParallel` brings its own.
        rank_independent: Plan `structured` for each batch by itself. Like the other methods, it
            then gives one result for any number of ranks that take the batches round-robin.
        sampling_error: With under 16 batches, a method other than `structured` takes
            `sampling_stderr` from a short structured run outside `budget`. False skips that run.
        memory: Bytes for graphs and probe vectors: 3 GiB, or a third of a GPU.
        progress: Called often with the fraction done. It may raise to cancel.

    Returns:
        The trace with its standard error and 95% interval, and its part in each parameter.

    Raises:
        UnsupportedModelError: If no second derivative of the model passes the check, `method` does
            not apply to it, or the result would depend on how the samples are batched.
        ValueError: If an argument is out of range, or the loss is not finite.

    Examples:
        >>> import torch
        >>> batch = torch.ones(4, 3), torch.ones(4, 1)
        >>> estimate_trace(nn.Linear(3, 1), nn.MSELoss(), batch).value
        8.0
    """
    check_choice("operator", operator, get_args(OperatorName.__value__))
    trace_options = TraceOptions(
        method=method,
        budget=budget,
        rtol=rtol,
        seed=int(seed),
        graph=graph,
        distance=distance,
        progress=Progress(progress),
        rank_independent=rank_independent,
    )
    problem = Problem(
        model,
        loss_fn,
        batches,
        parameters=parameters,
        count_fn=count_fn,
        dropout_seed=dropout_seed,
        process_group=process_group,
        memory=memory,
        per_batch_loss=per_batch_loss,
        heartbeat=trace_options.progress.send_heartbeat,
    )
    with problem, problem.activate():
        estimate = estimate_problem_trace(problem, operator, trace_options, None, sampling_error)
    return finish_estimate(estimate, trace_options)


def estimate_matrix_trace(
    matrix: Any,
    *,
    method: MethodName = "auto",
    budget: int | None = None,
    rtol: float | None = None,
    seed: int = 0,
    graph: Any = "chain",
    distance: int = 1,
    blocks: Mapping[str, tuple[int, ...]] | None = None,
    memory: int = DEFAULT_MEMORY,
    progress: Callable[[float], None] | None = None,
) -> TraceEstimate:
    """Estimate the trace of a matrix. Unlisted keywords are those of `estimate_trace`.

    Args:
        matrix: A dense or sparse square matrix, or a symmetric operator with `shape` and `@`.
        method: `auto` sums the diagonal of an explicit matrix.
        blocks: Names and shapes for consecutive ranges of rows. They become the keys of
            `per_parameter` and the grids of `graph="grid"`.

    Raises:
        UnsupportedModelError: If `method` is `structured`, which needs a model.

    Examples:
        >>> estimate_matrix_trace([[1.0, 5.0], [5.0, 2.0]]).value
        3.0
    """
    check_integer("memory", memory, 1)
    if method == "structured":
        raise UnsupportedModelError("method='structured' needs a model and its samples")
    operator = wrap_matrix(matrix, blocks, memory)
    trace_options = TraceOptions(
        method="exact" if method == "auto" and isinstance(operator, MatrixOperator) else method,
        budget=budget,
        rtol=rtol,
        seed=int(seed),
        graph=graph,
        distance=distance,
        progress=Progress(progress),
    )
    return finish_estimate(estimate_from_products(operator, trace_options), trace_options)


def estimate_problem_trace(
    problem: Problem,
    operator: OperatorName,
    trace_options: TraceOptions,
    route: Route | None = None,
    sampling_error: bool = False,
) -> TraceEstimate:
    """Estimate the trace of an active `problem`. `route` is the result of an earlier check."""
    method, notes = trace_options.method, []
    min_sizes = {
        "structured": 0,
        "auto": trace_options.first_round_products,
        "exact": _MIN_CLOSED_FORM_SIZE,
    }
    if problem.size > min_sizes.get(method, math.inf):
        route = route or find_route(problem, operator)
        try:
            route.require_autograd()
            if method != "exact":
                estimate = estimate_by_sample(problem, operator, trace_options)
                choice_notes = ["auto chose structured: the model meets its assumptions."]
                notes = [*choice_notes * (method == "auto"), *estimate.notes, *problem.notes]
                return replace(estimate, notes=tuple(notes))
            pilot_options = replace(trace_options, budget=DEFAULT_BUDGET, rtol=None)
            if (estimate := estimate_by_sample(problem, operator, pilot_options)).exact:
                return replace(estimate, method="exact", notes=(*estimate.notes, *problem.notes))
        except UnsupportedModelError as error:
            if method == "structured":
                raise
            notes.append(f"The structured estimator does not apply: {error}")
    matrix = ModelOperator(problem, operator, route=route)
    estimate, route = estimate_from_products(matrix, trace_options, problem.model), matrix.route
    del matrix  # frees its graphs
    if problem.batch_count < _MIN_SAMPLING_BATCHES:
        is_available = sampling_error and not notes and not route.fault
        stderr = (
            _estimate_sampling_stderr(problem, operator, trace_options) if is_available else None
        )
        if stderr is not None or problem.batch_count < _MIN_SAMPLING_BATCHES / 2:
            estimate = replace(estimate, sampling_stderr=stderr)
    return replace(estimate, notes=(*estimate.notes, *notes))


def _estimate_sampling_stderr(
    problem: Problem, operator: OperatorName, trace_options: TraceOptions
) -> float | None:
    """Return the sampling error from each sample's own trace, or None if that fails."""
    progress = Progress(lambda _: trace_options.progress.send_heartbeat())
    for budget in _SAMPLING_BUDGETS:
        with suppress(UnsupportedModelError):
            short_options = replace(trace_options, budget=budget, rtol=None, progress=progress)
            return estimate_by_sample(problem, operator, short_options).sampling_stderr
    return None
