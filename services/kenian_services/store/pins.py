"""A job is pinned to the code of its first worker, so that no result mixes two versions."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from kenian_schemas.specs import JOB_SPEC, BenchmarkSpec
from kenian_services.store.lifecycle import update_job
from kenian_services.store.tables import jobs

_KENIAN = "Kenian"


class WorkerCode(NamedTuple):
    """Hashes by `Kenian`, `workload NAME` or `optimizer NAME`; `problem` explains absences."""

    hashes: Mapping[str, str]
    problem: str | None = None


class CodeMismatchError(Exception):
    """The worker's code cannot run the job. The message is the job's error."""


def pin_code(
    connection: sa.Connection, job_id: str, document: str | None, worker: WorkerCode
) -> dict[str, str]:
    """Return the job's code hashes from `document`. If it is None, store and return `worker`'s.

    A worker loads pinned plug-ins by their hashes, so only Kenian's own code must match later.
    """
    if document:
        hashes: dict[str, str] = json.loads(document)
        if hashes[_KENIAN] != worker.hashes.get(_KENIAN):
            raise CodeMismatchError(
                "the code of Kenian changed while the job ran, or differs between workers. "
                "Resuming the job repeats the trials that ran the old code."
            )
        return hashes
    names = _list_code_names(
        connection.scalars(sa.select(jobs.c.spec).where(jobs.c.id == job_id)).one()
    )
    if missing := [name for name in names if name not in worker.hashes]:
        cause = worker.problem or "Name its file with --plugin, or install it on every node."
        raise CodeMismatchError(f"a worker has no {missing[0]}. {cause}")
    hashes = {name: worker.hashes[name] for name in names}
    update_job(connection, job_id, code=json.dumps(hashes))
    return hashes


def _list_code_names(spec_document: str) -> list[str]:
    spec = JOB_SPEC.validate_json(spec_document)
    arms = spec.arms if isinstance(spec, BenchmarkSpec) else [spec.training]
    return [
        _KENIAN,
        *(f"optimizer {arm.optimizer}" for arm in arms),
        *(f"workload {workload.name}" for workload in spec.suite),
    ]
