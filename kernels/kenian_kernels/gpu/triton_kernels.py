# mypy: disable-error-code="untyped-decorator"
"""The five stages of the update in Triton. A program processes one chunk of one replica.

Triton reads the annotations of these functions: `tl.constexpr` marks a compile-time constant. No
stage uses atomics, so the order of every sum is deterministic.
"""

import triton
import triton.language as tl

from kenian_kernels.layout import CLIP_EPS, SUM_COUNT, Address, Chunk, Coefficient, Stage, Statistic

BLOCK = tl.constexpr(2048)
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # unfused, as on the CPU

_ROWS = tl.constexpr(1024)
_SUM_COUNT, _CLIP_EPS = tl.constexpr(SUM_COUNT), tl.constexpr(CLIP_EPS)
_CHUNK, _ADDRESS, _COEFFICIENT, _STATISTIC = (
    tl.constexpr(len(table)) for table in (Chunk, Address, Coefficient, Statistic)
)
_TENSOR, _START, _LENGTH, _REPLICA_STRIDE = (tl.constexpr(c.value) for c in Chunk)
_PARAM, _EXP_AVG, _EXP_AVG_SQ, _SLICE_AVG, _GRAD = (tl.constexpr(c.value) for c in Address)
_BASE, _BASE_D, _CORRECTION_D, _SLICE, _SCALE, _CLIP = (tl.constexpr(c.value) for c in Statistic)
_STEP_SIZE, _GRAD_WEIGHT, _BETA2, _SQUARE_WEIGHT, _UNBIAS, _EPS, _DECAY, _CAP, _MAX_GRAD_NORM = (
    tl.constexpr(c.value) for c in Coefficient
)
_SUM_GRADIENTS, _CHOOSE_CLIP, _UPDATE_MOMENTS, _CHOOSE_SCALE, _APPLY_STEP = (
    tl.constexpr(k.value) for k in Stage
)


@triton.jit(do_not_specialize=["first", "total_chunks"])
def run_stage(
    chunks: tl.tensor,
    addresses: tl.tensor,
    coefficients: tl.tensor,
    partials: tl.tensor,
    all_statistics: tl.tensor,
    first: tl.tensor,
    total_chunks: tl.tensor,
    STAGE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Run `STAGE` on a grid of chunks by replicas; `c` points to a `Coefficient` row."""
    index, replica, replicas = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    if STAGE == _APPLY_STEP:  # reverse order: the last chunks are still in the L2 cache
        index = tl.num_programs(0) - 1 - index
    chunk = chunks + (first + index) * _CHUNK
    tensor = tl.load(chunk + _TENSOR)
    c = coefficients + (tensor * replicas + replica) * _COEFFICIENT
    sums = partials + (replica * total_chunks + first + index) * _SUM_COUNT
    statistics = all_statistics + replica * _STATISTIC
    if STAGE == _CHOOSE_CLIP:
        _choose_clip(sums, total_chunks, c, statistics)
    elif STAGE == _CHOOSE_SCALE:
        _choose_scale(sums, total_chunks, c, statistics)
    else:
        row = addresses + tensor * _ADDRESS
        stride, length = tl.load(chunk + _REPLICA_STRIDE), tl.load(chunk + _LENGTH).to(tl.int32)
        start = replica * stride + tl.load(chunk + _START)
        # Vectorized loads sum in another order, so all replicas must take the same branch.
        low_bits = tl.where(replicas > 1, 2 * stride, 0)
        for column in tl.static_range(_ADDRESS):
            low_bits |= tl.load(row + column)
        if (length == BLOCK) & (low_bits % 16 == 0):
            _run_chunk(row, start, BLOCK, c, sums, statistics, STAGE, DTYPE, True)
        else:
            _run_chunk(row, start, length, c, sums, statistics, STAGE, DTYPE, False)


@triton.jit
def _run_chunk(
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    c: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    STAGE: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    STATE: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    p = _make_pointers(row + _PARAM, start, DTYPE, ALIGNED)
    g = _make_pointers(row + _GRAD, start, DTYPE, ALIGNED)
    m = _make_pointers(row + _EXP_AVG, start, STATE, ALIGNED)
    v = _make_pointers(row + _EXP_AVG_SQ, start, STATE, ALIGNED)
    k = _make_pointers(row + _SLICE_AVG, start, STATE, ALIGNED)
    if STAGE == _UPDATE_MOMENTS:
        _update_moments(p, g, m, v, k, length, c, sums, statistics, STATE)
    elif STAGE == _APPLY_STEP:
        _apply_step(p, m, v, k, length, c, statistics, STATE)
    elif tl.load(c + _MAX_GRAD_NORM) > 0:
        grad = tl.load(g, _make_mask(length, True), 0.0).to(STATE)
        tl.store(sums, tl.sum(grad * grad).to(tl.float64))


@triton.jit
def _update_moments(
    p: tl.tensor,
    g: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    k: tl.tensor,
    length: tl.tensor,
    c: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    STATE: tl.constexpr,
) -> None:
    """Update both moments. If `cap` is 0, also apply AdamW's step; otherwise write `sums`."""
    cap, step_size, mask = tl.load(c + _CAP), tl.load(c + _STEP_SIZE), _make_mask(length, True)
    clip = tl.where(tl.load(c + _MAX_GRAD_NORM) > 0, tl.load(statistics + _CLIP), 1.0)
    # All loads come before any store, so that they are in flight together.
    grad = tl.load(g, mask, 0.0).to(STATE) * clip.to(STATE)
    mean, square = tl.load(m, mask, 0.0), tl.load(v, mask, 0.0)
    kappa = tl.load(k, _make_mask(length, cap > 0), 0.0)
    param = tl.load(p, _make_mask(length, cap <= 0), 0.0).to(STATE)
    mean += (grad - mean) * tl.load(c + _GRAD_WEIGHT).to(STATE)
    square *= tl.load(c + _BETA2).to(STATE)
    square += grad * tl.load(c + _SQUARE_WEIGHT).to(STATE) * grad
    tl.store(m, mean, mask)
    tl.store(v, square, mask)
    denominator = tl.where(mask, _compute_denominator(square, c), 1.0)
    if cap > 0:
        inverse = _divide(tl.full((BLOCK,), 1.0, STATE), denominator)
        ratio = mean * inverse
        correction_d = tl.sum(kappa * inverse * kappa).to(tl.float64)
        tl.store(sums + _BASE, tl.sum(ratio * ratio).to(tl.float64) * step_size * step_size)
        tl.store(sums + _BASE_D, tl.sum(ratio * mean).to(tl.float64) * step_size * step_size)
        tl.store(sums + _CORRECTION_D, tl.where(step_size > 0, correction_d, 0.0))
        tl.store(sums + _SLICE, tl.sum(kappa * kappa).to(tl.float64))
    else:
        _store_parameter(p, param, mean * step_size.to(STATE), denominator, mask, c)


@triton.jit
def _apply_step(
    p: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    k: tl.tensor,
    length: tl.tensor,
    c: tl.tensor,
    statistics: tl.tensor,
    STATE: tl.constexpr,
) -> None:
    """Apply weight decay, the base step and the scaled correction."""
    if tl.load(c + _CAP) > 0:
        step_size, scale = tl.load(c + _STEP_SIZE), tl.load(statistics + _SCALE)
        mask = _make_mask(length, True)
        kappa = tl.load(k, _make_mask(length, (scale > 0) & (step_size > 0)), 0.0)
        numerator = tl.load(m, mask, 0.0) * step_size.to(STATE) + kappa * scale.to(STATE)
        denominator = _compute_denominator(tl.load(v, mask, 1.0), c)
        _store_parameter(p, tl.load(p, mask, 0.0).to(STATE), numerator, denominator, mask, c)


@triton.jit
def _choose_clip(partials: tl.tensor, rows: tl.tensor, c: tl.tensor, statistics: tl.tensor) -> None:
    max_grad_norm = tl.load(c + _MAX_GRAD_NORM)
    if max_grad_norm > 0:
        clip = max_grad_norm / (tl.sqrt(_select_column(_sum_rows(partials, rows), 0)) + _CLIP_EPS)
        tl.store(statistics + _CLIP, tl.where(clip >= 1, 1.0, clip))


@triton.jit
def _choose_scale(
    partials: tl.tensor, rows: tl.tensor, c: tl.tensor, statistics: tl.tensor
) -> None:
    cap = tl.load(c + _CAP)
    if cap > 0:
        totals = _sum_rows(partials, rows)
        tl.store(statistics + tl.arange(0, _SUM_COUNT), totals)
        uncapped = _select_column(totals, _BASE) / 2
        capped = cap * tl.sqrt(
            _select_column(totals, _BASE_D) / _select_column(totals, _CORRECTION_D)
        )
        scale = tl.where(uncapped < capped, uncapped, capped)
        tl.store(statistics + _SCALE, tl.where(scale < float("inf"), scale, 0.0))  # NaN fails too


@triton.jit
def _sum_rows(partials: tl.tensor, rows: tl.tensor) -> tl.tensor:
    totals = tl.zeros((_ROWS, _SUM_COUNT), tl.float64)
    first_row = 0
    while first_row < rows:
        row = first_row + tl.arange(0, _ROWS)[:, None]
        totals += tl.load(
            partials + row * _SUM_COUNT + tl.arange(0, _SUM_COUNT)[None, :], row < rows, 0.0
        )
        first_row += _ROWS
    return tl.sum(totals, 0)


@triton.jit
def _select_column(totals: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _SUM_COUNT) == COLUMN, totals, 0.0))


@triton.jit
def _make_pointers(
    address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    first = tl.load(address).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _make_mask(length: tl.tensor, enabled: tl.tensor) -> tl.tensor:
    return tl.arange(0, BLOCK) < tl.where(enabled, length, 0)


@triton.jit
def _store_parameter(
    p: tl.tensor,
    param: tl.tensor,
    numerator: tl.tensor,
    denominator: tl.tensor,
    mask: tl.tensor,
    c: tl.tensor,
) -> None:
    updated = param * tl.load(c + _DECAY).to(param.dtype) - _divide(numerator, denominator)
    tl.store(p, updated.to(p.dtype.element_ty), mask)


@triton.jit
def _compute_denominator(square: tl.tensor, c: tl.tensor) -> tl.tensor:
    # In float32, `tl.sqrt` and `/` are approximations.
    root = tl.sqrt_rn(square) if square.dtype == tl.float32 else tl.sqrt(square)
    return root * tl.load(c + _UNBIAS).to(square.dtype) + tl.load(c + _EPS).to(square.dtype)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b
