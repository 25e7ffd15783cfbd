"""The Kenian optimizer: AdamW plus a capped third-order correction."""

import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from kenian.objective import CountFn, LossFn, Objective, Ranks
from kenian.optim.adamw import AdamW
from kenian.optim.attachment import Attachment
from kenian.optim.diagnostics import Diagnostics
from kenian.optim.gates import GATE_TYPES, Gate, create_gate
from kenian.optim.probe_scheduler import ProbeDirection, ProbeScheduler, Replica, create_counters
from kenian.optim.probes import MissingProbeError, Probe, ProbeRound
from kenian.optim.settings import FITTED_RATIO, check_choice, check_count, resolve_gate_defaults
from kenian.optim.single import SingleSource
from kenian.optim.wrappers import GroupFinder
from kenian.taylor.contexts import use_eager_mode
from kenian.taylor.route import METHODS, Route
from kenian.torch_internals import is_called_by_grad_scaler

_PROBE_INSTRUCTIONS = (
    "Call optimizer.probe(model, loss_fn, (inputs, targets)) before every optimizer.step(); "
    "it does nothing unless a probe is due. A model that returns its own loss needs only "
    "optimizer.attach(model), and to be called in training mode. For plain AdamW, set "
    "correction_cap=0."
)
_TOLERANCE = 0.03  # for a finite-difference slice; κ̂'s minibatch noise is far larger


@dataclass
class _ProbeState:
    """Transient state between calls, in one object so that optimizer wrappers share it."""

    round: ProbeRound | None = None
    direction: ProbeDirection | None = None
    objective: tuple[tuple[Any, ...], Objective] | None = None
    route: Route | None = None
    hook: RemovableHandle | None = None
    find_group: GroupFinder = field(default_factory=GroupFinder)
    has_corrected: bool = False


class Kenian(AdamW):
    """AdamW plus a capped third-order correction, by Tasmai Keni (github.com/tasmaikeni13/Kenian).

        D = sqrt(v̂) + eps        Δ0 = -lr · m̂ / D        Δ = Δ0 - s · κ̂ / D
        s = min(½|Δ0|₂², the largest s with |Δ - Δ0|_D <= correction_cap · |Δ0|_D)

    κ̂ is a moving average of the slices ∇³L[u, u, ·] that `probe` measures along the last base
    step, u = Δ0 / |Δ0|₂. Norms run over all parameters, and |x|_D² = Σ x_i² D_i. Only `lr`,
    `betas`, `eps` and `weight_decay` may differ between parameter groups.

    Args:
        params: The parameters, or dictionaries that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the denominator D.
        weight_decay: The decoupled weight decay.
        correction_cap: The correction's largest size, relative to the base step. 0 gives AdamW.
            The default is 0.2 with `gate="auto"`, and otherwise 0.1.
        probe_interval: The number of steps between probes.
        slice_beta: The decay rate of κ̂ per probe: 0.25 with `gate="auto"`, and otherwise 0.95.
        gate: When the correction is applied. `none`, the published rule: always. `snr`: while κ̂
            is significantly above noise. `auto`: once probed samples recur and the model is
            large enough to memorize them; until then the step is AdamW's. With `auto`, u is the
            step for the probe batch's own gradient instead of Δ0.
        fitted_ratio: `auto` opens only if the loss is at most this times the first probe's.
        max_grad_norm: Clip the global gradient norm inside the update.
        probe_method: `taylor` is exact, and is verified at the first probe. `central` uses finite
            differences of gradients. `auto` is `taylor` if it passes, and otherwise `central`.
        seed: The seed of the probes' dropout masks.
        backend: `cpu`, `triton`, `cuda` or `torch`. With `auto` the parameters' device decides.
        capturable: Allow a CUDA graph to capture the update; see `stage_step`. Probes run
            outside the graph: call `probe` before `stage_step`.

    Raises:
        ValueError: If a setting is out of range, or a parameter is listed twice.

    Examples:
        >>> model, loss_fn = nn.Sequential(nn.Linear(4, 1), nn.Tanh()), nn.MSELoss()
        >>> inputs, targets = torch.randn(16, 4), torch.randn(16, 1)
        >>> optimizer = Kenian(model.parameters(), lr=1e-3, gate="none")
        >>> for _ in range(20):
        ...     optimizer.zero_grad()
        ...     loss_fn(model(inputs), targets).backward()
        ...     optimizer.probe(model, loss_fn, (inputs[:4], targets[:4]))
        ...     optimizer.step()
        >>> optimizer.diagnostics().probes
        2
    """

    _BUFFERS: ClassVar[tuple[str, ...]] = (*AdamW._BUFFERS, "slice_avg")
    _GLOBAL_SETTINGS: ClassVar[tuple[str, ...]] = (
        *AdamW._GLOBAL_SETTINGS,
        *("correction_cap", "probe_interval", "slice_beta", "gate", "fitted_ratio"),
        *("probe_method", "seed"),
    )
    _COUNTERS: ClassVar[tuple[str, ...]] = (*create_counters(), "steps", "overdue")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        correction_cap: float | None = None,
        probe_interval: int = 10,
        slice_beta: float | None = None,
        gate: str = "auto",
        *,
        fitted_ratio: float = FITTED_RATIO,
        max_grad_norm: float | None = None,
        probe_method: str = "auto",
        seed: int = 0,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "correction_cap": correction_cap,
            "probe_interval": probe_interval,
            "slice_beta": slice_beta,
            "gate": gate,
            "fitted_ratio": fitted_ratio,
            "probe_method": probe_method,
            "seed": seed,
        }
        self._initialize_groups(
            params, defaults | resolve_gate_defaults(defaults), backend, capturable
        )
        self._first_group.update(create_counters(), steps=0, overdue=0)
        self._stored_scheduler = ProbeScheduler(
            [Replica(self._first_group, create_gate(gate))], warns=True
        )
        self._probing = _ProbeState()

    @property
    def _scheduler(self) -> ProbeScheduler:
        """The scheduler, synchronized with `param_groups`, which callers modify and replace."""
        replicas, first_group = self._stored_scheduler.replicas, self._first_group
        values, gate = replicas[0]
        if type(gate) is not GATE_TYPES.get(name := first_group["gate"]):
            check_choice("gate", name, GATE_TYPES)
            replicas[0] = Replica(first_group, create_gate(name))
        elif values is not first_group:
            replicas[0] = Replica(first_group, gate)
        return self._stored_scheduler

    @property
    def _gate(self) -> Gate:
        return self._scheduler.replicas[0].gate

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True for `GradScaler`, which then calls `step` on overflow, so that it drops its probes.

        Lightning reads the same attribute, and if it is True refuses to clip gradients. PyTorch has
        no other notification of a skipped step, so the value depends on the reader.
        """
        return is_called_by_grad_scaler()

    @property
    def gates(self) -> list[Gate]:
        """`[gate]`, or `[]` if `correction_cap == 0`."""
        return [self._gate] if self._first_group["correction_cap"] else []

    @property
    def probe_cost(self) -> float:
        """The cost of the latest probes, in gradient evaluations on the same samples."""
        return float(self._first_group["probe_cost"])

    @property
    def probe_due(self) -> bool:
        """Whether `probe` would compute anything now. A missed probe stays due."""
        return bool(self._first_group["steps"] >= self._scheduler.replicas[0].next_probe)

    @property
    def has_probe(self) -> bool:
        """Whether a probe has been recorded for the next step."""
        return self._probing.round is not None

    @property
    def probe_route(self) -> str | None:
        """The slice method in use, `taylor` or `central`; None before the first probe."""
        return None if self._probing.route is None else self._probing.route.selected_method

    def probe(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        batch: Any,
        count_fn: CountFn | None = None,
        *,
        sample_ids: Tensor | None = None,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        """Measure the slice on `batch` for the next `step`, if a probe is due.

        Gradients, buffers and the global random state are unchanged. Several calls before one step
        are averaged by their target counts. The first probe needs the full gradient, so it is
        evaluated inside `step`, as is every probe with `gate="auto"`.

        Args:
            model: A module that holds every parameter of this optimizer.
            loss_fn: `loss_fn(outputs, targets)`, or None if the model returns its own loss.
            batch: `(inputs, targets)`, or the model's arguments if `loss_fn` is None. With
                `gate="auto"` it must be part of the step's batch, since the gate counts repeats.
                On several ranks it is this rank's shard, which may be empty.
            count_fn: `count_fn(targets)` overrides the detected target count.
            sample_ids: Each sample's index in the data set, if augmentation or padding alters it.
            process_group: The ranks that share the probe. By default, those of the model's
                `DistributedDataParallel` wrapper. Every rank must call `probe` at the same steps.

        Raises:
            BatchError: If `batch` does not fit `model` or `loss_fn`.
            UnsupportedModelError: If the parameters are sharded.
        """
        if not self.probe_due:
            return
        objective = self._get_objective(model, loss_fn, count_fn)
        probe, state = Probe(objective, batch, sample_ids), self._probing
        probe_round = state.round or self._start_round(process_group or objective.group)
        with use_eager_mode():
            has_stepped = self._first_group["steps"] > 0
            if has_stepped and not (probe_round.has_direction or self._gate.reads_samples):
                self._set_probe_direction(probe_round)
            probe_round.add(probe)
        state.round = probe_round

    def attach(self, model: nn.Module, *, share: float = 0.25) -> RemovableHandle:
        """Take the probe batches from the training calls of `model`, instead of from `probe`.

        A call counts if the model is in training mode and gradients are enabled. The probes are
        evaluated inside `step`. Attaching another model detaches this one.

        Args:
            model: A module that returns its own loss, or one that a Hugging Face `Trainer` trains
                with `label_smoothing_factor` or `compute_loss_func`.
            share: The fraction of each call's samples to probe, from the start of the batch.

        Returns:
            A handle whose `remove()` detaches the model.

        Raises:
            ValueError: If `share` is not in (0, 1].
        """
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share!r}")
        self._get_objective(model, None, None)
        if self._probing.hook is not None:
            self._probing.hook.remove()
        hook = Attachment(self._queue_attached_batch, share)
        self._probing.hook = model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        return self._probing.hook

    def diagnostics(self) -> Diagnostics:
        """Return the last step's correction statistics. On a GPU this waits for that step."""
        update = self._update if self._probing.has_corrected else None
        return self._scheduler.get_diagnostics(
            [None if update is None else update.statistics[0].tolist()]
        )[0]

    def _queue_attached_batch(self, model: nn.Module, loss_fn: LossFn | None, batch: Any) -> None:
        """Queue a batch of the attached model for `step`, since its forward pass is running."""
        objective, state = self._get_objective(model, loss_fn, None), self._probing
        state.round = state.round or self._start_round(objective.group)
        with use_eager_mode():
            state.round.add(Probe(objective, batch))

    def _get_objective(self, *arguments: Any) -> Objective:
        """Reuse the last objective for equal `arguments`, since it caches its loss weighting."""
        state = self._probing
        if state.objective is None or state.objective[0] != arguments:
            state.objective = arguments, Objective(*arguments)
        return state.objective[1]

    def _start_round(self, group: "distributed.ProcessGroup | None") -> ProbeRound:
        state, first_group = self._probing, self._first_group
        if state.route is None or state.route.method != first_group["probe_method"]:
            state.route = Route(first_group["probe_method"], _TOLERANCE)
        ranks = Ranks(group or state.find_group(self._get_parameters()))
        return ProbeRound(state.route, first_group["seed"], first_group["steps"], ranks)

    def _should_step(self) -> bool:
        """Discard the probes of a skipped step, and otherwise undo `GradScaler`'s scale."""
        if not super()._should_step() or getattr(self, "found_inf", False):
            self._probing.round = None
            return False
        if (scale := getattr(self, "grad_scale", None)) is not None:
            with torch.no_grad():
                for grad in (p.grad for p in self._get_parameters() if p.grad is not None):
                    grad.div_(scale.to(grad.device))
        return True

    def _needs_all_parameters(self) -> bool:
        return bool(self.gates) or super()._needs_all_parameters()

    def _stage_scalars(self) -> None:
        state, first_group = self._probing, self._first_group
        probe_round, state.round = state.round, None
        if probe_round is not None:
            with use_eager_mode():
                self._finish_round(probe_round)
        elif self.probe_due:
            self._handle_missing_probe()
        is_open = self._gate.is_open
        self._stage_update(is_open=is_open)
        first_group["steps"] += 1
        state.has_corrected = is_open and first_group["correction_cap"] > 0

    def _set_probe_direction(self, probe_round: ProbeRound) -> None:
        first_group = self._first_group
        source = SingleSource(self, probe_round, uses_next_step=self._gate.reads_samples)
        first_group["probe_cost"] = 0.0
        self._probing.direction = direction = self._scheduler.choose_direction(
            first_group["steps"], source
        )
        probe_round.set_direction(
            source.averages,
            None if direction is None else source.key_by_parameter(direction.tensors),
        )

    def _finish_round(self, probe_round: ProbeRound) -> None:
        for param in self._get_parameters():  # the ranks agree on which have a gradient only now
            if param.grad is not None and not self.state[param]:
                self._initialize_state(param)
        if not probe_round.has_direction:
            self._set_probe_direction(probe_round)
        direction, self._probing.direction = self._probing.direction, None
        if direction is not None and (slices := probe_round.reduce_slices()):
            averages = [self.state[param]["slice_avg"][None] for param in slices]
            self._scheduler.update_slice_average(
                direction, averages, [new_slice[None] for new_slice in slices.values()]
            )
        self._scheduler.mark_probed(self._first_group["steps"])
        self._first_group["overdue"] = 0

    def _handle_missing_probe(self) -> None:
        """Raise or warn after one step of delay, which loops that probe after `step` need."""
        first_group = self._first_group
        if first_group["overdue"] and first_group["last_probe"] is None:
            raise MissingProbeError(
                f"Kenian has had no probe, so it would be AdamW. {_PROBE_INSTRUCTIONS}"
            )
        if first_group["overdue"] == first_group["probe_interval"]:
            message = (
                f"Kenian's slice is stale: no probe for a whole interval. {_PROBE_INSTRUCTIONS}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        first_group["overdue"] += 1

    def _get_parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_choice("probe_method", group["probe_method"], METHODS)
        check_count("seed", group["seed"], 0)
        create_gate(group["gate"], group.get("evidence"))  # validates a saved group

    def state_dict(self) -> dict[str, Any]:
        """Return PyTorch's state dictionary, with the gate's state as `evidence` in group 0."""
        self._scheduler.synchronize_counters()
        self._first_group["evidence"] = self._gate.state_dict()  # too large for logged groups
        try:
            return super().state_dict()
        finally:
            del self._first_group["evidence"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a saved state. With a state of AdamW, κ̂ starts at zero.

        Raises:
            ValueError: If the state does not match the parameters. Nothing is changed then.
        """
        self._scheduler.synchronize_counters()
        super().load_state_dict(state_dict)

    def _finish_loading(self) -> None:
        first_group = self._first_group
        gate = create_gate(first_group["gate"], first_group.pop("evidence", None))
        self._stored_scheduler.replicas[0] = Replica(first_group, gate)
        self._probing.round, self._probing.has_corrected = None, False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_stored_scheduler": self._scheduler,
            "_probing": _ProbeState(),
        }
