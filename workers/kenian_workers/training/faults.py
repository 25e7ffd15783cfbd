"""Classify an error as a machine fault or as divergence, and describe it for the user."""

import re
import sys
import traceback
from collections.abc import Iterable

import torch
from torch import Tensor

from kenian_workers.errors import iterate_causes
from kenian_workers.reproducibility.determinism import NONDETERMINISM_MESSAGE

MAX_MESSAGE_LENGTH, MAX_TRACEBACK_LENGTH = 500, 16_000
_MACHINE_FAULTS = (MemoryError, OSError, torch.OutOfMemoryError, torch.AcceleratorError)
_NUMERICAL_FAULTS = (FloatingPointError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
# PyTorch raises a plain RuntimeError for host memory, a lost peer or loader, or a missing kernel.
_MACHINE_MESSAGES = re.compile(
    r"(?i)allocate memory|out of memory|bad_alloc|_alloc_failed|gloo|nccl|worker \(pid|"
    + NONDETERMINISM_MESSAGE
)
_FRAMEWORK_PACKAGES = {"kenian", "kenian_kernels", "kenian_workers", "torch", "numpy"}


def is_machine_fault(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is independent of the trial's settings."""
    return any(
        isinstance(cause, _MACHINE_FAULTS)
        or type(cause).__module__.startswith("torch.distributed")
        or (isinstance(cause, RuntimeError) and _MACHINE_MESSAGES.search(str(cause)))
        for cause in iterate_causes(error)
    )


def is_divergence(error: Exception, tensors: Iterable[Tensor | None]) -> bool:
    """Return whether `error` is numerical, or `tensors` or their gradients are not finite."""
    if is_machine_fault(error):
        return False
    values = [x for tensor in tensors if tensor is not None for x in (tensor, tensor.grad)]
    is_finite = all(value is None or value.to_dense().isfinite().all() for value in values)
    return isinstance(error, _NUMERICAL_FAULTS) or not is_finite


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, and the innermost line of the user's code."""
    locations = [
        f"{frame.f_code.co_filename}:{line_number}"
        for cause in iterate_causes(error)
        for frame, line_number in reversed([*traceback.walk_tb(cause.__traceback__)])
        if str(frame.f_globals.get("__name__")).partition(".")[0]
        not in _FRAMEWORK_PACKAGES | sys.stdlib_module_names
    ]
    locations.sort(key=lambda location: "site-packages" in location)
    message = f"{type(error).__name__}: {error}"[:MAX_MESSAGE_LENGTH]
    return f"{message} (at {locations[0]})" if locations else message


def format_traceback(error: BaseException) -> str:
    """Return the end of the traceback of `error`, with each message truncated."""
    entries = (entry[:2000] for entry in traceback.format_exception(error))
    return "".join(entries)[-MAX_TRACEBACK_LENGTH:]
