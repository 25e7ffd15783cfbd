"""Kenian for a pack: replicas of one model, stacked along a first dimension."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenian.objective import Batch
from kenian.optim.diagnostics import Diagnostics
from kenian.optim.gate_samples import Samples, read_samples
from kenian.optim.gates import Gate, create_gate
from kenian.optim.probe_scheduler import ProbeScheduler, Replica, create_counters
from kenian.optim.settings import Settings, get_kernel_settings
from kenian.optim.slices import Moments
from kenian_kernels import Setting, Slot, Update, create_state_buffer
from kenian_kernels.layout import Floats

NamedTensors = Mapping[str, Tensor]
_COUNTER_KEYS = "probes", "dropped_probes"
GradientFn = Callable[[], tuple[Tensor, NamedTensors]]


class PackedKenian:
    """Updates parameters shaped `[replica, ...]` in place, each replica with its own settings.

    A replica follows `Kenian` to rounding, or `AdamW` if its cap is 0. No value in one replica, NaN
    included, affects another.

    Args:
        params: The stacked parameters by name.
        settings: One `Settings` per replica.
        backend: `cpu`, `triton`, `cuda` or `torch`. With `auto` the parameters' device decides.
        capturable: Allow a CUDA graph to capture `execute_step`.
        no_decay: The names of the parameters that get no weight decay.

    Raises:
        ValueError: If a parameter's first dimension is not `len(settings)`, or `no_decay` has an
            unknown name.

    Examples:
        >>> params = {"w": torch.zeros(2, 1)}
        >>> pack = PackedKenian(params, [Settings(lr=lr, correction_cap=0) for lr in (0.1, 0.2)])
        >>> pack.step({"w": torch.ones(2, 1)})
        >>> params["w"].flatten()
        tensor([-0.1000, -0.2000])
    """

    def __init__(
        self,
        params: NamedTensors,
        settings: Sequence[Settings],
        *,
        backend: str = "auto",
        capturable: bool = False,
        no_decay: Collection[str] = (),
    ) -> None:
        if not params or not settings:
            raise ValueError("params and settings must each have at least one entry")
        for name, param in params.items():
            if param.shape[:1] != (len(settings),):
                raise ValueError(
                    f"{name} has shape {tuple(param.shape)}, but its first dimension "
                    f"must equal the replica count, {len(settings)}"
                )
        if unknown := sorted(set(no_decay) - params.keys()):
            raise ValueError(f"no_decay names {unknown[0]!r}, which is not in params")
        self.settings, self._backend = tuple(settings), backend
        self.capturable, self._no_decay = capturable, frozenset(no_decay)
        buffer_count = 3 if any(replica.correction_cap for replica in settings) else 2
        self._slots = {
            name: Slot(param, *(create_state_buffer(param) for _ in range(buffer_count)))._replace(  # type: ignore[arg-type]
                group=int(name in no_decay)
            )
            for name, param in params.items()
        }
        self._update = Update(list(self._slots.values()), len(settings), backend, capturable)
        self._table = np.array([[get_kernel_settings(vars(replica)) for replica in settings]])
        self._lr = self._last_lr.copy()
        self._scheduler = ProbeScheduler(
            [
                Replica(vars(replica) | create_counters(), create_gate(replica.gate))
                for replica in settings
            ]
        )
        self.steps = 0
        self._refresh_schedule()

    @property
    def _last_lr(self) -> Floats:
        return self._table[0, :, Setting.LR]

    @property
    def gates(self) -> list[Gate]:
        """The gates of the replicas whose cap is above zero."""
        return [gate for values, gate in self._scheduler.replicas if values["correction_cap"]]

    @property
    def probe_costs(self) -> list[float]:
        """Each replica's total probe cost, in gradient evaluations on one probe batch."""
        return self._get_replica_values("probe_cost")

    @property
    def probe_due(self) -> bool:
        """Whether any replica needs a probe before the next step."""
        return self.steps >= self._next_probe

    def probe(
        self,
        grads: NamedTensors,
        slice_fn: Callable[[dict[str, Tensor]], NamedTensors],
        batch: Batch | None = None,
        gradient_fn: GradientFn | None = None,
        *,
        sample_ids: Tensor | None = None,
    ) -> None:
        """Average `slice_fn(direction)` into the replicas whose probe is due, if any is.

        Args:
            grads: The training gradients, which give the first probe's direction. Later probes
                follow the last base step.
            slice_fn: Returns the slices along a direction that has unit norm in each replica, or is
                zero for a replica that needs no slice. A missing name counts as a zero slice.
            batch: The probe's batch, shaped `[replica, sample, ...]`, for `gate="auto"`.
            gradient_fn: Returns each replica's loss and gradients on `batch`, for `gate="auto"`.
            sample_ids: The samples' indices in the data set, shaped `[replica, sample]`.

        Raises:
            ValueError: If a slice has the wrong shape, or `gate="auto"` lacks an argument.
        """
        if not self.probe_due:
            return
        settings = self._table[0, :, : Setting.WEIGHT_DECAY]
        source = _PackSource(
            self._slots, self.steps, settings, grads, batch, sample_ids, gradient_fn
        )
        if (direction := self._scheduler.choose_direction(self.steps, source)) is not None:
            named_slices = slice_fn(source.split_by_name(direction.tensors[0]))
            averages = {name: _get_buffers(slot)[2] for name, slot in self._slots.items()}
            slices = [_get_slice(named_slices, name, average) for name, average in averages.items()]
            self._scheduler.update_slice_average(direction, [*averages.values()], slices)
        self._scheduler.mark_probed(self.steps)
        self._refresh_schedule()

    def step(self, grads: NamedTensors, lr_scale: float | Sequence[float] = 1.0) -> None:
        """Call `stage_step(lr_scale)` and `execute_step(grads)`."""
        self.stage_step(lr_scale)
        self.execute_step(grads)

    def stage_step(self, lr_scale: float | Sequence[float] = 1.0) -> None:
        """Increment `steps` and upload the scalars, before each `execute_step` or graph replay.

        Args:
            lr_scale: The factor on the learning rate, for all replicas or for each.

        Raises:
            RuntimeError: If a probe is due.
        """
        if self.probe_due:
            raise RuntimeError("a probe is due: call probe(grads, slice_fn) before every step")
        if not self._update.is_current() or self._update.capturable != self.capturable:
            slots, captured = list(self._slots.values()), self._update.captured_updates
            self._update = Update(slots, len(self.settings), self._backend, self.capturable)
            self._update.captured_updates = captured
        np.multiply(self._lr, lr_scale, out=self._last_lr)
        table = self._table
        if self._no_decay:
            table = table.repeat(2, axis=0)
            table[1, :, Setting.WEIGHT_DECAY] = 0
        self._update.stage([self.steps + 1] * len(self._slots), table)
        self.steps += 1

    def execute_step(self, grads: NamedTensors) -> None:
        """Apply the staged step. `grads` are only read, and a CUDA graph may capture this."""
        self._update.execute([grads[name] for name in self._slots])

    def get_step_tensors(self) -> list[Tensor]:
        """Return the tensors that `execute_step` modifies; see `AdamW.get_step_tensors`."""
        return self._update.get_written_tensors()

    def select_replicas(self, indices: Sequence[int], params: NamedTensors) -> "PackedKenian":
        """Return a pack that resumes the replicas at `indices` bit for bit.

        Args:
            indices: The replicas to keep, in their new order.
            params: Their parameters, stacked in that order.
        """
        rows, state = list(indices), self.state_dict()

        def select_rows(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows]

        pack = PackedKenian(
            params,
            select_rows(self.settings),
            backend=self._backend,
            capturable=self.capturable,
            no_decay=self._no_decay,
        )
        selected = {
            key: select_rows(state[key])
            for key in ("settings", "last_lr", "evidence", "probe_costs")
        }
        selected["counters"] = [self.steps, *map(select_rows, state["counters"][1:])]
        buffers = {
            name: [buffer[rows] for buffer in state["state"][name][: len(_get_buffers(slot))]]
            for name, slot in pack._slots.items()
        }
        pack.load_state_dict(selected | {"state": buffers})
        pack._update.statistics.copy_(self._update.statistics[rows])
        return pack

    def diagnostics(self) -> list[Diagnostics]:
        """Return each replica's correction statistics for the last step."""
        rows = zip(self._update.statistics.tolist(), self._table[0, :, Setting.CAP], strict=True)
        return self._scheduler.get_diagnostics(
            [row if cap and self.steps else None for row, cap in rows]
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state from which a pack with equal parameters and settings resumes exactly."""
        self._scheduler.synchronize_counters()
        replicas = self._scheduler.replicas
        counts = (
            [replica.next_probe for replica in replicas],
            *map(self._get_replica_values, _COUNTER_KEYS),
        )
        return {
            "state": {name: _get_buffers(slot) for name, slot in self._slots.items()},
            "settings": [vars(settings).copy() for settings in self.settings],
            "last_lr": self._last_lr.tolist(),
            "evidence": [gate.state_dict() for _, gate in replicas],
            "counters": [self.steps, *counts],
            "probe_costs": self.probe_costs,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a saved state, including its `correction_cap` and `fitted_ratio` values.

        Raises:
            ValueError: If the other settings, the names or the shapes differ from this pack's.
        """
        current = self.state_dict()
        saved_settings = tuple(Settings(**fields) for fields in state_dict["settings"])
        expected = [*map(_get_fixed_settings, self.settings)]
        if [*map(_get_fixed_settings, saved_settings)] != expected:
            raise ValueError("the saved pack's replica count or settings differ from this pack's")
        if _get_shapes(state_dict["state"]) != _get_shapes(current["state"]):
            raise ValueError("the saved pack's parameter names or shapes differ from this pack's")
        gates = list(map(create_gate, (s.gate for s in self.settings), state_dict["evidence"]))
        for name, buffers in current["state"].items():
            for buffer, saved in zip(buffers, state_dict["state"][name], strict=True):
                buffer.copy_(saved)
        self.settings = saved_settings
        for (values, _), settings in zip(self._scheduler.replicas, saved_settings, strict=True):
            values.update(vars(settings))
        self.steps, *columns = state_dict["counters"]
        rows = zip(
            self._scheduler.replicas, gates, state_dict["probe_costs"], *columns, strict=True
        )
        for index, ((values, _), gate, cost, due_step, *counts) in enumerate(rows):
            last_step = due_step - values["probe_interval"] if 0 < due_step < math.inf else None
            values.update(zip(_COUNTER_KEYS, counts, strict=True))
            values.update(last_probe=last_step, probe_cost=cost)
            self._scheduler.replicas[index] = Replica(values, gate)
        self._last_lr[:] = state_dict["last_lr"]
        self._refresh_schedule()

    def _get_replica_values(self, name: str) -> list[Any]:
        return [values[name] for values, _ in self._scheduler.replicas]

    def _refresh_schedule(self) -> None:
        """Cache the effective caps and the next probe step, which change only at a probe."""
        replicas = self._scheduler.replicas
        self._table[0, :, Setting.CAP] = [v["correction_cap"] * g.is_open for v, g in replicas]
        self._next_probe = min(replica.next_probe for replica in replicas)


@dataclass
class _PackSource:
    """A `ProbeSource` with one flat row per replica, since small tensors are overhead-bound."""

    slots: Mapping[str, Slot]
    steps: int
    settings: Floats
    grads: NamedTensors
    batch: Batch | None
    sample_ids: Tensor | None
    gradient_fn: GradientFn | None

    def __post_init__(self) -> None:
        self._sizes = [slot.param.numel() // len(self.settings) for slot in self.slots.values()]
        self.size = sum(self._sizes)

    def get_moments(self) -> list[Moments]:
        m, v = (
            _flatten_replicas([_get_buffers(slot)[index] for slot in self.slots.values()])
            for index in (0, 1)
        )
        return [Moments(m, v, self.steps, *self.settings.T)]

    def get_training_gradients(self) -> list[Tensor]:
        return self._flatten_gradients(self.grads)

    def get_samples(self) -> list[Samples]:
        if self.batch is None or self.gradient_fn is None:
            raise ValueError("gate='auto' needs the probe's `batch` and its `gradient_fn`")
        return read_samples(self.batch, self.sample_ids, len(self.settings))

    def compute_losses_and_gradients(self) -> tuple[Tensor, list[Tensor]]:
        assert self.gradient_fn is not None
        losses, grads = self.gradient_fn()
        return losses, self._flatten_gradients(grads)

    def split_by_name(self, rows: Tensor) -> dict[str, Tensor]:
        chunks = zip(self.slots.items(), rows.split(self._sizes, dim=1), strict=True)
        return {
            name: chunk.reshape(slot.param.shape).to(slot.exp_avg.dtype).contiguous()
            for (name, slot), chunk in chunks
        }

    def _flatten_gradients(self, grads: NamedTensors) -> list[Tensor]:
        converted = [grads[name].detach().to(slot.exp_avg) for name, slot in self.slots.items()]
        return [_flatten_replicas(converted)]


def _get_fixed_settings(settings: Settings) -> Settings:
    return replace(settings, correction_cap=float(bool(settings.correction_cap)), fitted_ratio=1.0)


def _get_slice(slices: NamedTensors, name: str, average: Tensor) -> Tensor:
    new_slice = slices[name] if name in slices else torch.zeros_like(average)
    if new_slice.shape != average.shape:
        raise ValueError(
            f"the slice of {name} has shape {tuple(new_slice.shape)}, not {tuple(average.shape)}"
        )
    return new_slice


def _get_buffers(slot: Slot) -> list[Tensor]:
    return [buffer for buffer in slot[1:4] if buffer is not None]


def _flatten_replicas(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], dim=1)


def _get_shapes(state: Mapping[str, Sequence[Tensor]]) -> dict[str, list[torch.Size]]:
    return {name: [buffer.shape for buffer in buffers] for name, buffers in state.items()}
