"""Measure an autograd graph while it is built."""

from collections.abc import Iterable

import torch
from torch import Tensor


class GraphTooLargeError(Exception):
    """Raised during a pass, as soon as its saved tensors exceed the meter's `limit`."""


class GraphMeter(torch.autograd.graph.saved_tensors_hooks):
    """Adds up the bytes that autograd saves, apart from the parameters."""

    def __init__(self, parameters: Iterable[Tensor], limit: float) -> None:
        counted_storages = {p.untyped_storage().data_ptr() for p in parameters}
        self._sizes = sizes = [0]

        # A bound method would put the graph and the meter in a reference cycle.
        def add_bytes(size: int) -> None:
            sizes[0] += size
            if sizes[0] > limit:
                raise GraphTooLargeError

        def pack_tensor(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in counted_storages:
                    counted_storages.add(storage.data_ptr())
                    add_bytes(storage.nbytes())
            return tensor.detach()

        self.add = add_bytes
        super().__init__(pack_tensor, lambda tensor: tensor)

    @property
    def size(self) -> int:
        return self._sizes[0]
