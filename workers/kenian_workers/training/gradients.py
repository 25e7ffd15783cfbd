"""The forward and backward pass of one model, in two halves: stage, then execute."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.objective import (
    Batch,
    Objective,
    collect_tensors,
    copy_batch,
    isolate_model,
    map_tensors,
    run_model,
    take_rows,
)
from kenian.optim.slices import SLICE_COST
from kenian_workers import torch_private
from kenian_workers.errors import PluginError
from kenian_workers.loading import LoadedWorkload
from kenian_workers.plugins.datasets import DatasetRows
from kenian_workers.reproducibility.determinism import use_tf32
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally
from kenian_workers.torch_private import copy_tensors, get_hook_tables, has_hooks
from kenian_workers.training.distributed import GradientReducer, broadcast_buffers, split_batch
from kenian_workers.training.executors import Capture, Executor
from kenian_workers.training.faults import is_divergence
from kenian_workers.training.inputs import Batches
from kenian_workers.training.learner import TrialSetup

PRODUCT_COST = 2.0  # of a Hessian-vector product through a retained graph, in gradients
HEARTBEAT_SECONDS, MAX_COMPILE_SECONDS = 1.0, 3600.0


class GradientPass:
    """Fills `.grad` with the clipped gradient of the loss plus the penalty.

    `cost` counts the work so far in full-batch gradients.
    """

    def __init__(
        self, setup: TrialSetup, model: nn.Module, create_graph: bool, capture: Capture | None
    ) -> None:
        workload, recipe = setup.workload, setup.workload.recipe
        self._setup, self._workload, self._model = setup, workload, model
        self.objective = Objective(
            model, workload.definition.loss_fn, workload.definition.count_targets
        )
        self.batches, self.cost = Batches(workload, setup.seed), 0.0
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise PluginError("The model has no trainable parameter.")
        self._create_graph, self._dropout_seed = create_graph, derive_seed(setup.seed, "dropout")
        self._micro_batch_size = None if create_graph else recipe.micro_batch_size
        is_split = (self._micro_batch_size or workload.batch_size) < workload.batch_size
        self._is_reduced = is_split or workload.group is not None
        self.max_probe_rows = None  # a probe needs several times a gradient's memory per row
        if is_split and self._micro_batch_size:
            self.max_probe_rows = max(1, round(self._micro_batch_size * recipe.probe_fraction))
        self._compiled = _compile_loss(workload) if recipe.compile and not create_graph else None
        self.fallbacks = [
            f"`{name}` was ignored, because the optimizer differentiates its gradients."
            for name in ("micro_batch_size", "compile")
            if create_graph and getattr(recipe, name)
        ]
        self._step, self._batch_layout = -1, ""
        self._used_parameters: list[nn.Parameter] = []
        get_model_signature = create_signature_reader(model)
        is_capturable = not (create_graph or setup.penalty.trace_penalty or workload.group)
        proxy = weakref.proxy(self)  # a cycle would keep the model and the process group alive
        self.executor = Executor(
            lambda: proxy._compute_gradients(),
            lambda: [*proxy._all_parameters, *model.buffers(), *proxy._batch_tensors],
            capture if is_capturable else None,
            "The forward and backward passes",
            model,
            lambda: (proxy._batch_layout, get_model_signature()),
        )
        self._all_parameters, self._batch_tensors = [*model.parameters()], list[Tensor]()

    def stage_step(self, step: int) -> None:
        """Load the batch of `step` into `batch`, whose addresses are fixed unless eager."""
        if step == self._step:
            return
        if self._step < 0:
            self._first_step = step
        self._step, batch = step, self.batches.load_batch(step)
        if self.executor.is_eager:
            self.batch = batch
            return
        layout = repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), batch))
        if layout == self._batch_layout:
            copy_tensors(self._batch_tensors, collect_tensors(batch))
        else:
            self.batch, self._batch_layout = copy_batch(batch), layout
            self._batch_tensors = collect_tensors(self.batch)

    def execute_step(self, is_repeat: bool, copy_gradients: bool) -> tuple[Tensor, Tensor]:
        """Return the loss and the objective. A repeat has the same dropout, and keeps buffers."""
        workload = self._workload
        is_isolated = is_repeat and any(True for _ in self._model.buffers())
        may_compile = self._compiled is not None and self._first_step == self._step
        with (
            isolate_model(self._model) if is_isolated else nullcontext(),
            _send_heartbeats(workload.heartbeat) if may_compile else nullcontext(),
        ):
            seed_globally(self._dropout_seed + self._step * workload.world_size + workload.rank)
            results = self._compute_gradients() if is_isolated else self.executor()
        self.cost += 1
        if copy_gradients and not self.executor.is_eager:  # the optimizer may keep references
            results = torch_private.multiply_tensors(list(results), 1)
        for parameter, gradient in zip(self._used_parameters, results[2:], strict=True):
            parameter.grad = gradient
        if workload.group is not None:
            broadcast_buffers(torch_private.list_persistent_buffers(self._model), workload)
        return results[0], results[1]

    def get_probe_batch(self) -> Batch:
        return take_rows(self.batch, slice(self._workload.probe_size))

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _compute_gradients(self) -> list[Tensor]:
        workload, has_penalty = self._workload, bool(self._setup.penalty.trace_penalty)
        self.clear_gradients()
        second_order = _allow_double_backward(self._model) if self._create_graph else nullcontext()
        with torch.enable_grad(), use_tf32(workload.recipe.precision == "tf32"), second_order:
            if self._is_reduced:
                batches = split_batch(self.batch, workload, self._micro_batch_size)
                objective = loss = self._reduce_term(self._weigh_loss, batches)
                if has_penalty:
                    batches = split_batch(self.get_probe_batch(), workload, self.max_probe_rows)
                    self._penalty_batch_count = len(batches)
                    objective = loss + self._reduce_term(self._weigh_penalty, batches)
            else:
                objective = loss = self._compute_loss(self.batch)
                if has_penalty:
                    objective = loss + self._compute_penalty(self.get_probe_batch(), 1)
                if self._create_graph:
                    return [
                        loss.detach(),
                        objective.detach(),
                        *self._differentiate_objective(objective),
                    ]
                objective.backward()
        self._used_parameters = [p for p in self.parameters if p.grad is not None]
        gradients = [p.grad for p in self._used_parameters if p.grad is not None]
        if workload.recipe.clip is not None:
            torch_private.scale_tensors(gradients, self._compute_clip_factor(gradients))
        return [loss.detach(), objective.detach(), *gradients]

    def _differentiate_objective(self, objective: Tensor) -> list[Tensor]:
        """Return differentiable gradients. Clipping changes their values and not the Hessian."""
        results = torch.autograd.grad(
            objective, self.parameters, create_graph=True, allow_unused=True
        )
        used = {p: g for p, g in zip(self.parameters, results, strict=True) if g is not None}
        self._used_parameters = [*used]
        factor = self._compute_clip_factor([gradient.detach() for gradient in used.values()])
        gradients = [gradient + (factor - 1) * gradient.detach() for gradient in used.values()]

        def count_product(vector: Tensor) -> None:
            self.cost += PRODUCT_COST

        if differentiable := [gradient for gradient in gradients if gradient.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(differentiable, count_product, mode="any")
        return gradients

    def _compute_clip_factor(self, gradients: list[Tensor]) -> Tensor:
        """Return the factor of `clip_grad_norm_`, whose checks take a sixth of a small step."""
        norm = torch.linalg.vector_norm(torch.stack(torch_private.compute_norms(gradients)))
        return compute_clip_factor(norm, self._workload.recipe.clip or torch.inf)

    def _reduce_term(self, term: Any, batches: Sequence[Batch]) -> Tensor:
        reducer = GradientReducer(self.parameters, self._workload)
        return reducer.reduce_term(term, batches, lambda e: is_divergence(e, self.parameters))

    def _compute_loss(self, batch: Batch) -> Tensor:
        with self._workload.autocast():
            if self._compiled is None:
                return self.objective(batch)
            return self._compiled(self._model, self.objective.loss_fn, *batch).squeeze()

    def _weigh_loss(self, batch: Batch) -> tuple[Tensor, Tensor, bool]:
        if self._compiled is not None or self.objective.count_fn is not None:
            count, is_sum = self._count_targets(batch)
            return self._compute_loss(batch), count, is_sum
        with self._workload.autocast():
            evaluation = self.objective.evaluate(batch)
        return evaluation.loss, evaluation.count, evaluation.is_sum

    def _weigh_penalty(self, batch: Batch) -> tuple[Tensor, Tensor, bool]:
        count, is_sum = self._count_targets(batch)
        return self._compute_penalty(batch, self._penalty_batch_count), count, is_sum

    def _count_targets(self, batch: Batch) -> tuple[Tensor, bool]:
        if (count_fn := self.objective.count_fn) is not None:
            count = count_fn(batch[0] if batch[1] is None else batch[1])
            return self.parameters[0].new_zeros(()) + count, False
        with torch.no_grad(), isolate_model(self._model), self._workload.autocast():
            evaluation = self.objective.evaluate(batch)
            return evaluation.count, evaluation.is_sum

    def _compute_penalty(self, batch: Batch, batch_count: int) -> Tensor:
        row_fraction = self._workload.probe_size / self._workload.batch_size / batch_count

        def compute_counted_loss(outputs: Any, targets: Tensor) -> Tensor:
            self.cost += SLICE_COST * row_fraction * torch.is_grad_enabled()
            return self.objective.loss_fn(outputs, targets)

        seed = derive_seed(self._setup.seed, "penalty") + self._step
        return self._setup.penalty.compute_term(self._model, compute_counted_loss, batch, seed)


def compute_clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp_(max=1)


def create_signature_reader(model: nn.Module) -> Callable[[], object]:
    """Return a fast function of what an optimizer may change in the model, except for values."""
    modules, parameters = [*model.modules()], [*model.parameters()]
    hook_tables = [table for module in modules for table in get_hook_tables(module)]
    return lambda: (
        [(parameter.requires_grad, has_hooks(parameter)) for parameter in parameters],
        [*map(len, hook_tables)],
        [(type(m), m.training, "forward" in vars(m), vars(m).get("p")) for m in modules],
    )


def _compile_loss(workload: LoadedWorkload) -> Callable[..., Tensor]:
    def compute_loss(model: nn.Module, loss_fn: Any, inputs: Any, targets: Any) -> Any:
        return loss_fn(run_model(model, inputs), targets)

    # Dynamo limits recompilations for each code object, so each workload gets a copy.
    function = FunctionType(compute_loss.__code__.replace(), globals())
    is_dynamic = isinstance(workload.get_split("train"), DatasetRows)
    options: Any = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    return workload.get_or_compute(
        ("compiled loss", workload.step_key, options["deterministic"]),
        lambda: torch.compile(function, dynamic=is_dynamic, options=options),
    )


@contextmanager
def _send_heartbeats(heartbeat: Callable[[], None]) -> Iterator[None]:
    """Call `heartbeat` from a thread for up to `MAX_COMPILE_SECONDS`, while code compiles."""
    is_finished = threading.Event()

    def send_until_finished() -> None:
        with suppress(BaseException):  # a cancellation is raised again by the next report
            for _ in range(round(MAX_COMPILE_SECONDS / HEARTBEAT_SECONDS)):
                if is_finished.wait(HEARTBEAT_SECONDS):
                    return
                heartbeat()

    (thread := threading.Thread(target=send_until_finished, daemon=True)).start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()


@contextmanager
def _allow_double_backward(model: nn.Module) -> Iterator[None]:
    """Disable fused attention and cuDNN's recurrent layers, which have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled &= not any(isinstance(m, nn.RNNBase) for m in model.modules())
        yield
