"""Record the kernels that a function runs, and keep those that a replay must run again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kenian_workers import torch_private
from kenian_workers.torch_private import DispatchObserver, get_storage_id, list_tensors

_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


@dataclass(frozen=True, eq=False)
class Call:
    """One kernel call with its tensors, and the ids of the storages that it touches."""

    operation: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    reads: frozenset[int]
    creates: frozenset[int]
    writes: frozenset[int]


def record_calls(
    function: Callable[[], Sequence[Tensor]], inputs: Iterable[Tensor]
) -> tuple[list[Call], list[Tensor]]:
    """Run `function` once, and return the calls that recompute its results, and the results.

    Tensors keep their addresses, so views are omitted, as are dead code and constant expressions.
    """
    with _Recorder() as recorder:
        results = [result.detach() for result in function()]
    input_ids = set(map(get_storage_id, inputs))
    varying_ids = input_ids.union(*(call.writes for call in recorder.calls))
    varying_calls, live_calls = [], []
    for call in recorder.calls:
        if not varying_ids.isdisjoint(call.reads | call.creates):
            varying_ids |= call.creates
            varying_calls.append(call)
    live_ids = input_ids | set(map(get_storage_id, results))
    for call in reversed(varying_calls):
        if not live_ids.isdisjoint(call.creates | call.writes):
            live_ids |= call.reads
            live_calls.append(call)
    return live_calls[::-1], results


class _Recorder(DispatchObserver):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return result
        schema, operands = torch_private.get_schema_arguments(func), _get_ids((args, kwargs))
        values = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        writes = _get_ids([values.get(argument.name) for argument in schema if argument.is_write])
        if (creates := _get_ids(result) - operands) or writes:
            reads = frozenset() if func.overloadpacket.__name__ in _SHAPE_ONLY else operands
            # Aliases keep the storages alive, and keep their shapes if the originals are reshaped.
            args, kwargs, alias = torch_private.detach_tensors((args, kwargs, result))
            self.calls.append(Call(func, args, kwargs, alias, reads, creates, writes))
        return result


def _get_ids(values: Any) -> frozenset[int]:
    return frozenset(map(get_storage_id, list_tensors(values)))
