"""Replay a recorded function on the CPU as bare kernel calls on fixed buffers.

This skips the model's Python code, `vmap`, autograd and the allocator, which dominate a small
step. `make_fx` would keep the views and the allocations, and takes a second to import.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kenian_workers.torch_private import (
    copy_tensors,
    get_schema_arguments,
    get_storage_id,
    list_tensors,
)
from kenian_workers.training.executors.tape import Call, record_calls

aten = torch.ops.aten
_ARITHMETIC = {getattr(aten, name): getattr(torch, name) for name in ("add", "sub", "mul", "div")}
_SIMD_BLOCK = 32  # elements in one iteration of a vectorized loop: two AVX-512 registers


def capture_replay(
    function: Callable[[], Sequence[Tensor]], inputs: Iterable[Tensor], is_stacked: bool = False
) -> Callable[[], list[Tensor]]:
    """Return `function` for the current values of `inputs`, on which it must not branch.

    With `is_stacked` some kernels take forms that suit a pack, and may round differently.
    """
    calls, results = record_calls(function, inputs)
    _reuse_storages(calls, results)
    kernels = [_bind_call(call, is_stacked) for call in calls]

    def replay_calls() -> list[Tensor]:
        for kernel in kernels:
            kernel()
        return results

    return replay_calls


def _reuse_storages(calls: Sequence[Call], results: Sequence[Tensor]) -> None:
    """Give a new tensor the storage of a dead one, which is likely still in the cache."""
    aliases: dict[int, list[Tensor]] = defaultdict(list)
    last_use: dict[int, Call] = {}
    for call in calls:
        for tensor in list_tensors((call.args, call.kwargs, call.result)):
            aliases[get_storage_id(tensor)].append(tensor)
            last_use[get_storage_id(tensor)] = call
    result_ids = set(map(get_storage_id, results))
    free: dict[tuple[int, torch.device], list[torch.UntypedStorage]] = defaultdict(list)
    in_use: dict[int, torch.UntypedStorage] = {}
    for call in calls:
        for key in call.creates - result_ids:
            storage = aliases[key][0].untyped_storage()
            candidates = free[storage.nbytes(), storage.device]
            in_use[key] = storage = candidates.pop() if candidates else storage
            for tensor in aliases[key]:
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        for key in [key for key in in_use if last_use[key] is call]:
            storage = in_use.pop(key)
            free[storage.nbytes(), storage.device].append(storage)


def _bind_call(call: Call, is_stacked: bool) -> Callable[[], object]:
    """Return the fastest callable that repeats `call` and writes to the recorded results."""
    operation, args, kwargs, result = call.operation, call.args, call.kwargs, call.result
    operands, results = list_tensors((args, kwargs)), list_tensors(result)
    if not call.creates:
        return partial(operation.op, *args, **kwargs)
    if is_stacked and operation is aten.bmm.default:
        return _bind_product(args[0], args[1], result)
    is_real = all(x.dtype == results[0].dtype and x.is_floating_point() for x in operands)
    if operation.overloadpacket in _ARITHMETIC and is_real and len(args) == 2 and not kwargs:
        # A Python number would be converted to a tensor at every call.
        tensors = (torch.as_tensor(operand, dtype=result.dtype) for operand in args)
        return partial(_ARITHMETIC[operation.overloadpacket], *tensors, out=result)
    is_pointwise = torch.Tag.pointwise in operation.tags and is_real and isinstance(result, Tensor)
    if is_stacked and is_pointwise and result.numel() % _SIMD_BLOCK and not list_tensors(kwargs):
        layouts = {(x.shape, x.squeeze().stride()) for x in [*operands, result]}
        if len(layouts) == 1:
            return _bind_padded(call, operands)
    overload, names = _find_out_overload(operation)
    if overload is not None and len(names) == len(results):
        return partial(overload.op, *args, **kwargs, **dict(zip(names, results, strict=True)))
    return lambda: copy_tensors(results, list_tensors(operation(*args, **kwargs)))


def _bind_padded(call: Call, operands: list[Tensor]) -> Callable[[], object]:
    """Run a pointwise call on padded copies. The scalar tail of a SIMD loop rounds differently
    from its body, which would make a member's result depend on its index in the pack."""
    size = call.result.numel()
    padded = {id(x): x.new_ones(size + -size % _SIMD_BLOCK) for x in operands}
    args = [padded.get(id(argument), argument) for argument in call.args]
    *sources, target = [x.as_strided([size], [1]) for x in [*operands, call.result]]
    prefixes = [padded[id(x)][:size] for x in operands]

    def run_padded() -> None:
        copy_tensors(prefixes, sources)
        target.copy_(call.operation(*args, **call.kwargs)[:size])

    return run_padded


def _bind_product(left: Tensor, right: Tensor, result: Tensor) -> Callable[[], object]:
    """Use a faster form of a batched product with a side of length 1, as in a regression head."""
    if left.shape[2] == 1:
        return partial(torch.mul, left, right, out=result)
    if right.shape[2] == 1:
        row = right.squeeze(2).unsqueeze(1)
        if left.is_contiguous():
            return partial(torch.bmm, left, row.mT, out=result)
        return partial(torch.bmm, row, left.mT, out=result.squeeze(2).unsqueeze(1))
    return partial(torch.bmm, left, right, out=result)


@cache
def _find_out_overload(operation: Any) -> tuple[Any, list[str]]:
    """Return the overload with the same inputs and `out` tensors, and the names of those."""
    expected = [(argument.name, argument.type) for argument in get_schema_arguments(operation)]
    for name in operation.overloadpacket.overloads():
        schema = get_schema_arguments(overload := getattr(operation.overloadpacket, name))
        outputs = [argument for argument in schema if argument.is_out]
        inputs = [(argument.name, argument.type) for argument in schema if not argument.is_out]
        if inputs == expected and {str(output.type) for output in outputs} == {"Tensor"}:
            return overload, [output.name for output in outputs]
    return None, []
