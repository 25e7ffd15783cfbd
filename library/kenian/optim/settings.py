"""The optimizers' settings and their validation."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from kenian.optim.gates import GATE_TYPES, GATES

FITTED_RATIO = 1.0  # noisy labels, where the correction helps most, keep the loss high


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one replica of a `PackedKenian`.

    The fields have the meanings and defaults of the `Kenian` arguments of the same names.
    `correction_cap=0` gives AdamW. `correction_cap` and `slice_beta` default to the gate's values.

    Raises:
        ValueError: If a value is out of range.

    Examples:
        >>> Settings(lr=3e-3, gate="none").correction_cap
        0.1
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    max_grad_norm: float | None = None
    correction_cap: float | None = None
    probe_interval: int = 10
    slice_beta: float | None = None
    gate: str = "auto"
    fitted_ratio: float = FITTED_RATIO

    def __post_init__(self) -> None:
        for name, value in resolve_gate_defaults(vars(self)).items():
            object.__setattr__(self, name, value)
        for name in ("lr", "eps", "weight_decay", "correction_cap", "fitted_ratio"):
            _check_range(name, getattr(self, name), math.inf)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {self.betas!r}")
        _check_range("betas[0]", self.betas[0], 1)
        _check_range("betas[1]", self.betas[1], 1)
        _check_range("slice_beta", self.slice_beta, 1)
        if self.max_grad_norm is not None:
            _check_range("max_grad_norm", self.max_grad_norm, math.inf)
            if self.max_grad_norm == 0:
                raise ValueError("max_grad_norm must be above 0; pass None for no clipping")
        check_count("probe_interval", self.probe_interval, 1)
        if self.gate == "snr" and self.slice_beta == 0:
            raise ValueError("gate='snr' compares slices, so it needs a slice_beta above 0")


def resolve_gate_defaults(settings: Mapping[str, Any]) -> dict[str, float]:
    """Return `correction_cap` and `slice_beta`, with the gate's defaults in place of None."""
    check_choice("gate", settings["gate"], GATES)
    defaults = GATE_TYPES[settings["gate"]].defaults
    return {
        name: default if settings[name] is None else settings[name]
        for name, default in defaults.items()
    }


def get_kernel_settings(group: Mapping[str, Any], is_open: bool = True) -> tuple[float, ...]:
    """Return a parameter group's settings in the order of `kenian_kernels.Setting`."""
    beta1, beta2 = group["betas"]
    return (
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        float(group.get("correction_cap", 0)) if is_open else 0.0,
        float(group["max_grad_norm"] or 0),
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: object, minimum: int) -> None:
    """Raise `ValueError` unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def _check_range(name: str, value: object, limit: float) -> None:
    if not isinstance(value, Real | Tensor) or not 0 <= float(value) < limit:
        bound = "finite" if limit == math.inf else f"below {limit}"
        raise ValueError(f"{name} must be a number, at least 0 and {bound}, not {value!r}")
