"""XTrace (Epperly, Tropp and Webber, 2024), with a symmetric XDiag for the blocks.

Every probe ω both sketches A and tests it. With P the projector on the images of all the other
probes and B = PA + AP - PAP, each tr B + ωᵀ(A - B)ω is unbiased, and so is each block's part of it.
"""

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.intervals import pool_noise
from kenian.curvature.methods.leave_one_out import InnerProducts, estimate_leave_one_out
from kenian.curvature.operators.base import Operator, to_floats
from kenian.curvature.probes import draw_signs
from kenian.curvature.result import BlockEstimate

VECTORS_PER_PROBE = 5
MIN_WIDTH = 4
_MAX_WIDTH = 128
_COLUMN_BLOCK_SIZE = 2**16
_MIN_SQUARE_RATIO = 1e-12  # of the largest squared singular value: rounding in single precision


class XTrace:
    """A sketch grows until memory is full. Then another starts, and the sketches are averaged."""

    min_draws = MIN_WIDTH
    min_products = 2 * MIN_WIDTH

    def __init__(self, operator: Operator, seed: int) -> None:
        self.operator = operator
        self.seed = seed
        self.draws = 0
        self._width = max(
            MIN_WIDTH, min(operator.count_fitting_probes(VECTORS_PER_PROBE), _MAX_WIDTH)
        )
        self._sketch = _Sketch(operator)
        self._sketches: list[InnerProducts] = []
        self._by_batch: list[np.ndarray] = []
        self._costs: list[float] = []

    def run_products(self, products: int) -> None:
        remaining = max(1, products // 2)
        while remaining:
            free_width = self._width - self._sketch.width
            if not free_width:
                if remaining < MIN_WIDTH and remaining < max(1, products // 2):
                    return
                self._sketch, free_width = _Sketch(self.operator), self._width
                remaining = max(remaining, MIN_WIDTH)
            count = min(remaining, free_width)
            self._grow_sketch(count)
            remaining -= count

    def summarize_draws(self, draws: int) -> BlockEstimate:
        widths = [min(self._width, draws - start) for start in range(0, draws, self._width)]
        widths = [width for width in widths if width >= MIN_WIDTH]
        estimates = [
            estimate_leave_one_out(*pair) for pair in zip(self._sketches, widths, strict=False)
        ]
        weights = np.array(widths) / sum(widths)
        blocks, block_variances, noises = zip(*estimates, strict=True)
        return BlockEstimate(
            blocks=weights @ np.stack(blocks),
            block_variances=weights**2 @ np.stack(block_variances),
            noise=pool_noise(list(noises), weights.tolist()),
            by_part=np.concatenate(self._by_batch)[:draws],
            products=self._costs[draws - 1],
        )

    def _grow_sketch(self, count: int) -> None:
        operator, prior_products = self.operator, self.operator.products
        if self._sketch.width:
            self._sketches.pop()
        indices = range(self.draws, self.draws + count)
        probes = draw_signs(self.seed, indices, operator.size, operator.prototype)
        self._by_batch.append(self._sketch.add(probes))
        self._sketches.append(self._sketch.compute_inner_products())
        self._costs += np.linspace(prior_products, operator.products, count + 1)[1:].tolist()
        self.draws += count


class _Sketch:
    """Probes Ω, an orthonormal basis Q of their images AΩ = QC, and Z = AQ, all as rows."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.probes = self.basis = self.images = operator.prototype.new_empty(0, operator.size)
        self.coefficients = torch.empty(0, 0, dtype=torch.float64)
        self.forms = torch.empty(len(operator.sizes), 0, dtype=torch.float64)

    @property
    def width(self) -> int:
        return len(self.probes)

    def add(self, probes: Tensor) -> np.ndarray:
        """Append `probes`, and return their quadratic forms by batch."""
        rows, by_batch = self.operator.multiply(probes)
        pairs = zip(self._split_blocks(probes), self._split_blocks(rows), strict=True)
        forms = torch.stack([torch.linalg.vecdot(*pair) for pair in pairs])
        self.forms = torch.cat([self.forms, forms.to(self.forms)], 1)
        self.probes = _append_rows(self.probes, probes)
        new_directions = self._extend_basis(rows)
        del rows, probes
        if len(new_directions):
            self.basis = _append_rows(self.basis, new_directions)
            self.images = _append_rows(self.images, self.operator.multiply(new_directions).rows)
        return by_batch

    def compute_inner_products(self) -> InnerProducts:
        def multiply_blocks(left: Tensor, right: Tensor) -> np.ndarray:
            pairs = zip(self._split_blocks(left), self._split_blocks(right), strict=True)
            return to_floats(torch.stack([a @ b.T for a, b in pairs]))

        return InnerProducts(
            coefficients=self.coefficients.numpy(),
            forms=self.forms.numpy(),
            basis_basis=multiply_blocks(self.basis, self.basis),
            basis_images=multiply_blocks(self.basis, self.images),
            probes_basis=multiply_blocks(self.probes, self.basis),
            probes_images=multiply_blocks(self.probes, self.images),
        )

    def _extend_basis(self, rows: Tensor) -> Tensor:
        """Record the coefficients of `rows`, and return the directions that they add."""
        projections = torch.zeros(len(self.basis), len(rows), dtype=torch.float64)
        for _ in range(2 if len(self.basis) else 0):  # one pass leaves rounding error
            overlap = self.basis @ rows.T
            rows.addmm_(overlap.T, self.basis, alpha=-1)
            projections += overlap.to(projections)
        # In double precision, because a Gram matrix squares the condition number.
        blocks = map(Tensor.double, rows.split(_COLUMN_BLOCK_SIZE, 1))
        gram = torch.stack([block @ block.T for block in blocks]).sum(0)
        squares, directions = torch.linalg.eigh(gram.cpu())
        old_coefficients = torch.cat([self.coefficients, projections], 1)
        is_significant = squares > _MIN_SQUARE_RATIO * (
            squares[-1] + old_coefficients.square().sum()
        )
        lengths, directions = squares[is_significant, None].sqrt(), directions.T[is_significant]
        new_coefficients = torch.nn.functional.pad(
            lengths * directions, (self.coefficients.shape[1], 0)
        )
        self.coefficients = torch.cat([old_coefficients, new_coefficients])
        return torch.matmul((directions / lengths).to(rows), rows)

    def _split_blocks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(rows.split(self.operator.sizes, 1))


def _append_rows(rows: Tensor, new_rows: Tensor) -> Tensor:
    return torch.cat([rows, new_rows]) if len(rows) else new_rows
