"""The structured estimate of a trace, by parameter and by sample."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.intervals import Noise, estimate_mean_noise, pool_noise
from kenian.curvature.options import TraceOptions
from kenian.curvature.problem import Problem
from kenian.curvature.result import BlockEstimate, TraceEstimate, report_trace
from kenian.curvature.structured.coordinates import Coordinates
from kenian.curvature.structured.deflation import Pairs
from kenian.curvature.structured.estimator import Estimator
from kenian.curvature.structured.jacobians import Jacobian, MatrixJacobian
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.plan import MIN_PROBES, Group
from kenian.curvature.structured.summaries import BatchSummary
from kenian.curvature.structured.sums import Sums
from kenian.objective import Ranks

# If the probes miss one sample's heavy tail, the noise appears evenly spread over the samples, and
# Welch's formula overestimates the degrees of freedom. A single sample's are the lower bound.
_DOF_FACTOR = 1 / 3


class TraceSums(Sums):
    """`by_sample` holds a tensor of per-sample traces for each contributing batch index."""

    min_stratum_products = MIN_PROBES
    max_copies = 8

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.values, self.variances = torch.zeros(2, len(names), dtype=torch.float64)
        self.by_sample: dict[int, Tensor] = {}
        self.noises: list[Noise] = []

    def add_outer(
        self, group: Group, coordinates: Coordinates, blocks: Iterable[Tensor], weights: Tensor
    ) -> None:
        squares = coordinates.sum_by_parameter(block.norm(dim=1).double() ** 2 for block in blocks)
        self._add_values(group, weights.cpu()[:, None] * squares)

    def add_layers(
        self, group: Group, jacobians: Sequence[Jacobian], diagonals: Mapping[LayerOutput, Tensor]
    ) -> None:
        traces = {layer_output: diagonal.sum(1) for layer_output, diagonal in diagonals.items()}
        values = traces[jacobians[0].layer_output].new_zeros(len(self.names), len(group.rows))
        for j in jacobians:
            factor = j.inputs.detach().square().sum(1) if isinstance(j, MatrixJacobian) else 1
            values[self.names.index(j.selection.name)] = factor * traces[j.layer_output]
        self._add_values(group, values.T.to("cpu", torch.float64))

    def add_basis(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        for pair in pairs:
            self._add_values(group, matrices.dot(*pair).sum(1))

    def add_probes(self, group: Group, matrices: SampleMatrices, pairs: Pairs) -> None:
        forms = torch.cat([matrices.dot(*pair) for pair in pairs], 1)
        self._add_values(group, forms.mean(1))
        self.variances += forms.var(1).sum(0) / forms.shape[1]
        noise = estimate_mean_noise(forms.sum(2).T.numpy())
        self.noises.append(replace(noise, dof=max(forms.shape[1] - 1, noise.dof * _DOF_FACTOR)))

    def add(self, other: Self, weight: float = 1.0) -> None:
        self.values += weight * other.values
        self.variances += weight**2 * other.variances
        for index, values in other.by_sample.items():
            self.by_sample[index] = self.by_sample.get(index, 0) + weight * values
        self.noises += [
            replace(noise, variance=weight**2 * noise.variance) for noise in other.noises
        ]

    def is_finite(self) -> bool:
        return bool(self.values.isfinite().all())

    def _add_values(self, group: Group, values: Tensor) -> None:
        """Add `values`, which has one row for each sample, or one for all."""
        self.values += values.sum(0)
        zeros = torch.zeros(group.batch.samples, dtype=torch.float64)
        sample_traces = self.by_sample.setdefault(group.batch.index, zeros)
        sample_traces[group.rows] += values.sum(1) * len(values) / len(group.rows)


def estimate_by_sample(problem: Problem, operator: str, options: TraceOptions) -> TraceEstimate:
    names, epsilon = list(problem.parameters), torch.finfo(problem.prototype.dtype).eps
    new_sums = partial(TraceSums, names)
    estimator = Estimator(problem, operator, new_sums, options, options.rank_independent)
    rounds: list[BlockEstimate] = []

    def get_error_ratio(total: TraceSums) -> float:
        rounds.append(estimate := _summarize_sums(problem.ranks, estimator, total))
        return options.compute_error_ratio(estimate.value, estimate.compute_interval(epsilon))

    converged = estimator.run_rounds(get_error_ratio)
    counts = _collect_by_sample(
        estimator, lambda b: torch.ones(b.samples).double() * b.count / b.samples
    )
    return report_trace(
        rounds,
        names,
        np.concatenate(problem.ranks.gather(counts)) / estimator.count,
        epsilon,
        method="structured",
        exact=estimator.exact,
        converged=converged,
        loss=estimator.loss,
        notes=estimator.notes,
    )


def _summarize_sums(
    ranks: Ranks, estimator: Estimator[TraceSums], local_sums: TraceSums
) -> BlockEstimate:
    contributions = _collect_by_sample(
        estimator, lambda b: local_sums.by_sample.get(b.index, torch.zeros(b.samples))
    )
    gathered = ranks.gather(
        (local_sums.values.numpy(), local_sums.variances.numpy(), local_sums.noises, contributions)
    )
    blocks, variances, noises, by_part = zip(*gathered, strict=True)
    pooled = [noise for rank_noises in noises for noise in rank_noises]
    return BlockEstimate(
        blocks=np.sum(blocks, 0),
        block_variances=np.sum(variances, 0),
        noise=pool_noise(pooled, [1.0] * len(pooled)),
        by_part=np.concatenate(by_part)[None],
        products=estimator.products,
    )


def _collect_by_sample(
    estimator: Estimator[TraceSums], get_values: Callable[[BatchSummary], Tensor]
) -> list[float]:
    """Return this rank's values by sample, or by batch if some parameters have none by sample."""
    contributions = [get_values(batch) for batch in estimator.batches]
    if estimator.leftover:
        return [float(values.sum()) for values in contributions]
    return [value for values in contributions for value in values.tolist()]
