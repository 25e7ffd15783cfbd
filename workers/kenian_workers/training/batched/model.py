"""Several models of one shape as one batched model, each with its own batch and dropout masks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from kenian.objective import Batch, Objective, copy_batch, draw_seed, run_model
from kenian.optim.probes import create_probe_generator
from kenian.taylor import functional_curvature
from kenian_workers.reproducibility.determinism import use_tf32
from kenian_workers.reproducibility.seeding import derive_seed, seed_torch
from kenian_workers.torch_private import copy_tensors, get_storage_id, list_tensors
from kenian_workers.training.batched.attention import FoldAttention
from kenian_workers.training.executors import CAPTURE_BY_DEVICE, Executor, Function
from kenian_workers.training.executors.replay import capture_replay
from kenian_workers.training.gradients import compute_clip_factor
from kenian_workers.training.inputs import StackedBatches
from kenian_workers.training.learner import TrialSetup

type Named = dict[str, Tensor]


class _Inputs(NamedTuple):
    """What a loss depends on besides the trained parameters."""

    frozen: Named
    buffers: Named
    batch: list[Tensor]
    masks: list[Tensor]


class StackedModel:
    """Copies of the models' `tensors`, stacked along a new first dimension of slots.

    `trained` holds those that get a gradient. A method's next call overwrites its results.
    """

    def __init__(self, setups: Sequence[TrialSetup], models: Sequence[nn.Module]) -> None:
        self._workload = workload = setups[0].workload
        self._template, self._seeds = workload.build_model(0), [setup.seed for setup in setups]
        self._objective = Objective(self._template, workload.definition.loss_fn)
        self._dropout_seeds = [derive_seed(seed, "dropout") for seed in self._seeds]
        self.batches, self._step = StackedBatches(setups), 0
        self.executors: list[Executor] = []
        with workload.autocast():
            self._masks = self._create_masks(workload.batch_size)
        frozen = _stack_tensors(model.named_parameters() for model in models)
        self.buffers = _stack_tensors(model.named_buffers() for model in models)
        self._inputs = _Inputs(frozen, self.buffers, self.batches.buffers, self._masks.tensors)
        names = [name for name, p in self._template.named_parameters() if p.requires_grad]
        self.trained: Named = {name: frozen.pop(name) for name in names}
        # Lay each parameter out like its gradient, often transposed, to save a copy in each step.
        for name, gradient in zip(names, self._differentiate_loss()[1:], strict=True):
            if gradient is None:
                frozen[name] = self.trained.pop(name)
            elif gradient.stride(0) == gradient[0].numel():
                self.trained[name] = torch.empty_like(gradient).copy_(self.trained[name])
        self._execute = self._capture_function(
            self._compute_clipped_gradients, "The pack's gradients"
        )
        self.tensors = self.trained | frozen | self.buffers
        for name, values in _stack_tensors(model.named_buffers() for model in models).items():
            self.buffers[name].copy_(values)  # the passes above have changed them

    def compute_gradients(self, step: int) -> tuple[Tensor, Named]:
        """Stage `step`, and return each slot's loss and clipped gradients."""
        self._step = step
        self.batches.stage_step(step)
        self._masks.stage_masks(seed + step for seed in self._dropout_seeds)
        losses, *gradients = self._execute()
        return losses, dict(zip(self.trained, gradients, strict=True))

    def compute_slices(self, direction: Mapping[str, Tensor]) -> Named:
        """Return each slot's third-order slice on the probe's rows of the staged batch."""
        execute, staged_direction = self.slice_executor
        copy_tensors(staged_direction, [direction[name] for name in self.trained])
        return self._run_probe(execute)[1]

    def compute_probe_gradients(self) -> tuple[Tensor, Named]:
        """Return each slot's loss and gradients on the rows and masks of its slice."""
        return self._run_probe(self.probe_gradient_executor)

    def get_probe_batch(self) -> Batch:
        rows = slice(self._workload.probe_size)
        return self.batches.nest_tensors([tensor[:, rows] for tensor in self._inputs.batch])

    @cached_property
    def probe_gradient_executor(self) -> Function:
        def compute_loss(trained: Named, inputs: _Inputs) -> Tensor:
            with FoldAttention():
                return self._compute_probe_loss(trained, inputs)

        return self._capture_probe(compute_loss, "The pack's probe gradients")

    @cached_property
    def slice_executor(self) -> tuple[Function, list[Tensor]]:
        def compute_curvature(trained: Named, inputs: _Inputs, direction: Named) -> Tensor:
            loss_fn = partial(self._compute_probe_loss, inputs=inputs)
            return functional_curvature(loss_fn, trained, direction)

        direction = {name: torch.zeros_like(tensor) for name, tensor in self.trained.items()}
        execute = self._capture_probe(compute_curvature, "The pack's slices", direction)
        return execute, [*direction.values()]

    @cached_property
    def _probe_masks(self) -> "_DropoutMasks":
        return self._create_masks(self._workload.probe_size)

    def _capture_function(self, function: Function, label: str, *other_inputs: object) -> Function:
        """Capture `function`. On the CPU a pack always replays, which `equivalence` verifies."""
        tensors = list_tensors([self.trained, self._inputs, other_inputs])
        if self._workload.device.type == "cpu":
            return capture_replay(function, tensors, is_stacked=True)
        capture = CAPTURE_BY_DEVICE.get(self._workload.device.type)
        self.executors.append(Executor(function, lambda: tensors, capture, label, self._template))
        return self.executors[-1]

    def _differentiate_loss(self) -> list[Any]:
        with use_tf32(self._workload.recipe.precision == "tf32"):
            return self._differentiate_function(self._compute_training_loss, self._inputs)

    def _compute_clipped_gradients(self) -> list[Tensor]:
        losses, *results = self._differentiate_loss()
        # A gradient may be an expanded view, or share its storage with another.
        counts = Counter(map(get_storage_id, results))
        gradients = [
            x if counts[get_storage_id(x)] == 1 and 0 not in x.stride() else x.clone()
            for x in results
        ]
        if (max_norm := self._workload.recipe.clip) is not None:
            factors = compute_clip_factor(_compute_slot_norms(gradients), max_norm)
            for gradient in gradients:
                gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))
        return [losses.detach(), *gradients]

    def _run_probe(self, execute: Function) -> tuple[Tensor, Named]:
        generators = (
            create_probe_generator(derive_seed(x, "building"), self._step) for x in self._seeds
        )
        self._probe_masks.stage_masks(map(draw_seed, generators))
        values, *gradients = execute()
        return values, dict(zip(self.trained, gradients, strict=True))

    def _capture_probe(self, function: Callable[..., Tensor], label: str, *args: Named) -> Function:
        masks, rows = self._probe_masks.tensors, slice(self._workload.probe_size)

        def compute_probe() -> list[Tensor]:
            batch = [tensor[:, rows].contiguous() for tensor in self._inputs.batch]
            inputs = self._inputs._replace(batch=batch, masks=masks)
            values, *gradients = self._differentiate_function(function, inputs, *args)
            pairs = zip(gradients, self.trained.values(), strict=True)
            return [values.detach(), *(torch.zeros_like(p) if g is None else g for g, p in pairs)]

        return self._capture_function(compute_probe, label, args, masks)

    def _compute_training_loss(self, trained: Named, inputs: _Inputs) -> Tensor:
        with self._workload.autocast(), FoldAttention():
            return self._compute_loss(trained, inputs)

    def _compute_probe_loss(self, trained: Named, inputs: _Inputs) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in inputs.buffers.items()}
        return self._compute_loss(trained, inputs._replace(buffers=buffers))

    def _compute_loss(self, trained: Named, inputs: _Inputs) -> Tensor:
        def call_model(*args: Any, **kwargs: Any) -> Any:
            tensors = trained | inputs.frozen | inputs.buffers
            return functional_call(self._template, tensors, args, kwargs)

        (features, targets), masks = self.batches.nest_tensors(inputs.batch), iter(inputs.masks)
        with _DropoutOverride(lambda x, *_: x * next(masks)) if inputs.masks else nullcontext():
            outputs = run_model(call_model, features)
        return self._objective.apply_loss(outputs, targets)

    def _differentiate_function(self, function: Callable[..., Tensor], *args: object) -> list[Any]:
        """Return `function(trained, *args)` for each slot, then its gradients (None if unused)."""
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.trained.items()}
        # `torch.func.grad` would take a second to import Dynamo.
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # a loop over slots
            values = torch.vmap(function)(leaves, *args)
            # The curvature of a quadratic loss is constant, and has no graph.
            total = values.sum().requires_grad_()
            gradients = torch.autograd.grad(total, [*leaves.values()], allow_unused=True)
        return [values, *gradients]

    def _create_masks(self, row_count: int) -> "_DropoutMasks":
        batch = self.batches.nest_tensors([x[0, :row_count] for x in self.batches.buffers])
        return _DropoutMasks(self._template, copy_batch(batch[0]), len(self._seeds))


class _DropoutMasks:
    """One stacked mask for each `dropout` call, equal to what each model would draw alone."""

    def __init__(self, model: nn.Module, inputs: Any, slot_count: int) -> None:
        self.tensors: list[Tensor] = []
        self._calls: list[tuple[Tensor, float, bool]] = []

        def record_call(values: Tensor, rate: float, inplace: bool) -> Tensor:
            self.tensors.append(values.new_ones(slot_count, *values.shape))
            self._calls.append((torch.ones_like(values), rate, inplace))
            return values

        with torch.no_grad(), _DropoutOverride(record_call):
            run_model(model, inputs)
        self._masks_by_slot = list(zip(*self.tensors, strict=True))

    def stage_masks(self, seeds: Iterable[int]) -> None:
        """Draw through PyTorch's `dropout`, whose algorithm depends on the device."""
        masks_by_seed: dict[int, list[Tensor]] = {}
        for masks, seed in zip(self._masks_by_slot, seeds, strict=False):
            if seed not in masks_by_seed:
                seed_torch(seed)
                masks_by_seed[seed] = [
                    nn.functional.dropout(ones.clone() if inplace else ones, rate, True, inplace)
                    for ones, rate, inplace in self._calls
                ]
            copy_tensors(masks, masks_by_seed[seed])


class _DropoutOverride(TorchFunctionMode):
    def __init__(self, replacement: Callable[[Tensor, float, bool], Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            result = self._replacement(args[0], kwargs["p"], kwargs["inplace"])
            return args[0].copy_(result) if kwargs["inplace"] else result
        return func(*args, **(kwargs or {}))


def _compute_slot_norms(gradients: Sequence[Tensor]) -> Tensor:
    rows = [
        (x.mT if x.ndim == 3 and x.mT.is_contiguous() else x).reshape(len(x), -1) for x in gradients
    ]
    if rows[0].is_cpu:
        rows = [torch.linalg.vector_norm(row, dim=1, keepdim=True) for row in rows]
    else:  # a GPU's summation order depends on the alignment of the row
        rows.append(rows[0].new_zeros(len(rows[0]), -sum(row.shape[1] for row in rows) % 16))
    return torch.linalg.vector_norm(torch.cat(rows, dim=1), dim=1)  # type: ignore[no-any-return]


def _stack_tensors(models: Iterable[Iterable[tuple[str, Tensor]]]) -> Named:
    tables = [dict(model) for model in models]
    return {name: torch.stack([table[name].detach() for table in tables]) for name in tables[0]}
