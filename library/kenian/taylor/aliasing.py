"""Propagate in-place writes between the Taylor coefficients of a tensor and of its views."""

from collections.abc import Callable

import torch
from torch import Tensor

from kenian.taylor.errors import UnsupportedOperationError
from kenian.taylor.jet import Jet, propagate_linearly


def restrict_to_view(owner: Jet, view: Tensor) -> Jet:
    """Return the jet of `view`, from the jet of the tensor that owns its storage."""
    owner_offsets, view_offsets, size = _get_storage_offsets(owner.value, view)
    is_detached = owner.value.requires_grad and not view.requires_grad

    def gather_elements(coefficient: Tensor) -> Tensor:
        coefficient = coefficient.detach() if is_detached else coefficient
        return coefficient.new_zeros(size).index_put((owner_offsets,), coefficient)[view_offsets]

    with torch.enable_grad():  # the view may be read again after `no_grad` exits
        return propagate_linearly(gather_elements, owner, view)


def splice_view(owner: Jet, view: Jet) -> Jet:
    """Return `owner` with the elements that `view` aliases replaced by those of `view`."""
    owner_offsets, view_offsets, size = _get_storage_offsets(owner.value, view.value)

    def merge_elements(old: Tensor, new: Tensor) -> Tensor:
        storage = old.new_zeros(size).index_put((owner_offsets,), old)
        return storage.index_put((view_offsets,), new)[owner_offsets]

    return _combine_coefficients(merge_elements, owner, view)


def apply_unrecorded_write(before: Jet, after: Jet) -> Jet:
    """Apply a write that autograd did not record: values change, and gradients do not."""
    return _combine_coefficients(
        lambda old, new: new.detach() + (old - old.detach()), before, after
    )


def _combine_coefficients(merge: Callable[[Tensor, Tensor], Tensor], old: Jet, new: Jet) -> Jet:
    def get_coefficient(jet: Jet, order: int) -> Tensor:
        coefficient = jet[order]
        return torch.zeros_like(jet.value) if coefficient is None else coefficient

    def merge_order(order: int) -> Tensor | None:
        if old[order] is None and new[order] is None:
            return None
        return merge(get_coefficient(old, order), get_coefficient(new, order))

    with torch.enable_grad():  # unwritten elements keep their autograd history
        return Jet(old.value, merge_order(1), merge_order(2))


def _get_storage_offsets(owner: Tensor, view: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the storage offsets of both tensors' elements, and a storage size for both."""
    if owner.dtype != view.dtype:
        raise UnsupportedOperationError("a write to memory with both real and complex views")

    def get_end_offset(x: Tensor) -> int:
        last_offset = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.storage_offset()) + max(last_offset, 0) + 1

    indices = torch.arange(max(get_end_offset(owner), get_end_offset(view)), device=owner.device)
    owner_offsets, view_offsets = (
        indices.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (owner, view)
    )
    return owner_offsets, view_offsets, len(indices)
