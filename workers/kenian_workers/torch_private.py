"""The private PyTorch names that the workers use, in one file to check at an upgrade."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

BatchNorm = nn.modules.batchnorm._BatchNorm
copy_tensors = torch._foreach_copy_
scale_tensors = torch._foreach_mul_
multiply_tensors = torch._foreach_mul
compute_norms = torch._foreach_norm
COMPILER_MODULES = ("torch._dynamo", "torch._inductor")


class DispatchObserver(TorchDispatchMode):
    """A base class for modes that observe every operation that reaches a kernel."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    def __enter__(self) -> Self:
        TorchDispatchMode.__enter__(self)
        return self

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False: observed code is never compiled, and the guard would import Dynamo."""
        return False


def list_tensors(values: Any) -> list[Tensor]:
    if type(values) in (list, tuple):  # an operation's arguments, for which `tree_leaves` is slow
        return [x for v in values for x in ([v] if isinstance(v, Tensor) else list_tensors(v))]
    if values is None or type(values) in (bool, int, float):
        return []
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def detach_tensors(values: Any) -> Any:
    """Return new containers that hold detached views of the same storages."""
    return tree_map_only(Tensor, Tensor.detach, values)


def get_storage_id(tensor: Tensor) -> int:
    """Return an id that a tensor shares with its views, valid while the storage is alive."""
    return int(tensor.untyped_storage()._cdata)


def get_schema_arguments(operation: Any) -> list[Any]:
    return list(operation._schema.arguments)


def get_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the live dictionaries of a module's forward and backward hooks."""
    forward_tables = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward_tables, module._backward_pre_hooks, module._backward_hooks]


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def list_persistent_buffers(model: nn.Module) -> list[Tensor]:
    """Return the buffers that `state_dict` includes."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
