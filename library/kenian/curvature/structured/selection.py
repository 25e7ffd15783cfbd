"""Tensors whose every element is an element of one parameter: slices, transposes, look-ups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(eq=False)
class Selection:
    """The indices of a tensor's elements in the parameter `name`.

    `compute_index` is None for the whole parameter. `ids` are an embedding look-up's row indices.
    """

    name: str
    parameter: Tensor
    compute_index: Callable[[], Tensor] | None = None
    ids: Tensor | None = None

    @property
    def is_full(self) -> bool:
        return self.compute_index is None

    @cached_property
    def index(self) -> Tensor:
        """Each element's index in the flattened parameter."""
        if self.compute_index is not None:
            return self.compute_index()
        indices = torch.arange(self.parameter.numel(), device=self.parameter.device)
        return indices.view(self.parameter.shape)

    def compose(self, select: Callable[[Tensor], Tensor]) -> "Selection":
        """Return the selection that results from applying `select` to this one's tensor."""
        return Selection(self.name, self.parameter, lambda: select(self.index))

    def select_rows(self, ids: Tensor) -> "Selection":
        """Return the selection of rows `ids`, without building an index of the whole table."""
        if not self.is_full:
            return self.compose(lambda index: index[ids])
        width = self.parameter.shape[1]
        return Selection(
            self.name,
            self.parameter,
            lambda: ids.long()[..., None] * width + torch.arange(width, device=ids.device),
            ids,
        )

    def scatter_to_parameter(self, values: Tensor) -> Tensor:
        """Add (samples, this tensor's elements) into (samples, the parameter's elements)."""
        if self.is_full:
            return values
        zeros = values.new_zeros(len(values), self.parameter.numel())
        return zeros.index_add(1, self.index.flatten(), values)

    def add(self, total: Tensor, values: Tensor) -> None:
        """Add this tensor's `values` into `total`, which is flat and of the parameter's size."""
        if self.is_full:
            total.view(values.shape).add_(values)
        else:
            total.index_add_(0, self.index.flatten(), values.flatten())
