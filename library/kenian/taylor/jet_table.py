"""Map each of the model's tensors to its jet.

The model computes on ordinary tensors. Their higher coefficients are stored here, and are replaced
instead of overwritten. A write through a view updates the tensor that owns the storage, and the jet
of every other view is recomputed when it is next read.
"""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kenian.taylor.aliasing import apply_unrecorded_write, restrict_to_view, splice_view
from kenian.taylor.jet import Jet, Untracked, conform_coefficients, has_derivatives, lift_to_jet
from kenian.torch_internals import get_view_base, get_write_count


@dataclass(slots=True)
class _Entry:
    state: tuple[Tensor | None, Tensor | None] | str  # higher coefficients, or why they're unknown
    owner: Tensor | None  # for a view, the tensor that owns its storage
    write_count: int  # the table's write count when the entry was created
    version: int  # the tensor's version counter at that time
    reference: Any  # a weak reference that removes the entry with its tensor
    is_shared: bool  # whether another tensor may alias its storage


class JetTable:
    """A table from tensors, by identity, to their higher coefficients."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._substitutes: dict[int, tuple[Any, Tensor]] = {}
        self._write_count = 0
        self._seeds: dict[int, Tensor] = {}
        self._constant_nodes: set[Any] = set()  # autograd nodes known not to depend on t

    def seed(self, parameter: Tensor, value: Tensor, direction: Tensor | None) -> None:
        """Give `parameter` the jet `value` + t·`direction`."""
        self.substitute(parameter, value)
        if direction is not None:
            self._seeds |= {id(parameter): parameter, id(value): value}
            self._store_entry(Jet(value, direction))

    def substitute(self, tensor: Tensor, replacement: Tensor) -> None:
        """Read `replacement` wherever the model passes `tensor`."""
        if tensor is not (replacement := self.resolve(replacement)):
            self._substitutes[id(tensor)] = (self._create_reference(tensor), replacement)

    def resolve(self, tensor: Tensor) -> Tensor:
        """Return the substitute of `tensor`, or `tensor` itself if it has none."""
        while pair := self._substitutes.get(id(tensor)):
            tensor = pair[1]
        return tensor

    def read(self, tensor: Tensor) -> Tensor | Jet | Untracked:
        """Return the tensor's jet, or the tensor itself if it does not depend on t."""
        original, tensor = tensor, self.resolve(tensor)
        if self._write_count:
            self._refresh_view(tensor)
        if self._has_untraced_write(tensor) or (
            original is not tensor and self._has_untraced_write(original)
        ):
            cause = "a write by code that runs outside Python, such as TorchScript"
            return Untracked(tensor, cause)
        entry = self._entries.get(id(tensor))
        if entry is None:
            node = tensor.grad_fn
            if node is None or not self._depends_on_seed(node):
                return tensor
            cause = f"`{node.name()}`, which ran before the probe or outside Python (TorchScript?)"
            return Untracked(tensor, cause)
        if isinstance(entry.state, str):
            return Untracked(tensor, entry.state)
        first, second = entry.state
        return tensor if first is None and second is None else Jet(tensor, first, second)

    def is_detached(self, tensor: Tensor) -> bool:
        """Return whether no gradient would flow from this tensor to a parameter."""
        return tensor.grad_fn is None and id(tensor) not in self._seeds

    def record(self, result: Jet | Untracked, source: Tensor | None = None) -> None:
        """Store a result's jet. `source` is the tensor that it is a view of, if any."""
        owner = None if source is None else self._get_owner(source)
        if entry := self._entries.get(id(owner)):
            entry.is_shared = True
        self._store_entry(result, owner, is_shared=owner is not None)

    def is_replaceable(self, tensor: Tensor) -> bool:
        """Return whether `substitute` can replace a write, because no alias would observe it."""
        entry = self._entries.get(id(tensor))
        return entry is not None and not entry.is_shared and torch.is_grad_enabled()

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        """Copy `source` into `target`, and update the jet of the tensor that owns its storage."""
        owner = self._get_owner(target)
        old, new = self.read(owner), self.read(source)
        is_recorded = not owner.requires_grad or (target.requires_grad and torch.is_grad_enabled())
        target.copy_(self.resolve(source))
        if isinstance(new, Untracked):
            return self.mark_untracked(target, new.cause)
        if isinstance(old, Untracked) and (not is_recorded or owner is not target):
            return self.mark_untracked(target, old.cause)
        after = conform_coefficients((target, *lift_to_jet(new)[1:]))
        if owner is not target:
            after = splice_view(lift_to_jet(old), after)
        self._write_count += 1
        after = after if is_recorded else apply_unrecorded_write(lift_to_jet(old), after)
        return self._store_entry(after)

    def mark_untracked(self, target: Tensor, cause: str) -> None:
        """Mark `target` and all its aliases as `Untracked`."""
        self._write_count += 1
        self._store_entry(Untracked(self._get_owner(target), cause))

    def update_metadata(self, tensor: Tensor, prototype: Tensor) -> None:
        """Give `prototype`'s jet to a tensor whose shape or history changed, but not its data."""
        owner = self._get_owner(tensor)
        jet = lift_to_jet(self.read(prototype))._replace(value=tensor)
        self._store_entry(jet, None if owner is tensor else owner)

    def release_graph(self) -> None:
        """Release the autograd nodes, because a custom Function's node references this table."""
        self._constant_nodes.clear()

    def _store_entry(
        self, result: Jet | Untracked, owner: Tensor | None = None, is_shared: bool = True
    ) -> None:
        tensor = result.value
        state = result.cause if isinstance(result, Untracked) else (result.first, result.second)
        if isinstance(result, Jet) and not has_derivatives(result):
            self._constant_nodes.add(tensor.grad_fn)
        self._entries[id(tensor)] = _Entry(
            state,
            owner,
            self._write_count,
            get_write_count(tensor),
            self._create_reference(tensor),
            is_shared,
        )

    def _create_reference(self, tensor: Tensor) -> Any:
        return weakref.ref(tensor, partial(_remove_entry, weakref.ref(self), id(tensor)))

    def _get_owner(self, tensor: Tensor) -> Tensor:
        entry = self._entries.get(id(tensor))
        owner = get_view_base(tensor) if entry is None else entry.owner
        return tensor if owner is None else owner

    def _has_untraced_write(self, tensor: Tensor) -> bool:
        entry = self._entries.get(id(tensor))
        if entry is None or isinstance(entry.state, str):
            return False
        return entry.version != get_write_count(tensor) and has_derivatives((tensor, *entry.state))

    def _refresh_view(self, view: Tensor) -> None:
        """Recompute the jet of `view` if its owner was written after the jet was stored."""
        owner, entry = self._get_owner(view), self._entries.get(id(view))
        owner_entry = None if owner is view else self._entries.get(id(owner))
        if owner_entry is None or owner_entry.write_count <= (entry.write_count if entry else 0):
            return
        if isinstance(owner_entry.state, str):
            self._store_entry(Untracked(view, owner_entry.state), owner)
        else:
            self._store_entry(restrict_to_view(Jet(owner, *owner_entry.state), view), owner)

    def _depends_on_seed(self, start: Any) -> bool:
        if start in self._constant_nodes:
            return False
        nodes = {seed.grad_fn for seed in self._seeds.values()}
        visited, pending = {start}, [start]
        while pending:
            node = pending.pop()
            if node in nodes or id(getattr(node, "variable", None)) in self._seeds:
                return True
            for parent, _ in node.next_functions:
                if not (parent is None or parent in visited or parent in self._constant_nodes):
                    visited.add(parent)
                    pending.append(parent)
        self._constant_nodes |= visited
        return False


def _remove_entry(reference: "weakref.ref[JetTable]", key: int, _: object) -> None:
    """Remove a freed tensor's entry. `reference` is weak, to avoid a reference cycle."""
    if (jets := reference()) is not None:
        jets._entries.pop(key, None)
        jets._substitutes.pop(key, None)
