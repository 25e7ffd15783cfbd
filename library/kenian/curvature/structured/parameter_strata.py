"""Probe the few parameters with most of the curvature separately from the others.

In a transformer the first layers usually hold nearly all of the matrix's norm in a small share
of its coordinates. Products on those alone are cheaper, their basis is small, and the entries
between the two strata, which add nothing to the trace, no longer add to its noise.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.plan import PRODUCT_COST

_FIXED_COST = 0.5  # of a product's cost, independent of its coordinate count
_RESIDUAL_NOISE = 2.5  # few probes gain less from deflation, and estimate the norm poorly


class Stratum(NamedTuple):
    """A parameter mask, its `budget`, and the `cost` of one product."""

    parameter_mask: Tensor
    budget: float
    cost: float


@dataclass
class Pilot:
    """Each parameter's squared norm in the pilot products (`mass`), and coordinate count."""

    mass: Tensor = field(default_factory=lambda: torch.zeros(()))
    size: Tensor = field(default_factory=lambda: torch.zeros(()))

    def add(self, norms: Tensor, squares: Tensor, matrices: SampleMatrices) -> None:
        """Add samples weighted by `norms`, which is their weight in the final variance."""
        self.mass = self.mass + (norms / squares.sum(1)).nan_to_num(0, 0) @ squares
        sizes = torch.tensor(matrices.sizes) * len(norms)
        self.size = self.size + matrices.coordinates.sum_by_parameter(sizes)

    def select_strata(self, budget: float, min_products: int) -> list[Stratum]:
        """Return the one or two strata with the least predicted variance for `budget`.

        Each stratum gets at least `min_products` products.
        """
        order = (self.mass / self.size.clamp_min(1)).argsort(descending=True, stable=True)
        mass, size = (totals[order].cumsum(0) / totals.sum() for totals in (self.mass, self.size))
        dominant_cost, residual_cost = (
            PRODUCT_COST * (_FIXED_COST + (1 - _FIXED_COST) * share) for share in (size, 1 - size)
        )
        # A diagonal block's norm is about its share of the mass; budget ∝ norm · √cost.
        dominant_weight = mass * dominant_cost.sqrt()
        residual_weight = _RESIDUAL_NOISE * (1 - mass) * residual_cost.sqrt()
        split_index = int((dominant_weight + residual_weight).argmin())
        is_nonzero = self.mass > 0  # a generic probe's image is zero only on zero rows
        if budget < 3 * min_products * PRODUCT_COST or size[split_index] > 0.8:
            return [Stratum(is_nonzero, budget, PRODUCT_COST)]
        is_dominant = order.argsort() <= split_index
        costs = float(dominant_cost[split_index]), float(residual_cost[split_index])
        if not (is_nonzero & ~is_dominant).any():
            return [Stratum(is_nonzero, budget, costs[0])]
        free_budget = budget - min_products * sum(costs)
        residual_budget = min_products * costs[1] + free_budget * float(
            residual_weight[split_index] / (dominant_weight + residual_weight)[split_index]
        )
        return [
            Stratum(is_dominant, budget - residual_budget, costs[0]),
            Stratum(is_nonzero & ~is_dominant, residual_budget, costs[1]),
        ]
