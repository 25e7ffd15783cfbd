"""A search for each seed, on that seed's own split. Its selected trial is the verdict run."""

from collections.abc import Sequence

from kenian_schemas.results import TuningPoint
from kenian_services.planning.allowance import estimate_selection_regret
from kenian_services.planning.experiment import FinishedTrial
from kenian_services.planning.search import Observation, select_best
from kenian_services.planning.series import SearchTrial, Series, build_point

_BLOCK_SEEDS = 32  # the number of searches whose rounds are batched together
_MAX_PENDING_TRIALS = 2048  # per job; later blocks are deferred, to keep a planning pass short
_MAX_POOLED_TRIALS = 400


class IndependentSeries(Series):
    protocol = "independent"

    def count_planned_trials(self) -> int:
        return self.requested_count * (self.trial_count + self._has_separate_runs())

    def count_tuning_runs(self, seed_count: int) -> int:
        source_count = self.source.count_tuning_runs(len(self.source.runs)) if self.source else 0
        return source_count + sum(len(study.history) for study in self.studies[:seed_count])

    def estimate_regret(self, seed_count: int) -> float:
        if not self.arm.space:
            return 0.0
        count = min(seed_count, _MAX_POOLED_TRIALS // self.trial_count)
        histories, get_cost = [s.history for s in self.studies[:count]], self.experiment.get_cost
        selected = [
            [point.settings for point in history].index(run.tuned)
            for history, run in zip(histories, self.runs, strict=False)
        ]
        tested = [[Observation(t.settings, get_cost(t.test_value)) for t in h] for h in histories]
        return estimate_selection_regret(self.arm.space, tested, selected)

    def get_search_trials(self, index: int) -> Sequence[SearchTrial]:
        return self.studies[index].history if self.studies else []

    def list_points(self) -> list[TuningPoint]:
        studies = self.studies[: len(self.runs)]
        return [build_point(point, study.seeds[0]) for study in studies for point in study.history]

    def _has_separate_runs(self) -> bool:
        return not self.arm.space or self._needs_measurements()

    def _run_seeds(self, seed_count: int) -> None:
        if self.arm.space:
            for seed in self.seeds[len(self.studies) : seed_count]:
                self._add_study([seed])
        boundaries = range(0, seed_count, _BLOCK_SEEDS)
        for block in self._split_seeds(seed_count, boundaries):
            trained = self._run_block(block)
            if trained and block.start == len(self.runs):
                for run in trained:
                    self._add_run(run)
            elif self.arm.space and self.experiment.job.pending_trial_count > _MAX_PENDING_TRIALS:
                return

    def _run_block(self, block: range) -> list[FinishedTrial] | None:
        seeds = f"seeds {block.start + 1} to {block.stop}"
        studies, selected = self.studies[block.start : block.stop], []
        if not self._run_studies(studies, f"searches of {seeds}"):
            return None
        for study in studies:
            space = self.get_model_space(study) or self.arm.space
            selected.append(study.history[select_best(space, study.history)])
        if not self._has_separate_runs():
            return [point.trained[0] for point in selected]
        settings = [point.settings for point in selected] or [{}] * len(block)
        trials = [self.build_trial(self.seeds[i], s) for i, s in zip(block, settings, strict=True)]
        stage = self._get_stage("evaluating")
        return self.experiment.train(self.arm, stage, seeds, lambda: trials, "verdict")
