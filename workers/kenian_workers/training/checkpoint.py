"""Save a training task between two steps so that it resumes bit for bit, and save weights."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kenian.optim import AdamW
from kenian_workers.context import Context
from kenian_workers.reproducibility.hashes import hash_tensors
from kenian_workers.torch_private import detach_tensors
from kenian_workers.training.learner import Learner

# `kenian.optim` rebuilds these in its next step.
_DERIVED_ATTRIBUTES = {"_update", "_update_key", "_probing", "_counter_group"}

logger = logging.getLogger(__name__)


def get_model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer, including non-persistent buffers."""
    return {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}


def load_model_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in get_model_tensors(model).items():
        tensor.copy_(tensors[name])


def save_weights(state_dict: Mapping[str, Any], context: Context) -> str:
    """Pass the tensors to `context.save_artifact` as safetensors, and return the artifact id."""
    from safetensors.torch import save_file

    path = _create_path(context, "safetensors")
    tensors = {name: x for name, x in state_dict.items() if isinstance(x, Tensor)}
    save_file({n: x.detach().to("cpu", copy=True).contiguous() for n, x in tensors.items()}, path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    context.save_artifact(path)
    return f"sha256:{digest}"


def read_checkpoint(path: Path | None, get_identity: Callable[[], object]) -> dict[str, Any]:
    """Return the checkpoint at `path`, or `{}` if it is unreadable or of another task."""
    if path is None:
        return {}
    identity = get_identity()
    try:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        if checkpoint["identity"] == identity:
            return checkpoint
        logger.warning("The checkpoint is of another task, code, data or device; restarting.")
    except Exception as error:  # a restart gives the same result
        logger.warning("The checkpoint cannot be read (%s); restarting.", error)
    return {}


def write_checkpoint(
    context: Context, progress: dict[str, Any], learner: Learner, create: Callable[[], Learner]
) -> bool:
    """Save `progress` and the learner. Return False if a learner from `create` could not resume."""
    path = _create_path(context, "pt")
    try:
        state = learner.state_dict()
        with path.open("wb") as file:
            torch.save(progress | {"learner": state}, file)
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)  # refuses arbitrary objects
        if expected := _describe_state(learner):
            restored = create()  # it shares the weights and optimizer state, to save memory
            for target, source in zip(restored.models, learner.models, strict=True):
                for copy, original in zip(target.parameters(), source.parameters(), strict=True):
                    copy.data = original.detach()
            restored.load_state_dict(detach_tensors(state))
            if _describe_state(restored) != expected:
                if _describe_state(learner) != expected:  # loading wrote to the shared tensors
                    learner.load_state_dict(saved["learner"])
                raise ValueError("the model or the optimizer keeps state outside its state_dict")
    except Exception as error:  # the trial's result does not depend on checkpoints
        logger.warning("Checkpoints are disabled for this trial: %s", error)
        with suppress(OSError):
            path.unlink()
        return False
    context.save_checkpoint(path)
    return True


def _create_path(context: Context, extension: str) -> Path:
    return Path(context.temporary_directory or tempfile.gettempdir(), f"{uuid4()}.{extension}")


def _describe_state(learner: Learner) -> list[object]:
    """Return a comparable description of every object that the models and optimizers reach.

    A fused pack's is empty: its `state_dict` is complete by construction.
    """
    parameters = [parameter for model in learner.models for parameter in model.parameters()]
    indices, ancestors = {id(p): index for index, p in enumerate(parameters)}, list[int]()

    def visit_value(value: Any) -> object:
        if id(value) in indices:
            return "parameter", indices[id(value)]
        if id(value) in ancestors:
            return "cycle", ancestors.index(id(value))
        ancestors.append(id(value))
        description = _describe_value(value, visit_value)
        ancestors.pop()
        return description

    return [
        visit_value(
            [model, optimizer, [(p.data, p.requires_grad, vars(p)) for p in model.parameters()]]
        )
        for model, optimizer in zip(learner.models, learner.optimizers, strict=False)
        if hasattr(optimizer, "param_groups")
    ]


def _describe_value(value: Any, visit: Callable[[Any], object]) -> object:
    if isinstance(value, bool | int | float | str | bytes | torch.dtype | torch.device | None):
        return repr(value)
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, Tensor):
        return hash_tensors([value])
    if isinstance(value, Mapping):  # a look-up in `optimizer.state` leaves an empty entry
        return frozenset(visit(x) for x in value.items() if not isinstance(x[1], dict) or x[1])
    if isinstance(value, set | frozenset | list | tuple):
        return (tuple if isinstance(value, list | tuple) else frozenset)(map(visit, value))
    if isinstance(value, FunctionType):
        return value.__qualname__, visit([cell.cell_contents for cell in value.__closure__ or ()])
    if isinstance(value, Optimizer | nn.Module):  # their pickling drops attributes
        skipped = _DERIVED_ATTRIBUTES if isinstance(value, AdamW) else ()
        attributes = {name: x for name, x in vars(value).items() if name not in skipped}
        if isinstance(value, Optimizer):  # `load_state_dict` adds this default
            attributes["defaults"] = {"differentiable": False} | attributes.get("defaults", {})
        return visit(attributes)
    constructor, arguments, *reduction = value.__reduce_ex__(4)
    return visit(
        [constructor, arguments, reduction[:1], [list(items or ()) for items in reduction[1:3]]]
    )
