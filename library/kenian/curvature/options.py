"""The estimators' options, validated once."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

type OperatorName = Literal["hessian", "ggn", "fisher", "empirical_fisher"]
type MethodName = Literal[
    "auto", "hutchinson", "coloring", "hutch++", "xtrace", "structured", "exact"
]
GRAPHS = ("chain", "grid", "architecture", "pilot")

DEFAULT_BUDGET = 32
DEFAULT_MEMORY = 3 * 2**30
MAX_RTOL_PRODUCTS = 10_000
MAX_DISTANCE = 64


class Progress:
    """Reports a fraction that never decreases, even if a method falls back or needs more work.

    `expected` is the current estimate of the total number of products.
    """

    def __init__(self, report: Callable[[float], None] | None) -> None:
        self._report, self._fraction = report, 0.0
        self.expected = math.inf

    def __call__(self, fraction: float) -> None:
        self._fraction = max(self._fraction, fraction)
        if self._report is not None:
            self._report(self._fraction)

    def send_heartbeat(self) -> None:
        """Report the last fraction again, so that the caller can cancel during set-up."""
        self(0.0)

    def report_products(self, products: float) -> None:
        self(min(products / self.expected, 0.99))


@dataclass(frozen=True, kw_only=True)
class EstimatorOptions:
    """The keywords that every estimator has. `start` is the time of construction."""

    budget: int | None
    rtol: float | None
    seed: int
    progress: Progress
    start: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        if self.budget is not None:
            check_integer("budget", self.budget, 1)
        if self.rtol is not None and not 0 < self.rtol < math.inf:
            raise ValueError(f"rtol must be a positive number, not {self.rtol!r}")
        self.progress.expected = min(4 * self.first_round_products, self.max_products)

    @property
    def max_products(self) -> int:
        """The maximum number of products."""
        return self.budget or (DEFAULT_BUDGET if self.rtol is None else MAX_RTOL_PRODUCTS)

    @property
    def first_round_products(self) -> int:
        """The products to spend before the first convergence test."""
        return self.max_products if self.rtol is None else min(self.max_products, DEFAULT_BUDGET)

    def compute_error_ratio(self, value: float, interval: tuple[float, float]) -> float:
        """Return the interval's half-width over the one that `rtol` requests."""
        half_width = (interval[1] - interval[0]) / 2
        if self.rtol is None or not half_width:
            return 0.0
        return half_width / (self.rtol * abs(value)) if value else math.inf


@dataclass(frozen=True, kw_only=True)
class TraceOptions(EstimatorOptions):
    """The keywords that `estimate_trace` and `estimate_matrix_trace` share."""

    method: MethodName
    graph: Any = "chain"
    distance: int = 1
    rank_independent: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is not None:
            check_integer("budget", self.budget, 2)
        check_choice("method", self.method, get_args(MethodName.__value__))
        if isinstance(self.graph, str):
            check_choice("graph", self.graph, GRAPHS)
        check_integer("distance", self.distance, 0, MAX_DISTANCE)


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    if not hasattr(value, "__index__") or not minimum <= value <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
