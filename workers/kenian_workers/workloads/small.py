"""MLPs on data that needs no download."""

from typing import Annotated

from kenian_workers.data.bundled import generate_friedman, load_digits
from kenian_workers.plugins.registry import register_workload
from kenian_workers.plugins.settings import Bounds
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.objectives import make_mlp_workload
from kenian_workers.workloads.sizes import Depth, Dropout, Width


@register_workload("friedman-mlp", rates=[3e-3, 1e-2, 3e-2, 1e-1], steps=1000, batch_size=64)
def build_friedman_mlp(
    width: Width = 64,
    depth: Depth = 2,
    dropout: Dropout = 0.0,
    train_size: Annotated[int, Bounds(at_least=2, at_most=1_000_000)] = 2000,
    noise: Annotated[float, Bounds(at_least=0, at_most=1000)] = 1.0,
) -> Workload:
    """Friedman-1 regression with a GELU MLP."""
    return make_mlp_workload(
        generate_friedman(train_size, noise), width=width, depth=depth, dropout=dropout
    )


@register_workload("digits-mlp", rates=[1e-3, 3e-3, 1e-2, 3e-2], steps=400, batch_size=64)
def build_digits_mlp(width: Width = 64, depth: Depth = 2, dropout: Dropout = 0.0) -> Workload:
    """Handwritten 8×8 digits with a GELU MLP."""
    return make_mlp_workload(load_digits(), width=width, depth=depth, dropout=dropout)
