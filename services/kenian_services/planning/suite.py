"""Summaries across a suite's workloads: one for each candidate, and the setting that varies."""

import statistics
from collections.abc import Sequence

from kenian.stats import compare_paired
from kenian_schemas.results import Comparison, SuiteSummary, Trend
from kenian_schemas.sections import WorkloadSpec
from kenian_schemas.specs import BenchmarkSpec

_SAMPLES_TOLERANCE = 1.02  # steps are integers, so samples are equal only up to rounding


def summarize_suite(spec: BenchmarkSpec, comparisons: Sequence[Comparison]) -> list[SuiteSummary]:
    """Summarize each candidate, unless it diverged or is unfinished on a workload: a mean over the
    remaining workloads would be biased."""
    summaries = []
    for candidate in spec.candidates if len(spec.suite) > 1 else ():
        selected = [
            comparison for comparison in comparisons if comparison.candidate == candidate.title
        ]
        if len(selected) == len(spec.suite) and all(
            c.relative_difference is not None for c in selected
        ):
            summaries.append(_summarize_candidate(selected))
    return summaries


def find_trend(spec: BenchmarkSpec) -> Trend | None:
    """Return the trend of a suite of one workload in which exactly one setting varies.

    `steps` counts as that setting only if no other varies.
    """
    suite = spec.suite
    if len({workload.name for workload in suite}) > 1:
        return None
    varied = [n for n, v in suite[0].settings.items() if any(w.settings.get(n) != v for w in suite)]
    names = [name for name in varied if name != "steps"] or varied
    if len(names) != 1:
        return None
    values = [workload.settings[names[0]] for workload in suite]
    numbers = [value for value in values if isinstance(value, int | float)]
    order = [*range(len(suite))]
    if len(numbers) == len(values):
        order.sort(key=numbers.__getitem__)
    samples = [count_samples(suite[index]) for index in order]
    counts = [count for count in samples if count]
    return Trend(
        setting=names[0],
        workloads=[suite[index].title for index in order],
        values=[values[index] for index in order],
        samples=samples,
        equal_samples=bool(counts) and max(counts) <= _SAMPLES_TOLERANCE * min(counts),
    )


def count_samples(workload: WorkloadSpec) -> int | None:
    steps, batch_size = workload.settings.get("steps"), workload.settings.get("batch_size")
    return steps * batch_size if isinstance(steps, int) and isinstance(batch_size, int) else None


def _summarize_candidate(comparisons: Sequence[Comparison]) -> SuiteSummary:
    """Average over the seeds that all workloads share. The interval covers seed noise only."""
    by_workload = [
        [
            ((candidate or 0) - (baseline or 0)) / abs(c.baseline_mean or 1)
            for baseline, candidate in zip(c.baseline_values, c.candidate_values, strict=True)
        ]
        for c in comparisons
    ]
    by_seed = [statistics.fmean(changes) for changes in zip(*by_workload, strict=False)]
    change, first, count, span = statistics.fmean(by_seed), comparisons[0], len(comparisons), ""
    if interval := compare_paired([0.0] * len(by_seed), by_seed).interval:
        scales = ((c.tuning_allowance, abs(c.baseline_mean or 1) * count) for c in comparisons)
        tuned = [(allowance, scale) for allowance, scale in scales if allowance]
        shifts = sum(a.candidate / n for a, n in tuned), sum(a.baseline / n for a, n in tuned)
        below, above = shifts if first.lower_is_better else shifts[::-1]
        interval = interval[0] - below, interval[1] + above
        span = f" (95% interval {interval[0]:+.1%} to {interval[1]:+.1%})"
    sentence = (
        f"Averaged over {count} workloads, the {first.metric} of {first.candidate} differs from "
        f"that of {first.baseline} by {change:+.1%}{span}."
    )
    speedup = _compute_geometric_mean([comparison.speedup for comparison in comparisons])
    # The mean of the bounds is valid for any correlation between the workloads' errors.
    bounds = zip(*(c.speedup_interval or (None, None) for c in comparisons), strict=True)
    low, high = map(_compute_geometric_mean, bounds)
    if speedup:
        span = f" ({low:.2f}× to {high:.2f}×)" if low and high else ", with an open interval"
        sentence += f" Its mean speed-up is {speedup:.2f}×{span}."
    return SuiteSummary(
        candidate=first.candidate,
        summary=sentence,
        relative_difference=change,
        interval=interval,
        speedup=speedup,
        speedup_interval=(low, high) if first.speedup_interval else None,
    )


def _compute_geometric_mean(values: Sequence[float | None]) -> float | None:
    speedups = [value for value in values if value]
    return statistics.geometric_mean(speedups) if len(speedups) == len(values) else None
