"""Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).

A third of the products sketch the range of A, a third take the trace on that range exactly, and
a third probe its complement. Later rounds only probe the complement.
"""

from dataclasses import replace

import torch
from torch import Tensor

from kenian.curvature.intervals import DEFLATED_SKEWNESS
from kenian.curvature.methods.sweeps import Sweeps
from kenian.curvature.operators.base import Operator
from kenian.curvature.probes import SKETCH, draw_signs
from kenian.curvature.result import BlockEstimate


class HutchPlusPlus(Sweeps):
    _expected_skewness = DEFLATED_SKEWNESS

    def __init__(self, operator: Operator, seed: int) -> None:
        super().__init__(operator, seed)
        self._basis = operator.prototype.new_empty(0, operator.size)

    @property
    def min_products(self) -> int:
        return 2 + self.min_draws

    def run_products(self, products: int) -> None:
        if not self.draws:
            operator = self.operator
            rank = min(products // 3, operator.size, operator.count_fitting_probes(6))
            signs = draw_signs(self.seed, range(rank), operator.size, operator.prototype, SKETCH)
            self._basis = torch.linalg.qr(operator.multiply(signs).rows.T).Q.T.contiguous()
            del signs
            self._range_forms = [
                forms.sum(0) for forms in operator.compute_quadratic_forms(self._basis)
            ]
            self._setup_products = operator.products
            products -= 2 * rank
        super().run_products(products)

    def summarize_draws(self, draws: int) -> BlockEstimate:
        remainder = super().summarize_draws(draws)
        by_block, by_batch = self._range_forms
        return replace(
            remainder, blocks=remainder.blocks + by_block, by_part=remainder.by_part + by_batch
        )

    def _draw_probes(self, indices: range) -> Tensor:
        signs = super()._draw_probes(indices)
        return signs.addmm_(signs @ self._basis.T, self._basis, alpha=-1)
