"""Run a function on several Gloo ranks, and assert that each releases its process group."""

import gc
import os
import weakref
from datetime import timedelta

# DDP and optimizers import this. If a group exists by then, its default arguments keep that group.
import torch.distributed.nn  # noqa: F401
from torch import distributed, multiprocessing


def run_on_ranks(function, directory, ranks=2):
    """Call `function(rank, directory)` in a process for each rank."""
    multiprocessing.spawn(_run_rank, (ranks, function, directory), nprocs=ranks)


def _run_rank(rank, world_size, function, directory):
    """Assert that the group is freed: at exit, its live threads could abort the process."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(directory / "store"), world_size)
    distributed.init_process_group("gloo", None, timedelta(seconds=60), world_size, rank, store)
    group = weakref.ref(distributed.group.WORLD)
    function(rank, directory)
    distributed.destroy_process_group()
    gc.collect()  # DDP and caught exceptions hold it in cycles
    assert group() is None
