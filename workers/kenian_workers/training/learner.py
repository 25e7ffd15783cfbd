"""The training loop, and the interface of what it trains: one model or a pack."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kenian_schemas.catalog import Choice
from kenian_workers.loading import LoadedWorkload
from kenian_workers.plugins.arm_settings import Penalty, Schedule
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.plugins.workload import Recipe
from kenian_workers.training.executors import Executor

DIVERGENCE_CHECK_INTERVAL = 16  # steps; on a GPU the check would synchronize, so it is skipped


@dataclasses.dataclass(frozen=True)
class TrialSetup:
    """One trial: the workload on the trial's split, the optimizer and the seed."""

    workload: LoadedWorkload
    choice: Choice
    seed: int

    def build_model(self) -> nn.Module:
        return self.workload.build_model(self.seed)

    @cached_property
    def penalty(self) -> Penalty:
        return OPTIMIZERS[self.choice.name].read(Penalty, self.choice.settings)

    @cached_property
    def recipe(self) -> Recipe:
        """The workload's recipe with the arm's schedule overrides."""
        registered = OPTIMIZERS[self.choice.name]
        schedule = vars(registered.read(Schedule, self.choice.settings)).items()
        overrides: dict[str, Any] = {name: value for name, value in schedule if value is not None}
        if registered.schedule_free:
            overrides.setdefault("schedule", "constant")
        return dataclasses.replace(self.workload.recipe, **overrides)


@dataclasses.dataclass
class Report:
    """One model's cost so far in full-batch gradients, optimizer diagnostics and fallbacks."""

    cost: float
    diagnostics: dict[str, float]
    fallbacks: list[str]


class Learner(Protocol):
    """Models and their optimizers. Batches, rates and random draws depend only on the step."""

    models: list[nn.Module]
    optimizers: list[Any]
    executors: list[Executor]

    def run_step(self, step: int) -> Tensor:
        """Stage and execute one step, and return each model's loss before the update."""

    def drop_members(self, ended_flags: Sequence[bool], remaining_seconds: float) -> None:
        """Stop training the models flagged in `ended_flags`. About `remaining_seconds` are left."""

    def use_evaluation_mode(self) -> AbstractContextManager[None]:
        """Put the models in evaluation mode, with the weights that are to be evaluated."""

    def get_reports(self) -> Mapping[int, Report]:
        """Return a report for at least each model that has not ended, by its index."""

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and plain values from which an equal learner can continue."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`. Entries may be removed from it to free their memory."""


def read_diagnostics(report: Any) -> dict[str, float]:
    """Return the numbers in an optimizer's report, which is a mapping or a dataclass."""
    values = report if isinstance(report, Mapping) else dataclasses.asdict(report)
    return {str(name): float(value) for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Position:
    """The steps and seconds so far, and each model's sum of losses since the last pause."""

    step: int
    seconds: float
    loss_sums: list[float]


def run_loop(
    learner: Learner,
    pauses: Iterable[int],
    on_step: Callable[[int], None],
    start: Position | None = None,
    is_checkpoint_due: Callable[[], bool] = bool,
    save_checkpoint: Callable[[Position], object] = id,
) -> Iterator[Position]:
    """Train, and yield after each step count in `pauses`, or early once no loss is finite.

    `seconds` excludes pauses, checkpoints, and the capture and checks of graphs.
    """
    start = start or Position(0, 0.0, [0.0] * len(learner.models))
    step, seconds = start.step, start.seconds
    device = next(learner.models[0].parameters()).device
    loss_sums = torch.tensor(start.loss_sums, dtype=torch.float64, device=device)

    def read_clock() -> float:
        return time.perf_counter() - sum(executor.setup_seconds for executor in learner.executors)

    def get_position() -> Position:
        values = loss_sums.tolist()  # synchronizes with the device
        return Position(step, seconds + read_clock() - start_time, values)

    for pause in pauses:
        start_time, has_diverged = read_clock(), False
        while step < pause and not has_diverged:
            if is_checkpoint_due():
                save_checkpoint(position := get_position())
                seconds, start_time = position.seconds, read_clock()
            loss_sums += learner.run_step(step)
            on_step(step := step + 1)
            if loss_sums.is_cpu and step % DIVERGENCE_CHECK_INTERVAL == 0:
                has_diverged = not loss_sums.isfinite().any()
        yield (position := get_position())
        if has_diverged:
            return
        seconds = position.seconds
        loss_sums.mul_(0)  # a non-finite sum stays non-finite
