"""The seed and trial counts of each benchmark stage, and the weight of each interim test.

A look is a test on the first `seed_count` seeds at level `ALPHA * weight`. A comparison's weights
sum to 1, so by the union bound its type I error is at most `ALPHA`, at whichever look it stops.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kenian.stats import get_min_seeds
from kenian_schemas import limits
from kenian_schemas.results import Protocol
from kenian_schemas.sections import MAX_SEED
from kenian_schemas.specs import Axis, BenchmarkSpec
from kenian_services.planning.space import RATE

ALPHA = 0.05
DEFAULT_TRIALS = 24
WARM_START_TRIALS = 10  # of a search that is warm-started from another's result

# (seeds added to the first look's, weight). The first weights let 6 or 7 seeds reach significance,
# and 0.04 lets 10 seeds reach it if all differences have the same sign.
_SINGLE_STAGE_LOOKS = ((0, 0.65), (4, 0.15), (10, 0.2))
_SHARED_LOOKS = ((0, 0.32), (3, 0.04), (9, 0.2))
_INDEPENDENT_LOOKS = ((3, 0.04), (9, 0.4))


@dataclass(frozen=True)
class Look:
    protocol: Protocol
    seed_count: int
    weight: float


@dataclass(frozen=True)
class Caps:
    """Upper limits that fit a job to its budget. The defaults have no effect."""

    second_stage_seeds: int = limits.SEEDS  # 0 drops the stage
    first_stage_seeds: int = limits.SEEDS
    widenings: int = limits.TUNING_TRIALS
    trials: int = limits.TUNING_TRIALS


@dataclass(frozen=True)
class Design:
    """The protocol of one workload."""

    spec: BenchmarkSpec
    caps: Caps
    looks: Sequence[Look]

    @property
    def widenings(self) -> int:
        return min(self.spec.tuning.widenings, self.caps.widenings)

    @property
    def seeds(self) -> list[int]:
        if isinstance(self.spec.seeds, list):
            return self.spec.seeds
        count = max(look.seed_count for look in self.looks)
        return [(self.spec.first_seed + index) % (MAX_SEED + 1) for index in range(count)]

    def count_trials(self, search: Mapping[str, Axis], is_warm: bool = False) -> int:
        """Return the trial count of `search`, which is independent of other arms and the seeds."""
        if not search:
            return 0
        count = self.spec.tuning.trials or max(DEFAULT_TRIALS, count_combinations(search))
        if is_warm:
            count = min(count, max(WARM_START_TRIALS, count_combinations(search)))
        return min(count, self.caps.trials)


def build_design(spec: BenchmarkSpec, workload: str, caps: Caps) -> Design:
    is_tuned = any(arm.select_workload(workload).search for arm in spec.arms)
    protocol: Protocol = "shared" if is_tuned and spec.tuning.shared is not False else "independent"
    has_second_stage = is_tuned and spec.tuning.shared is None and caps.second_stage_seeds > 0
    schedule = _SHARED_LOOKS if has_second_stage else _SINGLE_STAGE_LOOKS
    first_weight = schedule[0][1]
    first_count = get_min_seeds(spec.comparison_count, ALPHA * first_weight)
    if spec.seeds is None:
        looks = _build_looks(protocol, schedule, first_count, caps.first_stage_seeds)
        if has_second_stage:
            max_count = caps.second_stage_seeds
            looks += _build_looks("independent", _INDEPENDENT_LOOKS, first_count, max_count)
        return Design(spec, caps, looks)
    count = spec.seeds if isinstance(spec.seeds, int) else len(spec.seeds)
    if has_second_stage and count >= first_count:
        looks = [Look(protocol, count, first_weight), Look("independent", count, 1 - first_weight)]
        return Design(spec, caps, looks)
    return Design(spec, caps, [Look(protocol, count, 1.0)])


def count_combinations(search: Mapping[str, Axis]) -> int:
    lists = (axis for name, axis in search.items() if name != RATE and isinstance(axis, list))
    return math.prod(map(len, lists))


def _build_looks(
    protocol: Protocol, schedule: Sequence[tuple[int, float]], first_count: int, max_count: int
) -> list[Look]:
    """Return the looks of `schedule`, merging those that reach `max_count` seeds into one."""
    weights: dict[int, float] = {}
    for extra_count, weight in schedule:
        count = min(first_count + extra_count, max_count)
        weights[count] = weights.get(count, 0) + weight
    return [Look(protocol, count, weight) for count, weight in weights.items()]
