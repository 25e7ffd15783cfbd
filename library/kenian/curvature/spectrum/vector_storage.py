"""Allocate Lanczos vectors on the device, in host memory or in a temporary file."""

import os
import shutil
import tempfile

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.operators.base import Operator

_MAX_HOST_MEMORY_FRACTION = 0.25  # of physical memory, for the vectors of a model on a GPU


def allocate_offloaded_vectors(operator: Operator, count: int) -> tuple[Tensor, str]:
    """Return `count` uninitialized rows outside `operator.memory`, and their location for a note.

    The file has no name, so the system deletes it when the tensor is freed or the process ends.
    """
    shape, dtype = (count, operator.size), operator.prototype.dtype
    byte_count = count * operator.size * dtype.itemsize
    if not operator.prototype.is_cpu:
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if byte_count <= _MAX_HOST_MEMORY_FRACTION * physical_bytes:
            return torch.empty(shape, dtype=dtype, device="cpu"), "in host memory"
    directory = tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise ValueError(
            f"{count} Lanczos vectors need {byte_count:,} bytes, but {directory} has only "
            f"{free_bytes:,} free. Raise `memory`, or set TMPDIR to a larger file system"
        )
    with tempfile.TemporaryFile() as file:
        mapping = np.memmap(file, np.uint8, "w+", shape=(byte_count,))
    return torch.from_numpy(mapping).view(dtype).view(shape), "on disk"
