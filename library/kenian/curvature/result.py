"""The result types of the estimators."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kenian import plotting
from kenian.curvature.intervals import Floats, Noise, bound_rounding_error, compute_sampling_stderr

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RunningEstimate(NamedTuple):
    """The estimate after `products` products."""

    products: float
    value: float
    interval: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The fields that every result has: its cost, the loss and notes.

    `converged` is false only if the budget ran out before `rtol` was reached.
    """

    products: float
    seconds: float = 0.0
    converged: bool = True
    loss: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TraceEstimate(Estimate):
    """The trace on the data given, with its uncertainty and its cost.

    `stderr` and the 95% `interval` describe probe noise, which more products would remove; the
    interval also allows for rounding. `sampling_stderr` says how far the trace would move on
    another draw of as much data, or is None if the data came as one indivisible batch or probe
    noise hides it.
    """

    value: float
    stderr: float
    interval: tuple[float, float]
    sampling_stderr: float | None
    method: str
    exact: bool
    per_parameter: dict[str, float] = field(repr=False)
    per_parameter_stderr: dict[str, float] = field(repr=False)
    history: tuple[RunningEstimate, ...] = field(repr=False)

    @property
    def per_layer(self) -> dict[str, float]:
        """`per_parameter`, added up over the parameters of each module."""
        layers: dict[str, float] = defaultdict(float)
        for name, value in self.per_parameter.items():
            layers[get_layer_name(name)] += value
        return dict(layers)

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the largest layers' traces on `axes` or a new figure, and return the axes."""
        layers = plotting.select_largest(self.per_layer)
        return plotting.plot(
            lambda axes: plotting.draw_layer_traces(axes, layers), axes, rows=len(layers)
        )

    def plot_convergence(self, axes: "Axes | None" = None) -> "Axes":
        """Draw `history` against the products spent, and return the axes."""
        products, values, intervals = zip(*self.history, strict=True)
        x_label = "Hessian-vector products"
        return plotting.plot(
            lambda axes: plotting.draw_estimates(axes, products, values, intervals, x_label), axes
        )


@dataclass(frozen=True, kw_only=True)
class BlockEstimate:
    """A trace by parameter block. Each row of `by_part` is an estimate by batch or sample."""

    blocks: Floats
    block_variances: Floats
    noise: Noise
    by_part: Floats
    products: float

    @property
    def value(self) -> float:
        return float(self.blocks.sum())

    def compute_interval(self, epsilon: float = 0.0) -> tuple[float, float]:
        """Return the 95% interval, widened for rounding at precision `epsilon` if given."""
        return self.noise.compute_interval(self.value, bound_rounding_error(self.blocks, epsilon))


def report_trace(
    rounds: Sequence[BlockEstimate],
    names: Collection[str],
    shares: Floats,
    epsilon: float,
    **fields: Any,
) -> TraceEstimate:
    """Return the last round's trace. `shares` are the parts' fractions of the data."""
    last = rounds[-1]
    history = [
        RunningEstimate(estimate.products, estimate.value, estimate.compute_interval(epsilon))
        for estimate in rounds
    ]
    block_stderrs = np.sqrt(last.block_variances)
    return TraceEstimate(
        value=last.value,
        stderr=math.sqrt(last.noise.variance),
        interval=history[-1].interval,
        sampling_stderr=compute_sampling_stderr(last.by_part, shares, last.noise.variance),
        products=last.products,
        per_parameter=dict(zip(names, last.blocks.tolist(), strict=True)),
        per_parameter_stderr=dict(zip(names, block_stderrs.tolist(), strict=True)),
        history=tuple(history),
        **fields,
    )


def get_layer_name(parameter_name: str) -> str:
    """Return the module that holds a parameter. One held by the model itself is its own layer."""
    return parameter_name.rpartition(".")[0] or parameter_name
