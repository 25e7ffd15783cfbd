"""Run probes in at least float32, because half precision loses third derivatives to rounding."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_coarser(dtype: torch.dtype, min_dtype: torch.dtype) -> bool:
    """Return whether `dtype` is a floating training dtype less precise than `min_dtype`."""
    return dtype in HALF_DTYPES or (dtype == torch.float32 and min_dtype == torch.float64)


def upcast_tensor(x: Tensor, min_dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `x` in `min_dtype` if its dtype is coarser, and otherwise `x` itself."""
    return x.to(min_dtype) if is_coarser(x.dtype, min_dtype) else x


@contextmanager
def use_exact_float32() -> Iterator[None]:
    """Keep float32 products from using TF32 or bfloat16, as cuDNN's do by default."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    settings = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]
    original_precisions = [(setting, setting.fp32_precision) for setting in settings]
    with ExitStack() as stack:
        stack.callback(_set_precisions, original_precisions)
        # The legacy flags must match `fp32_precision`, or reading one raises (Wav2Vec2's loss reads
        # one). If a read raises here, the user has set only `fp32_precision`.
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (level := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        _set_precisions((x, "ieee") for x in settings if x.fp32_precision in ("tf32", "bf16"))
        yield


def _set_precisions(precisions: Iterable[tuple[Any, str]]) -> None:
    for setting, precision in precisions:
        if setting.fp32_precision != precision:
            setting.fp32_precision = precision
