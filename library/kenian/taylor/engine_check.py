"""Validate the Taylor engine and second differences on the user's model."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.objective import UnsupportedModelError, count_rows
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.check import (
    MODEL_ERRORS,
    InconclusiveCheckError,
    UnstableDifferencesError,
    check_derivative,
    draw_check_direction,
    try_in_order,
)
from kenian.taylor.differences import FiniteDifferences, Vector, compute_norm
from kenian.taylor.engine import compute_loss_curvature
from kenian.taylor.operation_log import OperationLog
from kenian.taylor.precision import upcast_tensor
from kenian.taylor.seeded_loss import SeededLoss, compute_gradients
from kenian.torch_internals import without_function_modes

_SAMPLE_ROWS = 3  # batch normalization is constant on two
_MAX_COMPARED_ENTRIES = 2**16
_MAX_FLOAT64_PARAMETERS = 2**28  # the check holds three copies of them

_VERIFIED: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()


class EngineMismatchError(UnsupportedModelError):
    """The Taylor engine and finite differences disagree."""


def check_engine(loss: SeededLoss, log: OperationLog, *, with_curvature: bool) -> None:
    """Raise unless differences confirm the engine for the operations in `log`.

    A pass is cached for each model, loss and set of operations. The check uses a few samples if
    they run all of the operations. If `log.needs_all_rows`, it uses the whole batch on every call.
    """
    verified = _VERIFIED.setdefault(loss.model, set())
    loss_key = get_loss_key(loss.objective.loss_fn)
    key = (loss_key, frozenset(log.names), len(loss.parameters), loss.model.training)
    is_verified = (key, True) in verified or (key, with_curvature) in verified
    if is_verified and not log.needs_all_rows:
        return

    def check_rows(row_count: int | None) -> bool:
        attempt = partial(_check_in_precision, loss.take_rows(row_count), log, with_curvature)
        return try_in_order(select_precisions(loss.parameters), attempt)

    has_passed = False
    if not log.needs_all_rows and (count_rows(loss.pair) or 0) > _SAMPLE_ROWS:
        try:
            has_passed = check_rows(_SAMPLE_ROWS)
        except MODEL_ERRORS as error:  # a few samples may be ill-conditioned; retry on the batch
            if is_out_of_memory(error):
                raise
    try:
        if has_passed or check_rows(None):
            verified.add((key, with_curvature))
    except InconclusiveCheckError:
        if not is_verified:  # else a sample is at a non-smooth point, so keep the subgradient
            raise


def check_differences(loss: SeededLoss, direction: Vector) -> tuple[Vector, torch.dtype | None]:
    """Return the slices and uᵀHu, confirmed at a second step size, and their dtype.

    The dtype is None if the gradient is not finite, so that this batch confirms nothing.
    """
    _check_no_sync_batch_norm(loss.model)

    def attempt_check(dtype: torch.dtype) -> tuple[Vector, torch.dtype | None]:
        differences = create_differences(loss, direction, dtype)
        estimates = differences.estimate_second(direction)
        if not math.isfinite(compute_norm(differences.center)):
            return next(estimates).values, None
        try:
            return check_derivative(estimates, None, len(direction)).values, dtype
        except UnstableDifferencesError as error:
            raise _create_instability_error(loss, error) from None

    return try_in_order(select_precisions(loss.parameters), attempt_check)


def create_differences(
    loss: SeededLoss,
    direction: Vector,
    dtype: torch.dtype,
    select_entries: Callable[[Tensor], Tensor] = Tensor.detach,
) -> FiniteDifferences:
    """Return the differences of the loss's gradient, in the form that `estimate_second` needs."""

    def evaluate_point(leaves: list[Tensor]) -> Vector:
        with without_function_modes():
            batch = loss.copy_batch(dtype)
        gradients = compute_gradients(loss(batch), leaves)
        zero = gradients[0].new_zeros(())
        terms = [
            zero if block is None else gradient.flatten().dot(block.flatten()).to(zero)
            for gradient, block in zip(gradients, direction, strict=True)
        ]
        return [*map(select_entries, gradients), torch.stack(terms)]

    return FiniteDifferences(loss.model, loss.parameters, evaluate_point, dtype)


def select_precisions(parameters: Sequence[Tensor]) -> list[torch.dtype]:
    """Return the dtypes in which to try a model, best first."""
    is_large = sum(parameter.numel() for parameter in parameters) > _MAX_FLOAT64_PARAMETERS
    return [torch.float32] if is_large or parameters[0].is_mps else [torch.float64, torch.float32]


def get_loss_key(loss_fn: object) -> object:
    """Return a cache key for `loss_fn` that does not keep its closure alive."""
    function = getattr(loss_fn, "func", loss_fn)
    return getattr(function, "__code__", None) or type(function)


def _check_in_precision(
    loss: SeededLoss, required: OperationLog, with_curvature: bool, dtype: torch.dtype
) -> bool:
    """Return False if these samples have no gradient, or do not run the `required` operations."""
    with sdpa_kernel(SDPBackend.MATH):  # fused attention has dropout masks of its own
        direction = draw_check_direction(loss.parameters, dtype)
        differences = create_differences(loss, direction, dtype, _sample_entries)
        if not 0 < compute_norm(differences.center) < math.inf:
            return False
        log = OperationLog(detect_saturation=False)
        leaves = [upcast_tensor(p.detach(), dtype).requires_grad_() for p in loss.parameters]
        curvature = compute_loss_curvature(loss, leaves, direction, log, dtype)
        exact = [*map(_sample_entries, compute_gradients(curvature, leaves))]
        exact += [curvature.detach()] * with_curvature
        del leaves, curvature
        estimates = differences.estimate_second(direction, include_attempts=True)
        try:
            index = check_derivative(estimates, exact, len(direction)).mismatch_index
        except UnstableDifferencesError as error:
            raise _create_instability_error(loss, error) from None
    if index is not None:
        raise EngineMismatchError(
            "The Taylor engine and differences of ordinary gradients disagree, most of all in "
            f"{_get_block_name(loss, index)!r}, so the model runs code that the engine cannot "
            'trace. Pass method="auto" to fall back to finite differences.'
        )
    return required.names <= log.names or not loss.is_subset


def _sample_entries(tensor: Tensor) -> Tensor:
    """Return a strided sample of `tensor`, so that the check holds one full gradient at a time."""
    stride = tensor.numel() // _MAX_COMPARED_ENTRIES + 1
    while math.gcd(stride, tensor.numel() or 1) > 1:  # a common factor would select few columns
        stride += 1
    return tensor.flatten()[::stride].clone()


def _create_instability_error(loss: SeededLoss, error: UnstableDifferencesError) -> Exception:
    return InconclusiveCheckError(
        f"The slice cannot be checked: the gradient of {_get_block_name(loss, error.block_index)!r}"
        " jumps or is noisy near these parameters, so its differences change with their step. "
        'method="unchecked" uses the Taylor engine without this check.'
    )


def _get_block_name(loss: SeededLoss, index: int) -> str:
    if index == len(loss.parameters):
        return "uᵀHu"
    return next(name for name, p in loss.model.named_parameters() if p is loss.parameters[index])


def _check_no_sync_batch_norm(model: nn.Module) -> None:
    """Raise if the model synchronizes statistics across ranks.

    Each rank selects its own steps, so the ranks' collectives would not match.
    """
    for name, module in model.named_modules():
        is_synchronized = isinstance(module, nn.SyncBatchNorm) and module.training
        if is_synchronized and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise UnsupportedModelError(
                f"SyncBatchNorm {name!r} cannot be probed on several ranks; use BatchNorm"
            )
