"""Build `update.cu` with nvcc, load it with ctypes, and launch it on PyTorch's stream."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from kenian_kernels.layout import STATE_DTYPES, Slot, Stage
from kenian_kernels.tables import FusedUpdate

SOURCE = Path(__file__).with_name("update.cu")
_TYPE_CODES = {dtype: code for code, dtype in enumerate(STATE_DTYPES)}


class CudaUpdate(FusedUpdate):
    """The fused update in CUDA C++. The first instance in a process compiles it with nvcc."""

    chunk_length = 2048  # kThreads * kWidth * kRounds

    def __init__(self, slots: Sequence[Slot], replicas: int, capturable: bool = False) -> None:
        self._library = get_library(slots[0].param.device)
        super().__init__(slots, replicas, capturable)
        self._table_addresses = [table.data_ptr() for table in self.tables]

    def launch(self, stage: Stage, dtype: torch.dtype, first: int, count: int) -> None:
        grid = (first, self.total_chunks, count, self.replicas)
        with torch.cuda.device_of(self.statistics):
            device, stream = self.statistics.get_device(), torch.cuda.current_stream().cuda_stream
            error = self._library.kenian_launch(
                stage, _TYPE_CODES[dtype], *self._table_addresses, *grid, device, stream
            )
        if error:
            raise RuntimeError(f"the CUDA update could not be launched: {error.decode()}")


def build_library(target: Path, capabilities: Sequence[tuple[int, int]]) -> None:
    """Compile a shared library with machine code for each compute capability."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise RuntimeError("the cuda back end needs nvcc on the PATH; backend='triton' does not")
    gencode = [f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in capabilities]
    # Without fused multiply-adds, both stages that apply AdamW's step give the same bits.
    flags = ["-O3", "-std=c++17", "--fmad=false", "--shared", "-Xcompiler=-fPIC"]
    command = [nvcc, *flags, *gencode, str(SOURCE), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"nvcc could not build {SOURCE.name}:\n{result.stderr}")


def load_library(path: Path) -> ctypes.CDLL:
    """Load the shared library at `path`, and declare the signature of `kenian_launch`."""
    library = ctypes.CDLL(str(path))
    integer, address = ctypes.c_int, ctypes.c_void_p
    library.kenian_launch.argtypes = [*[integer] * 2, *[address] * 5, *[integer] * 5, address]
    library.kenian_launch.restype = ctypes.c_char_p
    return library


@cache
def get_library(device: torch.device) -> ctypes.CDLL:
    """Return the library for `device`, building it on the first call."""
    if device.type != "cuda":
        raise ValueError(f"the cuda back end cannot update tensors on {device}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        target = Path(directory, "update.so")
        build_library(target, [torch.cuda.get_device_capability(device)])
        return load_library(target)
