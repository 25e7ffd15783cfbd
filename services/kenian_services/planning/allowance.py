"""Estimate the tuning allowance (the gain from further tuning) from runs at nearby settings."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kenian_schemas.catalog import Settings
from kenian_services.planning.search import Observation, draw_design, select_best
from kenian_services.planning.space import RATE, Floats, Space
from kenian_services.planning.surrogate import Surrogate

# Step sizes that change the loss about equally, so that the curvature in `lr` masks no other slope.
_STEP_SIZES = {RATE: 0.5}
_DEFAULT_STEP_SIZE = 1.2
_MOVE_RADII = (1.2, 0.3)  # of the coarse and the fine box in which `move_center` searches
_HADAMARD_COLUMNS = (0, 1, 2, 4, 7, 3, 5, 6)  # the first four give 8 seeds distinct directions
_MAX_INCREASE_RATIO = 4  # to the median increase; above it, a neighbor is unstable
# A setting with high curvature masks the gain along a flat one. Noise biases per-line gains upward,
# which compensates for that; pooling removes the noise, so the pooled gain needs this factor.
_POOLED_GAIN_FACTOR = 2.5
_LISTED_PERIOD = 3  # if there are numeric settings too, every third seed varies a listed one

type Line = Sequence[Observation]  # one seed's (center, left neighbor, right neighbor)


def get_neighbors(space: Space, center: Settings, index: int) -> list[Settings]:
    """Return the two neighbors of `center` that the seed at `index` trains.

    They are one step to either side along a diagonal, or two other values of a listed setting.
    """
    if name := _get_listed_setting(space, index):
        values = space.listed[name].values
        others = [value for value in values if value != center[name]]
        others.sort(key=lambda value: abs(values.index(value) - values.index(center[name])))
        return [center | {name: others[number % len(others)]} for number in (0, 1)]
    left, right = dict(center), dict(center)
    for (key, scale), sign in zip(space.numeric.items(), _get_signs(space, index), strict=True):
        step = sign * _STEP_SIZES.get(key, _DEFAULT_STEP_SIZE)
        left[key] = scale.decode(scale.encode(center[key]) - step)
        right[key] = scale.decode(scale.encode(center[key]) + step)
    return [left, right]


def move_center(space: Space, searched: Sequence[Observation], lines: Sequence[Line]) -> Settings:
    """Return the settings near the last center that minimize a surrogate of validation cost."""
    best = searched[select_best(space, searched)]
    center = lines[-1][0].settings if lines else best.settings
    observations, groups = [*searched], [0] * len(searched)
    costs = [observation.cost for observation in searched]
    for number, line in enumerate(lines, 1):
        # Shift each seed's costs to the search's best, so that `Surrogate` compresses them equally.
        first_cost = next((point.cost for point in line if math.isfinite(point.cost)), math.inf)
        offset = best.cost - first_cost if math.isfinite(best.cost - first_cost) else 0
        observations += line
        groups += [number] * len(line)
        costs += [point.cost + offset for point in line]
    if len({*costs, math.inf}) < 3 or not (lines or space.numeric):
        return center if math.isfinite(best.cost) else observations[np.argmin(costs)].settings
    points = space.encode([observation.settings for observation in observations])
    model = Surrogate(space.compute_features(points), costs, groups if lines else ())
    points = points[np.isfinite(costs)]
    for number, radius in enumerate(_MOVE_RADII):
        design = draw_design(len(lines), number, len(space))
        points = np.vstack([points, space.sample(design, center, radius, cube=True)])
        points = points[[model.predict_mean(space.compute_features(points)).argmin()]]
        center = center | space.decode(points[0])
    return center


def estimate_allowance(space: Space, test_costs: Sequence[Sequence[float]]) -> float:
    """Return an upper estimate of the gain from tuning, given each seed's line in `test_costs`.

    A line's gain is the center's cost minus the minimum of the parabola through its three costs, if
    that lies between the neighbors. On average it is 1/n of the total gain over n numeric settings.
    """
    increases = {
        index: [left - center, right - center]
        for index, (center, left, right) in enumerate(test_costs)
        if math.isfinite(center)
    }
    magnitudes = [
        abs(x) for i, pair in increases.items() if not _get_listed_setting(space, i) for x in pair
    ]
    max_increase = _MAX_INCREASE_RATIO * statistics.median_low(magnitudes or [0])
    gains: dict[str | None, list[float]] = defaultdict(list)
    signs, clipped = [], []
    for index, pair in increases.items():
        name, lowest = _get_listed_setting(space, index), min(pair)
        left, right = (max(lowest, min(increase, max_increase)) for increase in pair)
        slope, curvature = abs(right - left) / 2, left + right
        if not name and math.isfinite(curvature):
            signs.append(_get_signs(space, index))
            clipped.append([left, right])
        if not name and slope < curvature < math.inf:
            gains[name].append(slope * (slope / curvature) / 2)
        else:
            gains[name].append(max(0, -lowest))
    line_gain = statistics.fmean(gains.pop(None, [0]))
    pooled_gain = _POOLED_GAIN_FACTOR * _estimate_pooled_gain(np.array(signs), np.array(clipped))
    listed_gain = sum(map(statistics.fmean, gains.values()))
    return len(space.numeric) * max(line_gain, pooled_gain) + listed_gain


def _estimate_pooled_gain(signs: Floats, increases: Floats) -> float:
    """Return the per-line gain of one gradient fitted to all slopes, with the noise subtracted."""
    if not len(signs) or len(signs) < signs.shape[1] + 2:
        return 0.0
    slopes, curvature = (increases[:, 1] - increases[:, 0]) / 2, float(increases.sum(1).mean())
    gradient, _, rank, _ = np.linalg.lstsq(signs, slopes)
    explained = signs @ gradient
    noise_variance = np.square(slopes - explained).sum() / (len(slopes) - rank)
    slope = math.sqrt(max(0, np.square(explained).sum() - rank * noise_variance) / len(slopes))
    return slope * (slope / max(slope, curvature)) / 2 if slope else 0.0


def estimate_selection_regret(
    space: Space, searches: Sequence[Sequence[Observation]], selected: Sequence[int]
) -> float:
    """Estimate the mean cost of the per-seed selections minus that of the best common settings.

    One surrogate is fitted to the test costs in `searches`. `selected[i]` indexes `searches[i]`.
    """
    observations: list[Observation] = []
    costs, groups, indices = [], [], []
    for number, (search, index) in enumerate(zip(searches, selected, strict=True)):
        if math.isfinite(search[index].cost):
            median_cost = statistics.median_low(p.cost for p in search if math.isfinite(p.cost))
            indices.append(len(observations) + index)
            observations += search
            costs += [point.cost - median_cost for point in search]
            groups += [number] * len(search)
    if len(indices) < 2:
        return 0.0
    features = space.compute_features(space.encode([point.settings for point in observations]))
    excess = Surrogate(features, costs, groups).predict_excess(features)
    return float(excess[indices].mean() - excess.min())


def _get_signs(space: Space, index: int) -> list[int]:
    """Return the direction of the line of the seed at `index`: a row of a Hadamard matrix."""
    return [
        (-1) ** (index & _HADAMARD_COLUMNS[column % len(_HADAMARD_COLUMNS)]).bit_count()
        for column in range(len(space.numeric))
    ]


def _get_listed_setting(space: Space, index: int) -> str | None:
    """Return the listed setting that the seed at `index` varies; None if it varies numeric ones."""
    names = [name for name, choices in space.listed.items() if len(choices.values) > 1]
    period = _LISTED_PERIOD if space.numeric else 1
    return names[index // period % len(names)] if names and index % period == period - 1 else None
