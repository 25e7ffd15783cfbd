"""Make GPU results bitwise reproducible, so that identical arms give identical results."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian_workers.errors import iterate_causes

NONDETERMINISM_MESSAGE = "does not have a deterministic implementation"

logger = logging.getLogger(__name__)


def run_on_device[Result](device: str, function: Callable[[], Result]) -> Result:
    """Call `function`; on an accelerator, with deterministic kernels and without TF32."""
    if device == "cpu":
        return function()
    # cuDNN defaults to TF32, which is too coarse for probes and traces. The legacy flag also sets
    # the per-operator flags; if only those are set, `cudnn.flags()` raises on the mismatch.
    torch.backends.cudnn.allow_tf32 = False
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    with _use_debug_mode("error"):  # fused attention is deterministic only in this mode
        return retry_without_determinism(function, logger.warning)


def retry_without_determinism[Result](
    function: Callable[[], Result], record_fallback: Callable[[str], object]
) -> Result:
    """Call `function`, and again with non-deterministic kernels allowed if it needs one."""
    try:
        return function()
    except Exception as error:
        if (kernel := find_nondeterministic_kernel(error)) is None:
            raise
    record_fallback(f"{kernel} has no deterministic implementation, so equal arms may not tie.")
    with _use_debug_mode("warn"), sdpa_kernel(SDPBackend.MATH):
        return function()


def find_nondeterministic_kernel(error: BaseException) -> str | None:
    """Return the non-deterministic kernel that `error` or one of its causes names, or None."""
    partitions = (str(cause).partition(NONDETERMINISM_MESSAGE) for cause in iterate_causes(error))
    return next((kernel.strip() for kernel, message, _ in partitions if message), None)


@contextmanager
def use_tf32(is_enabled: bool) -> Iterator[None]:
    """Allow TF32 in CUDA's float32 products and convolutions if `is_enabled`."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn] if is_enabled else []
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = True
        yield


@contextmanager
def _use_debug_mode(mode: str) -> Iterator[None]:
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)
