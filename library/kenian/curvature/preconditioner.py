"""Read an optimizer's diagonal preconditioner P, and the sharpness at which it turns unstable."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

type NamedTensors = Mapping[str, Tensor]
type Optimizers = Optimizer | Sequence[Optimizer]
type Preconditioner = Optimizers | Tensor | NamedTensors | Callable[[NamedTensors], NamedTensors]
"""Optimizers, the diagonal of P (flat or by parameter name), or a function that applies P^-½."""

# An optimizer with further state, such as SOAP's eigenbasis, may use `exp_avg_sq` differently.
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "last_lr", "slice_avg"}
_RMSPROP_STATE = {"step", "square_avg", "momentum_buffer", "grad_avg"}
_SGD_SETTINGS = {"lr", "momentum", "dampening", "nesterov"}


class UnknownPreconditionerError(ValueError):
    """The optimizer has no state yet, or its state is not that of a known diagonal method."""


class OptimizerPreconditioner(NamedTuple):
    """P^-½ by parameter name, and the top eigenvalue of P^-½ H P^-½ above which steps diverge.

    A float means a constant tensor. The threshold is None if every learning rate is 0.
    """

    inverse_roots: dict[str, Tensor | float]
    stability_threshold: float | None


def is_optimizer(value: object) -> bool:
    """Return whether `value` is an optimizer, a wrapper of one, or a sequence of those."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_optimizer, value))
    return hasattr(value, "param_groups")


def read_preconditioner(optimizers: Any, parameters: NamedTensors) -> OptimizerPreconditioner:
    """Read P for `parameters` from the optimizers' state, without changing it.

    One threshold must hold for all groups, so it is the lowest of theirs, and each group's P is
    scaled up by its own threshold over that. A parameter that is not updated gets P^-½ = 0.

    Raises:
        UnknownPreconditionerError: If an optimizer is of an unknown kind, or has not stepped.
    """
    names = {parameter: name for name, parameter in parameters.items()}
    entries: dict[str, tuple[Tensor | float, float]] = {}
    for optimizer in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
        rate_scales = optimizer.get_lr_scales() if hasattr(optimizer, "get_lr_scales") else {}
        for group in getattr(optimizer, "param_groups", ()):
            for parameter in filter(names.__contains__, group["params"]):
                state = getattr(optimizer, "state", {}).get(parameter)
                if state or group.keys() >= _SGD_SETTINGS:
                    root, bound = _read_parameter_state(
                        type(optimizer).__name__, group, state or {}
                    )
                    rate = float(group["lr"]) * rate_scales.get(parameter, 1.0)
                    entries[names[parameter]] = root, bound / rate if rate else math.inf
    if not entries:
        raise UnknownPreconditionerError(
            "the optimizer has no state for the model's parameters; it must take a step first"
        )
    min_threshold = min(threshold for _, threshold in entries.values())
    inverse_roots: dict[str, Tensor | float] = dict.fromkeys(parameters, 0.0)
    for name, (root, threshold) in entries.items():
        inverse_roots[name] = (
            root if threshold == min_threshold else root * math.sqrt(min_threshold / threshold)
        )
    return OptimizerPreconditioner(
        inverse_roots, min_threshold if min_threshold < math.inf else None
    )


def _read_parameter_state(
    optimizer_name: str, group: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[Tensor | float, float]:
    """Return one parameter's P^-½, and the stability threshold times the learning rate."""
    if group.keys() >= _SGD_SETTINGS and state.keys() <= {"momentum_buffer"}:
        momentum = float(group["momentum"])
        gain = 1 + 2 * momentum if group["nesterov"] else 1 - group["dampening"] * bool(momentum)
        return 1.0, 2 * (1 + momentum) / gain
    if {"exp_avg", "exp_avg_sq"} <= state.keys() <= _ADAM_STATE and "betas" in group:
        beta1, beta2 = map(float, group["betas"][:2])
        step = float(state.get("step", group.get("step", math.inf)))
        if not step:
            raise UnknownPreconditionerError(f"{optimizer_name} must take a step first")
        second_moment = _upcast_tensor(state.get("max_exp_avg_sq", state["exp_avg_sq"])) / (
            1 - beta2**step
        )
        bound = 2 * (1 + beta1) / (1 - beta1)
    elif "square_avg" in state and state.keys() <= _RMSPROP_STATE:
        second_moment, bound = (
            _upcast_tensor(state["square_avg"]),
            2 * (1 + group.get("momentum", 0)),
        )
        if "grad_avg" in state:
            second_moment = (second_moment - _upcast_tensor(state["grad_avg"]).square()).clamp(
                min=0
            )
    elif state.keys() == {"step", "sum"} and float(state["step"]):  # Adagrad
        second_moment = _upcast_tensor(state["sum"])
        bound = 2 * (1 + float(state["step"]) * group.get("lr_decay", 0))
    else:
        raise UnknownPreconditionerError(
            f"cannot read a preconditioner from {optimizer_name}, whose state has "
            f"{', '.join(sorted(map(str, state)))}. Pass `preconditioner` as a diagonal, or as a "
            "function that applies P^-½"
        )
    return second_moment.sqrt().add_(group["eps"]).rsqrt_().nan_to_num_(math.nan, 0.0), bound


def _upcast_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
