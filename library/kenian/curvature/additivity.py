"""Test whether a loss is a sum over samples, so that batches can be split and combined."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kenian.curvature.derivatives import compute_vjp
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.problem import Problem
from kenian.curvature.survey import split_batch
from kenian.objective import (
    Batch,
    Evaluation,
    collect_tensors,
    copy_batch,
    count_rows,
    map_tensors,
    take_rows,
)
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.check import MODEL_ERRORS
from kenian.taylor.contexts import use_evaluation_mode
from kenian.taylor.differences import compute_norm
from kenian.taylor.perturbed_model import substitute_parameters

_SAMPLE_ROWS = 4
_TOLERANCE = 1e-4
_PARAMETER_SCALE = 0.75  # at a perfect fit the gradient would be rounding error


class _SplitComparison(NamedTuple):
    """`error` is the relative difference between the gradients of `combined` and its `halves`."""

    error: float
    combined: Evaluation
    halves: list[Evaluation]


def can_split(problem: Problem, index: int) -> bool:
    """Return whether a few samples of a batch have the same gradient together as in two halves.

    They do not under BatchNorm in training mode, active dropout, or a loss that couples samples.
    """
    sample = take_rows(problem.batches[index], slice(_SAMPLE_ROWS))
    comparison = _compare_split(problem, index, sample, list(problem.parameters.values()))
    return comparison is not None and comparison.error < _TOLERANCE


def require_additive_loss(problem: Problem) -> None:
    """Refuse several batches if the result would depend on how the samples are grouped in them.

    Only the loss is tested: the model runs in evaluation mode, and may couple samples itself.
    """
    if problem.batch_count < 2 or problem.per_batch_loss or problem.count_fn is not None:
        return
    if (sample := _take_sample(problem.batches)) is None:
        return
    parameters = list(problem.parameters.values())
    for dtype in (torch.float32, torch.float64):  # the second rules out rounding
        with (
            use_evaluation_mode(problem.model),
            substitute_parameters(problem.model, parameters, dtype, _PARAMETER_SCALE) as leaves,
        ):
            comparison = _compare_split(problem, 0, sample, leaves)
            if comparison is None or not comparison.error > _TOLERANCE:
                return
            with problem.seed_batch(1):
                is_random = problem(copy_batch(sample)).item() != comparison.combined.loss.item()
        if is_random or _has_coupled_outputs(comparison) or _has_unequal_counts(comparison):
            return
    raise UnsupportedModelError(
        "the loss is not a sum or a mean over samples (as RMSE, Dice and contrastive losses are "
        f"not), so its curvature over {problem.batch_count} batches would depend on how the "
        "samples are grouped. Pass all samples as one batch, or per_batch_loss=True for the "
        "weighted mean of the batches' losses"
    )


def _compare_split(
    problem: Problem, index: int, sample: Batch, leaves: Sequence[Tensor]
) -> _SplitComparison | None:
    """Return None if the sample cannot be split, or the model rejects so few rows."""
    difference = [torch.zeros_like(leaf) for leaf in leaves]

    def add_gradient(batch: Batch, sign: int) -> Evaluation:
        with problem.seed_batch(index):
            evaluation = problem.evaluate(copy_batch(batch))
        if evaluation.count > 0:
            total = evaluation.total
            gradients = compute_vjp([total], leaves, [torch.ones_like(total)])
            for block, gradient in zip(difference, gradients, strict=True):
                if gradient is not None:
                    block.add_(gradient, alpha=sign)
        return evaluation

    try:
        combined, norm = add_gradient(sample, 1), compute_norm(difference)
        halves = [add_gradient(half, -1) for half in split_batch(sample)]
    except (*MODEL_ERRORS, KeyError) as error:
        if is_out_of_memory(error):
            raise
        return None
    return (
        _SplitComparison(compute_norm(difference) / norm, combined, halves)
        if halves and norm
        else None
    )


def _take_sample(batches: Sequence[Batch]) -> Batch | None:
    """Return a few rows of one batch, or two single-row batches joined."""
    for batch in batches:
        if (count_rows(batch) or 0) > 1:
            return take_rows(batch, slice(_SAMPLE_ROWS))
    if len(batches) < 2:
        return None
    first, second = batches[:2]
    if [t.shape for t in collect_tensors(first)] != [t.shape for t in collect_tensors(second)]:
        return None
    rows = iter(collect_tensors(second))

    def append_row(tensor: Tensor) -> Tensor:
        row = next(rows)
        return torch.cat([tensor, row]) if tensor.shape[:1] == (1,) else tensor

    return map_tensors(append_row, first)


def _has_coupled_outputs(comparison: _SplitComparison) -> bool:
    """Return whether the model mixes rows, as it does if they are time steps or graph nodes."""
    outputs = (collect_tensors(run.outputs) for run in (comparison.combined, *comparison.halves))
    for combined, first, second in zip(*outputs, strict=False):
        has_rows = combined.ndim and combined.shape[1:] == first.shape[1:] == second.shape[1:]
        if has_rows and combined.is_floating_point() and len(combined) == len(first) + len(second):
            error_norm = compute_norm([combined], [torch.cat([first, second])])
            if error_norm > _TOLERANCE * compute_norm([combined]):
                return True
    return False


def _has_unequal_counts(comparison: _SplitComparison) -> bool:
    """Return whether the loss has terms with different counts. The main term sets the weight."""
    combined, half = (
        run.reduction.index_candidates() if run.reduction else {}
        for run in (comparison.combined, comparison.halves[0])
    )
    ratios: dict[bool, list[float]] = {False: [], True: []}
    for key in combined.keys() & half.keys():
        count, half_count = combined[key].count(), half[key].count()
        if not getattr(count, "requires_grad", False) and count:
            ratios[combined[key].is_divisor].append(float(half_count) / float(count))
    return any(not math.isclose(min(group), max(group)) for group in ratios.values() if group)
