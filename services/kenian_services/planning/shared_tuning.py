"""One search for an arm. Each verdict seed then runs the current center and two neighbors."""

from collections.abc import Sequence
from functools import cache, cached_property, partial

from kenian_schemas.catalog import Settings
from kenian_schemas.results import TuningPoint
from kenian_schemas.sections import MAX_SEED
from kenian_schemas.tasks import Trial
from kenian_services.planning.allowance import estimate_allowance, get_neighbors, move_center
from kenian_services.planning.series import SearchTrial, Series, build_point
from kenian_services.planning.space import Space

_CENTER_MOVES = (0, 2, 4, 7, 10, 13, 16, 24, 40, 80, 200)  # seed counts at which the center moves
_START_SEEDS = 6  # the seeds that determine `start`; no verdict is possible with fewer
_MAX_MODELED_SEEDS = 64
_MAX_BLOCK_SEEDS = 100  # requested at once, which keeps a planning pass short


class SharedSeries(Series):
    """The single study's `history` has the search, then a center and two neighbors per seed."""

    protocol = "shared"

    def count_planned_trials(self) -> int:
        search_trials = self.trial_count * self.design.spec.tuning.seeds
        return search_trials + self.requested_count * (3 if self.arm.space else 1)

    def count_tuning_runs(self, seed_count: int) -> int:
        return sum(len(point.trained) for point in self.get_search_trials(0)) + 3 * seed_count

    def estimate_regret(self, seed_count: int) -> float:
        get_cost, lines = self.experiment.get_cost, self._get_lines()[:seed_count]
        costs = [[get_cost(point.test_value) for point in line] for line in lines]
        return estimate_allowance(self.arm.space, costs)

    @cached_property
    def start(self) -> Settings:
        return self._find_center(self.arm.space, _START_SEEDS) if self.arm.space else {}

    def get_search_trials(self, index: int) -> Sequence[SearchTrial]:
        if not self.studies:
            return []
        study = self.studies[0]
        return study.history[: sum(map(len, study.search.rounds))]

    def list_points(self) -> list[TuningPoint]:
        return [build_point(point, None) for point in self.get_search_trials(0)] + [
            build_point(point, seed).model_copy(update={"role": "neighbor"})
            for seed, line in zip(self.seeds, self._get_lines(), strict=False)
            for point in line[1:]
        ]

    def _run_seeds(self, seed_count: int) -> None:
        if self.arm.space and not self.studies:
            first, count = self.seeds[0], self.design.spec.tuning.seeds
            seeds = [MAX_SEED + 1 + (first + number) % (MAX_SEED + 1) for number in range(count)]
            if not self._run_studies([self._add_study(seeds)], "shared search"):
                return
        boundaries = [*_CENTER_MOVES, *range(0, seed_count, _MAX_BLOCK_SEEDS)]
        for block in self._split_seeds(seed_count, boundaries if self.arm.space else ()):
            if not self._run_block(block):
                return

    def _run_block(self, block: range) -> bool:
        space = self.get_model_space(self.studies[0]) if self.studies else self.arm.space
        if space is None:
            return False
        name = f"shared settings, seeds {block.start + 1} to {block.stop}"
        train = partial(self.experiment.train, self.arm, self._get_stage("evaluating"))

        @cache
        def build_trials() -> list[Trial]:
            """Return the centers, and then the pairs of neighbors."""
            if not space:
                return [self.build_trial(self.seeds[index], {}) for index in block]
            center = self._find_center(space, max(n for n in _CENTER_MOVES if n <= block.start))
            return [self.build_trial(self.seeds[index], center) for index in block] + [
                self.build_trial(self.seeds[index], neighbor)
                for index in block
                for neighbor in self._list_neighbors(space, center, index)
            ]

        if self._needs_measurements() and space:
            centers = train(name, lambda: build_trials()[: len(block)], "verdict")
            neighbors = train(
                f"{name}, neighbors", lambda: build_trials()[len(block) :], "evaluation"
            )
            trained = centers and neighbors and centers + neighbors
        else:
            trained = train(name, build_trials, "verdict")
        if not trained:
            return False
        for run in trained[: len(block)]:
            self._add_run(run)
        pairs = zip(trained[len(block) :: 2], trained[len(block) + 1 :: 2], strict=True)
        for center_run, pair in zip(trained, pairs, strict=False):
            self.studies[0].history += [self._observe_runs([run]) for run in (center_run, *pair)]
        return True

    def _list_neighbors(self, space: Space, center: Settings, index: int) -> list[Settings]:
        """Return the neighbors in `space`, with the arm's settings outside `space` varied too."""
        full, modeled = (get_neighbors(s, center, index) for s in (self.arm.space, space))
        return [
            a | {name: b[name] for name in space.scales} for a, b in zip(full, modeled, strict=True)
        ]

    def _find_center(self, space: Space, seed_count: int) -> Settings:
        lines = self._get_lines()[:seed_count][-_MAX_MODELED_SEEDS:]
        return move_center(space, self.get_search_trials(0), lines)

    def _get_lines(self) -> list[Sequence[SearchTrial]]:
        history = self.studies[0].history if self.studies else []
        return [history[i : i + 3] for i in range(len(self.get_search_trials(0)), len(history), 3)]
