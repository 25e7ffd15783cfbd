"""Bayesian search: propose rounds of settings, observe their costs, and select the best.

The first round is a scrambled Sobol design. Each later round samples such a design in a box around
the best settings, and selects the points with the surrogate's lowest confidence bound. The box
shrinks each round, except while the best trial is at the edge of the tried range.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from kenian_schemas.catalog import Settings
from kenian_services.planning.space import BETAS, DECAY, RATE, Floats, Space
from kenian_services.planning.surrogate import Surrogate

_MAX_LATER_ROUNDS = 4
_CANDIDATE_COUNT = 128
_MIN_MODEL_TRIALS = 6  # with fewer, `select_best` uses the observed costs
_RADII = (5.0, 2.0)  # of the box in the second round, and in the last
_WARM_RADIUS = 1.5  # of the box in every round of a warm-started search
_DEVIATIONS = (2.5, 1.0)  # from the mean to the confidence bound, in the second and last round
_JUMP_STRIDE = 3.0  # added to the jump distance by each round that ends at an edge
_DECAY_PROBE_ROUND = 2  # zero-based; by then `lr` is near its optimum
_EDGE_TOLERANCE = 0.3
_EDGE_ZONE = 2.0  # an edge must lie beyond, or within this distance of, an initial bound


@dataclass(frozen=True)
class Observation:
    """Settings and their validation `cost`, infinite if the run diverged. `loss` breaks ties."""

    settings: Settings
    cost: float
    loss: float = math.inf


def get_round_sizes(trial_count: int) -> list[int]:
    """Split `trial_count`: a third for the first round, and the rest over up to four more."""
    first = min(trial_count, max(4, math.ceil(trial_count / 3)))
    count = min(_MAX_LATER_ROUNDS, math.ceil((trial_count - first) / 3))
    return [first] + [(trial_count - first + index) // count for index in reversed(range(count))]


@dataclass
class Search:
    """A search of `trial_count` trials, and up to `widenings` more rounds.

    Random draws depend only on `seed`. With `start` it stays near those settings and never widens.
    """

    trial_count: int
    widenings: int
    seed: int
    start: Settings | None = None
    rounds: list[Sequence[Observation]] = field(default_factory=list)

    @property
    def observations(self) -> list[Observation]:
        return [*itertools.chain(*self.rounds)]

    def is_finished(self, space: Space) -> bool:
        round_count = len(get_round_sizes(self.trial_count))
        if not space.numeric and _count_combinations(space) <= self.trial_count:
            round_count = 1
        if len(self.rounds) < round_count or len(self.rounds) >= round_count + self.widenings:
            return len(self.rounds) >= round_count
        return len(self.rounds) >= round_count + self._count_edge_rounds(space)

    def propose(self, space: Space) -> list[Settings]:
        """Return the next round's settings: the full grid, if there is one within `trial_count`."""
        if not space.numeric and _count_combinations(space) <= self.trial_count:
            grid = itertools.product(*(choices.values for choices in space.listed.values()))
            return [dict(zip(space.scales, values, strict=True)) for values in grid]
        sizes, observations = get_round_sizes(self.trial_count), self.observations
        count = sizes[min(len(self.rounds), len(sizes) - 1)]
        design = draw_design(self.seed, len(self.rounds), len(space), 4 * count)
        if not observations:
            points = space.sample(design, self.start, _WARM_RADIUS)
            unique = {repr(settings): settings for settings in map(space.decode, points[:count])}
            for point in points[count:]:
                if len(unique) < count:
                    unique.setdefault(repr(settings := space.decode(point)), settings)
            return [*unique.values()]

        center = observations[select_best(space, observations)].settings
        if self.start:
            points = space.sample(design, center, _WARM_RADIUS)
            return _select_by_confidence_bound(
                space, observations, points, 0, count, _DEVIATIONS[1]
            )
        edge_rounds = self._count_edge_rounds(space)
        progress = min(1, max(0, len(self.rounds) - 1 - edge_rounds) / max(1, len(sizes) - 2))
        jumps = [*_propose_jumps(space, observations, design, count, edge_rounds)]
        if not jumps and len(self.rounds) == _DECAY_PROBE_ROUND:
            jumps = [*_propose_high_decay(space, center, design[0, 1])]
        points = space.sample(design, center, _RADII[0] * (_RADII[1] / _RADII[0]) ** progress)
        if decay := space.numeric.get(DECAY):
            # Small decays differ only by noise, so the box always includes the higher ones.
            column = points[:, list(space.scales).index(DECAY)]
            low, high = column.min(), max(column.max(), decay.encode(decay.start[1]))
            column[:] = low + (column - low) * (high - low) / (np.ptp(column) or 1)
        points = np.vstack([space.encode(jumps), points]) if jumps else points
        deviations = float(np.interp(progress, (0, 1), _DEVIATIONS))
        return _select_by_confidence_bound(
            space, observations, points, len(jumps), count, deviations
        )

    def _count_edge_rounds(self, space: Space) -> int:
        """Count the rounds whose best trial was at an edge, except the first (random) round."""
        first = min(2, len(get_round_sizes(self.trial_count)))
        ends = () if self.start else range(first, len(self.rounds) + 1)
        return sum(bool(find_edges(space, [*itertools.chain(*self.rounds[:end])])) for end in ends)


def select_best(space: Space, observations: Sequence[Observation]) -> int:
    """Return the index of the trial with the lowest surrogate mean, which averages out noise."""
    costs = [observation.cost for observation in observations]
    if len(costs) < _MIN_MODEL_TRIALS or not space.numeric or len({*costs, math.inf}) < 3:
        return _find_lowest_cost(observations)
    points = space.encode([observation.settings for observation in observations])
    features = space.compute_features(points)
    means = Surrogate(features, costs).predict_mean(features)
    return int(np.where(np.isfinite(costs), means, np.inf).argmin())


def find_edges(space: Space, observations: Sequence[Observation]) -> dict[str, int]:
    """Return 1 or -1 for each setting whose best value is the highest or lowest tried, if `limits`
    extend past `start` on that side. The betas are skipped, since the box spans their ranges."""
    best, edges = observations[_find_lowest_cost(observations)].settings, {}
    for name, scale in space.numeric.items():
        if name in BETAS:
            continue
        coordinate = scale.encode(best[name])
        history = [scale.encode(observation.settings[name]) for observation in observations]
        for sign, start, limit in zip((-1, 1), scale.start, scale.limits, strict=True):
            is_outermost = sign * coordinate >= max(sign * x for x in history) - _EDGE_TOLERANCE
            is_near_bound = sign * (coordinate - scale.encode(start)) > -_EDGE_ZONE
            if is_outermost and is_near_bound and limit != start:
                edges[name] = sign
    return edges


def draw_design(seed: int, number: int, dimensions: int, min_count: int = 0) -> Floats:
    """Return Sobol points in the unit cube. Up to 16 `dimensions`, column i is the same for any
    `dimensions`, so arms that search different settings share their draws."""
    exponent = math.ceil(math.log2(max(_CANDIDATE_COUNT, min_count)))
    points = _generate_sobol_points(max(16, dimensions), exponent)
    # A random digital shift scrambles the design and keeps its balance.
    shift = np.random.default_rng([seed, number]).integers(0, 2**30, points.shape[1])
    design: Floats = (points ^ shift) / 2**30
    return design


@lru_cache(maxsize=16)
def _generate_sobol_points(dimensions: int, exponent: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import, and the API never needs it

    points = qmc.Sobol(dimensions, bits=30, rng=0).random_base2(exponent)
    integers: np.ndarray = (points * 2**30).astype(np.int64)
    return integers


def _count_combinations(space: Space) -> int:
    return math.prod(len(choices.values) for choices in space.listed.values())


def _find_lowest_cost(observations: Sequence[Observation]) -> int:
    """Return the index of the lowest cost, or of the lowest `lr` if all trials diverged."""

    def get_sort_key(index: int) -> tuple[float, float]:
        observation = observations[index]
        rate = observation.settings.get(RATE)
        if math.isinf(observation.cost) and isinstance(rate, int | float):
            return observation.cost, rate
        return observation.cost, observation.loss

    return min(range(len(observations)), key=get_sort_key)


def _propose_jumps(
    space: Space, observations: Sequence[Observation], design: Floats, count: int, edge_rounds: int
) -> Iterator[Settings]:
    """Yield settings beyond the edges: one if `edge_rounds` is 0, and otherwise `count - 1`."""
    if not (edges := find_edges(space, observations)):
        return
    best = observations[_find_lowest_cost(observations)].settings
    jump_count = max(1, count - 1) if edge_rounds else 1
    for index, point in enumerate(space.sample(design[:jump_count])):
        distance = _JUMP_STRIDE * (1 + edge_rounds) * (index + 0.5 + design[0, 0] / 2) / jump_count
        settings = space.decode(point) | {n: best[n] for n in (RATE, *BETAS) if n in space.scales}
        for name, sign in edges.items():
            scale = space.numeric[name]
            settings[name] = scale.decode(scale.encode(best[name]) + sign * distance)
        yield settings


def _propose_high_decay(space: Space, center: Settings, fraction: float) -> Iterator[Settings]:
    """Yield a weight decay above the initial range, which no jump reaches if the cost is flat."""
    scale = space.numeric.get(DECAY)
    if scale and scale.limits[1] > scale.start[1]:
        highest = max(scale.encode(center[DECAY]), scale.encode(scale.start[1]))
        yield center | {DECAY: scale.decode(highest + _EDGE_ZONE + _JUMP_STRIDE * fraction)}


def _select_by_confidence_bound(
    space: Space,
    observations: Sequence[Observation],
    points: Floats,
    forced_count: int,
    count: int,
    deviations: float,
) -> list[Settings]:
    """Return `count` untried settings: the first `forced_count` points, then those with the lowest
    confidence bound. The covariance is conditioned on each selected point."""
    history = [observation.settings for observation in observations]
    costs = [observation.cost for observation in observations]
    model = Surrogate(space.compute_features(space.encode(history)), costs)
    features = space.compute_features(points)
    mean, covariance = model.predict_mean(features), model.predict_covariance(features)
    seen_keys = {repr([settings[name] for name in space.scales]) for settings in history}
    proposals: list[Settings] = []
    for number in range(len(points)):
        bound = mean - deviations * np.sqrt(covariance.diagonal().clip(0))
        index = number if number < forced_count else int(bound.argmin())
        mean[index] = np.inf
        settings = space.decode(points[index])
        if (key := repr([*settings.values()])) not in seen_keys:
            seen_keys.add(key)
            proposals.append(settings)
            if len(proposals) == count:
                break
            column = covariance[index]
            variance = column[index] + model.noise_variance
            covariance = covariance - np.outer(column, column) / variance
    return proposals
