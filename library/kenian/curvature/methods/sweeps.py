"""Hutchinson's estimator and its colored form.

tr A = E[zᵀAz] for random signs z. A colored sweep probes each color with the signs of that color
alone and adds the results, which leaves the variance 2 Σ A_ij² over ordered pairs i ≠ j of one
color. Hutchinson's estimator is the sweep of a single color.
"""

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.coloring import Coloring
from kenian.curvature.intervals import RANK_ONE_SKEWNESS, estimate_mean_noise
from kenian.curvature.operators.base import Operator
from kenian.curvature.probes import draw_signs
from kenian.curvature.result import BlockEstimate

_MAX_BLOCK_SIZE = 256


class Sweeps:
    min_draws = 2
    _expected_skewness = RANK_ONE_SKEWNESS

    def __init__(self, operator: Operator, seed: int, coloring: Coloring | None = None) -> None:
        self.operator = operator
        self.seed = seed
        self.draws = 0
        self._colors = None if coloring is None else coloring.colors.to(operator.prototype.device)
        self._color_count = 1 if coloring is None else coloring.count
        self._setup_products = operator.products
        self._by_block: list[np.ndarray] = []
        self._by_batch: list[np.ndarray] = []

    @property
    def min_products(self) -> int:
        return self.min_draws * self._color_count

    def run_products(self, products: int) -> None:
        sweeps = max(1, products // self._color_count)
        probes = range(self.draws * self._color_count, (self.draws + sweeps) * self._color_count)
        width = min(self.operator.count_fitting_probes(3), _MAX_BLOCK_SIZE)
        for start in range(0, len(probes), width):
            vectors = self._draw_probes(probes[start : start + width])
            by_block, by_batch = self.operator.compute_quadratic_forms(vectors)
            self._by_block.append(by_block)
            self._by_batch.append(by_batch)
        self.draws += sweeps

    def summarize_draws(self, draws: int) -> BlockEstimate:
        by_block, by_batch = (
            np.concatenate(forms).reshape(self.draws, self._color_count, -1)[:draws]
            for forms in (self._by_block, self._by_batch)
        )
        sweeps = by_block.sum(1)
        return BlockEstimate(
            blocks=sweeps.mean(0),
            block_variances=sweeps.var(0, ddof=1) / draws,
            # Colors share no sign, so their errors are independent.
            noise=estimate_mean_noise(by_block.sum(2), self._expected_skewness),
            by_part=by_batch.sum(1),
            products=self._setup_products + draws * self._color_count,
        )

    def _draw_probes(self, indices: range) -> Tensor:
        sweeps = [index // self._color_count for index in indices]
        signs = draw_signs(self.seed, sweeps, self.operator.size, self.operator.prototype)
        if self._colors is None:
            return signs
        colors = torch.tensor([index % self._color_count for index in indices]).to(self._colors)
        return signs.mul_(self._colors == colors[:, None])
