"""Jobs with plans and outcomes that the test supplies, without a planner or a worker."""

import time

from kenian_schemas.catalog import Choice
from kenian_schemas.fingerprints import compute_fingerprint
from kenian_schemas.plans import TaskLabel
from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import (
    Curve,
    Environment,
    InspectionOutcome,
    Training,
    TrainingOutcome,
    Trial,
    TrialOutcome,
)
from kenian_services.planning.job_state import Plan, RequestedTask
from kenian_services.settings import SHARED_QUEUE
from kenian_services.store.jobs import Submission
from kenian_services.store.pins import WorkerCode

WORKLOAD = Choice(name="w", settings={"steps": 10})
CODE = {"Kenian": "1", "workload w": "1", "optimizer adamw": "1", "optimizer other": "1"}
INSPECTED = InspectionOutcome(
    environment=Environment(device="cpu", platform="linux", versions={}),
    data_hash="data",
    workload_code_hash="code",
    optimizer_code_hashes={"adamw": "adamw", "other": "other"},
    optimizers={},
    parameter_count=1,
    split_sizes={},
    pack_width=8,
    notes=[],
)


def submit_job(store, name="job", queue=SHARED_QUEUE, key=None, max_active=1000, **options):
    fields = {
        field: options.pop(field) for field in ("artifacts", "is_estimate") if field in options
    }
    spec = JOB_SPEC.validate_python({"kind": "trace", "workload": {"name": "w"}} | options)
    submission = Submission(
        spec=spec,
        submitted=spec,
        name=name,
        queue=queue,
        warnings=[],
        idempotency_key=key,
        **fields,
    )
    return store.jobs.submit(submission, max_active).id


def make_request(*seeds, arm="adamw", inspected=INSPECTED, **fields):
    """Return the planner's request for one pack, with a trial for each seed."""
    trials = [Trial(seed=seed, settings={"lr": 0.1}) for seed in seeds]
    defaults = {"workload": WORKLOAD, "optimizer": "adamw", "phase": "tuning", "packed": True}
    task = Training(trials=trials, **defaults | fields)
    return RequestedTask(task, compute_fingerprint(task, inspected), TaskLabel("w", arm, "tuning"))


def apply_plan(store, job_id, requests, **fields):
    """Request the tasks that the job has not finished, as a planning pass would."""
    history = store.plans.load_history(job_id)
    total = sum(request.trial_count for request in requests.values())
    unfinished = {key: value for key, value in requests.items() if key not in history.finished}
    store.plans.apply(history, Plan(unfinished, "tuning", total, **fields))


def plan_job(store, task_count=1, **options):
    """Return the id of a new job with `task_count` queued tasks of one trial."""
    job_id = submit_job(store, **{"cache": False} | options)
    apply_plan(store, job_id, {f"task {seed}": make_request(seed) for seed in range(task_count)})
    return job_id


def claim_task(store, job_id, code=CODE):
    return store.leases.claim(job_id, 0, WorkerCode(code))


def claim_lease(store, job_id, code=CODE):
    claimed = claim_task(store, job_id, code)
    return claimed and claimed[0]


def make_curve(*losses):
    steps = list(range(1, len(losses) + 1))
    return Curve(
        steps=steps, seconds=steps, train_loss=[*losses], validation_loss=[*losses], diagnostics={}
    )


def make_outcome(*seeds, **fields):
    """Return an outcome in which each trial's loss is its seed."""
    defaults = {"diverged": False, "test_accuracy": None, "peak_memory_bytes": None}
    defaults |= {"train_seconds": 1, "gradient_evaluations": 10}
    defaults |= {"initial_weights_hash": "", "batch_order_hash": ""}
    loss_fields = ("validation_loss", "validation_value", "test_loss", "test_value")
    return TrainingOutcome(
        trials=[
            TrialOutcome(
                curve=make_curve(seed), **dict.fromkeys(loss_fields, seed), **defaults | fields
            )
            for seed in seeds
        ]
    )


def run_queued_tasks(store, job_id, inspected=INSPECTED, input_record=None, **fields):
    """Finish the job's queued tasks as a worker would, and return the seeds that it trained."""
    trained_seeds = []
    while any(job.id == job_id for job in store.leases.list_waiting(SHARED_QUEUE)):
        if claimed := claim_task(store, job_id):
            lease, task = claimed
            seeds = [trial.seed for trial in task.trials]
            task_fingerprint = inspected and compute_fingerprint(task, inspected)
            outcome = make_outcome(*seeds, **fields)
            assert store.leases.finish(lease, outcome, task_fingerprint, input_record)
            trained_seeds += seeds
    return trained_seeds


def set_clock(monkeypatch, now):
    monkeypatch.setattr(time, "time", lambda: now)
