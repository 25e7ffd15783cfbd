"""Sequential testing: run each comparison's looks in order, until one gives a verdict."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from scipy import special

from kenian.stats.allowance import AllowanceTest
from kenian_schemas.results import Protocol, Run, Sweep
from kenian_services.planning.experiment import ArmState, Experiment
from kenian_services.planning.independent_tuning import IndependentSeries
from kenian_services.planning.protocol import ALPHA, Design, Look
from kenian_services.planning.series import Series
from kenian_services.planning.shared_tuning import SharedSeries

_MIN_ALLOWANCE = 0.25  # of a shared search, as a fraction of the equivalence margin
_MAX_INHERITED_ALLOWANCE = 0.01  # as a fraction of the metric; a larger one is mostly noise

# The optimistic assumptions under which more seeds must be able to decide a comparison.
_OPTIMISTIC_STANDARD_ERRORS = 1.5
_OPTIMISTIC_ALLOWANCE_FACTOR = 0.5  # moving the center roughly halves a large allowance


@dataclass(frozen=True)
class Evidence:
    """The test of a reference and a candidate series at one look."""

    reference: Series
    candidate: Series
    look: Look
    test: AllowanceTest

    @property
    def runs(self) -> tuple[list[Run], list[Run]]:
        count = self.look.seed_count
        return self.reference.runs[:count], self.candidate.runs[:count]


@dataclass
class WorkloadState:
    """An experiment's series, and the latest finished look of each comparison by candidate index.

    `scaled_series[arm][steps]` is the series of a reference arm at another step count.
    """

    experiment: Experiment
    design: Design
    series: dict[tuple[ArmState, Protocol], Series] = field(default_factory=dict)
    evidence: dict[int, Evidence] = field(default_factory=dict)
    scaled_series: dict[ArmState, dict[int, Series]] = field(default_factory=dict)
    sweeps: dict[str, list[Sweep]] = field(default_factory=dict)

    def get_series(self, arm: ArmState, protocol: Protocol | None = None) -> Series:
        """Return the arm's series under `protocol`; by default that of the first stage."""
        first_protocol = self.design.looks[0].protocol
        protocol = protocol or first_protocol
        if (arm, protocol) not in self.series:
            source = None if protocol == first_protocol else self.get_series(arm)
            leader = self.get_series(arm.leader, protocol) if arm.leader else None
            series_class = SharedSeries if protocol == "shared" else IndependentSeries
            self.series[arm, protocol] = series_class(
                self.experiment, self.design, arm, source, leader
            )
        return self.series[arm, protocol]

    def list_series(self) -> list[Series]:
        scaled = (series for group in self.scaled_series.values() for series in group.values())
        return [*self.series.values(), *scaled]

    def run_comparison(self, reference: ArmState, candidate: ArmState) -> None:
        """Request the next look's trials, unless the comparison is decided or has no look left."""
        looks, futile_protocols = self.design.looks, set()
        if not (reference.space or candidate.space):  # a second stage would have nothing to tune
            looks = [look for look in looks if look.protocol == looks[0].protocol]
        level = ALPHA / self.experiment.spec.comparison_count
        for look in looks:
            if look.protocol in futile_protocols:
                continue
            pair = [self.get_series(arm, look.protocol) for arm in (reference, candidate)]
            finished = [series.advance(look.seed_count) for series in pair]
            if not all(finished):
                return
            test = build_test(pair[0], pair[1], look.seed_count)
            self.evidence[candidate.index] = Evidence(pair[0], pair[1], look, test)
            if test.get_verdict(level * look.weight) != "inconclusive":
                return
            last = [other for other in looks if other.protocol == look.protocol][-1]
            if look is not last and not _could_decide(test, last.seed_count, level * last.weight):
                futile_protocols.add(look.protocol)


def build_test(reference: Series, candidate: Series, seed_count: int) -> AllowanceTest:
    return AllowanceTest(
        reference.get_values(seed_count),
        candidate.get_values(seed_count),
        *_compute_allowances(reference, candidate, seed_count),
        lower_is_better=reference.experiment.lower_is_better,
        margin=reference.experiment.spec.margin,
    )


def _compute_allowances(
    reference: Series, candidate: Series, seed_count: int
) -> tuple[float, float]:
    """Return the allowances of `reference` and `candidate`, based on their estimated regrets.

    The estimates are rough, which suffices if both arms have similar errors. The regret of the arm
    with more searched settings is scaled up by at most 2, so that a rival cannot win by a lucky
    fixed setting. Errors of per-seed searches are random, and the test counts them as noise, so
    there the smaller regret is subtracted from both: in full, or half if the searches share a warm
    start.
    """
    pair, margin = (reference, candidate), reference.experiment.spec.margin
    sizes = [max(1, len(series.arm.space)) for series in pair]
    regrets = [
        series.estimate_regret(seed_count) * min(2, size / min(sizes))
        for series, size in zip(pair, sizes, strict=True)
    ]
    magnitude = statistics.median(abs(value or 0) for value in reference.get_values(seed_count))
    floors, common_regret = [0.0, 0.0], min(regrets)
    if reference.protocol == "shared":
        floors = [bool(series.arm.space) * _MIN_ALLOWANCE * margin * magnitude for series in pair]
        common_regret = 0
    elif reference.source and candidate.source:
        # Warm-started searches stay within their box, so they inherit the source's allowance.
        first_count = reference.design.looks[0].seed_count
        inherited = _compute_allowances(reference.source, candidate.source, first_count)
        floors = [min(allowance, _MAX_INHERITED_ALLOWANCE * magnitude) for allowance in inherited]
        common_regret /= 2
    return max(regrets[0] - common_regret, floors[0]), max(regrets[1] - common_regret, floors[1])


def _could_decide(test: AllowanceTest, seed_count: int, level: float) -> bool:
    """Return whether `seed_count` seeds could plausibly show a difference, or equivalence."""
    differences: Sequence[float] | None = test.differences
    if differences is None:
        return test.p_value < 1
    mean = statistics.fmean(differences)
    deviation = math.hypot(*(d - mean for d in differences)) / math.sqrt(len(differences) - 1)
    half_width = special.stdtrit(seed_count - 1, 1 - level / 2) * deviation / math.sqrt(seed_count)
    uncertainty = _OPTIMISTIC_STANDARD_ERRORS * deviation / math.sqrt(len(differences))
    allowances = test.baseline_allowance, test.candidate_allowance
    effect = abs(mean) + uncertainty - _OPTIMISTIC_ALLOWANCE_FACTOR * allowances[mean > 0]
    tolerance = test.margin * abs(statistics.fmean(value or 0 for value in test.baseline))
    min_gap = max(0, abs(mean) - uncertainty) + _OPTIMISTIC_ALLOWANCE_FACTOR * max(allowances)
    return bool(effect > half_width or min_gap + half_width < tolerance)
