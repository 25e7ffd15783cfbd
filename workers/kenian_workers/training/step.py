"""The training step of one model with any optimizer, on one worker or on a group of ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kenian.introspection import read_signature
from kenian.objective import isolate_model, run_model, take_rows
from kenian.optim.slices import SLICE_COST
from kenian_workers.errors import PluginError
from kenian_workers.optimizers.building import build_optimizer
from kenian_workers.plugins.capabilities import ClosureUse
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.hashes import hash_weights
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally
from kenian_workers.torch_private import BatchNorm
from kenian_workers.training.checkpoint import get_model_tensors, load_model_tensors
from kenian_workers.training.distributed import (
    broadcast_buffers,
    is_equal_on_all_ranks,
    split_batch,
)
from kenian_workers.training.executors import Capture, Executor
from kenian_workers.training.faults import is_divergence
from kenian_workers.training.gradients import GradientPass, create_signature_reader
from kenian_workers.training.inputs import Batches, GroupRates, compute_rate_factor
from kenian_workers.training.learner import Report, TrialSetup, read_diagnostics

STATISTICS_BATCHES = 50
_SEED_STRIDE = 1_000_000_007


@dataclass(frozen=True)
class OptimizerSpec:
    """How to call an optimizer; `register_optimizer` documents `closure` and `create_graph`.

    `rate_writes` says what the optimizer writes to `group["lr"]`: nothing, a function of the
    scheduled rate, or an independent rate for the next step or for the current one.
    """

    closure: ClosureUse = "never"
    create_graph: bool = False
    rate_writes: Literal["none", "relative", "next", "current"] = "none"


class ModelLearner:
    """A `Learner` of one model. On a group of ranks, every rank must make the same calls."""

    def __init__(
        self,
        setup: TrialSetup,
        model: nn.Module,
        spec: OptimizerSpec,
        capture: Capture | None = None,
    ) -> None:
        if spec.create_graph and setup.workload.group is not None:
            raise PluginError(
                f"The optimizer {setup.choice.name!r} differentiates its gradients, and each rank "
                "has only its own shard's graph. Run it with `workers_per_trial` 1."
            )
        self._setup, self._workload, self.model, self.spec = setup, setup.workload, model, spec
        self._registered = OPTIMIZERS[setup.choice.name]
        self._optimizer_seed = derive_seed(setup.seed, "optimizer")
        seed_globally(derive_seed(setup.seed, "building"))
        self._get_signature = create_signature_reader(model)
        self._initial_signature, components = self._get_signature(), _list_components(model)
        self.optimizer = optimizer = build_optimizer(model, setup.choice)
        self._has_new_components = _list_components(model) != components
        self._pass = gradient_pass = GradientPass(setup, model, spec.create_graph, capture)
        if self.has_changed_model and not gradient_pass.executor.is_eager:
            gradient_pass.executor.reject_capture(
                "the optimizer adds hooks or modules to the model"
            )
        self.rates = GroupRates(is_absolute=spec.rate_writes in ("next", "current"))
        self._probers = {
            component: read_signature(component.probe).parameters
            for component in getattr(optimizer, "parts", [optimizer])
            if callable(getattr(component, "probe", None))
            and self._registered.capabilities.probes != "never"
        }
        staged: Any = optimizer
        self._is_staged = getattr(optimizer, "capturable", False) and spec == OptimizerSpec()
        self._update = Executor(
            lambda: staged.execute_step() or [],
            lambda: staged.get_step_tensors(),
            capture,
            "The optimizer's update",
            model,
        )
        self.models, self.optimizers = [model], [optimizer]
        self.executors = [gradient_pass.executor, self._update]
        self._fallbacks, self._has_failed, self._has_stepped = gradient_pass.fallbacks, False, False
        self._loss: Tensor | None = None
        self._switch_optimizer("train")

    @property
    def has_changed_model(self) -> bool:
        """Whether hooks, modes or modules have changed since before the optimizer was built."""
        return self._has_new_components or self._get_signature() != self._initial_signature

    def run_step(self, step: int, rate_factor: float | None = None) -> Tensor:
        if rate_factor is None:
            rate_factor = compute_rate_factor(self._setup.recipe, step)
        try:
            if not self._has_failed:
                return self._run_step(step, rate_factor)
        except Exception as error:
            if not is_divergence(error, [self._loss, *self._pass.parameters]):
                raise
            self._has_failed = True
        return torch.full((), math.nan, dtype=self._workload.dtype, device=self._workload.device)

    def drop_members(self, ended_flags: Sequence[bool], remaining_seconds: float) -> None:
        """Do nothing: the loop ends with its only model."""

    def enter_evaluation_mode(self) -> None:
        workload = self._workload
        if workload.group is not None and not self._has_failed:
            broadcast_buffers([*self.model.buffers()], workload)
            if not is_equal_on_all_ranks(hash_weights(self.model), workload):
                raise PluginError(
                    f"The ranks' weights differ: the optimizer {self._setup.choice.name!r} uses "
                    "more than the gradients and seeded draws. Run it with `workers_per_trial` 1."
                )
        self._pass.clear_gradients()
        self._switch_optimizer("eval")
        if self._registered.schedule_free:
            _recompute_statistics(self.model, self._setup)
        self.model.eval()

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.enter_evaluation_mode()
        yield
        self._switch_optimizer("train")
        for module, is_training in modes:
            module.training = is_training

    def get_reports(self) -> dict[int, Report]:
        get_diagnostics = getattr(self.optimizer, "diagnostics", None)
        diagnostics = read_diagnostics(get_diagnostics()) if callable(get_diagnostics) else {}
        fallbacks = [*self._fallbacks, *(x for e in self.executors for x in e.fallbacks)]
        if self.rates.was_written and self.spec.rate_writes == "none":
            fallbacks.append("A late write to `lr` was treated as relative to the scheduled rate.")
        return {0: Report(self._pass.cost, diagnostics, fallbacks)}

    def state_dict(self) -> dict[str, Any]:
        self._pass.clear_gradients()  # frees memory for the copy that verifies a checkpoint
        return {
            "model": get_model_tensors(self.model),
            "optimizer": self.optimizer.state_dict(),
            "trainer": [vars(self.rates), self._pass.cost, self._has_failed],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_model_tensors(self.model, state.pop("model"))
        self.optimizer.load_state_dict(state["optimizer"])
        rates, self._pass.cost, self._has_failed = state["trainer"]
        self.rates = GroupRates(**rates)

    def _run_step(self, step: int, rate_factor: float) -> Tensor:
        optimizer: Any = self.optimizer
        self.rates.apply_factor(optimizer, rate_factor)
        self._loss, probed_ids = None, set[int]()
        seeds = count(self._optimizer_seed + 2 * step + 1, _SEED_STRIDE)

        def run_closure() -> Any:
            is_repeat = self._loss is not None
            loss, objective = self._compute_gradients(step, is_repeat)
            seed_globally(next(seeds))
            if not is_repeat:
                self._loss = loss
                self._run_probes(step, probed_ids)
            return objective

        # An optimizer that overwrites `lr` before it uses it gets the schedule on its update.
        parameters = self._pass.parameters if self.spec.rate_writes == "current" else []
        previous_values = [parameter.detach().clone() for parameter in parameters]
        if self.spec.closure == "first":
            seed_globally(self._optimizer_seed + 2 * step)
        else:
            run_closure()
        if self.spec.closure != "never":
            optimizer.step(run_closure)
        elif self._is_staged and self._has_stepped and not self._pass.executor.is_eager:
            optimizer.stage_step()
            self._update()
        else:
            optimizer.step()
        for parameter, previous in zip(parameters, previous_values, strict=True):
            parameter.detach().lerp_(previous, 1 - rate_factor)
        if self._loss is None:
            raise PluginError("The optimizer took a step without calling its closure.")
        self._has_stepped = True
        for component in (x for x in self._probers if id(x) in probed_ids):
            row_fraction = self._workload.probe_size / self._workload.batch_size
            self._pass.cost += getattr(component, "probe_cost", SLICE_COST) * row_fraction
        return self._loss

    def _compute_gradients(self, step: int, is_repeat: bool) -> tuple[Tensor, Tensor]:
        self._pass.stage_step(step)
        return self._pass.execute_step(is_repeat, copy_gradients=not self._is_staged)

    def _run_probes(self, step: int, probed_ids: set[int]) -> None:
        """Call each `probe` that is due, and add the ids of those that evaluate a loss."""
        loss_fn = self._pass.objective.loss_fn
        for component, keywords in self._probers.items():
            if not getattr(component, "probe_due", True):
                continue

            # The optimizer may keep this function, so it must reference neither it nor `self`.
            def compute_loss(outputs: Any, targets: Tensor, key: int = id(component)) -> Tensor:
                probed_ids.add(key)
                return loss_fn(outputs, targets)

            with isolate_model(self.model):  # in a pack, the member has not loaded its batch yet
                self._pass.stage_step(step)
            # Without `process_group`, every rank probes the same rows.
            workload = (
                self._workload if "process_group" in keywords else self._workload.without_group()
            )
            is_accumulated = self._registered.capabilities.probes == "accumulated"
            max_rows = self._pass.max_probe_rows if is_accumulated else None
            ids = self._pass.batches.get_sample_ids(step) if "sample_ids" in keywords else None
            batch = self._pass.get_probe_batch()
            batches = split_batch(batch, workload, max_rows) or [take_rows(batch, slice(0))]
            id_batches = [] if ids is None else split_batch((ids, None), workload, max_rows)
            options: dict[str, Any] = {"process_group": workload.group} if workload.group else {}
            for index, micro_batch in enumerate(batches):
                if ids is not None:
                    options["sample_ids"] = id_batches[index][0] if id_batches else ids[:0]
                with torch.enable_grad():
                    component.probe(self.model, compute_loss, micro_batch, **options)

    def _switch_optimizer(self, mode: str) -> None:
        if callable(switch := getattr(self.optimizer, mode, None)):
            switch()


def _list_components(model: nn.Module) -> list[object]:
    """List the modules and tensors by identity. The signature covers only the original ones."""
    tensors = [(id(x), x.dtype) for x in (*model.parameters(), *model.buffers())]
    return [*model.modules(), *tensors]


@torch.no_grad()
def _recompute_statistics(model: nn.Module, setup: TrialSetup) -> None:
    """Recompute unfrozen BatchNorm statistics at a schedule-free optimizer's averaged weights."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, BatchNorm) and m.training}
    if not norms:
        return
    workload, batches = replace(setup.workload, group=None), Batches(setup.workload, setup.seed)
    seed_globally(derive_seed(0, "evaluation"))
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a cumulative average
    for step in range(STATISTICS_BATCHES):
        for inputs, _ in split_batch(
            batches.load_batch(step), workload, workload.recipe.micro_batch_size
        ):
            run_model(model, inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
