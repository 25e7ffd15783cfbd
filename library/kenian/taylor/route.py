"""Compute slices by the Taylor engine where it passes its check, and otherwise by differences."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from kenian.objective import LossFn, Objective, UnsupportedModelError, get_trainable_parameters
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.check import try_in_order
from kenian.taylor.contexts import use_probe_context
from kenian.taylor.differences import Vector, compute_norm
from kenian.taylor.direction import align_with_model
from kenian.taylor.engine import compute_loss_curvature
from kenian.taylor.engine_check import (
    check_differences,
    check_engine,
    create_differences,
    select_precisions,
)
from kenian.taylor.errors import UnsupportedOperationError
from kenian.taylor.operation_log import OperationLog
from kenian.taylor.perturbed_model import substitute_parameters
from kenian.taylor.precision import upcast_tensor
from kenian.taylor.seeded_loss import SeededLoss, compute_gradients

type Method = Literal["auto", "taylor", "central", "unchecked"]
METHODS: tuple[str, ...] = get_args(Method.__value__)


class Route:
    """Computes one model's slices and curvatures, and caches a fallback to finite differences.

    Args:
        method: As in `third_order_slice`.
        tolerance: Finite differences run in float64, unless the first float32 result came within
            this relative error of float64's.

    Attributes:
        selected_method: The method in use: `taylor` or `central`.
        fallback_reason: Why `auto` switched to `central`, or None.
    """

    def __init__(self, method: Method = "auto", tolerance: float = 0.0) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {method!r}")
        self.method, self._tolerance = method, tolerance
        self.selected_method = "central" if method == "central" else "taylor"
        self.fallback_reason: str | None = None
        self._dtype: torch.dtype | None = None  # the dtype in which differences passed the check

    def slice(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        batch: Any,
        direction: Mapping[str, Tensor],
        *,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """Return the slice by parameter name, as `third_order_slice` does."""
        loss = SeededLoss(Objective(model, loss_fn), batch, generator)
        slices = self.compute_loss_slice(
            loss, align_with_model(model, direction), detect_saturation=True
        )
        return dict(zip(get_trainable_parameters(model), slices, strict=True))

    def compute_loss_slice(
        self, loss: SeededLoss, direction: Vector, detect_saturation: bool = False
    ) -> Sequence[Tensor]:
        """Return the slice of each of the loss's parameters.

        `detect_saturation` reruns a saturated likelihood in float64; it synchronizes the device.
        """

        def run_engine(log: OperationLog, dtype: torch.dtype | None) -> Sequence[Tensor]:
            # New leaves keep the parameters' gradient hooks out of the probe.
            leaves = [
                upcast_tensor(p.detach(), dtype or torch.float32).requires_grad_()
                for p in loss.parameters
            ]
            curvature = compute_loss_curvature(loss, leaves, direction, log, dtype)
            return compute_gradients(curvature, leaves)

        with use_probe_context(loss.model):
            slices: Vector | None = self._try_engine(loss, run_engine, False, detect_saturation)
            if slices is None:
                slices = self._compute_differences(loss, direction)[:-1]
        return _cast_like(slices, loss.parameters)

    def curvature(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        batch: Any,
        direction: Mapping[str, Tensor],
        *,
        generator: torch.Generator | None = None,
        detect_saturation: bool = True,
    ) -> Tensor:
        """Return `directional_curvature`. See `compute_loss_slice` for `detect_saturation`."""
        loss = SeededLoss(Objective(model, loss_fn), batch, generator)
        blocks = align_with_model(model, direction)

        def run_engine(log: OperationLog, dtype: torch.dtype | None) -> Tensor:
            leaves = [upcast_tensor(p, dtype or torch.float32) for p in loss.parameters]
            return compute_loss_curvature(loss, leaves, blocks, log, dtype)

        with use_probe_context(loss.model):
            value = self._try_engine(loss, run_engine, True, detect_saturation)
            if value is None:
                *slices, value = self._compute_differences(loss, blocks)
                assert value is not None
                pairs = zip(_cast_like(slices, loss.parameters), loss.parameters, strict=True)
                for block, parameter in pairs:  # adds 0, with the slice as its gradient
                    value = value + (block * (parameter - parameter.detach())).sum().to(value)
            if all(parameter.dtype != torch.float64 for parameter in loss.parameters):
                value = value.float()
        return value if torch.is_grad_enabled() else value.detach()

    def _try_engine[T](
        self,
        loss: SeededLoss,
        run: Callable[[OperationLog, torch.dtype | None], T],
        with_curvature: bool,
        detect_saturation: bool,
    ) -> T | None:
        """Return the engine's result, or None if finite differences must replace it."""
        if self.selected_method == "central":
            return None
        try:
            result = run(log := OperationLog(detect_saturation), None)
            if log.needs_float64 and any(p.dtype != torch.float64 for p in loss.parameters):
                precisions = select_precisions(loss.parameters)
                result = try_in_order(precisions, lambda dtype: run(OperationLog(False), dtype))
            if self.method != "unchecked":
                check_engine(loss, log, with_curvature=with_curvature)
        except (UnsupportedOperationError, UnsupportedModelError) as error:
            if self.method != "auto":
                raise
            self.fallback_reason = str(error)
        except RuntimeError as error:  # raised by PyTorch, for the engine or for the model
            if self.method != "auto" or is_out_of_memory(error):
                raise
            with substitute_parameters(loss.model, loss.parameters, torch.float32):
                loss(loss.copy_batch())  # raises again if the model itself fails
            self.fallback_reason = f"the Taylor engine failed: {error}"
            warnings.warn(f"Using finite differences: {self.fallback_reason}", stacklevel=2)
        else:
            return result
        return None

    def _compute_differences(self, loss: SeededLoss, direction: Vector) -> Vector:
        """Return each parameter's slice, followed by uᵀHu."""

        def estimate_once(dtype: torch.dtype) -> Vector:
            differences = create_differences(loss, direction, dtype)
            return next(differences.estimate_second(direction)).values

        if self._dtype is not None:
            return estimate_once(self._dtype)
        values, self._dtype = check_differences(loss, direction)
        if self._dtype is not None:
            self.selected_method = "central"
        is_upcast = all(parameter.dtype != torch.float64 for parameter in loss.parameters)
        if self._dtype == torch.float64 and is_upcast and self._tolerance:
            coarse = estimate_once(torch.float32)
            if compute_norm(values[:-1], coarse) <= self._tolerance * compute_norm(values[:-1]):
                values, self._dtype = coarse, torch.float32  # as in a run that was not resumed
        return values


def _cast_like(blocks: Vector, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return each block in its parameter's dtype, or in float32 if that is coarser."""
    return [
        block.to(torch.promote_types(parameter.dtype, torch.float32))
        for block, parameter in zip(blocks, parameters, strict=True)
        if block is not None
    ]


def third_order_slice(
    model: nn.Module,
    loss_fn: LossFn | None,
    batch: Any,
    direction: Mapping[str, Tensor],
    *,
    method: Method = "auto",
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Return ∇³L[u, u, ·] = ∇(uᵀHu) along u = `direction`, for every trainable parameter.

    The model runs in its current mode and in at least float32. Its `.grad`, its buffers and the
    global random state stay as they are.

    Args:
        direction: A tensor for each parameter name. A missing name counts as zero.
        method: `taylor` is exact. It is checked against differences of gradients, once for each
            model, loss and set of operations; `unchecked` omits the check. `central` takes those
            differences, and needs only a first derivative. `auto` is `taylor` wherever that
            passes, and otherwise `central`.
        generator: Seeds the model's random draws.

    Returns:
        A tensor of each trainable parameter's shape, under its name.

    Raises:
        UnsupportedOperationError: With `taylor`, if the engine has no rule for an operation.
        UnsupportedModelError: If the chosen method fails its check.

    Examples:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> cube = lambda outputs, targets: (outputs**3).sum()
        >>> third_order_slice(model, cube, (torch.ones(1), None), {"weight": torch.ones(1, 1)})
        {'weight': tensor([[6.]])}
    """
    return Route(method).slice(model, loss_fn, batch, direction, generator=generator)


def directional_curvature(
    model: nn.Module,
    loss_fn: LossFn | None,
    batch: Any,
    direction: Mapping[str, Tensor],
    *,
    method: Method = "auto",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return uᵀHu along u = `direction`, as a scalar differentiable once in the parameters.

    The arguments and guarantees are those of `third_order_slice`, which is its gradient.
    """
    return Route(method).curvature(model, loss_fn, batch, direction, generator=generator)
