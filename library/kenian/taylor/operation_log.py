"""Record the operations of a forward pass, to decide what to check and in which precision.

Most operations have correct derivatives at every input or at none, so a few samples test them. The
log detects the exceptions, which depend on the values in a particular sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# PyTorch gives these the derivative 0 at a result of 0, which is wrong for the result's square.
_NORM_NAMES = """
    norm linalg_norm linalg_vector_norm linalg_matrix_norm frobenius_norm dist cdist pdist
    pairwise_distance hypot std std_mean
"""
_NORMS = frozenset(_NORM_NAMES.split())
_ZERO_NORM_RATIO = 1e-3  # of the mean norm; `cdist` rounds a zero distance to about 3e-4 of it
# The derivatives of these have a removable singularity at some input.
_SINGULAR_OPERATIONS = frozenset({"sinc", "xlogy", "special_entr", "atan2", "logit"})
# A saturated likelihood has curvature near 1 − p, and float32 resolves p only to 6e-8.
_SATURATION_LIMIT = 1e-3
_EXPONENTIALS = frozenset({"exp", "exp2", "erf", "logaddexp", "logcumsumexp"})


def compute_softmax_tail(input: Tensor, dim: Any = None, *_: Any, **__: Any) -> Tensor:
    """Return −log p, which is about 1 − p, for the likeliest class along `dim`."""
    dim = -1 if dim is None else dim
    return input.logsumexp(dim) - input.amax(dim)


def compute_cross_entropy_tail(
    input: Tensor, target: Tensor, *_: Any, ignore_index: int = -100, **__: Any
) -> Tensor:
    """Return `compute_softmax_tail` over the classes, with NaN for ignored targets."""
    tail = compute_softmax_tail(input, min(1, input.ndim - 1))
    if target.shape != tail.shape:
        return tail
    return tail.masked_fill(target == ignore_index, torch.nan)


def compute_sigmoid_tail(input: Tensor, *_: Any, **__: Any) -> Tensor:
    """Return 1 − p for the likelier of two classes."""
    return (-input.abs()).sigmoid()


_TAILS: dict[str, Callable[..., Tensor]] = {
    "cross_entropy_loss": compute_cross_entropy_tail,
    "softmax": compute_softmax_tail,
    "log_softmax": compute_softmax_tail,
    "logsumexp": compute_softmax_tail,
    "sigmoid": compute_sigmoid_tail,
    "log_sigmoid": compute_sigmoid_tail,
    "softplus": compute_sigmoid_tail,
    "binary_cross_entropy_with_logits": compute_sigmoid_tail,
}


class OperationLog:
    """The `names` of the differentiable operations that ran, and flags from their values.

    `has_opaque_code` is set for code whose operations cannot be traced, or have no tested rule.
    The properties synchronize with the device only if a norm ran, or with `detect_saturation`.
    """

    def __init__(self, detect_saturation: bool = True) -> None:
        self.names: set[str] = set()
        self.has_opaque_code = False
        self._detect_saturation, self._has_float32_exponential = detect_saturation, False
        self._zero_norm_flags: list[Tensor] = []
        self._saturation_flags: list[Tensor] = []

    def add(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Record one call. It reads the values only of norms and exponentials."""
        self.names.add(name)
        if name in _NORMS:
            norms = (result[0] if isinstance(result, tuple) else result).detach()
            if name == "cdist" and len(args) > 1 and args[0] is args[1]:
                diagonal = torch.eye(norms.shape[-1], dtype=torch.bool, device=norms.device)
                norms = norms[..., ~diagonal]  # self-distances are constant zeros
            if norms.numel():
                self._zero_norm_flags.append(norms.min() <= _ZERO_NORM_RATIO * norms.mean())
        elif self._detect_saturation and (name in _TAILS or name in _EXPONENTIALS) and args:
            if getattr(result, "dtype", None) != torch.float32 or not args[0].numel():
                return
            self._has_float32_exponential = True
            if name in _TAILS:
                with torch.no_grad():
                    tail = _TAILS[name](*args, **kwargs)
                if tail.numel() < args[0].numel() or _TAILS[name] is compute_sigmoid_tail:
                    self._saturation_flags.append(tail.nanmean() < _SATURATION_LIMIT)

    def add_loss(self, loss: Tensor) -> None:
        """Record a mean loss, which is tiny if a hand-written likelihood is saturated."""
        if self._has_float32_exponential:
            self._saturation_flags.append(loss.detach().abs().reshape(()) < _SATURATION_LIMIT)

    @property
    def has_zero_norm(self) -> bool:
        """Whether some norm or distance is zero to rounding."""
        return any(map(bool, self._zero_norm_flags))

    @property
    def needs_all_rows(self) -> bool:
        """Whether a check on a few samples could miss a wrong derivative."""
        return self.has_opaque_code or bool(self.names & _SINGULAR_OPERATIONS) or self.has_zero_norm

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round the curvature away, or round a checked norm to zero."""
        return any(map(bool, self._saturation_flags)) or self.has_zero_norm
