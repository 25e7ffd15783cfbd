"""The coordinates in which settings are searched.

One unit of any coordinate has about the effect of doubling the learning rate, so all settings can
share one surrogate and one step size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kenian_schemas.catalog import Setting, Settings, Value
from kenian_schemas.specs import Axis, Range

RATE = "lr"
DECAY = "weight_decay"
BETAS = ("beta1", "beta2")

_DEFAULT_SPAN = 8.0  # the width, in units, of a range without a specific transform
_DECAY_SPAN = 11.0
_BETA_OCTAVES = {"beta1": 1.0, "beta2": 2.0}  # of the averaging length 1 / (1 - beta), per unit
_MAX_BETA = 0.99999
_MAX_VALUE = 2.0**60
_RATE_MARGIN = 1.0  # the initial range extends this many units past a list of `lr` values
_RADIUS_FACTORS = {RATE: 1.0, "beta1": 0.5, "beta2": 0.5}
_DEFAULT_RADIUS_FACTOR = 1.5  # the loss is less sensitive to most settings than to `lr`

type Span = tuple[float, float]
type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scale:
    """A numeric setting, with the initial range `start` and the hard bounds `limits`."""

    to_coordinate: Callable[[float], float]
    to_value: Callable[[float], float]
    start: Span
    limits: Span
    digits: int = 3
    is_integer: bool = False

    @cached_property
    def bounds(self) -> Span:
        """`limits` as coordinates."""
        return self.to_coordinate(self.limits[0]), self.to_coordinate(self.limits[1])

    def encode(self, value: Value) -> float:
        assert isinstance(value, int | float)
        return self.to_coordinate(value)

    def decode(self, coordinate: float) -> float:
        value = self.to_value(min(max(coordinate, self.bounds[0]), self.bounds[1]))
        value = min(max(float(f"{value:.{self.digits}g}"), self.limits[0]), self.limits[1])
        return round(value) if self.is_integer else value

    def get_span(self, center: Value, radius: float) -> Span:
        """Return the coordinates within `radius` of `center`; those of `start` if it is None."""
        if center is None:
            return self.encode(self.start[0]), self.encode(self.start[1])
        coordinate = self.encode(center)
        return max(coordinate - radius, self.bounds[0]), min(coordinate + radius, self.bounds[1])

    def compute_features(self, coordinates: Floats) -> Floats:
        return coordinates[:, None]


@dataclass(frozen=True)
class Choices:
    """A setting that takes only the listed values. Its coordinate is the index of the value."""

    values: Sequence[Value]

    def encode(self, value: Value) -> float:
        return self.values.index(value)

    def decode(self, coordinate: float) -> Value:
        return self.values[int(coordinate)]

    def get_span(self, center: Value, radius: float) -> Span:
        return 0, len(self.values)

    def compute_features(self, coordinates: Floats) -> Floats:
        """Return ranks for numbers, and a one-hot encoding for other values."""
        indices, count = coordinates.astype(int), len(self.values)
        if all(isinstance(value, int | float) for value in self.values):
            rows = _DEFAULT_SPAN / count * np.array(self.values).argsort().argsort()[:, None]
        else:
            rows = _DEFAULT_SPAN / 3 * np.eye(count)
        return np.asarray(rows[indices], dtype=np.float64)


@dataclass(frozen=True)
class Space:
    """The searched settings of an arm. A point is a row of coordinates in the order of `scales`."""

    scales: dict[str, Scale | Choices]

    def __len__(self) -> int:
        return len(self.scales)

    @cached_property
    def numeric(self) -> dict[str, Scale]:
        return {name: scale for name, scale in self.scales.items() if isinstance(scale, Scale)}

    @cached_property
    def listed(self) -> dict[str, Choices]:
        return {name: scale for name, scale in self.scales.items() if isinstance(scale, Choices)}

    def encode(self, settings: Sequence[Settings]) -> Floats:
        scales = self.scales.items()
        return np.array([[scale.encode(row[name]) for name, scale in scales] for row in settings])

    def decode(self, point: Floats) -> Settings:
        pairs = zip(self.scales.items(), point.tolist(), strict=True)
        return {name: scale.decode(coordinate) for (name, scale), coordinate in pairs}

    def compute_features(self, points: Floats) -> Floats:
        columns = zip(self.scales.values(), points.T, strict=True)
        return np.hstack([scale.compute_features(column) for scale, column in columns])

    def sample(
        self, design: Floats, center: Settings | None = None, radius: float = 0, cube: bool = False
    ) -> Floats:
        """Map points of the unit cube to the initial ranges, or to a box around `center`.

        With `cube`, the box has the same `radius` along every coordinate.
        """
        spans = [
            scale.get_span(center[name] if center else None, radius * factor)
            for name, scale in self.scales.items()
            for factor in [1 if cube else _RADIUS_FACTORS.get(name, _DEFAULT_RADIUS_FACTOR)]
        ]
        low, high = np.array(spans).T
        points: Floats = low + design[:, : len(self)] * (high - low)
        return points

    def get_midpoint(self) -> Settings:
        return self.decode(self.sample(np.full((1, len(self)), 0.5))[0]) if self else {}


def build_space(
    search: Mapping[str, Axis], schema: Mapping[str, Setting], can_widen: bool
) -> Space:
    """Return the space of `search`, with axes in a fixed order so that arms share random draws."""
    order = dict.fromkeys([RATE, DECAY, *BETAS, *sorted(search)])
    names = [name for name in order if name in search]
    scales = {name: _build_scale(name, search[name], schema[name], can_widen) for name in names}
    return Space(scales)


def _build_scale(name: str, axis: Axis, setting: Setting, can_widen: bool) -> Scale | Choices:
    if isinstance(axis, Range):
        start = axis.low, axis.high
        limits = _get_limits(setting, axis.log) if can_widen and not axis.bounded else start
        scale = Scale(*_build_transform(name, axis), start, limits, 6, setting.type == "int")
        if name in BETAS and axis.high < 1:
            return replace(scale, limits=(limits[0], min(limits[1], max(_MAX_BETA, axis.high))))
        is_wide = name in (RATE, DECAY) and axis.high > 2 * axis.low
        return replace(scale, digits=3) if is_wide else scale
    rates = [value for value in axis if isinstance(value, int | float) and value > 0]
    if name != RATE or not rates or (not can_widen and len(rates) == 1):
        return Choices(axis)
    limits = _get_limits(setting, log=True) if can_widen else (min(rates), max(rates))
    margin = 2**_RATE_MARGIN
    start = max(min(rates) / margin, limits[0]), min(max(rates) * margin, limits[1])
    return Scale(math.log2, math.exp2, start, limits)


def _get_limits(setting: Setting, log: bool) -> Span:
    low = setting.at_least if setting.above is None else math.nextafter(setting.above, math.inf)
    high = setting.at_most if setting.below is None else math.nextafter(setting.below, -math.inf)
    return max(low or 0.0, 1 / _MAX_VALUE if log else 0.0), _MAX_VALUE if high is None else high


def _build_transform(
    name: str, axis: Range
) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """Return the functions from a value to its coordinate, and back."""
    if name == RATE and axis.log:
        return math.log2, math.exp2
    if name == DECAY and axis.low >= 0:
        # Small decays are all equivalent to 0, so a log scale would waste most trials on them.
        return (
            lambda decay: _DECAY_SPAN * math.pow(decay / axis.high, 0.25),
            lambda coordinate: axis.high * (coordinate / _DECAY_SPAN) ** 4,
        )
    if name in BETAS and axis.high < 1:
        octaves = _BETA_OCTAVES[name]
        return (
            lambda beta: -math.log2(1 - beta) / octaves,
            lambda coordinate: 1 - float(f"{math.exp2(-coordinate * octaves):.3g}"),
        )
    forward: Callable[[float], float] = math.log if axis.log else float
    inverse: Callable[[float], float] = math.exp if axis.log else float
    unit = (forward(axis.high) - forward(axis.low)) / _DEFAULT_SPAN
    return (lambda value: forward(value) / unit), (lambda coordinate: inverse(coordinate * unit))
