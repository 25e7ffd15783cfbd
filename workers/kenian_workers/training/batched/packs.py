"""Learners of several trials: with one fused update, or with an optimizer for each member.

A pack's `StackedModel` has `choose_width(member_count)` slots; spare slots repeat a member.
"""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kenian_workers.errors import InputError
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.plugins.workload import Recipe
from kenian_workers.torch_private import copy_tensors, list_tensors
from kenian_workers.training.batched.model import StackedModel
from kenian_workers.training.checkpoint import get_model_tensors
from kenian_workers.training.executors import CAPTURE_BY_DEVICE, Executor
from kenian_workers.training.inputs import compute_rate_factor
from kenian_workers.training.learner import Report, TrialSetup, read_diagnostics
from kenian_workers.training.step import ModelLearner, OptimizerSpec

REBUILD_COST_RATIO = 4.0  # narrowing a pack, with the check of its width, against building it

type Gradient = tuple[Tensor, Mapping[str, Tensor]]


class _Pack:
    def __init__(self, setups: Sequence[TrialSetup], choose_width: Callable[[int], int]) -> None:
        self._setups, self._workload, self._choose_width = setups, setups[0].workload, choose_width
        self.models = [setup.build_model() for setup in setups]
        self._active = list(range(len(setups)))
        self._slots = self._assign_slots()
        self._build_seconds = 0.0

    def drop_members(self, ended_flags: Sequence[bool], remaining_seconds: float) -> None:
        """Narrow the pack if that saves time. It never changes a result."""
        self._active = [index for index, has_ended in enumerate(ended_flags) if not has_ended]
        saving = remaining_seconds * (1 - len(self._active) / len(self._slots))
        is_worthwhile = saving > REBUILD_COST_RATIO * self._build_seconds
        if is_worthwhile and len(slots := self._assign_slots()) < len(self._slots):
            self._set_slots(slots)

    def _assign_slots(self) -> list[int]:
        spare_count = self._choose_width(len(self._active)) - len(self._active)
        return self._active + self._active[:1] * spare_count

    def _set_slots(self, slots: list[int]) -> None:
        start_time, self._slots = time.perf_counter(), slots
        setups, models = [self._setups[i] for i in slots], [self.models[i] for i in slots]
        self.stack = StackedModel(setups, models)
        self.executors = self.stack.executors
        self._build_seconds = time.perf_counter() - start_time

    def _get_fallbacks(self) -> list[str]:
        return [fallback for executor in self.executors for fallback in executor.fallbacks]


class FusedPack(_Pack):
    """A `Learner` whose optimizer declares a `batched` form. Its state is in the stack."""

    _recipes: list[Recipe]
    _recipe_indices: list[int]
    _loss_indices: Tensor | None
    _has_stepped: bool

    def __init__(self, setups: Sequence[TrialSetup], choose_width: Callable[[int], int]) -> None:
        super().__init__(setups, choose_width)
        self._registered = OPTIMIZERS[setups[0].choice.name]
        self.optimizers: list[Any] = []
        self._set_slots(self._slots)

    def run_step(self, step: int) -> Tensor:
        stack, optimizer = self.stack, self.optimizers[0]
        losses, self.gradients = stack.compute_gradients(step)
        if optimizer.probe_due:
            batch, ids = stack.get_probe_batch(), stack.batches.get_sample_ids(step)
            slice_fn, gradient_fn = stack.compute_slices, stack.compute_probe_gradients
            optimizer.probe(self.gradients, slice_fn, batch, gradient_fn, sample_ids=ids)
        factors = [compute_rate_factor(recipe, step) for recipe in self._recipes]
        optimizer.stage_step([factors[index] for index in self._recipe_indices])
        if self._has_stepped and not self.executors[0].is_eager:
            self._update()
        else:
            optimizer.execute_step(self.gradients)
        self._has_stepped = True
        return losses if self._loss_indices is None else losses[self._loss_indices]

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        self._copy_to_models()
        yield

    def get_reports(self) -> dict[int, Report]:
        optimizer, fallbacks = self.optimizers[0], self._get_fallbacks()
        row_fraction = self._workload.probe_size / self._workload.batch_size
        has_diagnostics = self._registered.capabilities.probes != "never"
        rows = zip(self._slots, optimizer.probe_costs, optimizer.diagnostics(), strict=True)
        return {
            index: Report(
                optimizer.steps + row_fraction * cost,
                read_diagnostics(diagnostics) if has_diagnostics else {},
                fallbacks,
            )
            for index, cost, diagnostics in rows
        }

    def state_dict(self) -> dict[str, Any]:
        optimizer_state = self.optimizers[0].state_dict()
        return {"slots": self._slots, "stack": self.stack.tensors, "optimizer": optimizer_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["slots"] != self._slots:
            self._set_slots(state["slots"])
        for name, tensor in self.stack.tensors.items():
            tensor.copy_(state["stack"][name])
        self.optimizers[0].load_state_dict(state["optimizer"])

    def _copy_to_models(self) -> None:
        for index in self._active:
            slot, tensors = self._slots.index(index), self._model_tensors[index]
            copy_tensors([*tensors.values()], [self.stack.tensors[name][slot] for name in tensors])

    def _set_slots(self, slots: list[int]) -> None:
        start_time, old_slots = time.perf_counter(), self._slots
        if self.optimizers:
            self._copy_to_models()
        super()._set_slots(slots)
        stack, setups = self.stack, [self._setups[index] for index in slots]
        if self.optimizers:
            optimizer = self.optimizers[0].select_replicas(
                [*map(old_slots.index, slots)], stack.trained
            )
        else:
            optimizer = self._build_optimizer(setups)
            self._model_tensors = [get_model_tensors(model.eval()) for model in self.models]
        if optimizer.gates:  # record the probes now, so that no step's time includes that
            _ = stack.slice_executor
            _ = (
                any(gate.reads_samples for gate in optimizer.gates)
                and stack.probe_gradient_executor
            )
        proxy = weakref.proxy(self)
        self._update = Executor(
            lambda: optimizer.execute_step(proxy.gradients) or [],
            lambda: [*optimizer.get_step_tensors(), *proxy.gradients.values()],
            CAPTURE_BY_DEVICE.get(self._workload.device.type) if optimizer.capturable else None,
            "The pack's update",
            self.models[0],
        )
        self.executors.append(self._update)
        self.optimizers, self._has_stepped = [optimizer], False
        self._recipes = list(dict.fromkeys(setup.recipe for setup in setups))
        self._recipe_indices = [self._recipes.index(setup.recipe) for setup in setups]
        self._loss_indices = None
        if slots != (members := list(range(len(self.models)))):
            indices = [slots.index(index) if index in slots else 0 for index in members]
            self._loss_indices = torch.tensor(indices, device=self._workload.device)
        self._build_seconds = time.perf_counter() - start_time

    def _build_optimizer(self, setups: Sequence[TrialSetup]) -> Any:
        build, name = self._registered.capabilities.batched, setups[0].choice.name
        assert build is not None
        arguments = [self._registered.bind_arguments(setup.choice.settings, {}) for setup in setups]
        try:
            return build(self.models[0], self.stack.trained, arguments)
        except ValueError as error:
            raise InputError(f"The optimizer {name!r} refuses its settings: {error}") from error


class Member(ModelLearner):
    """Takes a step's gradients from `sources` while there are any, and computes further ones."""

    def __init__(self, setup: TrialSetup, model: nn.Module, spec: OptimizerSpec) -> None:
        super().__init__(setup, model, spec)
        self.sources: list[Callable[[], Gradient]] = []
        self.parameters = dict(model.named_parameters())
        for group in self.optimizer.param_groups:  # PyTorch's default on a GPU, and faster here
            is_unset = group.get("foreach", False) is None and not group.get("fused")
            if is_unset and not (
                group.get("differentiable") or list_tensors(group | {"params": 0})
            ):
                group["foreach"] = True

    @property
    def can_share_gradients(self) -> bool:
        """Whether the optimizer needs no graph, and has neither hooked nor changed the model."""
        return not self.spec.create_graph and not self.has_changed_model

    def _compute_gradients(self, step: int, is_repeat: bool) -> tuple[Tensor, Tensor]:
        if not self.sources:
            return super()._compute_gradients(step, is_repeat)
        loss, gradients = self.sources.pop(0)()
        for name, parameter in self.parameters.items():
            parameter.grad = gradients.get(name)
        self._pass.cost += 1
        return loss, loss


class MemberPack(_Pack):
    """A `Learner` in which each member's optimizer steps on the batched model's gradients.

    An optimizer may move its weights before it calls its closure. So each member's closure first
    starts the next member's step, and the innermost one computes the gradients of all.
    """

    def __init__(
        self,
        setups: Sequence[TrialSetup],
        choose_width: Callable[[int], int],
        specs: Sequence[OptimizerSpec],
    ) -> None:
        super().__init__(setups, choose_width)
        self._set_slots(self._slots)
        self._members = list(map(Member, setups, self.models, specs))
        self.optimizers = [member.optimizer for member in self._members]
        self._nan = torch.full(
            (), math.nan, dtype=self._workload.dtype, device=self._workload.device
        )

    def run_step(self, step: int) -> Tensor:
        members, losses = self._members, [self._nan] * len(self._members)
        sharing = [index for index in self._active if members[index].can_share_gradients]
        before_step = [index for index in sharing if members[index].spec.closure != "first"]
        in_closure = [index for index in sharing if members[index].spec.closure != "never"]
        pending, errors = iter(self._active), []
        closure_gradients: dict[int, Gradient] = {}

        def run_pending_steps() -> None:
            with torch.enable_grad():
                for index in pending:
                    losses[index] = members[index].run_step(step)

        def get_closure_gradient(index: int) -> Gradient:
            try:
                run_pending_steps()
                if not closure_gradients:
                    closure_gradients.update(
                        self._differentiate_members(step, in_closure, before_step)
                    )
            except Exception as error:
                errors.append(error)  # this member's optimizer must not swallow it
                raise
            return closure_gradients[index]

        first = self._differentiate_members(step, before_step, []) if before_step else {}
        for index in self._active:
            members[index].sources = [partial(first.pop, index)] if index in first else []
        for index in in_closure:
            members[index].sources.append(partial(get_closure_gradient, index))
        run_pending_steps()
        if errors:
            raise errors[0]
        return torch.stack(losses)

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        with ExitStack() as stack:
            for index in self._active:
                stack.enter_context(self._members[index].use_evaluation_mode())
            yield

    def get_reports(self) -> dict[int, Report]:
        reports = {index: self._members[index].get_reports()[0] for index in self._active}
        for report in reports.values():
            report.fallbacks += self._get_fallbacks()
        return reports

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self._members]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for member, member_state in zip(self._members, state["members"], strict=True):
            member.load_state_dict(member_state)

    def _set_slots(self, slots: list[int]) -> None:
        super()._set_slots(slots)
        self._views = {}  # for each member: its slot, and its tensors there and in its model
        for index in self._active:
            slot, model = slots.index(index), self.models[index]
            tensors = dict([*model.named_buffers(), *model.named_parameters()])
            views = [self.stack.tensors[name][slot] for name in tensors]
            self._views[index] = slot, views, [*tensors.values()]

    @torch.no_grad()
    def _differentiate_members(
        self, step: int, indices: list[int], repeats: list[int]
    ) -> dict[int, Gradient]:
        """Return new tensors, which an optimizer may keep. `repeats` keep their buffers."""
        entries = {index: self._views[index] for index in indices}
        targets = [view for _, views, _ in entries.values() for view in views]
        copy_tensors(targets, [tensor for _, _, tensors in entries.values() for tensor in tensors])
        losses, gradients = self.stack.compute_gradients(step)
        for index, (_, views, tensors) in entries.items() if self.stack.buffers else ():
            if index not in repeats:
                copy_tensors(tensors[: len(self.stack.buffers)], views[: len(self.stack.buffers)])
        rows = list(zip(*map(torch.unbind_copy, [losses, *gradients.values()]), strict=True))
        return {
            index: (rows[slot][0], dict(zip(gradients, rows[slot][1:], strict=True)))
            for index, (slot, _, _) in entries.items()
        }
