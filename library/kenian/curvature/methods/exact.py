"""The exact trace, from one product for each coordinate."""

import numpy as np
import torch

from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.intervals import Noise
from kenian.curvature.operators.base import Operator, to_floats
from kenian.curvature.operators.matrix import MatrixOperator
from kenian.curvature.result import BlockEstimate

MAX_COORDINATES = 100_000
_MAX_BLOCK_SIZE = 256


def compute_exact_trace(operator: Operator) -> BlockEstimate:
    if isinstance(operator, MatrixOperator):
        diagonal_blocks = operator.diagonal().split(operator.sizes)
        blocks = to_floats(torch.stack([block.sum() for block in diagonal_blocks]))
        by_batch = blocks.sum(keepdims=True)
        if not np.isfinite(by_batch):
            raise ValueError("the matrix's diagonal is not finite")
    else:
        blocks, by_batch = _probe_each_coordinate(operator)
    return BlockEstimate(
        blocks=blocks,
        block_variances=np.zeros_like(blocks),
        noise=Noise(),
        by_part=by_batch[None],
        products=operator.products,
    )


def _probe_each_coordinate(operator: Operator) -> tuple[np.ndarray, np.ndarray]:
    if operator.size > MAX_COORDINATES:
        raise UnsupportedModelError(
            f"method='exact' takes one product for each of the {operator.size:,} trainable "
            f"parameters, and its limit is {MAX_COORDINATES:,}. Use method='auto' with rtol"
        )
    width = min(operator.count_fitting_probes(2), _MAX_BLOCK_SIZE)
    sums = []
    for start in range(0, operator.size, width):
        units = operator.prototype.new_zeros(min(width, operator.size - start), operator.size)
        units.diagonal(start).fill_(1)
        sums.append([forms.sum(0) for forms in operator.compute_quadratic_forms(units)])
    by_block, by_batch = zip(*sums, strict=True)
    return np.sum(by_block, 0), np.sum(by_batch, 0)
