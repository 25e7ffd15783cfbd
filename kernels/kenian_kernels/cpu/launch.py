"""Run the CPU kernels on PyTorch's OpenMP threads.

A second thread pool would compete for cores with PyTorch's busy-waiting workers. With PyTorch's
pool, `torch.set_num_threads` applies, and a launch is safe from any Python thread.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from numba import cfunc, types

from kenian_kernels.cpu.kernels import Job, run_job
from kenian_kernels.cpu.lanes import BFLOAT16, FLOAT16
from kenian_kernels.layout import Slot, Stage
from kenian_kernels.tables import FusedUpdate

_NUMBA_TYPES = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}
_ELEMENTS_PER_THREAD = 2**15  # below this, a thread's wake-up outweighs its work
_TASK_RANGE_COUNT = 128  # balances the load, and keeps ranges long enough for prefetching
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CpuUpdate(FusedUpdate):
    """The fused update for CPU tensors."""

    chunk_length = 2**14

    def __init__(self, slots: Sequence[Slot], replicas: int, capturable: bool = False) -> None:
        if not slots[0].param.is_cpu:
            raise ValueError(f"the cpu back end cannot update tensors on {slots[0].param.device}")
        super().__init__(slots, replicas, capturable)
        size = sum(slot.param.numel() for slot in slots)
        self._max_threads = size // _ELEMENTS_PER_THREAD
        self._job = (ctypes.c_int64 * len(Job))()
        self._job[Job.RUN_LENGTH] = max(1, size // self.chunk_length // _TASK_RANGE_COUNT)
        addresses = [table.data_ptr() for table in self.tables]
        self._job[Job.REPLICAS :] = [replicas, self.total_chunks, *addresses]

    def launch(self, stage: Stage, dtype: torch.dtype, first: int, count: int) -> None:
        self._job[: Job.RUN_LENGTH] = [stage, first, count, 0]
        worker, _ = _compile_worker(dtype)
        threads = min(torch.get_num_threads(), self._max_threads, count * self.replicas)
        if threads > 1 and (gomp_parallel := _find_gomp_parallel()):
            gomp_parallel(worker, self._job, threads, 0)
        else:
            worker(self._job)


@cache
def _compile_worker(dtype: torch.dtype) -> tuple[Any, object]:
    """Return the worker function for `dtype`, and the object that owns its machine code."""
    signature = types.void(types.CPointer(_NUMBA_TYPES[dtype]))
    compiled = cfunc(signature, cache=True, error_model="numpy")(run_job)
    return _Worker(compiled.address), compiled


@cache
def _find_gomp_parallel() -> Any:
    """Return `GOMP_parallel` from PyTorch's OpenMP library, or None if it has none."""
    gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if gomp_parallel is not None:
        gomp_parallel.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        gomp_parallel.restype = None
    return gomp_parallel
