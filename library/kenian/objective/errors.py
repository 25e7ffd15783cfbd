"""Errors for an incompatible model, batch or loss."""

import torch


class BatchError(TypeError, ValueError):
    """The batch, the model and the loss are incompatible. The message says what to pass."""


class UnsupportedModelError(ValueError):
    """The method would be wrong or impractical on this model. The message names the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure, not a sign of an unsupported model."""
    patterns = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_memory_error or any(pattern in str(error) for pattern in patterns)
