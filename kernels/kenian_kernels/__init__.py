"""The Kenian update: a reference in plain PyTorch, and fused CPU, Triton and CUDA kernels."""

from kenian_kernels.layout import Setting, Slot, Statistic, create_state_buffer, is_capturing
from kenian_kernels.update import BACKENDS, Update

__all__ = [
    "BACKENDS",
    "Setting",
    "Slot",
    "Statistic",
    "Update",
    "create_state_buffer",
    "is_capturing",
]
