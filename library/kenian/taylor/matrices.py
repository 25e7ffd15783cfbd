"""Products of matrix series, which are most of a probe's time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kenian.taylor.jet import ORDERS, Accumulate, Series, convolve_series, is_transform_active
from kenian.torch_internals import run_onednn_linear

MIN_ONEDNN_MULTIPLICATIONS = (
    2**21
)  # the fewest multiplications for which oneDNN's call overhead pays off
_TOEPLITZ_ROWS, _TOEPLITZ_WIDTH = 256, 96  # below these, extra additions outweigh the saving
_CPU_NAME = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
_ONEDNN_CPU = torch.backends.cpu.get_cpu_capability() == "AVX512" and "Intel" not in _CPU_NAME


def multiply_matrices(a: Series, b: Series, orders: Sequence[int] = ORDERS) -> Series:
    """Return the given orders of a·b, for matrices or equal batches of them, in new memory."""
    a0, b0 = a[0], b[0]
    if len(orders) == 3 and a0 is not None and b0 is not None and a0.ndim == 2:
        return multiply_by_weight(add_product, a, b, len(a0), min(b0.shape))
    return convolve_series(add_product, a, b, orders)


def multiply_by_weight(
    accumulate: Accumulate, a: Series, b: Series, rows: int, width: int
) -> Series:
    """Multiply activations `a` by a weight `b`, in four matrix products instead of five.

    Each weight is multiplied by `rows` activations, each activation by at least `width` weights.
    """
    (a0, a1, a2), (b0, b1, b2) = a, b
    if a0 is None or a1 is None or a2 is None or b0 is None or b1 is None or b2 is not None:
        return convolve_series(accumulate, a, b)
    if rows < _TOEPLITZ_ROWS or width < _TOEPLITZ_WIDTH or is_transform_active():
        return convolve_series(accumulate, a, b)
    # The orders a₁b₀ + a₀b₁ and a₂b₀ + a₁b₁ form a Toeplitz product, and so can share a term.
    # Any σ is exact. This one brings σb₁ to the size of b₀, so that no term is larger than those
    # it replaces, however small the direction's norm.
    sigma = (b0.detach().norm() / b1.detach().norm()).nan_to_num(1.0).clamp(1e-15, 1e15)
    shared = accumulate(None, a1, torch.addcmul(b0, b1, sigma))
    second = accumulate(None, torch.addcmul(a2, a1, -1 / sigma), b0).addcmul_(shared, 1 / sigma)
    first = accumulate(shared, torch.addcmul(a0, a1, -sigma), b1)
    return accumulate(None, a0, b0), first, second


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if is_transform_active():
        return a @ b if total is None else total + a @ b
    if _should_use_onednn(a, b):
        product = _multiply_with_onednn(a, b)
        return product if total is None else total.add_(product)
    if total is None:
        return a @ b
    return total.addmm_(a, b) if total.ndim == 2 else total.baddbmm_(a, b)


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    """Return whether oneDNN is faster than MKL, which uses AVX-512 only on Intel's CPUs."""
    return (
        a.numel() * b.shape[-1] >= MIN_ONEDNN_MULTIPLICATIONS
        and a.ndim == 2
        and a.dtype == b.dtype == torch.float32
        and a.is_cpu
        and _ONEDNN_CPU
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def _multiply_with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Multiply with oneDNN, which needs a row-major left factor and takes any right one."""
    if not a.is_contiguous() and a.T.is_contiguous() and b.numel() < a.numel():
        return _multiply_with_onednn(b.T.contiguous(), a.T).T.contiguous()
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return run_onednn_linear(a, weight)
