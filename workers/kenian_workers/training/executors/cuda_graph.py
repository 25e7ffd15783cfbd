"""Capture a function as a CUDA graph."""

import gc
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

MAX_MEMORY_FRACTION = 0.3  # a graph's pool is private, and probes and validation need their own


def capture_cuda_graph(
    function: Callable[[], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> Callable[[], Sequence[Tensor]]:
    """Run `function` once as a warm-up and capture it. Raise `RuntimeError` if that fails."""
    stream, debug_mode = _get_capture_stream(tensors[0].device), torch.cuda.get_sync_debug_mode()
    gc.collect()  # destroying an earlier graph during the capture would invalidate it
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    # A capture that fails midway can leave the default generator unusable, so a synchronizing
    # operation must raise here, in the warm-up.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            function()
    finally:
        torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.synchronize()
    pool_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    if pool_bytes > MAX_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]:
        raise RuntimeError(f"it would hold over {MAX_MEMORY_FRACTION:.0%} of the GPU's memory")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()

    def replay_graph() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay_graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures: cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)
