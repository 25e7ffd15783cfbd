"""Operations on a batch: tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kenian.objective.errors import BatchError
from kenian.torch_internals import tree_map

type Batch = tuple[Any, Any]
"""`(inputs, targets)`. The targets are None for a model that computes its own loss."""


class Arguments(NamedTuple):
    """Inputs for `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def convert_to_pair(batch: Any, model_returns_loss: bool) -> Batch:
    """Return `batch` as `(inputs, targets)`. The conversion is idempotent.

    With `model_returns_loss`, a mapping holds keyword arguments, and a tuple positional ones.
    """
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    if (
        is_pair
        and not isinstance(batch, Arguments)
        and (batch[1] is None or not model_returns_loss)
    ):
        inputs, targets = batch
    elif model_returns_loss:
        is_positional = isinstance(batch, list | tuple) and not isinstance(batch, Arguments)
        inputs, targets = Arguments(tuple(batch), {}) if is_positional else batch, None
    else:
        description = (
            f"{len(batch)} items" if isinstance(batch, list | tuple) else type(batch).__name__
        )
        raise BatchError(
            f"a batch must be a pair (inputs, targets), not {description}. If the model computes "
            "its own loss from the batch, as Hugging Face's do, pass loss_fn=None"
        )
    return dict(inputs) if isinstance(inputs, Mapping) else inputs, targets


def map_tensors[T](function: Callable[[Tensor], Any], tree: T) -> T:
    """Return `tree` with `function` applied once to each distinct tensor."""
    results: dict[int, tuple[Tensor, Any]] = {}

    def apply_once(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in results:
            results[id(leaf)] = leaf, function(leaf)
        return results[id(leaf)][1]

    mapped: T = _map_leaves(apply_once, tree)
    return mapped


def collect_tensors(tree: Any) -> list[Tensor]:
    """Return the distinct tensors in `tree`."""
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect_tensor, tree)
    return tensors


def copy_batch[T](batch: T) -> T:
    """Return a copy that shares no memory with `batch` and keeps `requires_grad`."""
    return map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)


def count_rows(batch: Any) -> int | None:
    """Return the length of the first tensor with a dimension, or None if there is none."""
    return next((len(tensor) for tensor in collect_tensors(batch) if tensor.ndim), None)


def take_rows[T](batch: T, rows: slice | Tensor) -> T:
    """Select `rows` of `batch`. A slice gives views.

    Tensors and lists of strings with one entry per sample are indexed, and so are a pair's targets
    if they are flattened. Everything else is treated as shared by all samples.
    """
    row_count = count_rows(batch)
    if not row_count:
        return batch
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    targets = batch[1] if is_pair and not isinstance(batch, Arguments) else None  # type: ignore[index]
    flattened_ids = {id(t) for t in collect_tensors(targets) if t.ndim and len(t) % row_count == 0}

    def take_tensor_rows(values: Tensor) -> Tensor:
        if values.ndim and len(values) == row_count:
            return values[rows]
        if id(values) in flattened_ids:
            return torch.unflatten(values, 0, (row_count, -1))[rows].flatten(0, 1)
        return values

    def take_string_rows(leaf: Any) -> Any:
        if not _is_string_sequence(leaf) or len(leaf) != row_count:
            return leaf
        return type(leaf)(leaf[row] for row in torch.arange(row_count)[rows].tolist())

    selected: T = _map_leaves(take_string_rows, map_tensors(take_tensor_rows, batch))
    return selected


def _is_string_sequence(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and all(isinstance(x, str) for x in node)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `tree_map`, also through mappings and dataclasses that PyTorch has not registered."""

    def visit_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            mapping = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
            mapping.update(_map_leaves(function, dict(leaf)))
            return mapping
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            record = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                value = _map_leaves(function, getattr(leaf, field.name))
                object.__setattr__(record, field.name, value)
            return record
        return function(leaf)

    return tree_map(visit_leaf, tree, is_leaf=_is_string_sequence)
