"""The bounds of a benchmark's cost, and the largest protocol that fits its budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kenian.stats import get_min_seeds
from kenian_schemas import limits
from kenian_schemas.plans import CostPlan
from kenian_schemas.results import Protocol
from kenian_schemas.specs import Axis, BenchmarkSpec, Range
from kenian_services.planning.checks import SpecError
from kenian_services.planning.preflight import CHECK_RUNS, REPEAT_SEEDS
from kenian_services.planning.protocol import Caps, Design, build_design, count_combinations
from kenian_services.planning.search import get_round_sizes
from kenian_services.planning.space import RATE
from kenian_services.planning.speedup import INITIAL_MULTIPLES, MAX_MULTIPLE, MIN_MULTIPLE

MIN_USEFUL_TRIALS = 8
MIN_CAPS = Caps(0, 1, 0, MIN_USEFUL_TRIALS)  # a lower bound of all that `fit_budget` returns
_OVERHEAD = (1.0, 1.3)  # lower and upper factor on step time, for evaluation and setup


@dataclass(frozen=True)
class Layout:
    """The inputs of one workload's cost that the spec does not determine.

    `arms` lists each arm's index once per execution path (packed or not), and `references` does so
    for the reference arms. `run_seconds` maps an arm's index to the worker time of one run.
    """

    arms: Sequence[int]
    references: Sequence[int]
    own_loop: bool
    run_seconds: Mapping[int, float] | None = None


class Cost(NamedTuple):
    trials: int
    runs: float
    hours: float | None


def guess_layouts(spec: BenchmarkSpec, upper: bool) -> list[Layout]:
    """Return the most (if `upper`) or least expensive layouts possible before the inspection."""
    references = sorted(set(spec.reference_indices))
    can_split = upper and spec.packs and spec.workers_per_trial == 1 and spec.equal != "cost"
    # An arm that takes part in several comparisons may run both packed and unpacked.
    split = [i for i in references if can_split and spec.reference_indices.count(i) + (i > 0) > 1]
    layout = Layout([*range(len(spec.arms)), *split], [*references, *split], own_loop=upper)
    return [layout] * len(spec.suite)


def compute_cost(spec: BenchmarkSpec, layouts: Sequence[Layout], caps: Caps, upper: bool) -> Cost:
    """Return the upper or the lower bound of the cost under `caps`."""
    trials, runs, seconds = 0, 0.0, 0.0
    for workload, layout in zip(spec.suite, layouts, strict=True):
        design = build_design(spec, workload.title, caps)
        for index, count, length_factor in _list_batches(design, workload.title, layout, upper):
            trials += count
            runs += count * length_factor
            seconds += count * length_factor * (layout.run_seconds or {}).get(index, math.nan)
    return Cost(trials, runs, None if math.isnan(seconds) else seconds * _OVERHEAD[upper] / 3600)


def fit_budget(spec: BenchmarkSpec, layouts: Sequence[Layout]) -> Caps:
    """Return the largest caps under which even the upper bound is within `spec.budget`.

    Raises:
        SpecError: If the smallest useful protocol exceeds the budget.
    """
    if (budget := spec.budget) is None:
        return Caps()
    for caps in _list_caps(spec):
        cost = compute_cost(spec, layouts, caps, upper=True)
        exceeds_runs = cost.runs > (budget.runs or math.inf)
        if not exceeds_runs and (cost.hours or 0) <= (budget.worker_hours or math.inf):
            return caps
    if exceeds_runs:
        field, limit, required = "runs", f"{budget.runs}", f"{math.ceil(cost.runs)} runs"
    else:
        field, limit = "worker_hours", f"{budget.worker_hours:g}"
        required = f"about {1.01 * (cost.hours or 0):.3g} worker hours"
    raise SpecError(
        f"budget.{field}",
        f"{limit} is too small for a verdict; the least useful budget is {required}",
    )


def build_cost_plan(spec: BenchmarkSpec, lower: Cost, upper: Cost) -> CostPlan:
    min_runs = math.floor(lower.runs)
    max_runs = min(math.ceil(upper.runs), (spec.budget and spec.budget.runs) or 10**12)
    runs = f"{min_runs:,}" if min_runs == max_runs else f"{min_runs:,} to {max_runs:,}"
    summary = f"The job takes {runs} training runs"
    if lower.hours is not None and upper.hours is not None:
        unit, factor = next(
            (unit, factor)
            for unit, factor in (("hours", 1), ("minutes", 60), ("seconds", 3600))
            if upper.hours * factor >= 2 or factor == 3600
        )
        low, high = lower.hours * factor, upper.hours * factor
        summary += f", about {low:,.1f} to {high:,.1f} {unit} of worker time"
    return CostPlan(
        min_runs=min_runs,
        max_runs=max_runs,
        min_worker_hours=lower.hours,
        max_worker_hours=upper.hours,
        summary=f"{summary}.",
    )


def check_limits(spec: BenchmarkSpec, fields: Sequence[str]) -> None:
    """Raise `SpecError` if a resolved spec exceeds its own budget or a limit of the service."""
    for workload in spec.suite:
        for field, arm in zip(fields, spec.arms, strict=True):
            count = count_combinations(arm.select_workload(workload.title).search)
            if not spec.tuning.trials and count > limits.TUNING_TRIALS:
                raise SpecError(
                    f"{field}.search",
                    f"has {count} settings, but the limit is {limits.TUNING_TRIALS}; set "
                    "tuning.trials to try only some",
                )
    layouts = guess_layouts(spec, upper=False)
    trials = compute_cost(spec, layouts, fit_budget(spec, layouts), upper=False).trials
    if trials > limits.JOB_TRIALS:
        raise SpecError(
            "seeds",
            f"the job needs at least {trials} trials, and the limit is {limits.JOB_TRIALS}; use "
            "fewer seeds, settings, candidates or workloads",
        )


def _list_caps(spec: BenchmarkSpec) -> Iterator[Caps]:
    """Yield decreasing caps. Later stages are cut first, so a larger budget reuses all runs."""
    yield (caps := Caps())
    min_seeds = get_min_seeds(spec.comparison_count)
    seed_counts = range(min_seeds + 12, min_seeds - 1, -1) if spec.seeds is None else range(0)
    for count in seed_counts[:-2]:
        yield Caps(second_stage_seeds=count)
    yield (caps := Caps(second_stage_seeds=0))
    for count in seed_counts:
        yield (caps := replace(caps, first_stage_seeds=count))
    for widenings in reversed(range(spec.tuning.widenings)):
        yield (caps := replace(caps, widenings=widenings))
    trials = limits.TUNING_TRIALS
    while trials > MIN_USEFUL_TRIALS:
        trials -= max(1, trials // 16)
        yield replace(caps, trials=trials)


def _list_batches(
    design: Design, workload: str, layout: Layout, upper: bool
) -> Iterator[tuple[int, int, float]]:
    """Yield (arm index, trial count, length factor) for each batch of the workload's trials."""
    spec, first = design.spec, design.looks[0]
    searches = [arm.select_workload(workload).search for arm in spec.arms]
    looks = design.looks if upper else [first]
    seed_counts = {look.protocol: look.seed_count for look in looks}
    is_measured = spec.flatness or spec.track_curvature or spec.save_weights

    def count_trials(index: int, protocol: Protocol, seed_count: int, is_warm: bool) -> int:
        if not (search := searches[index]):
            return seed_count
        trials = _count_proposals(design, search, is_warm, upper)
        if protocol == "shared":
            return trials * spec.tuning.seeds + 3 * seed_count
        return seed_count * (trials + (is_measured and upper))

    for index in layout.arms:
        for protocol, seed_count in seed_counts.items():
            yield index, count_trials(index, protocol, seed_count, protocol != first.protocol), 1
    for index, arm in enumerate(spec.arms):
        yield index, first.seed_count * sum(map(len, arm.sweep.values())), 1
        if upper and index and any(searches):
            yield index, CHECK_RUNS, 1
    if layout.own_loop:
        yield spec.reference_indices[0], len(REPEAT_SEEDS), 1
    if spec.speedup:
        multiples = [*INITIAL_MULTIPLES, *(MIN_MULTIPLE, MAX_MULTIPLE) * upper]
        lengths = [(index, multiple) for index in layout.references for multiple in multiples]
        # Each candidate may add one inner multiple.
        lengths += [(index, MAX_MULTIPLE) for index in spec.reference_indices if upper]
        is_warm = first.protocol == "shared"
        for index, multiple in lengths:
            yield index, count_trials(index, first.protocol, first.seed_count, is_warm), multiple


def _count_proposals(design: Design, search: Mapping[str, Axis], is_warm: bool, upper: bool) -> int:
    trials = design.count_trials(search, is_warm)
    rates, can_widen = search.get(RATE), design.spec.tuning.widenings > 0
    ranges = [axis for axis in search.values() if isinstance(axis, Range)]
    has_rate_scale = isinstance(rates, list) and (can_widen or len(rates) > 1)
    if not ranges and not has_rate_scale:
        return min(trials, count_combinations(search))
    if upper:
        return trials + (not is_warm) * design.widenings * get_round_sizes(trials)[-1]
    # Integer ranges may have fewer distinct values than `trials`.
    is_discrete = all(axis.low.is_integer() and axis.high.is_integer() for axis in ranges)
    return 1 if is_discrete and not has_rate_scale else trials
