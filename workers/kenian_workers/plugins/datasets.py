"""Adapt a plug-in's splits to the interface that the trainer reads: `size` and `take`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from kenian.objective import collect_tensors, map_tensors
from kenian_workers.errors import InputError, PluginError
from kenian_workers.plugins.workload import Examples, Selection, Split


@dataclass(frozen=True, eq=False)
class DatasetRows:
    """A map-style data set. Only the rows passed to `take` are loaded."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    size: int

    def take(self, rows: slice | Tensor) -> Any:
        indices = list(range(self.size)[rows]) if isinstance(rows, slice) else rows.tolist()
        if get_items := getattr(self.dataset, "__getitems__", None):
            return self.collate(get_items(indices))
        return self.collate([self.dataset[index] for index in indices])


@dataclass(frozen=True, eq=False)
class NestedRows:
    """Tensors in any nested containers, such as a mapping of a model's inputs."""

    tensors: Any
    size: int

    def take(self, rows: slice | Tensor) -> Any:
        return map_tensors(lambda stored: stored[rows], self.tensors)


def adapt_split(name: str, split: Any, collate: Callable[[list[Any]], Any] | None) -> Examples:
    """Validate a workload's split, and wrap it unless it already implements `Examples`."""
    if isinstance(split, Selection | DatasetRows | NestedRows) or hasattr(split, "data_version"):
        return cast(Examples, split)
    if isinstance(split, Split):
        sizes = [len(tensor) if tensor.ndim else 0 for tensor in collect_tensors(split)]
        if not all(map(collect_tensors, (x for x in split if x is not None))) or not sizes:
            raise PluginError(f"The {name} split's inputs and targets must be made of tensors.")
        if min(sizes) != max(sizes) or not sizes[0]:
            target_count = next((size for size in sizes if size != sizes[0]), 0)
            raise InputError(f"The {name} split has {sizes[0]} inputs and {target_count} targets.")
        is_tensor_pair = all(isinstance(values, Tensor) for values in split)
        return split if is_tensor_pair else NestedRows(tuple(split), sizes[0])
    is_map_style = hasattr(split, "__getitem__") and hasattr(split, "__len__")
    if not is_map_style or isinstance(split, tuple | Mapping | torch.Tensor | IterableDataset):
        raise PluginError(
            f"The {name} split must be a Split of tensors, or a Dataset with `__getitem__` and "
            f"`__len__`, not {type(split).__name__}."
        )
    if not len(split):
        raise InputError(f"The {name} split has no examples.")
    if collate is None and hasattr(split, "with_format") and split.format["type"] is None:
        split = split.with_format("torch", split.format["columns"])  # Hugging Face returns lists
    return DatasetRows(split, collate or default_collate, len(split))
