"""Finite differences of gradients: first-order for Hessian products, second-order for slices."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kenian.taylor.perturbed_model import PerturbedModel

type Vector = Sequence[Tensor | None]
"""One block for each parameter or output. None means zeros."""

# The step of a first difference, as a fraction of each parameter's root mean square.
_FIRST_STEPS = {torch.float64: 1e-7, torch.float32: 1e-3}
_MIN_PARAMETER_SCALE = 0.01
_STEP_FACTORS = (1.0, -0.618, 0.786)  # equal magnitudes would round alike and hide noise
_FIRST_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-2}
_FIRST_MAX_NOISE = {torch.float64: 1e-3, torch.float32: 5e-2}
_SECOND_TOLERANCES = {torch.float64: 1e-4, torch.float32: 5e-2}
_MAX_STEP_ATTEMPTS = 3
_MAX_STEP_RATIO = 4.0  # a step within this factor of the best one is kept
_GRADIENT_ROUNDING_ULPS = 16


class DerivativeEstimate(NamedTuple):
    """A difference quotient, and the error tolerance of each of its blocks.

    An estimate at another step reproduces it if the norm of their difference is ≤ `max_noise`.
    """

    values: Vector
    tolerances: list[float]
    max_noise: float


class FiniteDifferences:
    """Differentiates `evaluate` along directions in the parameters, in at least `dtype`.

    `evaluate(leaves)` runs the model and returns a first-order quantity, such as the gradient in
    `leaves`. All evaluations are of one smooth function: see `PerturbedModel`. The first is at
    the center, which is the parameters times `scale`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        evaluate: Callable[[list[Tensor]], Vector],
        dtype: torch.dtype,
        scale: float = 1.0,
    ) -> None:
        self.dtype, self._parameters, self._evaluate = dtype, parameters, evaluate
        self.perturbed_model = PerturbedModel(model, parameters, dtype, scale)
        self.center = self._evaluate_at(None, 0.0)

    @cached_property
    def parameter_scales(self) -> list[float]:
        """Each parameter's root mean square, with a floor for those near zero."""
        norms = zip(compute_block_norms(self._parameters), self._parameters, strict=True)
        return [max(norm / max(1, p.numel()) ** 0.5, _MIN_PARAMETER_SCALE) for norm, p in norms]

    def select_step(self, direction: Vector) -> float:
        """Return the step of a first difference, which is infinite for a zero direction."""
        blocks = zip(direction, self.parameter_scales, strict=True)
        sizes = [float(u.abs().max()) / scale for u, scale in blocks if u is not None and u.numel()]
        return _FIRST_STEPS[self.dtype] / max(sizes) if any(sizes) else math.inf

    def compute_first(self, direction: Vector) -> Vector:
        """Return the first derivative, from two evaluations in float64.

        A step across a non-smooth point in opaque code inflates one of the one-sided quotients.
        So if the two disagree, the smaller is returned.
        """
        if (step := self.select_step(direction)) == math.inf:
            return [None] * len(self.center)
        forward, backward = (self._compute_quotient(direction, h, 0) for h in (step, -step))
        if compute_norm(forward, backward) > _FIRST_MAX_NOISE[self.dtype] * compute_norm(forward):
            return min(forward, backward, key=compute_norm)
        sides = zip(forward, backward, strict=True)
        return [None if a is None or b is None else a.lerp_(b, 0.5) for a, b in sides]

    def estimate_first(self, direction: Vector) -> Iterator[DerivativeEstimate]:
        """Yield the first derivative at three steps: central differences for float32's large h."""
        step = self.select_step(direction)
        for factor in _STEP_FACTORS:
            start = 0 if self.dtype == torch.float64 else -factor * step
            values = self._compute_quotient(direction, factor * step, start)
            norms = compute_block_norms(values)
            yield DerivativeEstimate(
                values,
                _compute_tolerances(norms, _FIRST_TOLERANCES[self.dtype], 0.01),
                _FIRST_MAX_NOISE[self.dtype] * math.hypot(*norms),
            )

    def estimate_second(
        self, direction: Vector, *, include_attempts: bool = False
    ) -> Iterator[DerivativeEstimate]:
        """Yield the second derivative at the best step, and then at a shorter and a longer one.

        The last block of `evaluate` must hold each parameter's term of gᵀu. The last block of each
        estimate is that sum's first derivative, which is uᵀHu.

        The best step makes the second difference about ε^¼ of the first, so that truncation and
        rounding errors are both ε^½. It starts from the parameters' norm, and is then adjusted.
        `include_attempts` also yields the earlier attempts, which in float64 can confirm a result.
        """
        target_ratio = torch.finfo(self.dtype).eps ** 0.25
        perturbed = [p for p, u in zip(self._parameters, direction, strict=True) if u is not None]
        u_norm = compute_norm(direction) or 1.0
        step = initial_step = 0.25 * target_ratio * (compute_norm(perturbed) or 1.0) / u_norm
        for remaining_attempts in reversed(range(_MAX_STEP_ATTEMPTS)):
            estimate, ratio = self._estimate_second_at(direction, u_norm, step, initial_step)
            excess = 1.0 if ratio is None else ratio / target_ratio
            if not remaining_attempts or 1 / _MAX_STEP_RATIO <= excess <= _MAX_STEP_RATIO:
                break
            if include_attempts and self.dtype == torch.float64:
                yield estimate
            step *= 1 / max(excess, 1 / _MAX_STEP_RATIO) if excess < math.inf else target_ratio
        yield estimate
        for factor in (1 / 3, 3):
            yield self._estimate_second_at(direction, u_norm, step * factor, initial_step)[0]

    def _estimate_second_at(
        self, direction: Vector, u_norm: float, step: float, initial_step: float
    ) -> tuple[DerivativeEstimate, float | None]:
        """Return the estimate, and |second difference| / |first difference| (None for x / 0)."""
        (*forward, forward_terms), (*backward, backward_terms), (*center, _) = (
            [block for block in vector if block is not None]
            for vector in (*(self._evaluate_at(direction, h) for h in (step, -step)), self.center)
        )
        first_norm = compute_norm(forward, backward)
        stencil = zip(forward, center, backward, strict=True)
        values = [
            (a + b).sub_(center_block, alpha=2).div_(step**2) for a, center_block, b in stencil
        ]
        norms, terms = compute_block_norms(values), (forward_terms - backward_terms) / (2 * step)
        # Both the gradient and θ + hu are rounded. The tolerance does not grow below the initial
        # step, or steps could be shortened until any two results agree.
        epsilon, tolerance = torch.finfo(self.dtype).eps, _SECOND_TOLERANCES[self.dtype]
        rounding = epsilon * compute_norm(center) + 4 * epsilon**0.75 * first_norm
        rounding *= _GRADIENT_ROUNDING_ULPS
        noise = rounding / max(step, initial_step) ** 2
        floor = 0.01 if self.dtype == torch.float64 else 1.0
        tolerances = [value + noise for value in _compute_tolerances(norms, tolerance, floor)]
        tolerances.append(tolerance * float(terms.abs().sum()) + rounding * u_norm / step)
        second_norm = math.hypot(*norms)
        estimate = DerivativeEstimate(
            [*values, terms.sum()], tolerances, tolerance * second_norm + noise
        )
        return estimate, second_norm * step**2 / first_norm if first_norm else None

    def _compute_quotient(self, direction: Vector, end: float, start: float) -> Vector:
        values = list(self._evaluate_at(direction, end))
        for index, base in enumerate(self._evaluate_at(direction, start) if start else self.center):
            value = values[index]  # replaced in the list, so at most one block is held twice
            values[index] = (
                None if value is None or base is None else (value - base) / (end - start)
            )
        return values

    def _evaluate_at(self, direction: Vector | None, step: float) -> Vector:
        with self.perturbed_model.use_offset(direction, step) as leaves:
            values = self._evaluate(leaves)
        return [None if value is None else value.detach() for value in values]


def _compute_tolerances(norms: list[float], tolerance: float, floor: float) -> list[float]:
    """Scale `tolerance` by each block's norm, so that errors in small layers are detected."""
    total = math.hypot(*norms)
    return [tolerance * (norm + floor * total) for norm in norms]


def compute_block_norms(first: Vector, second: Vector | None = None) -> list[float]:
    """Return the norm of each block of `first` − `second`, with one device synchronization.

    If the two differ in length, only their common blocks count.
    """
    norms = []
    for a, b in zip(first, [None] * len(first) if second is None else second, strict=False):
        block = b if a is None else a if b is None else a.detach() - b.detach()
        norms.append(None if block is None else torch.linalg.vector_norm(block.detach()))
    present = [norm for norm in norms if norm is not None]
    values = iter(
        torch.stack([x.to(present[0].device) for x in present]).tolist() if present else ()
    )
    return [0.0 if norm is None else next(values) for norm in norms]


def compute_norm(first: Vector, second: Vector | None = None) -> float:
    """Return the Euclidean norm of `first` − `second` over all blocks."""
    return math.hypot(*compute_block_norms(first, second))
