"""AdamW on the fused update. `Kenian` adds its correction to this class."""

from collections.abc import Callable
from dataclasses import fields
from operator import itemgetter
from typing import Any, ClassVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from kenian.optim.settings import Settings, check_choice, get_kernel_settings
from kenian.optim.wrappers import check_not_sharded
from kenian.torch_internals import add_param_group
from kenian_kernels import BACKENDS, Slot, Update, create_state_buffer, is_capturing


class AdamW(Optimizer):
    """AdamW on the fused update.

    It equals `torch.optim.AdamW` to rounding, and `Kenian(correction_cap=0)` bit for bit. Each
    parameter's state has the same keys as there: `step` (an int), `exp_avg` and `exp_avg_sq`.

    Args:
        params: The parameters, or dictionaries that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the denominator.
        weight_decay: The decoupled weight decay.
        max_grad_norm: Clip the global gradient norm inside the update, as `clip_grad_norm_` would
            before it, but without modifying `.grad`.
        backend: `cpu`, `triton`, `cuda` or `torch`. With `auto` the parameters' device decides.
        capturable: Allow a CUDA graph to capture the update; see `stage_step`. `load_state_dict`
            then copies into the existing state tensors, so that a graph stays valid.

    Raises:
        ValueError: If a setting is out of range, or a parameter is listed twice.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = AdamW([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 6)
        -0.1
    """

    _BUFFERS: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    _GLOBAL_SETTINGS: ClassVar[tuple[str, ...]] = ("max_grad_norm",)
    _COUNTERS: ClassVar[tuple[str, ...]] = ()
    """Keys that only the first group has. They are stored there so that checkpoints hold them."""

    # No instance attribute may have a default here: it would shadow the optimizer's value in
    # Lightning's wrapper, a subclass that delegates only missing attributes to the optimizer.
    _update: Update | None
    _update_key: list[int] | None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._initialize_groups(
            params, {**defaults, "max_grad_norm": max_grad_norm}, backend, capturable
        )

    def _initialize_groups(
        self, params: ParamsT, defaults: dict[str, Any], backend: str, capturable: bool = False
    ) -> None:
        check_choice("backend", backend, BACKENDS)
        self.backend, self.capturable = backend, capturable
        self._update = self._update_key = None
        self._counter_group: list[dict[str, Any]] = []  # a list, so that wrappers share changes
        super().__init__(params, defaults)

    @property
    def _first_group(self) -> dict[str, Any]:
        """`param_groups[0]`, with the counters copied in if the caller rebuilt `param_groups`."""
        self._counter_group[:] = self._counter_group or self.param_groups[:1]
        previous = self._counter_group[0]
        if self.param_groups and (first := self.param_groups[0]) is not previous:
            first.update({key: previous[key] for key in self._COUNTERS})
            self._counter_group[0] = first
            for group in self.param_groups:  # a user-built group may have only AdamW's keys
                for name in self._GLOBAL_SETTINGS:
                    group.setdefault(name, previous[name])
        return self._counter_group[0]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, which inherits the global settings of the existing groups."""
        if self.param_groups:
            param_group = {k: self.param_groups[0][k] for k in self._GLOBAL_SETTINGS} | param_group
        add_param_group(self, param_group)
        try:
            self._check_group(param_group)
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise ValueError("a parameter is listed twice; give tied weights once")
            self._check_global_settings()
        except ValueError:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._take_step)()  # already fused, on raw addresses
        else:
            self._take_step()
        return loss

    def stage_step(self) -> None:
        """Run the host side of a step: increment the step count and upload the scalars.

        `step()` equals `stage_step()` followed by `execute_step()`, bit for bit. To use a CUDA
        graph, take one ordinary step, capture `execute_step()` with the backward pass, and call
        this method before every replay. The replay then uses the current `param_groups` settings.

        The step covers the parameters that have a gradient now or, if none has, those of the
        previous step.

        Raises:
            RuntimeError: If no parameter has ever had a gradient.
        """
        if not self._has_gradients() and self._update is None:
            raise RuntimeError("no parameter has a gradient yet; take the first step with step()")
        self._validate_step()
        self._stage_scalars()

    def execute_step(self) -> None:
        """Run the device side of a step: apply the staged update to the current gradients.

        Raises:
            RuntimeError: If `stage_step` did not precede it, or a staged parameter has no gradient.
        """
        if self._update is None:
            raise RuntimeError("no step is staged; take the first step with step()")
        grads = [grad for param in self._update.parameters if (grad := param.grad) is not None]
        if missing_count := len(self._update.parameters) - len(grads):
            raise RuntimeError(f"{missing_count} of the staged parameters have no gradient")
        self._update.execute(grads)

    def get_step_tensors(self) -> list[Tensor]:
        """Return the tensors that `execute_step` modifies.

        With `capturable=True`, restoring their values undoes it and leaves the step staged.
        """
        return [] if self._update is None else self._update.get_written_tensors()

    def _take_step(self) -> None:
        if is_capturing():
            self.execute_step()
            return
        self._validate_step()
        if self._should_step():
            self._stage_scalars()
            self.execute_step()

    def _should_step(self) -> bool:
        return self._has_gradients()

    def _stage_scalars(self) -> None:
        self._stage_update(is_open=False)

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for group in self.param_groups for p in group["params"])

    def _needs_all_parameters(self) -> bool:
        """Return whether the step depends on a norm over the whole model."""
        return self._first_group["max_grad_norm"] is not None

    def _validate_step(self) -> None:
        self._check_global_settings()
        if self._update is None and self._needs_all_parameters():
            check_not_sharded(self)

    def _stage_update(self, *, is_open: bool) -> None:
        previous = self._update
        previous_params = set(previous.parameters if previous and not self._has_gradients() else ())
        selected, states, skipped = [], [], []
        key: list[int] = [self.capturable]  # changes when the update must be prepared again
        settings = [get_kernel_settings(group, is_open) for group in self.param_groups]
        get_buffers = itemgetter(*self._BUFFERS)
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param.grad is None and not (previous_params and param in previous_params):
                    skipped.append(param)
                    continue
                state = self.state[param] or self._initialize_state(param)
                selected.append((param, index))
                states.append(state)
                key += index, id(param), *map(id, get_buffers(state))
        if self._update is None or key != self._update_key or not self._update.is_current():
            slots = [
                Slot(param, *get_buffers(self.state[param]))._replace(group=index)
                for param, index in selected
            ]
            self._update, self._update_key = Update(slots, 1, self.backend, self.capturable), key
            self._update.captured_updates = previous.captured_updates if previous else []
        self._update.stage([state["step"] + 1 for state in states], np.array(settings)[:, None])
        for state, (_, index) in zip(states, selected, strict=True):
            state["step"] += 1
            state["last_lr"] = settings[index][0]
        for param in skipped:
            if state := self.state.get(param):
                state["last_lr"] = 0.0

    def _initialize_state(self, param: Tensor) -> dict[str, Any]:
        buffers = {name: create_state_buffer(param) for name in self._BUFFERS}
        self.state[param] = state = buffers | {"step": 0, "last_lr": 0.0}
        return state

    def _check_group(self, group: dict[str, Any]) -> None:
        Settings(**{f.name: group[f.name] for f in fields(Settings) if f.name in self.defaults})
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise ValueError(f"{type(self).__name__} has no {option} option")

    def _check_global_settings(self) -> None:
        first = self._first_group
        for group in self.param_groups[1:]:
            for name in self._GLOBAL_SETTINGS:
                if group[name] != first[name]:
                    raise ValueError(
                        f"{name} applies to all parameters at once, but the groups have both "
                        f"{first[name]!r} and {group[name]!r}"
                    )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a saved state, which may be one of `torch.optim.AdamW`.

        Raises:
            ValueError: If the state does not match the parameters. Nothing is changed then.
        """
        states: dict[Tensor, dict[str, Any]] = {}

        def read_states(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return saved  # PyTorch raises its own error
            current_groups = [self._first_group, *self.param_groups[1:]]
            groups = [current | new for current, new in zip(current_groups, groups, strict=True)]
            for current, group in zip(current_groups, groups, strict=True):
                self._check_group(group)
                for param, index in zip(current["params"], group["params"], strict=True):
                    if entry := saved["state"].get(index):
                        states[param] = self._read_state(param, entry)
            # PyTorch would cast the state to the dtype of a 16-bit parameter, so withhold it.
            return {"state": {}, "param_groups": groups}

        previous_states = dict(self.state) if self.capturable else {}

        def install_states(_: Optimizer) -> None:
            for param, state in states.items():
                if previous := previous_states.get(param):
                    state.update(
                        {name: previous[name].copy_(state[name]) for name in self._BUFFERS}
                    )
            self.state.update(states)
            self._counter_group[0] = self.param_groups[0]
            self._finish_loading()

        # The caller's pre-hooks run before `read_states`, and its post-hooks after ours.
        with (
            self.register_load_state_dict_pre_hook(read_states),
            self.register_load_state_dict_post_hook(install_states, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _finish_loading(self) -> None:
        """Restore a subclass's attributes from the loaded `param_groups`."""

    def _read_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        if missing := {"step", *AdamW._BUFFERS} - saved.keys():
            raise ValueError(f"the saved state lacks {', '.join(sorted(missing))}")
        state: dict[str, Any] = {name: create_state_buffer(param) for name in self._BUFFERS}
        for name in state.keys() & saved.keys():
            if saved[name].shape != param.shape:
                raise ValueError(
                    f"the saved {name} has shape {tuple(saved[name].shape)}, "
                    f"but its parameter has shape {tuple(param.shape)}"
                )
            state[name].copy_(saved[name])
        return state | {"step": int(saved["step"]), "last_lr": saved.get("last_lr", 0.0)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "backend": self.backend,
            "capturable": self.capturable,
            "_counter_group": [self._first_group],
            "_update": None,
            "_update_key": None,
        }
