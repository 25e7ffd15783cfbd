"""Measure a trial's peak tensor memory, in the same way on every device and worker."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kenian_workers.torch_private import DispatchObserver, get_storage_id, list_tensors
from kenian_workers.training.learner import TrialSetup
from kenian_workers.training.optimizer_spec import get_dry_run_result, get_optimizer_spec
from kenian_workers.training.step import ModelLearner


def get_peak_memory(setup: TrialSetup) -> int:
    """Return the peak bytes of the trial's live tensors when it runs alone and eagerly.

    Weights, gradients, optimizer state, the batch, activations and probes count. The data set and
    a kernel's workspace do not. The size of the process would depend on its earlier trials.
    """
    return get_dry_run_result("peak memory", setup, _measure_peak_memory, ignore_floats=False)


def _measure_peak_memory(setup: TrialSetup, step_count: int) -> int:
    spec, model, workload = get_optimizer_spec(setup), setup.build_model(), setup.workload
    setup = replace(
        setup, workload=replace(workload, recipe=replace(workload.recipe, compile=False))
    )
    with _MemoryCounter() as counter:
        for tensor in (*model.parameters(), *model.buffers()):
            counter.track_tensor(tensor)
        learner = ModelLearner(setup, model, spec)
        for step in range(step_count):
            learner.run_step(step, rate_factor=0.25)
            workload.heartbeat()
    return counter.peak_bytes


class _MemoryCounter(DispatchObserver):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self._live_bytes = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = [] if func.is_view else _list_dense_tensors(result)
        if untracked := [x for x in outputs if get_storage_id(x) not in self._sizes]:
            operand_ids = set(map(get_storage_id, _list_dense_tensors((args, kwargs))))
            for tensor in untracked:
                if get_storage_id(tensor) not in operand_ids:
                    self.track_tensor(tensor)
        return result

    def track_tensor(self, tensor: Tensor) -> None:
        key, storage = get_storage_id(tensor), tensor.untyped_storage()
        if key not in self._sizes:
            self._sizes[key] = storage.nbytes()
            self._live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
            weakref.finalize(storage, self._release_storage, key)

    def _release_storage(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)


def _list_dense_tensors(values: Any) -> list[Tensor]:
    return [x for x in list_tensors(values) if x.layout == torch.strided and not x.is_meta]
