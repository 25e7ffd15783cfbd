"""The estimator's accumulator interface. Traces and diagonals reduce the same vectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Self

from torch import Tensor

from kenian.curvature.structured.coordinates import Coordinates
from kenian.curvature.structured.deflation import Pairs
from kenian.curvature.structured.jacobians import Jacobian
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.plan import Group


class Sums(ABC):
    """Sums over samples, not yet divided by the target count. Each sample adds a matrix."""

    min_stratum_products: ClassVar[int]
    """The fewest products for which parameters are probed as a separate stratum."""
    max_copies: ClassVar[int]
    """The upper limit of `SampleMatrices.copies`."""

    @abstractmethod
    def add_outer(
        self, group: Group, coordinates: Coordinates, blocks: Iterable[Tensor], weights: Tensor
    ) -> None:
        """Add weight · ggᵀ, for the vector g that `blocks` hold."""

    @abstractmethod
    def add_layers(
        self, group: Group, jacobians: Sequence[Jacobian], diagonals: Mapping[LayerOutput, Tensor]
    ) -> None:
        """Add a perceptron's sums, from the diagonal in each layer's outputs."""

    @abstractmethod
    def add_basis(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        """Add the sum of image · vectorᵀ."""

    @abstractmethod
    def add_probes(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        """Add the mean of image · vectorᵀ, and its noise."""

    @abstractmethod
    def add(self, other: Self, weight: float = 1.0) -> None:
        """Add `weight` times `other`, whose noise is independent."""

    @abstractmethod
    def is_finite(self) -> bool: ...
