"""Find the objects that wrap a model or an optimizer, which do not refer back to them.

A collective call cannot be used for this, since it would hang ranks that train separate models.
So each lookup scans the garbage collector's objects, once.
"""

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, distributed
from torch.optim import Optimizer

from kenian.objective import UnsupportedModelError


def find_instances(module_name: str, class_name: str) -> list[Any]:
    """Return the live instances of a class; there are none if its module is not imported."""
    if (cls := getattr(sys.modules.get(module_name), class_name, None)) is None:
        return []
    gc.collect()  # otherwise an unreachable instance may be found on some ranks only
    return [instance for instance in gc.get_objects() if issubclass(type(instance), cls)]


def check_not_sharded(optimizer: Optimizer) -> None:
    """Raise `UnsupportedModelError` if a `ZeroRedundancyOptimizer` wraps `optimizer`."""
    if not _has_several_ranks():
        return
    for wrapper in find_instances("torch.distributed.optim", "ZeroRedundancyOptimizer"):
        if getattr(wrapper, "optim", None) is optimizer and wrapper.world_size > 1:
            raise UnsupportedModelError(
                f"ZeroRedundancyOptimizer gives each rank a shard of the parameters, but this "
                f"{type(optimizer).__name__} needs norms over all of them. Use it without "
                "ZeroRedundancyOptimizer, on a DistributedDataParallel model"
            )


class GroupFinder:
    """Finds and caches the process group of the DDP wrapper that holds some parameters."""

    def __init__(self) -> None:
        self._has_searched = False
        self._wrapper: weakref.ref[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Reset the cache in a copy, whose parameters are copies too."""
        return GroupFinder, ()

    def __call__(self, parameters: Iterable[Tensor]) -> "distributed.ProcessGroup | None":
        if not _has_several_ranks():
            return None
        if not self._has_searched or (self._wrapper is not None and self._wrapper() is None):
            wrapper = _find_ddp_wrapper(set(parameters))
            self._has_searched = True
            self._wrapper = None if wrapper is None else weakref.ref(wrapper)
        wrapper = None if self._wrapper is None else self._wrapper()
        return None if wrapper is None else wrapper.process_group


def _has_several_ranks() -> bool:
    is_initialized = distributed.is_available() and distributed.is_initialized()
    return is_initialized and distributed.get_world_size() > 1


def _find_ddp_wrapper(parameters: set[Tensor]) -> Any:
    wrappers = [
        wrapper
        for wrapper in find_instances("torch.nn.parallel", "DistributedDataParallel")
        if not parameters.isdisjoint(wrapper.parameters())
    ]
    if len({id(wrapper.process_group) for wrapper in wrappers}) > 1:
        raise ValueError(
            "the parameters belong to DistributedDataParallel models in different process groups; "
            "pass process_group= to select the ranks that share a probe"
        )
    return wrappers[0] if wrappers else None
