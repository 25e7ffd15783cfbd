"""Group the samples into chunks, and allocate the product budget to the groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kenian.curvature.structured.summaries import BatchSummary

# Each step's cost over all the data, in Hessian-vector products, measured on transformers.
SUMMARY_COST = 0.2
RECORD_COST = 0.4
DOUBLE_BACKWARD_COST = 0.4
BACKWARD_COST = 0.2
PRODUCT_COST = 0.6

MIN_PROBES = 2  # the minimum for a variance estimate
_CACHED_FLOATS = 1 << 22  # a CPU is fastest on chunks of about its cache size
_GRAPH_COPIES = 8  # memory of the graphs and one product, relative to the forward activations
_MAX_ROWS = 2048
# Below these sizes, an operation's Python overhead exceeds its arithmetic.
_CPU_FLOATS_PER_CALL, _GPU_FLOATS_PER_CALL = 16_000, 2_000_000
_OVERHEAD_MARGIN = 2.5  # up to this many times that size, a larger chunk still saves time
_MAX_NORM_RATIO = 2.5
_EXPONENT = 1 / 3  # the optimal allocation, as deflated variance falls roughly as 1 / products²


@dataclass(frozen=True)
class Group:
    """Samples of one batch. `share` is their fraction of the cost of a pass over all the data.

    The product budget is allocated in proportion to `weight`. A `joint` group has one matrix for
    all its samples, in the parameters that have no rule. Up to `max_copies` copies of a small group
    run in about the time of one.
    """

    batch: BatchSummary
    rows: Tensor
    share: float
    weight: float = 0.0
    joint: bool = False
    max_copies: int = 1

    def as_joint(self, norm: float) -> "Group":
        weight = (norm**2 / (len(self.rows) * self.batch.floats)) ** _EXPONENT
        return replace(self, weight=weight, joint=True)


class Planner:
    """Sizes chunks to fit `memory`. On a GPU they fill it, since small chunks underutilize it."""

    def __init__(self, batches: Sequence[BatchSummary], prototype: Tensor, memory: int) -> None:
        self._max_floats = memory // (_GRAPH_COPIES * prototype.element_size())
        self._target_floats = _CACHED_FLOATS if prototype.is_cpu else self._max_floats
        self._floats_per_call = _CPU_FLOATS_PER_CALL if prototype.is_cpu else _GPU_FLOATS_PER_CALL
        self._total_floats = sum(batch.samples * batch.floats for batch in batches)

    def group_in_order(self, batch: BatchSummary) -> Iterator[Group]:
        """Group consecutive samples into equal chunks."""
        chunk_count = math.ceil(batch.samples / self._get_max_rows(batch))
        for rows in torch.arange(batch.samples).tensor_split(chunk_count):
            yield Group(batch, rows, self._compute_work_share(batch, rows))

    def group_by_norm(self, batch: BatchSummary, scales: Tensor) -> Iterator[Group]:
        """Group samples whose matrices have a similar norm, and omit those of norm 0."""
        norms, order = scales.sort(descending=True, stable=True)
        start, stop = 0, int(norms.count_nonzero())
        if batch.is_indivisible and stop:
            norms, order, stop = scales, torch.arange(batch.samples), batch.samples
        max_rows = self._get_max_rows(batch)
        min_rows = (
            max_rows if batch.is_indivisible else self._floats_per_call * batch.calls / batch.floats
        )
        while start < stop:
            similar_count = int((norms[start:stop] * _MAX_NORM_RATIO >= norms[start]).sum())
            end = min(start + min(max(similar_count, math.ceil(min_rows)), max_rows), stop)
            rows = order[start:end].sort().values
            weight = (float(norms[start:end].square().mean()) / batch.floats) ** _EXPONENT
            row_limit = min(_OVERHEAD_MARGIN * min_rows, max_rows)
            copies = 1 if batch.is_indivisible else int(row_limit / len(rows))
            share = self._compute_work_share(batch, rows)
            yield Group(batch, rows, share, weight, max_copies=max(1, copies))
            start = end

    def _get_max_rows(self, batch: BatchSummary) -> int:
        if batch.is_indivisible:
            return batch.samples
        target = max(self._target_floats, _OVERHEAD_MARGIN * self._floats_per_call * batch.calls)
        return min(max(1, int(min(target, self._max_floats) / batch.floats)), _MAX_ROWS)

    def _compute_work_share(self, batch: BatchSummary, rows: Tensor) -> float:
        return len(rows) * batch.floats / self._total_floats


def compute_min_cost(groups: Sequence[Group]) -> float:
    share = sum(group.share for group in groups)
    return share * (RECORD_COST + DOUBLE_BACKWARD_COST + MIN_PROBES * PRODUCT_COST)


def allocate_budget(groups: Sequence[Group], budget: float) -> list[float]:
    """Return each group's product budget, so that the total with recording fits `budget`."""
    free_budget = max(0.0, budget - compute_min_cost(groups))
    total = sum(group.share * group.weight for group in groups)
    return [MIN_PROBES * PRODUCT_COST + free_budget * group.weight / total for group in groups]
