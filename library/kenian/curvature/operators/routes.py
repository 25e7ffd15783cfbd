"""Select a method for Hessian products that agrees with finite differences of gradients.

PyTorch's double backward is missing for some operations and silently wrong for others, such as a
custom `Function` that saves an intermediate value. So it is checked on the user's data: on a few
samples if the survey shows that they are representative, and otherwise on all.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import torch

from kenian.curvature.additivity import can_split, require_additive_loss
from kenian.curvature.derivatives import Vector, compute_vjp
from kenian.curvature.errors import (
    NoSecondDerivativeError,
    UndefinedCurvatureError,
    UnsupportedModelError,
)
from kenian.curvature.linearized.mode import Linearizing
from kenian.curvature.operators.graph import BatchChunk, Graph, create_differences
from kenian.curvature.options import OperatorName, check_choice
from kenian.curvature.probes import CHECK, draw_signs
from kenian.curvature.problem import Problem
from kenian.curvature.survey import Survey, split_batch
from kenian.objective import collect_tensors, count_rows, take_rows
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.check import (
    MODEL_ERRORS,
    InconclusiveCheckError,
    UnstableDifferencesError,
    check_derivative,
    draw_check_direction,
    try_in_order,
)
from kenian.taylor.differences import DerivativeEstimate, compute_block_norms, compute_norm
from kenian.taylor.perturbed_model import substitute_parameters
from kenian.torch_internals import BatchNorm

MIN_LINEARIZED_WORK = 4e7  # inputs × parameters, below which Python costs more than it saves
_MAX_SAMPLE_ROWS = 4
_BATCH_NORM_SAMPLE_ROWS = 8  # normalizing over fewer values is close to a step function
_DATA_PER_SAMPLE_ROW = 16
_BYTES_PER_PARAMETER = 48  # the check's memory in float64
_CHECK_GRAPH_FACTOR = 8  # the check's memory over that of a gradient's graph
_SMALL_SCALE = 1 / 8  # a model that is confident of every sample has curvature below rounding


@dataclass(frozen=True)
class Route:
    """How products are computed: by autograd, or by float64 finite differences if `fault` is set.

    `is_linearized` says whether autograd may use the linearized operations, and is None if
    they are untested. `operations` names those that the check covered.
    """

    fault: str | None = None
    is_linearized: bool | None = None
    operations: frozenset[str] = frozenset()

    def require_autograd(self) -> None:
        if self.fault:
            raise NoSecondDerivativeError(self.fault)


def find_route(
    problem: Problem,
    operator: OperatorName,
    try_linearized: bool = False,
    previous: Route | None = None,
) -> Route:
    """Return the route that passes on every rank. If there is none, every rank raises.

    `try_linearized` also tests the linearized operations. `previous` is the same model's route at
    other weights, and is reused unless the survey shows new operations or data-dependent ones.
    """
    check_choice("operator", operator, get_args(OperatorName.__value__))

    def find_local_route() -> Route:
        log = problem.survey.log
        is_covered = previous is not None and log.names <= previous.operations
        if previous is not None and is_covered and (previous.fault or not log.needs_all_rows):
            return previous
        if previous is None:
            require_additive_loss(problem)
        return replace(
            _check_data(problem, operator, try_linearized), operations=frozenset(log.names)
        )

    with problem.activate():
        routes = problem.ranks.gather_or_raise(find_local_route)
    fallback_routes = (route for route in routes if route.fault or route.is_linearized is None)
    return min(
        fallback_routes, key=lambda route: not route.fault, default=routes[problem.ranks.rank]
    )


def _check_data(problem: Problem, operator: OperatorName, try_linearized: bool) -> Route:
    input_count = sum(t.numel() for t in collect_tensors(problem.batches[:1]))
    is_large = input_count * problem.size >= MIN_LINEARIZED_WORK
    # A loss that takes a derivative needs third derivatives, which linearized operations lack.
    can_linearize = is_large and not problem.survey.needs_autograd
    route = Route(is_linearized=can_linearize and (try_linearized or None))
    if not problem.survey.log.needs_all_rows and (sample := _select_sample(problem, operator)):
        try:
            return _check_chunk(sample, route)
        except UnsupportedModelError:
            pass  # so few samples may be ill-conditioned; whole batches decide
    for batch_chunk in _iterate_chunks(problem, operator):
        route = _check_chunk(batch_chunk, route)
        problem.heartbeat()
    return route


def _select_sample(problem: Problem, operator: OperatorName) -> BatchChunk | None:
    """Return a few rows that run all of the survey's operations and have a target, if any do."""
    has_batch_norm = any(isinstance(m, BatchNorm) and m.training for m in problem.model.modules())
    for index, batch in enumerate(problem.batches):
        if not (row_count := count_rows(batch) or 0):
            continue
        size = min(
            max(2, row_count * len(problem.batches) // _DATA_PER_SAMPLE_ROW), _MAX_SAMPLE_ROWS
        )
        size = _BATCH_NORM_SAMPLE_ROWS if has_batch_norm else size
        for start in range(0, row_count, size):
            rows, survey = take_rows(batch, slice(start, start + size)), Survey()
            try:
                survey.add_batch(partial(problem.evaluate_seeded, index), rows)
            except MODEL_ERRORS as error:
                if is_out_of_memory(error):
                    raise
                return None  # the model requires its batch size
            if survey.target_count:
                is_representative = problem.survey.log.names <= survey.log.names
                return BatchChunk(problem, operator, index, rows) if is_representative else None
    return None


def _iterate_chunks(problem: Problem, operator: OperatorName) -> Iterator[BatchChunk]:
    """Yield all of the data, with batches split as far as `memory` needs and the loss allows."""
    for index, batch in enumerate(problem.batches):
        chunks = [batch] if count_rows(batch) != 0 else []
        memory_ratio = _CHECK_GRAPH_FACTOR * problem.survey.graph_bytes[index] / problem.memory
        if memory_ratio > 1 and can_split(problem, index):
            for _ in range(math.ceil(math.log2(memory_ratio))):
                chunks = [half for chunk in chunks for half in split_batch(chunk) or [chunk]]
        yield from (BatchChunk(problem, operator, index, chunk) for chunk in chunks)


def _check_chunk(batch_chunk: BatchChunk, route: Route) -> Route:
    """Return `route` if it passes on `batch_chunk`, or else the fastest route that does."""
    problem = batch_chunk.problem
    settings = [(torch.float64, 1.0)]
    if not problem.survey.log.has_zero_norm:  # scaled parameters would move off the singularity
        settings.append((torch.float64, _SMALL_SCALE))
    is_large = problem.size * _BYTES_PER_PARAMETER > max(problem.memory, 2**30)
    settings.insert(0 if is_large else len(settings), (torch.float32, 1.0))
    try:
        return try_in_order(
            settings, lambda setting: _ChunkCheck(batch_chunk, route, *setting).run()
        )
    except InconclusiveCheckError as error:
        reason = str(error)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        reason = f"the model fails in the check's precision: {error}"
    raise UnsupportedModelError(f"no second derivative of this model can be trusted: {reason}")


class _ChunkCheck:
    """Checks a product along one random direction, at `scale` times the weights, in `dtype`."""

    def __init__(
        self, batch_chunk: BatchChunk, route: Route, dtype: torch.dtype, scale: float
    ) -> None:
        self._route, self._dtype, self._scale = route, dtype, scale
        self._parameters = list(batch_chunk.problem.parameters.values())
        # In float64 the center's graph also serves plain autograd, which saves a pass.
        self._shares_graph = dtype == torch.float64 and not (route.is_linearized or route.fault)
        self._differences, self._center = create_differences(
            batch_chunk, dtype, scale, self._shares_graph
        )
        self._chunk = batch_chunk.upcast(dtype)
        self._direction = draw_check_direction(self._parameters, torch.float32)

    def run(self) -> Route:
        route, evaluation = self._route, self._center.evaluation
        if not evaluation.count > 0:
            return route
        require_finite(evaluation.loss, self._chunk.index)
        estimates = self._differences.estimate_first(self._direction)
        first_estimate = next(estimates)  # before autograd's product, since it needs more memory
        copies = iter(itertools.tee(itertools.chain([first_estimate], estimates), 2))
        if route.is_linearized and self._find_fault(next(copies), linearize=True) is None:
            return route
        if (fault := self._find_fault(next(copies), linearize=False)) is None:
            return replace(route, is_linearized=route.is_linearized and False)
        if self._dtype != torch.float64:
            raise InconclusiveCheckError(fault)
        if not self._is_gradient_correct():
            raise InconclusiveCheckError(
                f"its backward pass is not the derivative of its forward pass"
                f"{self._describe_custom_functions()}. Write a straight-through estimator as "
                "`x + (f(x) - x).detach()`"
            )
        return Route(fault, is_linearized=False)

    def _find_fault(self, estimates: Iterator[DerivativeEstimate], linearize: bool) -> str | None:
        """Return why autograd's product cannot be used, or None if the differences confirm it."""
        product, fault = None, self._route.fault
        try:
            product = None if fault else self._multiply_by_autograd(linearize)
        except NoSecondDerivativeError as error:
            fault = f"{error}{self._describe_custom_functions()}"
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            fault = f"autograd fails on the model's second derivative: {error}"
        try:
            index = check_derivative(estimates, product).mismatch_index
        except UnstableDifferencesError as error:
            if not error.is_finite:
                raise UndefinedCurvatureError("the loss's gradient is not finite") from None
            raise InconclusiveCheckError(
                "its gradient does not change smoothly with the parameters, as when it draws from "
                "a generator of its own, keeps state, rounds outside PyTorch or takes a norm at 0"
                + self._describe_custom_functions()
            ) from None
        if index is None:
            return fault
        if self._scale == 1 and not self._chunk.problem.survey.log.needs_all_rows:
            # Tested operations are wrong at every scale or at none, so the small scale decides.
            raise InconclusiveCheckError("autograd disagrees with differences of the gradient")
        names = list(self._chunk.problem.parameters)
        location = f" at {names[index]!r}" if self._chunk.operator == "hessian" else ""
        return (
            f"autograd's second derivative disagrees with differences of the gradient{location}"
            + self._describe_custom_functions()
        )

    def _multiply_by_autograd(self, linearize: bool) -> Vector:
        if self._shares_graph:
            return self._center.jvp(self._direction)
        model = self._chunk.problem.model
        with substitute_parameters(model, self._parameters, self._dtype, self._scale) as leaves:
            jvp = Graph(self._chunk, leaves, True, Linearizing() if linearize else None).jvp
        return jvp(self._direction)

    def _is_gradient_correct(self) -> bool:
        """Return whether the gradient is the outputs' derivative, as a symmetric matrix needs."""
        differences, center, direction = self._differences, self._center, self._direction
        weights = [
            draw_signs(1, [index], source.numel(), source, CHECK).view(source.shape)
            for index, source in enumerate(center.sources)
        ]
        gradient = compute_vjp(center.sources, center.parameters, weights)
        step = differences.select_step(direction)

        def evaluate_projection(offset: float) -> float:
            with differences.perturbed_model.use_offset(direction, offset) as leaves:
                sources = Graph(self._chunk, leaves, False).sources
            return _compute_dot(weights, sources)

        backward, center_value, forward = map(evaluate_projection, (-step, 0, step))
        blocks = zip(compute_block_norms(gradient), direction, strict=True)
        scale = math.hypot(*(norm * float(u.abs().max()) for norm, u in blocks if u.numel()))
        noise_bound = abs(forward + backward - 2 * center_value) + 1e-13 * compute_norm(
            center.sources
        )
        error = (forward - backward) / 2 - step * _compute_dot(gradient, direction)
        return abs(error) <= 1e-4 * step * scale + noise_bound

    def _describe_custom_functions(self) -> str:
        names = self._center.list_custom_functions()
        return f" (it calls the custom Function {', '.join(names)})" if names else ""


def require_finite(loss: torch.Tensor, index: int) -> float:
    """Return the loss of batch `index` as a number, or raise if it is not finite."""
    if not math.isfinite(value := loss.item()):
        raise UndefinedCurvatureError(f"the loss of batch {index} is {value}")
    return value


def _compute_dot(first: Vector, second: Vector) -> float:
    pairs = zip(first, second, strict=True)
    return sum((a * b).sum().item() for a, b in pairs if a is not None and b is not None)
