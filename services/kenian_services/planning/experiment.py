"""The arms that are compared on one workload, and the conversion of their trials to tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kenian_schemas.catalog import Choice, OptimizerEntry, Settings
from kenian_schemas.plans import ArmProgress, Stage, TaskLabel
from kenian_schemas.sections import WorkloadSpec
from kenian_schemas.specs import Arm, BenchmarkSpec, Range
from kenian_schemas.tasks import InspectionOutcome, Training, TrainingOutcome, Trial, TrialOutcome
from kenian_services.planning.job_state import JobError, JobState
from kenian_services.planning.space import Space, build_space

TRACE_PENALTY = "trace_penalty"


class FinishedTrial(NamedTuple):
    trial: Trial
    outcome: TrialOutcome
    cached: bool


@dataclass(eq=False)
class ArmState:
    """An arm on one workload and one execution path: packed or not."""

    index: int  # among the spec's arms; the baseline is 0
    label: str
    optimizer: str
    entry: OptimizerEntry
    params: Settings
    space: Space
    steps: int
    packed: bool
    length_factor: float = 1  # `steps` divided by the arm's full step count
    leader: ArmState | None = None  # the reference arm whose search space this arm's extends


@dataclass
class ArmUsage:
    """Totals of an arm's finished trials. `seconds` lists full-length, non-diverged runs only."""

    trial_count: int = 0
    runs: float = 0
    best_cost: float = math.inf
    total_seconds: float = 0
    seconds: list[float] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)


class Experiment:
    """One workload of a job. `pairs` holds (reference, candidate) for each candidate."""

    def __init__(
        self,
        spec: BenchmarkSpec,
        job: JobState,
        workload: WorkloadSpec,
        inspected: InspectionOutcome,
    ) -> None:
        if spec.metric not in inspected.metrics:
            raise JobError(
                f"metric: {workload.title} does not measure {spec.metric!r}; it has "
                f"{', '.join(inspected.metrics)}."
            )
        if spec.flatness and inspected.own_loop:
            raise JobError(
                f"flatness: {workload.title} is a training function, so it has no model to measure."
            )
        self.spec, self.job, self.workload, self.inspected = spec, job, workload, inspected
        self.title = workload.title
        self.lower_is_better = inspected.metrics[spec.metric] == "lower"
        self.notes: list[str] = []
        self.usage: dict[str, ArmUsage] = defaultdict(ArmUsage)
        self._arms: dict[tuple[int, bool], ArmState] = {}
        self.pairs = [
            (self._get_arm(reference, packed), self._get_arm(index, packed))
            for index, (reference, packed) in enumerate(
                zip(spec.reference_indices, self._choose_paths(), strict=True), 1
            )
        ]
        for reference, candidate in self.pairs:
            self._link_leader(reference, candidate)

    @property
    def arms(self) -> list[ArmState]:
        return [*self._arms.values()]

    def get_cost(self, value: float | None) -> float:
        """Return `value` with the sign that makes lower better, or infinity if it is None."""
        if value is None:
            return math.inf
        return value if self.lower_is_better else -value

    def train(
        self,
        arm: ArmState,
        stage: Stage,
        name: str,
        build_trials: Callable[[], list[Trial]],
        role: Literal["tuning", "evaluation", "verdict"],
    ) -> list[FinishedTrial] | None:
        """Return a batch of trials with their outcomes, or None while any is unfinished.

        A finished batch is read from its stored tasks without calling `build_trials`, so a code
        change cannot alter it. `role="tuning"` permits early stopping, and `role="verdict"` adds
        the measurements that the spec requests.
        """
        length = "" if arm.length_factor == 1 else f" at {arm.steps} steps"
        name = f"{self.title} | {arm.label} | {name}{length} | {'pack' if arm.packed else 'trial'}"
        stored = self.job.get_finished_batch(name)
        tasks = stored or [
            self._build_task(arm, role, pack) for pack in self._split_packs(arm, build_trials())
        ]
        label = TaskLabel(self.title, arm.label, stage)
        trained: list[FinishedTrial] = []
        for number, task in enumerate(tasks, 1):
            assert isinstance(task, Training)
            key = f"{name} {number} of {len(tasks)}"
            if outcome := self.job.request_outcome(
                key, task, self.inspected, label, TrainingOutcome
            ):
                cached = self.job.finished[key].list_cached()
                trained += map(
                    FinishedTrial._make, zip(task.trials, outcome.trials, cached, strict=True)
                )
        self._record_usage(arm, trained)
        return trained if stored or not tasks else None

    def raise_if_all_failed(self, arm: ArmState, errors: Sequence[str | None]) -> None:
        """Raise `JobError` if all `errors` are set. Otherwise a failed trial counts as diverged."""
        if errors and all(errors):
            raise JobError(
                f"{arm.label} raised an exception in all {len(errors)} of its trials on "
                f"{self.title}: {errors[0]}"
            )

    def list_progress(self) -> list[ArmProgress]:
        sign = 1 if self.lower_is_better else -1
        return [
            ArmProgress(
                workload=self.title,
                label=arm.title,
                runs=usage.trial_count,
                best_value=sign * usage.best_cost if math.isfinite(usage.best_cost) else None,
            )
            for arm in self.spec.arms
            for usage in [self.usage[arm.title]]
        ]

    def _record_usage(self, arm: ArmState, trained: Sequence[FinishedTrial]) -> None:
        usage = self.usage[arm.label]
        usage.trial_count += len(trained)
        usage.runs += len(trained) * arm.length_factor
        for _, outcome, _ in trained:
            usage.total_seconds += outcome.train_seconds
            if outcome.fallbacks:
                usage.fallbacks.update(outcome.fallbacks)
            if arm.length_factor == 1 and not outcome.diverged:
                usage.best_cost = min(usage.best_cost, self.get_cost(outcome.validation_value))
                usage.seconds.append(outcome.train_seconds)

    def _build_task(self, arm: ArmState, role: str, trials: list[Trial]) -> Training:
        spec, settings = self.spec, self.workload.settings | {"steps": arm.steps}
        is_verdict = role == "verdict" and arm.length_factor == 1
        return Training(
            workload=Choice(name=self.workload.name, settings=settings),
            optimizer=arm.optimizer,
            trials=trials,
            phase="tuning" if role == "tuning" else "evaluation",
            packed=arm.packed,
            metric=spec.metric,
            checkpoint=spec.checkpoint,
            flatness=spec.flatness and is_verdict,
            track_curvature=spec.track_curvature and is_verdict,
            save_weights=spec.save_weights and is_verdict,
            threads=spec.resources.threads,
            ranks=spec.workers_per_trial,
        )

    def _split_packs(self, arm: ArmState, trials: list[Trial]) -> list[list[Trial]]:
        width = self.inspected.pack_width if arm.packed else 1
        size, count = len(trials), math.ceil(len(trials) / width)
        return [trials[size * i // count : size * (i + 1) // count] for i in range(count)]

    def _choose_paths(self) -> list[bool]:
        """Return whether each comparison is packed. Both of its arms take the same path."""
        spec = self.spec
        packable = [self._can_pack(arm) for arm in spec.arms]
        fused = [self.inspected.optimizers[arm.optimizer].fused for arm in spec.arms]
        if spec.equal == "cost":  # times are comparable only if all arms are batched equally
            return [all(packable) and len(set(fused)) == 1] * len(spec.candidates)
        return [
            packable[index]
            and packable[reference]
            and (not spec.speedup or fused[index] == fused[reference])  # for `time_speedup`
            for index, reference in enumerate(spec.reference_indices, 1)
        ]

    def _can_pack(self, arm: Arm) -> bool:
        settings = arm.select_workload(self.title)
        penalties = settings.search.get(TRACE_PENALTY, [settings.params.get(TRACE_PENALTY)])
        is_penalized = isinstance(penalties, Range) or any(penalties)
        is_allowed = self.spec.packs and self.spec.workers_per_trial == 1
        return is_allowed and arm.optimizer in self.inspected.packable and not is_penalized

    def _get_arm(self, index: int, packed: bool) -> ArmState:
        if (index, packed) not in self._arms:
            arm = self.spec.arms[index]
            settings = arm.select_workload(self.title)
            entry = self.inspected.optimizers[arm.optimizer]
            steps = settings.steps or self.workload.settings["steps"]
            assert isinstance(steps, int)
            can_widen = self.spec.tuning.widenings > 0
            space = build_space(settings.search, entry.settings, can_widen=can_widen)
            self._arms[index, packed] = ArmState(
                index, arm.title, arm.optimizer, entry, settings.params, space, steps, packed
            )
        return self._arms[index, packed]

    def _link_leader(self, reference: ArmState, candidate: ArmState) -> None:
        """Set `candidate.leader` and share the axis order, if its search extends `reference`'s."""
        base, extended = (
            self.spec.arms[arm.index].select_workload(self.title).search
            for arm in (reference, candidate)
        )
        extends = 0 < len(base) < len(extended) and all(extended.get(n) == base[n] for n in base)
        if extends and candidate.index not in self.spec.reference_indices:
            candidate.space = Space(reference.space.scales | candidate.space.scales)
            candidate.leader = reference
