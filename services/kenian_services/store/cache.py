"""The cache of finished trials, keyed by trial and independent of packs.

A reused outcome is copied to the requesting job's row, so it outlives the job that produced it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from kenian_schemas.tasks import TrialOutcome
from kenian_schemas.trials import TrialStatus
from kenian_services.store.documents import TRIAL_OUTCOME
from kenian_services.store.references import add_output_references, lock_references
from kenian_services.store.tables import runs, tasks

KEYS_PER_QUERY = 500
_COPIED_COLUMNS = ("status", "phase", "is_reusable", "input_record", "weights", "outcome")
NO_OUTCOME: dict[str, Any] = {
    **dict.fromkeys((*_COPIED_COLUMNS, "duplicate_of")),
    **dict.fromkeys(("is_reusable", "cached"), False),
}


class RunRequest(NamedTuple):
    """A trial to look up. `arm` is its (workload label, arm label)."""

    key: str
    phase: str
    arm: tuple[str, str | None]


@dataclass
class TrialCache:
    """The outcomes that one job may reuse, within one transaction.

    `input_records` identifies the sets of files, read by earlier trials, that are unchanged on
    disk. Without `use_other_jobs`, only equal trials of the same arm share an outcome, so that
    each arm has its own timings.
    """

    connection: sa.Connection
    job_id: str
    input_records: Collection[str]
    use_other_jobs: bool

    def __post_init__(self) -> None:
        self._sources: dict[str, list[sa.Row[Any]]] = defaultdict(list)
        self._pending: set[object] = set()

    def load_own_job(self, keys: Iterable[str]) -> None:
        """Read this job's rows with `keys`. They take precedence over those loaded later."""
        for row in self._select_runs(_OWN_RUNS, keys):
            if row.status is None:
                if not row.set_aside:
                    self._pending.add(self._get_identity(row.key, (row.workload, row.arm)))
            elif not row.set_aside or (row.is_reusable and self.is_valid_record(row.input_record)):
                self._sources[row.key].append(row)

    def load_other_jobs(self, keys: Iterable[str], *, has_weights: bool) -> None:
        """Read the oldest reusable rows with `keys` from all other jobs."""
        if has_weights:  # else a concurrent deletion of the source job could remove the files
            lock_references(self.connection)
        for row in self._select_runs(_OTHER_RUNS, keys):
            if self.is_valid_record(row.input_record):
                self._sources[row.key].append(row)

    def is_pending(self, request: RunRequest) -> bool:
        """Return whether an equal trial of this job is queued or running."""
        return self._get_identity(request.key, request.arm) in self._pending

    def mark_pending(self, request: RunRequest) -> None:
        self._pending.add(self._get_identity(request.key, request.arm))

    def find_outcome(self, request: RunRequest) -> dict[str, Any] | None:
        """Return the `runs` column values of a reusable outcome for `request`, or None."""
        for source in self._sources.get(request.key, ()):
            if source.phase not in (None, request.phase):
                continue
            values = {name: getattr(source, name) for name in _COPIED_COLUMNS}
            if source.job_id != self.job_id:
                return values | {"cached": True, "duplicate_of": None}
            if self.use_other_jobs or (source.workload, source.arm) == request.arm:
                original_id = None if source.set_aside else source.duplicate_of or source.id
                return values | {"cached": source.cached, "duplicate_of": original_id}
        return None

    def reference_weights(self, rows: Iterable[dict[str, Any]]) -> None:
        """Keep the weights files of reused outcomes for as long as this job exists."""
        add_output_references(self.connection, self.job_id, {row["weights"] for row in rows})

    def is_valid_record(self, input_record: str | None) -> bool:
        return input_record is None or input_record in self.input_records

    def _get_identity(self, key: str, arm: tuple[str, str | None]) -> object:
        return key if self.use_other_jobs else (key, arm)

    def _select_runs(self, query: sa.Executable, keys: Iterable[str]) -> Iterator[sa.Row[Any]]:
        for batch in itertools.batched(set(keys), KEYS_PER_QUERY, strict=False):
            yield from self.connection.execute(query, {"keys": batch, "job": self.job_id}).all()


def build_outcome_columns(
    outcome: TrialOutcome, phase: str | None, *, is_reusable: bool, input_record: str | None
) -> dict[str, Any]:
    """Return the values of `runs` for a trial that a worker has finished.

    A tuning trial that was not stopped early is reusable in both phases. An evaluation trial is not
    reusable in tuning, which might have stopped it, or results would depend on the cache. A trial
    that raised is reused only within its job, since the cause may be the machine (out of memory).
    """
    return {
        "status": _get_status(outcome),
        "phase": None if phase == "tuning" and not outcome.stopped else phase,
        "is_reusable": is_reusable and outcome.error is None,
        "input_record": input_record,
        "weights": outcome.weights,
        "curve": None,
        "outcome": TRIAL_OUTCOME.dump_json(outcome).decode(),
    }


def _get_status(outcome: TrialOutcome) -> TrialStatus:
    if outcome.error is not None:
        return "failed"
    return "stopped" if outcome.stopped else "diverged" if outcome.diverged else "succeeded"


_HAS_KEY = runs.c.key.in_(sa.bindparam("keys", expanding=True))
_OWN_RUNS = (
    sa.select(runs, *tasks.c["set_aside", "workload", "arm"])
    .join(tasks, tasks.c.id == runs.c.task_id)
    .where(_HAS_KEY, runs.c.job_id.concat("") == sa.bindparam("job"))  # not via `runs_by_job`
    .order_by(tasks.c.set_aside, runs.c.id)
)
_FIRST_OTHER_IDS = (
    sa.select(sa.func.min(runs.c.id))
    .where(_HAS_KEY, runs.c.is_reusable, runs.c.job_id != sa.bindparam("job"))
    .group_by(*runs.c["key", "phase", "input_record"])
    .correlate(None)
)
_OTHER_RUNS = sa.select(runs).where(runs.c.id.in_(_FIRST_OTHER_IDS)).order_by(runs.c.id)
