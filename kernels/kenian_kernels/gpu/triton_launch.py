"""Launch the Triton kernels."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kenian_kernels.gpu.triton_kernels import BLOCK, OPTIONS, run_stage
from kenian_kernels.layout import Slot, Stage
from kenian_kernels.tables import FusedUpdate

TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}


class TritonUpdate(FusedUpdate):
    """The fused update for tensors on a GPU or, under `TRITON_INTERPRET=1`, on the CPU."""

    chunk_length = BLOCK.value

    def __init__(self, slots: Sequence[Slot], replicas: int, capturable: bool = False) -> None:
        device = slots[0].param.device
        # The interpreter dereferences the tables' addresses on the host, so it needs CPU tensors.
        expected_device_type = "cuda" if isinstance(run_stage, triton.JITFunction) else "cpu"
        if device.type != expected_device_type:
            raise ValueError(
                f"the triton back end cannot update tensors on {device}: it needs them on a GPU, "
                "or on the CPU if TRITON_INTERPRET=1"
            )
        super().__init__(slots, replicas, capturable)

    def launch(self, stage: Stage, dtype: torch.dtype, first: int, count: int) -> None:
        with torch.cuda.device_of(self.statistics):
            run_stage[count, self.replicas](
                *self.tables, first, self.total_chunks, stage.value, TRITON_TYPES[dtype], **OPTIONS
            )
