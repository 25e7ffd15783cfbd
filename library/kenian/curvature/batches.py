"""Store one pass over a data loader, so that every product uses the same batches."""

import copy
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor, nn

from kenian.curvature.options import DEFAULT_MEMORY
from kenian.objective import (
    Batch,
    LossFn,
    collect_tensors,
    convert_to_pair,
    copy_batch,
    get_output_loss,
    isolate_model,
    map_tensors,
)
from kenian.taylor.precision import is_coarser


class StoredBatches(Sequence[Batch]):
    """Batches in a fixed order, returned on `device` and in at least `min_dtype`.

    A loader may shuffle, augment, reuse its buffers or run only once, so its batches are copied.
    Those beyond `memory` bytes are stored in a temporary directory until `close`. A list is not
    copied, and a single batch is accepted too.
    """

    def __init__(
        self, batches: Iterable[Any], loss_fn: LossFn, device: torch.device, memory: int
    ) -> None:
        self.device, self.min_dtype = device, torch.float32
        self._entries: list[Batch | Path] = []
        if _is_single_batch(batches, loss_fn is get_output_loss):
            batches = [batches]
        directory = None
        with ExitStack() as stack:
            for index, user_batch in enumerate(batches):
                batch = convert_to_pair(user_batch, loss_fn is get_output_loss)
                if not isinstance(batches, list | tuple):
                    batch = copy_batch(batch)
                    memory -= sum(t.numel() * t.element_size() for t in collect_tensors(batch))
                if memory >= 0:
                    self._entries.append(batch)
                    continue
                directory = directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
                torch.save(batch, directory / str(index))
                self._entries.append(directory / str(index))
            self.close = stack.pop_all().close

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        entry = self._entries[index]
        batch: Batch = torch.load(entry, weights_only=False) if isinstance(entry, Path) else entry
        return map_tensors(self._move_tensor, batch)

    def _move_tensor(self, tensor: Tensor) -> Tensor:
        dtype = self.min_dtype if is_coarser(tensor.dtype, self.min_dtype) else tensor.dtype
        moved = tensor.detach().to(self.device, dtype, copy=tensor.is_inference())
        return moved.requires_grad_(tensor.requires_grad)  # the loss may differentiate by it


def store_batches(
    batches: Iterable[Any], loss_fn: LossFn, device: torch.device, seed: int
) -> StoredBatches:
    """Read `batches` once, with the global generators seeded by `seed` and restored afterwards.

    For `StoredBatches` it returns a view, whose `close` leaves the files to their owner.
    """
    if isinstance(batches, StoredBatches):
        view = copy.copy(batches)
        view.device, view.close = device, ExitStack().close
        return view
    with (
        torch.inference_mode(False),
        isolate_model(nn.Identity(), torch.Generator().manual_seed(seed)),
    ):
        return StoredBatches(batches, loss_fn, device, DEFAULT_MEMORY // 3)


def _is_single_batch(batches: Any, has_builtin_loss: bool) -> bool:
    if isinstance(batches, Mapping | Tensor):
        return True
    if not isinstance(batches, list | tuple) or not batches:
        return False
    if (
        has_builtin_loss
    ):  # a tuple of tensors is one call's arguments; a list has one batch per tensor
        return isinstance(batches, tuple) and isinstance(batches[0], Tensor)
    return len(batches) == 2 and (
        isinstance(batches[0], Tensor)
        or (isinstance(batches[0], Mapping) and not isinstance(batches[1], Mapping))
    )
