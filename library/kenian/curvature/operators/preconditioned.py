"""The symmetric matrix P^-½ A P^-½, which has the eigenvalues of P⁻¹A."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kenian.curvature.operators.base import Operator, Products
from kenian.curvature.preconditioner import NamedTensors


class PreconditionedOperator(Operator):
    """`inverse_root` is the diagonal of P^-½ by block, or a function that applies P^-½."""

    def __init__(
        self,
        operator: Operator,
        inverse_root: Mapping[str, Tensor | float] | Callable[[NamedTensors], NamedTensors],
    ) -> None:
        super().__init__(operator.shapes, operator.prototype, operator.memory)
        self._operator, self._inverse_root = operator, inverse_root

    def reserve_vectors(self, count: int) -> None:
        self._operator.reserve_vectors(count + 2)

    def _add_products(self, vectors: Tensor, rows: Tensor) -> Products:
        operator, offset = self._operator, self.products - self._operator.products
        report = self.on_progress
        operator.on_progress = lambda products: report(products + offset)
        by_batch = operator.multiply(self._scale_rows_(vectors.clone()), rows).by_batch
        self.epsilon, self.shares = operator.epsilon, operator.shares
        self.loss, self.notes = operator.loss, operator.notes
        return Products(self._scale_rows_(rows), by_batch)

    def _scale_rows_(self, rows: Tensor) -> Tensor:
        for row in rows:
            blocks = self.split_vector(row)
            if isinstance(self._inverse_root, Mapping):
                for name, block in blocks.items():
                    block.mul_(torch.as_tensor(self._inverse_root[name], dtype=row.dtype).to(row))
            else:
                row.copy_(self.flatten_vector(self._inverse_root(blocks), "preconditioner(vector)"))
        return rows


def invert_diagonal(operator: Operator, diagonal: Tensor | NamedTensors) -> dict[str, Tensor]:
    """Validate a user's diagonal of P, and return that of P^-½ by block."""
    flat = operator.flatten_vector(diagonal, "preconditioner")
    if not (flat > 0).all():
        raise ValueError(f"preconditioner must be positive, but has the entry {float(flat.min())}")
    return operator.split_vector(flat.rsqrt())
