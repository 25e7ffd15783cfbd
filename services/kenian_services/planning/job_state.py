"""The tasks that a job has finished, and those that its plan requests next."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from kenian_schemas.fingerprints import compute_fingerprint
from kenian_schemas.plans import ArmProgress, CostPlan, Stage, TaskLabel
from kenian_schemas.result_parts import Provenance, WorkloadRecord
from kenian_schemas.results import Result
from kenian_schemas.sections import WorkloadSpec
from kenian_schemas.specs import JobSpec
from kenian_schemas.tasks import Calibration, Inspection, InspectionOutcome, Outcome, Task, Training
from kenian_schemas.trace_tasks import Tracing


class JobError(Exception):
    """An error that fails the job. The message is shown to the user."""


@dataclass(frozen=True)
class FinishedTask:
    task: Task
    outcome: Outcome
    fingerprint: str | None = None
    cached: bool = False
    cached_trials: tuple[bool, ...] = ()  # for each trial of a `Training`; if empty, as `cached`

    def list_cached(self) -> tuple[bool, ...]:
        return self.cached_trials or (self.cached,) * _count_trials(self.task)


@dataclass(frozen=True)
class RequestedTask:
    """A task to run. If `fingerprint` is set, equal finished trials may be reused."""

    task: Task
    fingerprint: str | None = None
    label: TaskLabel | None = None

    @property
    def trial_count(self) -> int:
        return _count_trials(self.task)


@dataclass(frozen=True)
class Plan:
    """The tasks that can run now, by their keys within the job, or the result if none is left.

    `trials_total` is the current lower bound of the job's trial count.
    """

    requests: dict[str, RequestedTask]
    stage: Stage
    trials_total: int
    result: Result | None = None
    max_trials: int | None = None  # the upper bound of `trials_total`
    cost: CostPlan | None = None
    arms: list[ArmProgress] = field(default_factory=list)


@dataclass
class JobState:
    """The state of one planning pass. Reading a missing outcome adds its task to `requests`."""

    spec: JobSpec
    finished: Mapping[str, FinishedTask]
    requests: dict[str, RequestedTask] = field(default_factory=dict)
    records: list[WorkloadRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pending_trial_count: int = 0
    _read_tasks: list[tuple[FinishedTask, InspectionOutcome]] = field(default_factory=list)
    _trial_counts: Counter[str] = field(default_factory=Counter)

    @property
    def trial_count(self) -> int:
        """The number of trials that this pass has read or requested."""
        return self._trial_counts["all"] + self.pending_trial_count

    def inspect_workload(
        self, workload: WorkloadSpec, optimizers: list[str]
    ) -> InspectionOutcome | None:
        key = f"{workload.title} | loading"
        if key not in self.finished:
            task = Inspection(
                workload=workload.choice,
                optimizers=sorted(set(optimizers)),
                threads=self.spec.resources.threads,
            )
            label = TaskLabel(workload.title, None, "loading")
            self.requests[key] = RequestedTask(task, label=label)
            return None
        inspected = self.finished[key].outcome
        assert isinstance(inspected, InspectionOutcome)
        self.records.append(WorkloadRecord(workload=workload.title, **vars(inspected)))
        self.notes += [f"{workload.title}: {note}" for note in inspected.notes]
        return inspected

    def request_outcome[Kind: Outcome](
        self,
        key: str,
        task: Calibration | Training | Tracing,
        inspected: InspectionOutcome,
        label: TaskLabel,
        kind: type[Kind],
    ) -> Kind | None:
        """Return the task's outcome, or else request the task and return None."""
        if (finished := self.finished.get(key)) is None:
            self.requests[key] = RequestedTask(task, compute_fingerprint(task, inspected), label)
            self.pending_trial_count += _count_trials(task)
            return None
        self._read_tasks.append((finished, inspected))
        self._trial_counts.update(all=_count_trials(task), cached=sum(finished.list_cached()))
        assert isinstance(finished.outcome, kind)
        return finished.outcome

    def get_finished_batch(self, name: str) -> list[Task]:
        """Return the tasks with the keys "`name` 1 of n" to "`name` n of n", if all finished."""
        count = self._batch_sizes.get(name, 0)
        keys = [f"{name} {number} of {count}" for number in range(1, count + 1)]
        is_complete = all(key in self.finished for key in keys)
        return [self.finished[key].task for key in keys] if is_complete else []

    @cached_property
    def _batch_sizes(self) -> dict[str, int]:
        split_keys = (key.rpartition(" 1 of ") for key in self.finished)
        return {name: int(count) for name, _, count in split_keys if count.isdecimal()}

    def build_provenance(self, runs: float | None = None) -> Provenance:
        return Provenance(
            workloads=self.records,
            trials=self._trial_counts["all"],
            cached_trials=self._trial_counts["cached"],
            runs=runs,
        )

    def list_notes(self) -> list[str]:
        """Return `notes`, and one more if a worker's fingerprint was not the expected one."""
        mismatched = sum(
            _count_trials(finished.task)
            for finished, inspected in self._read_tasks
            if finished.fingerprint and not isinstance(finished.task, Inspection)
            if finished.fingerprint != compute_fingerprint(finished.task, inspected)
        )
        note = (
            f"{mismatched} of {self._trial_counts['all']} trials ran on other hardware, code or "
            "data than this result records, because the workers differ or changed during the job."
        )
        return [*self.notes, note] if mismatched else self.notes


def _count_trials(task: Task) -> int:
    return len(task.trials) if isinstance(task, Training) else int(isinstance(task, Tracing))
