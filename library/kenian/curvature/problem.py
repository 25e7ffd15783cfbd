"""The loss whose curvature is measured: a model, its batches and one dropout mask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any, TypedDict

import torch
from torch import Tensor, distributed, nn

from kenian.curvature.batches import store_batches
from kenian.curvature.operation_overrides import OperationOverrides
from kenian.curvature.options import DEFAULT_MEMORY, check_integer
from kenian.curvature.survey import Survey
from kenian.objective import (
    Batch,
    CountFn,
    Evaluation,
    LossFn,
    Objective,
    Ranks,
    get_trainable_parameters,
    isolate_model,
)
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.contexts import use_probe_context
from kenian.taylor.precision import is_coarser
from kenian.taylor.upcasting import Upcasting
from kenian.torch_internals import get_buffer_table, get_parameter_table, suspend_gradient_hooks

type Subset = "str | nn.Module | Tensor | Iterable[str | nn.Module | Tensor] | None"


class ProblemOptions(TypedDict, total=False):
    """The keywords that define the matrix and limit its memory. See `estimate_trace`."""

    parameters: Subset
    count_fn: CountFn | None
    per_batch_loss: bool
    dropout_seed: int
    process_group: "distributed.ProcessGroup | None"
    memory: int | None


class Problem(Objective):
    """Reads the batches and surveys the loss once. It changes the model only inside `activate()`.

    The matrix runs over `parameters`, which are `model_parameters` or working copies of them:
    always with `copy_parameters`. `prototype` has their dtype and device, and `result_dtype` is
    the dtype before an upcast to float64. `heartbeat` is called during long passes, and may raise.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        batches: Iterable[Any],
        *,
        parameters: Subset = None,
        count_fn: CountFn | None = None,
        per_batch_loss: bool = False,
        dropout_seed: int = 0,
        process_group: "distributed.ProcessGroup | None" = None,
        memory: int | None = None,
        copy_parameters: bool = False,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(model, loss_fn, count_fn)
        self.ranks, self.heartbeat = Ranks(process_group or self.group), heartbeat
        self.dropout_seed, self.per_batch_loss = int(dropout_seed), per_batch_loss
        self.notes: list[str] = []
        self._has_half_precision = False
        self._is_active, self._copy_parameters = False, copy_parameters
        self._modes = [(module, module.training) for module in self.model.modules()]
        self._modules = [*self.model.modules()]
        self._modules += loss_fn.modules() if isinstance(loss_fn, nn.Module) else ()
        self.model_parameters = _select_parameters(self.model, parameters)
        if any(parameter.is_complex() for parameter in self.model_parameters.values()):
            raise ValueError("the model's parameters must be real")
        self.size = sum(parameter.numel() for parameter in self.model_parameters.values())
        device = next(iter(self.model_parameters.values())).device
        self.memory = _get_default_memory(device) if memory is None else memory
        check_integer("memory", self.memory, 1)
        self.batches = store_batches(batches, self.loss_fn, device, self.dropout_seed)
        with ExitStack() as stack:
            stack.callback(self.batches.close)
            sizes, memories = zip(*self.ranks.gather((len(self.batches), self.memory)), strict=True)
            self.batch_count, self.memory = sum(sizes), min(memories)  # ranks must plan alike
            if not self.batch_count:
                raise ValueError("batches is empty; an iterator that was read before stays empty")
            self._set_precision(torch.float32)
            self.result_dtype = self.prototype.dtype
            if any(self.ranks.gather_or_raise(self._run_survey)):
                self._upcast_model()
            stack.pop_all()

    def __enter__(self) -> "Problem":
        return self

    def __exit__(self, *exception: object) -> None:
        self.batches.close()

    @contextmanager
    def seed_batch(self, index: int) -> Iterator[None]:
        """Give every forward pass of batch `index` the same random draws and buffers."""
        seed = (self.dropout_seed + index * self.ranks.size + self.ranks.rank) % 2**64
        dtype = self.batches.min_dtype
        # The mode reaches constants, casts, and parameters that the loss function holds itself.
        needs_mode = dtype == torch.float64 or self._copy_parameters or self._has_half_precision
        substitutes = {id(p): self._copies.get(p, p) for p in self.model_parameters.values()}
        with (
            isolate_model(self.model, torch.Generator().manual_seed(seed)),
            Upcasting(dtype, substitutes, keep_hooks=True) if needs_mode else nullcontext(),
            OperationOverrides(),
        ):
            yield

    def evaluate_seeded(self, index: int, batch: Batch) -> Evaluation:
        """Evaluate some rows of batch `index` under that batch's dropout seed."""
        with self.seed_batch(index):
            return self.evaluate(batch)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the model twice differentiable in full precision, by `parameters` alone."""
        if self._is_active:
            yield
            return
        with ExitStack() as stack:

            def set_flag(owner: Any, name: str, value: bool) -> None:
                if getattr(owner, name) != value:
                    stack.callback(setattr, owner, name, not value)
                    setattr(owner, name, value)

            set_flag(self, "_is_active", True)
            stack.enter_context(use_probe_context(self.model))
            for module, mode in self._modes:
                set_flag(module, "training", mode)
            for module in self._modules:
                if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    set_flag(module, "sparse", False)  # a sparse gradient has no derivative
                for table in (get_parameter_table(module), get_buffer_table(module)):
                    for name, tensor in table.items():
                        if tensor in self._copies:
                            stack.callback(table.__setitem__, name, tensor)
                            table[name] = self._copies[tensor]
            selected = set(self.parameters.values())
            for parameter in self.model.parameters():
                set_flag(parameter, "requires_grad", parameter in selected)
            stack.enter_context(suspend_gradient_hooks(selected))
            yield

    def _set_precision(self, min_dtype: torch.dtype) -> None:
        self.batches.min_dtype = min_dtype
        always_copied = set(self.model_parameters.values()) if self._copy_parameters else set()
        with torch.inference_mode(False):
            self._copies = _create_working_copies(self._modules, min_dtype, always_copied)
            self.parameters = {n: self._copies.get(p, p) for n, p in self.model_parameters.items()}
            dtype = reduce(torch.promote_types, {p.dtype for p in self.parameters.values()})
            self.prototype = torch.empty(0, dtype=dtype, device=self.batches.device)

    def _run_survey(self) -> bool:
        """Set `survey`, and return whether this rank's data needs float64."""
        self.survey = Survey()
        with self.activate():
            for index, batch in enumerate(self.batches):
                self.survey.add_batch(partial(self.evaluate_seeded, index), batch)
                self.heartbeat()
        if self.survey.has_half_precision and not self._has_half_precision:
            self._has_half_precision = True
            return self._run_survey()
        return self.survey.log.needs_float64 and self.prototype.dtype != torch.float64

    def _upcast_model(self) -> None:
        """Switch to float64, unless the model or the device cannot run in it on some rank."""
        float32_survey = self.survey

        def try_float64() -> str | None:
            try:
                self._set_precision(torch.float64)
                self._run_survey()
            except (RuntimeError, TypeError) as error:
                if is_out_of_memory(error):
                    raise
                return str(error)
            return None

        cause = "a likelihood is saturated or a norm is zero"
        if failure := next(filter(None, self.ranks.gather_or_raise(try_float64)), None):
            self._set_precision(torch.float32)
            self.survey = float32_survey
            self.notes.append(f"The result may be inexact: {cause}, and float64 fails ({failure}).")
        else:
            self.notes.append(f"The model ran in float64, because {cause}.")


def _select_parameters(model: nn.Module, subset: Subset) -> dict[str, nn.Parameter]:
    """Return the trainable parameters that `subset` names or holds, or whose module it does."""
    trainable = get_trainable_parameters(model)
    if subset is None:
        return trainable
    named: dict[str, nn.Module | Tensor] = dict(model.named_modules(remove_duplicate=False))
    named |= model.named_parameters(remove_duplicate=False)
    available, selected = set(trainable.values()), set[Tensor]()
    for item in [subset] if isinstance(subset, str | nn.Module | Tensor) else subset:
        owner = named.get(item) if isinstance(item, str) else item
        matches = available.intersection(
            owner.parameters() if isinstance(owner, nn.Module) else [owner]
        )
        if not matches:
            description = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(
                f"parameters holds {description}, which is no trainable parameter of the model and "
                f"no module that has one. Names look like {next(iter(trainable))!r}"
            )
        selected |= matches
    if not any(parameter.numel() for parameter in selected):
        raise ValueError("parameters is empty")
    return {name: parameter for name, parameter in trainable.items() if parameter in selected}


def _create_working_copies(
    modules: list[nn.Module], min_dtype: torch.dtype, always_copied: set[Any]
) -> dict[Tensor, Any]:
    """Copy the tensors that are coarser than `min_dtype`, or that a forward pass may overwrite."""
    lookups = [m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    copied = always_copied | {lookup.weight for lookup in lookups if lookup.max_norm}
    copied |= {buffer for module in modules for buffer in get_buffer_table(module).values()}
    tables = [
        table(module) for module in modules for table in (get_parameter_table, get_buffer_table)
    ]
    copies = {}
    for tensor in {tensor for table in tables for tensor in table.values() if tensor is not None}:
        dtype = min_dtype if is_coarser(tensor.dtype, min_dtype) else tensor.dtype
        if dtype != tensor.dtype or tensor in copied or tensor.is_inference():
            copy = tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[tensor] = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
    return copies


def _get_default_memory(device: torch.device) -> int:
    """Return a fraction of the whole GPU, since free memory would make results vary by run."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 3
    return DEFAULT_MEMORY
