"""An arm's tuning and verdict runs under one protocol, extended in blocks of seeds."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from kenian_schemas.averages import compute_mean
from kenian_schemas.catalog import Settings
from kenian_schemas.plans import Stage
from kenian_schemas.results import Protocol, Run, TuningPoint
from kenian_schemas.tasks import Trial, TrialOutcome
from kenian_services.planning.experiment import ArmState, Experiment, FinishedTrial
from kenian_services.planning.protocol import Design
from kenian_services.planning.search import Observation, Search, draw_design, get_round_sizes
from kenian_services.planning.space import Space


@dataclass(frozen=True)
class SearchTrial(Observation):
    """An observation and its runs: one, or one for each tuning seed of a shared search."""

    trained: Sequence[FinishedTrial] = field(kw_only=True)
    widening: int = field(default=0, kw_only=True)

    @property
    def test_value(self) -> float | None:
        return compute_mean(outcome.test_value for _, outcome, _ in self.trained)

    @property
    def error(self) -> str | None:
        return next((outcome.error for _, outcome, _ in self.trained if outcome.error), None)


@dataclass
class Study:
    """A search that trains each proposal on all `seeds`. `history` has all its observations."""

    search: Search
    seeds: list[int]
    leader: Study | None
    history: list[SearchTrial] = field(default_factory=list)


class Series(ABC):
    """`runs` has one run for each finished seed, in the order of the design's seeds.

    `source` is a finished series that warm-starts this one's searches, and `leader` is the series
    of `arm.leader`, which must be advanced first.
    """

    protocol: ClassVar[Protocol]

    def __init__(
        self,
        experiment: Experiment,
        design: Design,
        arm: ArmState,
        source: Series | None = None,
        leader: Series | None = None,
    ) -> None:
        self.experiment, self.design, self.arm = experiment, design, arm
        self.source, self.leader = source, leader
        self.seeds = design.seeds
        self.runs: list[Run] = []
        self.studies: list[Study] = []
        self.requested_count = 0
        search = experiment.spec.arms[arm.index].select_workload(experiment.title).search
        self.trial_count = design.count_trials(search, is_warm=source is not None)

    def advance(self, seed_count: int) -> bool:
        """Request the trials of the first `seed_count` seeds. Return whether all have finished."""
        if seed_count > self.requested_count == len(self.runs):
            self._run_seeds(seed_count)
            self.experiment.raise_if_all_failed(self.arm, [r.outcome.error for r in self.runs])
        self.requested_count = max(self.requested_count, seed_count)
        return len(self.runs) >= seed_count

    def get_values(self, seed_count: int) -> tuple[float | None, ...]:
        return tuple(run.outcome.test_value for run in self.runs[:seed_count])

    def build_trial(self, seed: int, tuned: Settings) -> Trial:
        """Return the trial with `seed`, the arm's fixed settings and the `tuned` ones.

        A shared search uses one split; otherwise a seed's test rows would leak into tuning.
        """
        has_own_split = self.experiment.inspected.splits_by_seed and self.protocol == "independent"
        split = seed if has_own_split else None
        return Trial(seed=seed, settings=self.arm.params | tuned, split=split)

    @property
    def start(self) -> Settings | None:
        """The warm start for the searches of a series that has this one as its `source`."""
        return None

    @abstractmethod
    def _run_seeds(self, seed_count: int) -> None: ...

    @abstractmethod
    def count_planned_trials(self) -> int:
        """Return the trial count of `requested_count` seeds if no search is widened."""

    @abstractmethod
    def count_tuning_runs(self, seed_count: int) -> int:
        """Return the number of runs that were used to tune the first `seed_count` seeds."""

    @abstractmethod
    def estimate_regret(self, seed_count: int) -> float:
        """Estimate the gain from further tuning on the first `seed_count` runs."""

    @abstractmethod
    def list_points(self) -> list[TuningPoint]: ...

    @abstractmethod
    def get_search_trials(self, index: int) -> Sequence[SearchTrial]:
        """Return the trials of the search that tuned the run at `index`."""

    def get_model_space(self, study: Study) -> Space | None:
        """Return the space that the surrogate models, or None while the leader has fewer trials.

        While the arm's extra settings have changed no cost, that is the leader's space, so both
        propose the same settings. An optimizer that behaves like its reference then ties with it.
        """
        if study.leader is None or self.arm.leader is None:
            return self.arm.space
        names = self.arm.leader.space.scales
        for point, expected in zip(study.history, study.leader.history, strict=False):
            if point.cost != expected.cost or expected.settings != {
                name: point.settings[name] for name in names
            }:
                return self.arm.space
        return self.arm.leader.space if len(study.history) <= len(study.leader.history) else None

    def _get_stage(self, stage: Stage) -> Stage:
        if self.arm.length_factor != 1:
            return "speedup"
        return "retuning" if self.source else stage

    def _needs_measurements(self) -> bool:
        spec = self.experiment.spec
        is_requested = spec.flatness or spec.track_curvature or spec.save_weights
        return is_requested and self.arm.length_factor == 1

    def _add_study(self, seeds: list[int]) -> Study:
        index = len(self.studies)
        start = self.source.start if self.source else None
        search = Search(self.trial_count, self.design.widenings, seeds[0], start)
        leader = self.leader.studies[index] if self.leader else None
        self.studies.append(Study(search, seeds, leader))
        return self.studies[-1]

    def _run_studies(self, studies: Sequence[Study], name: str) -> bool:
        """Batch the rounds of `studies` together, to fill packs. Return whether all have ended."""
        planned_rounds = len(get_round_sizes(self.trial_count))
        for number in itertools.count(1):
            active = []
            for study in studies:
                if (space := self.get_model_space(study)) is None:
                    return False
                if not study.search.is_finished(space):
                    active.append((study, space))
            if not active:
                break
            trained = self.experiment.train(
                self.arm,
                self._get_stage("tuning"),
                f"{name}, round {number}",
                partial(self._propose_trials, active),
                "tuning",
            )
            if trained is None:
                return False
            studies = [study for study, _ in active]
            self._record_round(studies, trained, max(0, number - planned_rounds))
            if number > 1:  # every `lr` of the first round may have been too high
                errors = [point.error for study in self.studies for point in study.history]
                self.experiment.raise_if_all_failed(self.arm, errors)
        return True

    def _propose_trials(self, active: Sequence[tuple[Study, Space]]) -> list[Trial]:
        trials, full_space = [], self.arm.space
        for study, space in active:
            search = study.search
            proposed = search.propose(space)
            if space is not full_space:  # the settings outside `space` are drawn at random
                round_index = len(search.rounds)
                design = draw_design(search.seed, round_index, len(full_space), len(proposed))
                extras = map(full_space.decode, full_space.sample(design))
                proposed = [extra | tuned for tuned, extra in zip(proposed, extras, strict=False)]
            trials += [self.build_trial(seed, tuned) for tuned in proposed for seed in study.seeds]
        return trials

    def _record_round(
        self, studies: Sequence[Study], trained: list[FinishedTrial], widening: int
    ) -> None:
        by_seed = defaultdict(list)
        for run in trained:
            by_seed[run.trial.seed].append(run)
        for study in studies:
            repeats = zip(*(by_seed[seed] for seed in study.seeds), strict=True)
            observations = [self._observe_runs(runs, widening) for runs in repeats]
            study.search.rounds.append(observations)
            study.history += observations

    def _observe_runs(self, trained: Sequence[FinishedTrial], widening: int = 0) -> SearchTrial:
        """Average the runs of one setting. If any diverged, the cost is infinite."""
        outcomes: list[TrialOutcome] = [run.outcome for run in trained]
        loss = compute_mean(outcome.validation_loss for outcome in outcomes)
        value = (
            None if loss is None else compute_mean(outcome.validation_value for outcome in outcomes)
        )
        return SearchTrial(
            {name: trained[0].trial.settings[name] for name in self.arm.space.scales},
            self.experiment.get_cost(value),
            math.inf if loss is None else loss,
            trained=trained,
            widening=widening,
        )

    def _add_run(self, trained: FinishedTrial) -> None:
        trial, outcome, cached = trained
        tuned = {name: trial.settings[name] for name in self.arm.space.scales}
        self.runs.append(Run(seed=trial.seed, tuned=tuned, cached=cached, outcome=outcome))

    def _split_seeds(self, seed_count: int, boundaries: Sequence[int]) -> Iterator[range]:
        """Yield index ranges of the unfinished seeds, split at `boundaries` and at each look."""
        look_counts = (
            look.seed_count for look in self.design.looks if look.protocol == self.protocol
        )
        cuts = sorted({0, seed_count, *boundaries, *look_counts})
        finished_count = len(self.runs)
        for start, stop in itertools.pairwise(cuts):
            if finished_count <= start < seed_count:
                yield range(start, stop)


def build_point(point: SearchTrial, seed: int | None) -> TuningPoint:
    outcomes = [run.outcome for run in point.trained]
    return TuningPoint(
        seed=seed,
        settings=point.settings,
        validation_loss=compute_mean(outcome.validation_loss for outcome in outcomes),
        validation_value=compute_mean(outcome.validation_value for outcome in outcomes),
        test_value=point.test_value,
        error=point.error,
        widening=point.widening,
    )
