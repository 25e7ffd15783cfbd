"""The cache keys of finished tasks and trials."""

import hashlib
import json

from kenian_schemas.tasks import Calibration, Inspection, InspectionOutcome, Training, Trial
from kenian_schemas.trace_tasks import Tracing

_SEPARATOR = ":"


def get_inspection_task(task: Calibration | Training | Tracing) -> Inspection:
    """Return the inspection whose outcome `compute_fingerprint` needs for `task`."""
    if isinstance(task, Calibration):
        optimizers = sorted({optimizer.name for optimizer in task.optimizers})
    else:
        optimizers = [task.optimizer if isinstance(task, Training) else task.optimizer.name]
    return Inspection(workload=task.workload, optimizers=optimizers, threads=task.threads)


def compute_fingerprint(
    task: Calibration | Training | Tracing, inspected: InspectionOutcome
) -> str:
    """Return a hash of the outcome's inputs: the task, data, code, versions and device.

    That of a `Training` has two parts: the hash of its setup, which does not depend on how trials
    are grouped into tasks, and the hash of its phase and trials.

    The planner computes the expected fingerprint and the worker the actual one. An outcome is
    reusable only under the setup that the worker reports.
    """
    fields = dict(vars(task))
    pack = [fields.pop("phase"), fields.pop("trials")] if isinstance(task, Training) else None
    setup_hash = _hash_json(
        fields,
        inspected.environment,
        inspected.data_hash,
        inspected.workload_code_hash,
        *(inspected.optimizer_code_hashes[name] for name in get_inspection_task(task).optimizers),
    )
    return setup_hash + _SEPARATOR + _hash_json(pack) if pack else setup_hash


def get_setup_hash(task_fingerprint: str) -> str:
    """Return the part of a fingerprint that covers everything but a task's phase and trials."""
    return task_fingerprint.partition(_SEPARATOR)[0]


def compute_trial_key(task_fingerprint: str, trial: Trial) -> str:
    """Return the cache key of `trial`, which is the same in every pack and phase."""
    return _hash_json(get_setup_hash(task_fingerprint), trial)


def _hash_json(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=vars).encode()).hexdigest()
