"""The structured estimator's sums for a diagonal."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from kenian.curvature.structured.coordinates import Coordinates
from kenian.curvature.structured.deflation import Pairs, iterate_single_pairs
from kenian.curvature.structured.jacobians import Jacobian, MatrixJacobian
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.plan import Group
from kenian.curvature.structured.sums import Sums


class DiagonalSums(Sums):
    """Flat vectors over the concatenated parameters, allocated on first use."""

    min_stratum_products = 8  # an entry's standard error comes from its own stratum's probes alone
    max_copies = 1

    def __init__(self, sizes: Mapping[str, int], prototype: Tensor) -> None:
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._vectors: dict[str, Tensor] = defaultdict(
            lambda: prototype.new_zeros(sum(self._sizes))
        )

    @property
    def values(self) -> Tensor:
        return self._vectors["values"]

    @property
    def variances(self) -> Tensor:
        return self._vectors["variances"]

    @property
    def variance_errors(self) -> Tensor:
        """`variances` / √(degrees of freedom), combined by the Welch-Satterthwaite equation."""
        return self._vectors["variance_errors"]

    def add_outer(
        self, group: Group, coordinates: Coordinates, blocks: Iterable[Tensor], weights: Tensor
    ) -> None:
        totals = self.values.split(self._sizes)
        for block, gradient in zip(coordinates.blocks, blocks, strict=True):
            weighted = gradient * weights.to(gradient)[:, None]
            block.scatter(totals[block.parameter_index], weighted, gradient)

    def add_layers(
        self, group: Group, jacobians: Sequence[Jacobian], diagonals: Mapping[LayerOutput, Tensor]
    ) -> None:
        totals = dict(zip(self._names, self.values.split(self._sizes), strict=True))
        for jacobian in jacobians:
            if isinstance(jacobian, MatrixJacobian):
                values = jacobian.inputs.detach().square().T @ diagonals[jacobian.layer_output]
                values = values if jacobian.transposed else values.T
            else:
                values = diagonals[jacobian.layer_output].sum(0)
            jacobian.selection.add(totals[jacobian.selection.name], values)

    def add_basis(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        for pair in iterate_single_pairs(pairs):
            self._scatter_products(self.values, matrices, *pair)

    def add_probes(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        self.add_mean(
            self._scatter_products(torch.zeros_like(self.values), matrices, *pair)
            for pair in iterate_single_pairs(pairs)
        )

    def add_mean(self, draws: Iterable[Tensor]) -> None:
        """Add the mean of two or more independent draws and its variance, by Welford's update."""
        mean, variances = torch.zeros_like(self.values), torch.zeros_like(self.values)
        count = 0
        for count, draw in enumerate(draws, 1):
            mean.add_(delta := draw.sub_(mean), alpha=1 / count)
            variances.addcmul_(delta, delta, value=1 - 1 / count)
        self.values.add_(mean)
        self.variances.add_(variances.div_(count * (count - 1)))
        self.variance_errors.hypot_(variances.div_(math.sqrt(count - 1)))

    def add(self, other: Self, weight: float = 1.0) -> None:
        if "values" in other._vectors:
            self.values.add_(other.values, alpha=weight)
        if "variances" in other._vectors:
            self.variances.add_(other.variances, alpha=weight**2)
            self.variance_errors.hypot_(other.variance_errors * weight**2)

    def is_finite(self) -> bool:
        return bool(self.values.isfinite().all())

    def _scatter_products(
        self, total: Tensor, matrices: SampleMatrices, vector: Tensor, image: Tensor
    ) -> Tensor:
        totals = total.split(self._sizes)
        split_operands = vector.split(matrices.sizes, 1), image.split(matrices.sizes, 1)
        for block, left, right in zip(matrices.coordinates.blocks, *split_operands, strict=True):
            block.scatter(totals[block.parameter_index], left, right)
        return total
