# mypy: disable-error-code="untyped-decorator"
"""The five stages of the update on the CPU, each over one chunk or one replica.

Numba invalidates its cache only when this file changes: touch it after editing an import.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from numba.extending import register_jitable

from kenian_kernels.cpu.lanes import (
    WIDTH,
    cast_pointer,
    cast_state_pointer,
    compute_sqrt,
    create_zero_lanes,
    fetch_and_increment,
    load_lanes,
    mask_lanes,
    offset_pointer,
    store_lanes,
    sum_lanes,
)
from kenian_kernels.layout import CLIP_EPS, SUM_COUNT, Address, Chunk, Coefficient, Stage, Statistic


class Job(IntEnum):
    """Fields of the int64 record that the threads of one launch share."""

    STAGE = 0
    FIRST = 1
    COUNT = 2
    NEXT_RUN = 3
    RUN_LENGTH = 4
    REPLICAS = 5
    TOTAL_CHUNKS = 6
    CHUNKS = 7
    ADDRESSES = 8
    COEFFICIENTS = 9
    PARTIALS = 10
    STATISTICS = 11


_CHUNK_WIDTH, _ADDRESS_WIDTH = len(Chunk), len(Address)
_COEFFICIENT_WIDTH, _STATISTIC_WIDTH = len(Coefficient), len(Statistic)
_jit = register_jitable(error_model="numpy")  # a division by zero gives inf, and no exception


def run_job(typed_pointer: Any) -> None:
    """Claim and run ranges of tasks until the job is complete. A task is one replica's chunk.

    `typed_pointer` points to the `Job` record. Its type is a pointer to a parameter element, so
    that Numba compiles and caches this function once for each parameter dtype.
    """
    job = cast_pointer(typed_pointer, np.int64)
    task_count = job[Job.REPLICAS.value] * job[Job.COUNT.value]
    run_length = job[Job.RUN_LENGTH.value]
    while True:
        first = run_length * fetch_and_increment(offset_pointer(job, Job.NEXT_RUN.value))
        if first >= task_count:
            return
        end = min(first + run_length, task_count)
        if job[Job.STAGE.value] == Stage.APPLY_STEP.value:
            first, end = task_count - end, task_count - first  # the last chunks are still in cache
        for task in range(first, end):
            _run_task(job, task, typed_pointer)


@_jit
def _run_task(job: Any, task: int, typed_pointer: Any) -> None:
    stage, count = job[Job.STAGE.value], job[Job.COUNT.value]
    replicas, total_chunks = job[Job.REPLICAS.value], job[Job.TOTAL_CHUNKS.value]
    replica = task // count
    index = job[Job.FIRST.value] + task - replica * count
    chunk = offset_pointer(cast_pointer(job[Job.CHUNKS.value], np.int64), index * _CHUNK_WIDTH)
    tensor_index, length = chunk[Chunk.TENSOR.value], chunk[Chunk.LENGTH.value]
    start = replica * chunk[Chunk.REPLICA_STRIDE.value] + chunk[Chunk.START.value]
    offset = (tensor_index * replicas + replica) * _COEFFICIENT_WIDTH
    coefficients = offset_pointer(cast_pointer(job[Job.COEFFICIENTS.value], np.float64), offset)
    offset = (replica * total_chunks + index) * SUM_COUNT
    sums = offset_pointer(cast_pointer(job[Job.PARTIALS.value], np.float64), offset)
    statistics = offset_pointer(
        cast_pointer(job[Job.STATISTICS.value], np.float64), replica * _STATISTIC_WIDTH
    )
    addresses = offset_pointer(
        cast_pointer(job[Job.ADDRESSES.value], np.int64), tensor_index * _ADDRESS_WIDTH
    )
    p = offset_pointer(cast_pointer(addresses[Address.PARAM.value], typed_pointer), start)
    g = offset_pointer(cast_pointer(addresses[Address.GRAD.value], typed_pointer), start)
    m = offset_pointer(cast_state_pointer(addresses[Address.EXP_AVG.value], typed_pointer), start)
    v = offset_pointer(
        cast_state_pointer(addresses[Address.EXP_AVG_SQ.value], typed_pointer), start
    )
    k = offset_pointer(cast_state_pointer(addresses[Address.SLICE_AVG.value], typed_pointer), start)

    should_clip = coefficients[Coefficient.MAX_GRAD_NORM.value] > 0
    should_correct = coefficients[Coefficient.CAP.value] > 0
    if stage == Stage.UPDATE_MOMENTS.value:
        clip = statistics[Statistic.CLIP.value] if should_clip else 1.0
        _update_moments(p, g, m, v, k, length, coefficients, clip, sums)
    elif stage == Stage.APPLY_STEP.value and should_correct:
        _apply_step(p, m, v, k, length, coefficients, statistics[Statistic.SCALE.value])
    elif stage == Stage.CHOOSE_SCALE.value and should_correct:
        _choose_scale(sums, total_chunks, coefficients[Coefficient.CAP.value], statistics)
    elif stage == Stage.SUM_GRADIENTS.value and should_clip:
        sums[0] = _sum_squared_gradients(g, length)
    elif stage == Stage.CHOOSE_CLIP.value and should_clip:
        norm = math.sqrt(_sum_rows(sums, 0, total_chunks))
        clip = coefficients[Coefficient.MAX_GRAD_NORM.value] / (norm + CLIP_EPS)
        statistics[Statistic.CLIP.value] = 1.0 if clip >= 1 else clip


@_jit
def _sum_squared_gradients(g: Any, n: int) -> Any:
    squares = create_zero_lanes(g)
    for i in range(0, n, WIDTH):
        grad = load_lanes(g, i, n)
        squares = squares + grad * grad
    return sum_lanes(squares)


@_jit
def _update_moments(
    p: Any, g: Any, m: Any, v: Any, k: Any, n: int, coefficients: Any, clip: float, sums: Any
) -> None:
    """Update both moments. If `cap` is 0, also apply AdamW's step; otherwise write `sums`."""
    step_size = coefficients[Coefficient.STEP_SIZE.value]
    decay = coefficients[Coefficient.DECAY.value]
    grad_weight = coefficients[Coefficient.GRAD_WEIGHT.value]
    beta2 = coefficients[Coefficient.BETA2.value]
    square_weight = coefficients[Coefficient.SQUARE_WEIGHT.value]
    unbias, eps = coefficients[Coefficient.UNBIAS.value], coefficients[Coefficient.EPS.value]
    should_correct = coefficients[Coefficient.CAP.value] > 0
    base = base_d = correction_d = slice_squares = create_zero_lanes(p)
    for i in range(0, n, WIDTH):
        grad, mean = load_lanes(g, i, n) * clip, load_lanes(m, i, n)
        mean = mean + (grad - mean) * grad_weight
        square = load_lanes(v, i, n) * beta2 + grad * square_weight * grad
        store_lanes(mean, m, i, n)
        store_lanes(square, v, i, n)
        denominator = compute_sqrt(square) * unbias + eps
        if should_correct:
            inverse, kappa = mask_lanes(1.0 / denominator, n - i), load_lanes(k, i, n)
            ratio = mean * inverse
            base = base + ratio * ratio
            base_d = base_d + ratio * mean
            correction_d = correction_d + kappa * inverse * kappa
            slice_squares = slice_squares + kappa * kappa
        else:
            store_lanes(load_lanes(p, i, n) * decay - mean * step_size / denominator, p, i, n)
    sums[Statistic.BASE.value] = sum_lanes(base) * step_size * step_size
    sums[Statistic.BASE_D.value] = sum_lanes(base_d) * step_size * step_size
    sums[Statistic.CORRECTION_D.value] = sum_lanes(correction_d) if step_size > 0 else 0.0
    sums[Statistic.SLICE.value] = sum_lanes(slice_squares)


@_jit
def _apply_step(p: Any, m: Any, v: Any, k: Any, n: int, coefficients: Any, scale: float) -> None:
    """Apply weight decay, the base step and the correction times `scale`."""
    step_size = coefficients[Coefficient.STEP_SIZE.value]
    decay = coefficients[Coefficient.DECAY.value]
    unbias, eps = coefficients[Coefficient.UNBIAS.value], coefficients[Coefficient.EPS.value]
    should_correct = scale > 0 and step_size > 0
    for i in range(0, n, WIDTH):
        numerator = load_lanes(m, i, n) * step_size
        if should_correct:
            numerator = numerator + load_lanes(k, i, n) * scale
        denominator = compute_sqrt(load_lanes(v, i, n)) * unbias + eps
        store_lanes(load_lanes(p, i, n) * decay - numerator / denominator, p, i, n)


@_jit
def _choose_scale(partials: Any, row_count: int, cap: float, statistics: Any) -> None:
    for column in range(SUM_COUNT):
        statistics[column] = _sum_rows(partials, column, row_count)
    uncapped = statistics[Statistic.BASE.value] / 2
    capped = cap * math.sqrt(
        statistics[Statistic.BASE_D.value] / statistics[Statistic.CORRECTION_D.value]
    )
    scale = uncapped if uncapped < capped else capped
    statistics[Statistic.SCALE.value] = scale if scale < math.inf else 0.0  # NaN fails the test too


@_jit
def _sum_rows(partials: Any, column: int, row_count: int) -> float:
    result = 0.0
    for row in range(row_count):
        result += partials[row * SUM_COUNT + column]
    return result
