"""Statistics of the correction in the last step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kenian_kernels import Statistic


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """The correction's statistics, from sums that the update computes anyway."""

    gate: float
    """1 if the gate was open. If it is 0 the step was AdamW's, and the next three are 0 too."""

    slice_norm: float
    """|κ̂|₂, the norm of the averaged slice."""

    correction_ratio: float
    """|Δ - Δ0|_D / |Δ0|_D, which the cap bounds."""

    cap_binds: bool
    """Whether the cap set the size of the correction. Then only κ̂'s direction matters."""

    probes: int
    """The number of finite slices computed."""

    dropped_probes: int
    """The number of slices skipped because they were not finite."""


def build_diagnostics(
    statistics: Sequence[float] | None, probes: int, dropped_probes: int
) -> Diagnostics:
    """Convert one row of the update's statistics; None describes a step without correction."""
    row = statistics or [0.0] * len(Statistic)
    scale = row[Statistic.SCALE]
    ratio = (
        scale * math.sqrt(row[Statistic.CORRECTION_D] / row[Statistic.BASE_D]) if scale > 0 else 0.0
    )
    return Diagnostics(
        gate=float(statistics is not None),
        slice_norm=math.sqrt(row[Statistic.SLICE]),
        correction_ratio=ratio,
        cap_binds=0 < scale < row[Statistic.BASE] / 2,
        probes=probes,
        dropped_probes=dropped_probes,
    )
