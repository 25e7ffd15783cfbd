"""Check an exact derivative against finite differences, for Hessian products and slices."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kenian.objective import UnsupportedModelError
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.differences import DerivativeEstimate, Vector, compute_block_norms, compute_norm
from kenian.taylor.precision import upcast_tensor

MODEL_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)
"""The exceptions that a model raises for a batch size or a dtype that it does not accept."""

_NOISE_FACTOR = 5
_SIGN_COUNT = 10_007  # a prime, so that the rows of a weight get different signs


class InconclusiveCheckError(UnsupportedModelError):
    """Finite differences neither confirm a derivative nor can replace it."""


class UnstableDifferencesError(InconclusiveCheckError):
    """No two step sizes give the same quotient. They differ most in block `block_index`."""

    def __init__(self, block_index: int, is_finite: bool) -> None:
        super().__init__(block_index, is_finite)
        self.block_index, self.is_finite = block_index, is_finite


class CheckResult(NamedTuple):
    """A confirmed quotient, and the block with the exact derivative's largest error, if any."""

    values: Vector
    mismatch_index: int | None


def check_derivative(
    estimates: Iterable[DerivativeEstimate], exact: Vector | None, block_count: int | None = None
) -> CheckResult:
    """Compare `exact` with `estimates`, and consume only as many of them as the decision needs.

    One estimate that agrees confirms `exact`. To reject it, or if it is None, two estimates must
    agree with each other on their first `block_count` blocks.

    Raises:
        UnstableDifferencesError: If no two estimates agree, or they are too noisy to decide.
    """
    previous_estimates: list[DerivativeEstimate] = []
    reproduced: DerivativeEstimate | None = None
    noise: list[float] = []
    for estimate in estimates:
        if (
            exact is not None
            and _find_mismatch(exact, estimate.values, estimate.tolerances) is None
        ):
            return CheckResult(estimate.values, None)
        for other in previous_estimates:
            distances = compute_block_norms(estimate.values, other.values)
            if math.hypot(*distances[:block_count]) <= estimate.max_noise < math.inf:
                if exact is None:
                    return CheckResult(other.values, None)
                reproduced = reproduced or other
                noise = list(map(max, distances, noise or distances))
        previous_estimates.append(estimate)
    last_pairs = itertools.combinations(previous_estimates[-3:], 2)
    spread = [*map(max, *(compute_block_norms(a.values, b.values) for a, b in last_pairs))]
    if reproduced is not None and exact is not None:

        def find_mismatch_beyond(distances: list[float]) -> int | None:
            pairs = zip(reproduced.tolerances, distances, strict=True)
            tolerances = [tolerance + _NOISE_FACTOR * gap for tolerance, gap in pairs]
            return _find_mismatch(exact, reproduced.values, tolerances)

        # Two quotients may round alike, so a rejection must also exceed the spread of three.
        index = find_mismatch_beyond(noise)
        if index is None or find_mismatch_beyond(spread) is not None:
            return CheckResult(reproduced.values, index)
    spread = spread[:block_count]
    raise UnstableDifferencesError(spread.index(max(spread)), math.isfinite(sum(spread)))


def try_in_order[S, T](settings: Iterable[S], attempt: Callable[[S], T]) -> T:
    """Return the first `attempt(setting)` that succeeds.

    If all fail, raise the first `InconclusiveCheckError`, or else the first error.
    Out-of-memory errors and `ValueError` subclasses other than `InconclusiveCheckError`, such as
    `UnsupportedModelError`, are raised immediately.
    """
    errors: list[Exception] = []
    try:
        for setting in settings:
            try:
                return attempt(setting)
            except MODEL_ERRORS as error:
                is_unsupported = isinstance(error, ValueError) and type(error) is not ValueError
                if is_out_of_memory(error) or (
                    is_unsupported and not isinstance(error, InconclusiveCheckError)
                ):
                    raise
                errors.append(error)
        raise min(errors, key=lambda error: not isinstance(error, InconclusiveCheckError))
    finally:
        errors.clear()  # tracebacks reference this frame, and the cycle would keep graphs alive


def draw_check_direction(parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return random signs times each parameter's RMS, clamped to at least 1/4 of the model's.

    One sequence of signs is repeated, since drawing them all would take longer than the check.
    """
    model_scale = compute_norm(parameters) / math.sqrt(sum(p.numel() for p in parameters)) or 1.0
    generator = torch.Generator().manual_seed(0)
    signs = 2 * torch.randint(2, (_SIGN_COUNT,), generator=generator, device="cpu") - 1
    direction = []
    for index, parameter in enumerate(parameters):
        count, values = parameter.numel(), upcast_tensor(parameter.detach())
        scale = (torch.linalg.vector_norm(values) / math.sqrt(count or 1)).clamp(model_scale / 4)
        period = signs.roll(97 * index)[:count].to(values.device, non_blocking=True)
        block = upcast_tensor(period * scale, dtype).repeat(count // _SIGN_COUNT + 1)
        direction.append(block[:count].view(parameter.shape))
    return direction


def _find_mismatch(exact: Vector, values: Vector, tolerances: list[float]) -> int | None:
    """Return the index of the largest block error above its tolerance. NaN counts as above."""
    pairs = zip(compute_block_norms(exact, values), tolerances, strict=False)
    errors = {i: gap for i, (gap, tolerance) in enumerate(pairs) if not gap <= tolerance < math.inf}
    return max(errors, key=errors.__getitem__, default=None)
