"""The Kenian optimizer, curvature estimates and paired-seed statistics.

Names are exported lazily, so `kenian.stats` can be used without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kenian.curvature import (
        CurvatureMonitor,
        compute_loss_landscape,
        curvature_operator,
        estimate_diagonal,
        estimate_trace,
        spectral_density,
        top_eigenvalues,
        trace_penalty,
    )
    from kenian.optim import Kenian
    from kenian.stats import compare_paired
    from kenian.taylor import third_order_slice

__all__ = [
    "CurvatureMonitor",
    "Kenian",
    "compare_paired",
    "compute_loss_landscape",
    "curvature_operator",
    "estimate_diagonal",
    "estimate_trace",
    "spectral_density",
    "third_order_slice",
    "top_eigenvalues",
    "trace_penalty",
]

_EXPORT_MODULES = {
    "CurvatureMonitor": "kenian.curvature",
    "Kenian": "kenian.optim",
    "compare_paired": "kenian.stats",
    "compute_loss_landscape": "kenian.curvature",
    "curvature_operator": "kenian.curvature",
    "estimate_diagonal": "kenian.curvature",
    "estimate_trace": "kenian.curvature",
    "spectral_density": "kenian.curvature",
    "third_order_slice": "kenian.taylor",
    "top_eigenvalues": "kenian.curvature",
    "trace_penalty": "kenian.curvature",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'kenian' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
