"""The gates, which decide at each probe whether the capped correction is applied.

With a closed gate the update gets a cap of 0, which gives AdamW's step bit for bit, at AdamW's
cost. `Kenian` has one gate, and `PackedKenian` has one per replica.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from kenian.optim.gate_samples import RepeatCounter, Samples


class Gate:
    """`gate="none"`, the published rule, is always open."""

    defaults: ClassVar[Mapping[str, float]] = {"correction_cap": 0.1, "slice_beta": 0.95}
    reads_samples: ClassVar[bool] = False
    """Whether it needs `observe_samples` and `observe_loss`; probes then use their own gradient."""
    reads_norms: ClassVar[bool] = False
    """Whether it needs `observe_norms`."""

    is_open = True

    @property
    def needs_loss(self) -> bool:
        """Whether `observe_loss` must be called for this probe; valid after `observe_samples`."""
        return False

    @property
    def keeps_slices(self) -> bool:
        """Whether a slice computed now would be averaged into κ̂."""
        return True

    def observe_samples(self, samples: Samples, parameter_count: int, probe_interval: int) -> None:
        """Record a probe's samples, before its slice is computed."""

    def observe_loss(self, loss: float, fitted_ratio: float) -> None:
        """Record the loss on the probe's samples."""

    def observe_norms(self, slice_norm: float, average_norm: float, slice_beta: float) -> None:
        """Record |κ| and |κ̂|, after κ has been averaged into κ̂."""

    def state_dict(self) -> dict[str, Any]:
        """Return the gate's statistics as plain Python values."""
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class SignalGate(Gate):
    """`gate="snr"` is open while κ̂ is larger than noise would make it.

    With κ̂ = Σ w_i κ_i, the excess |κ̂|² - Σ w_i²|κ_i|² has mean zero if the slices are independent
    noise. Each probe adds a term to it, and the terms' squares estimate its variance.
    """

    THRESHOLD = 1.7
    """In standard errors. Noise alone exceeds it at no more than 5% of the probes."""

    reads_norms = True

    def __init__(self) -> None:
        self.is_open = False
        self.noise = self.excess = self.variance = 0.0

    def observe_norms(self, slice_norm: float, average_norm: float, slice_beta: float) -> None:
        decay = slice_beta**2
        self.noise = decay * self.noise + ((1 - slice_beta) * slice_norm) ** 2
        excess = average_norm**2 - self.noise
        self.variance = decay**2 * self.variance + (excess - decay * self.excess) ** 2
        self.excess = excess
        self.is_open = excess > self.THRESHOLD * math.sqrt(self.variance)


class OverfittingGate(Gate):
    """`gate="auto"` is open while the model can overfit: its samples have been trained on
    about three times, it has at least as many parameters as they have targets, and their
    loss is at most `fitted_ratio` times the first probe's.

    Probes cover a fraction f of the training samples, so after p epochs about (p - 1)f/2 of the
    probed samples have been probed again. f assumes that a probe uses a quarter of a batch.
    """

    MIN_EPOCHS = 3
    PROBED_FRACTION = 0.25
    MIN_REPEATS = 5
    LOSS_WEIGHT = 0.25
    """The weight of one probe in the moving average of the loss."""

    defaults: ClassVar[Mapping[str, float]] = {"correction_cap": 0.2, "slice_beta": 0.25}
    reads_samples = True

    forced_state: bool | None = None
    """If not None, forces `is_open` to this value, so that each state can be timed."""

    def __init__(self) -> None:
        self.is_open = self._can_overfit = False
        self.repeat_counter = RepeatCounter()
        self.first_loss: float | None = None
        self.average_loss: float | None = None

    @property
    def needs_loss(self) -> bool:
        return self._can_overfit or self.first_loss is None

    @property
    def keeps_slices(self) -> bool:
        return self.is_open

    def observe_samples(self, samples: Samples, parameter_count: int, probe_interval: int) -> None:
        if not len(samples.fingerprints):
            return
        self.repeat_counter.add(samples.fingerprints)
        distinct, repeated, retained_fraction = self.repeat_counter.get_counts()
        min_repeats = distinct * (self.MIN_EPOCHS - 1) * self.PROBED_FRACTION / probe_interval / 2
        self._can_overfit = repeated >= max(min_repeats, self.MIN_REPEATS)
        if self._can_overfit:
            # The birthday estimate n²/2r while repeats are few, and n once all are repeats.
            data_size = distinct * (distinct + repeated) / (2 * repeated) / retained_fraction
            target_count = data_size * samples.targets / len(samples.fingerprints)
            self._can_overfit = parameter_count >= target_count
        self.is_open &= self._can_overfit
        if self.forced_state is not None:
            self.is_open = self._can_overfit = self.forced_state

    def observe_loss(self, loss: float, fitted_ratio: float) -> None:
        if not math.isfinite(loss):
            return
        if self.first_loss is None:
            self.first_loss = loss
        if self._can_overfit and self.forced_state is None:
            previous = loss if self.average_loss is None else self.average_loss
            self.average_loss = previous + self.LOSS_WEIGHT * (loss - previous)
            self.is_open = self.average_loss <= fitted_ratio * self.first_loss

    def state_dict(self) -> dict[str, Any]:
        return {
            "is_open": self.is_open,
            "can_overfit": self._can_overfit,
            "fingerprints": self.repeat_counter.fingerprints.tolist(),
            "losses": [self.first_loss, self.average_loss],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.is_open, self._can_overfit = state["is_open"], state["can_overfit"]
        self.repeat_counter = RepeatCounter(state["fingerprints"])
        self.first_loss, self.average_loss = state["losses"]


GATE_TYPES: Mapping[str, type[Gate]] = {"auto": OverfittingGate, "snr": SignalGate, "none": Gate}
GATES = tuple(GATE_TYPES)


def create_gate(name: str, state: Mapping[str, Any] | None = None) -> Gate:
    """Create the gate called `name`, restoring `state` (from its `state_dict`) if given."""
    gate = GATE_TYPES[name]()
    if state is not None:
        if state.keys() != gate.state_dict().keys():
            raise ValueError(f"the saved gate state ('evidence') does not match gate={name!r}")
        gate.load_state_dict(state)
    return gate
