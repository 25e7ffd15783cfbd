"""The schema. Times are seconds since the epoch; documents are JSON text.

A change here needs a migration: add it to `migrations/versions` and name it in `REVISION`.
"""

import sqlalchemy as sa

REVISION = "0003"

metadata = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _make_job_id(*, primary_key: bool) -> sa.Column[str]:
    reference = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    return sa.Column("job_id", sa.Text, reference, primary_key=primary_key, nullable=False)


def _make_flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _make_counter(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default="0")


def _make_total(name: str) -> sa.Column[float]:
    return sa.Column(name, sa.Double, nullable=False, server_default="0")


jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("number", _Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("stage", sa.Text, nullable=False),
    sa.Column("fraction", sa.Double, nullable=False, default=0),
    sa.Column("trials_done", sa.Integer, nullable=False, default=0),
    sa.Column("trials_total", sa.Integer, nullable=False, default=0),
    sa.Column("headline", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("started_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("queue", sa.Text, nullable=False),
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("cpus", sa.Double, nullable=False),
    sa.Column("gpus", sa.Double),  # null until the first lease sets it
    sa.Column("ranks", sa.Integer, nullable=False),
    sa.Column("time_limit", sa.Double),
    sa.Column("spent_seconds", sa.Double, nullable=False, default=0),
    # The job needs planning while `planned` is behind `changes`, which counts finished tasks.
    sa.Column("changes", sa.Integer, nullable=False, default=1),
    sa.Column("planned", sa.Integer, nullable=False, default=0),
    sa.Column("idempotency_key", sa.Text, unique=True),
    sa.Column("dashboard_url", sa.Text),
    sa.Column("warnings", sa.Text, nullable=False),
    sa.Column("spec", sa.Text, nullable=False),
    _make_flag("shares_gpu"),  # workers get a fraction of a GPU, until the model is too large
    _make_counter("resumes"),
    sa.Column("search", sa.Text, nullable=False, server_default=""),
    sa.Column("code", sa.Text),  # the hash of each piece of code that its tasks have run
    sa.Column("submitted", sa.Text),  # null in a job from schema 0001
    _make_flag("is_estimate"),  # an unlisted job that only times its spec, for a cost plan
    _make_flag("needs_summary"),  # it ended early, and its partial result is not stored yet
    # The dispatch order, denormalized from `tasks` so that one index covers it.
    _make_counter("queued_tasks"),
    _make_counter("running_tasks"),
    _make_counter("usage_tier"),
    _make_flag("is_retrying"),
    _make_total("replan_at"),  # after this time, queued tasks do not delay a planning pass
    _make_counter("max_trials"),
    # Throughput: from `training_started_at` to `progress_at`, workers finished `trials_trained`
    # trials, and the progress of the running trials summed to `partial_trials`.
    sa.Column("training_started_at", sa.Double),
    _make_counter("trials_trained"),
    _make_total("partial_trials"),
    _make_total("progress_at"),
    _make_total("earlier_seconds"),  # its duration before the last resume
    _make_counter("output_length"),  # of all its tasks, in characters
    sa.Column("cost", sa.Text),
    sa.Column("arms", sa.Text),
    sa.Column("input_records", sa.Text),  # the valid ids; null if the job does not use the cache
    sa.Column("traceback", sa.Text),
    sa.CheckConstraint(
        "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name="jobs_status"
    ),
    sa.Index("jobs_by_status", "status", "number"),
    sa.Index("jobs_by_kind", "kind", "number"),
)

# A query uses a partial index only if it repeats the condition with the same literals.
HAS_QUEUED_TASKS = sa.text("queued_tasks > 0")
NEEDS_PLANNING = sa.text("planned < changes")
IS_ESTIMATE = sa.text("is_estimate")
DISPATCH_ORDER = (
    jobs.c.priority.desc(),
    *jobs.c["running_tasks", "usage_tier", "is_retrying", "number"],
)
sa.Index(
    "jobs_to_dispatch",
    jobs.c.queue,
    *DISPATCH_ORDER,
    sqlite_where=HAS_QUEUED_TASKS,
    postgresql_where=HAS_QUEUED_TASKS,
)
sa.Index(
    "jobs_to_plan",
    jobs.c.queue,
    jobs.c.priority.desc(),
    jobs.c.number,
    sqlite_where=NEEDS_PLANNING,
    postgresql_where=NEEDS_PLANNING,
)
sa.Index("estimates", jobs.c.created_at, sqlite_where=IS_ESTIMATE, postgresql_where=IS_ESTIMATE)

# A row is one task for a worker, such as a pack of trials or the inspection of a workload.
tasks = sa.Table(
    "trials",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    _make_job_id(primary_key=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("size", sa.Integer, nullable=False),  # its trial count, including cached trials
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False, default=0),
    sa.Column("faults", sa.Integer, nullable=False, default=0),
    sa.Column("lease_expires", sa.Double),
    sa.Column("progress", sa.Double, nullable=False, default=0),
    sa.Column("cached", sa.Boolean, nullable=False, default=False),
    sa.Column("fingerprint", sa.Text),  # the planner's; once done, the worker's if that differs
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("outcome", sa.Text),  # of a `Training`: empty, since `runs` holds each trial's
    _make_flag("set_aside"),  # its job was resumed, and the planner has not requested it again
    _make_counter("reused"),  # the number of its trials with a reused outcome
    sa.Column("workload", sa.Text, nullable=False, server_default=""),
    sa.Column("arm", sa.Text),
    sa.Column("stage", sa.Text, nullable=False, server_default=""),
    sa.Column("input_record", sa.Text),  # the id of the worker's list of the files that it read
    sa.Column("error", sa.Text),
    sa.Column("traceback", sa.Text),
    sa.Column("output", sa.Text),
    sa.UniqueConstraint("job_id", "key", name="trials_once"),
    sa.CheckConstraint("status IN ('queued', 'running', 'done', 'dropped')", name="trials_status"),
    sa.CheckConstraint("(status = 'done') = (outcome IS NOT NULL)", name="trials_outcome"),
    sa.Index("trials_by_status", "status", "job_id", "id"),
    sa.Index("trials_by_fingerprint", "fingerprint"),
)

# A row is one trial of a `Training`. Any other task has one row, which only gives it an id.
runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    _make_job_id(primary_key=False),
    sa.Column("task_id", _Serial, sa.ForeignKey("trials.id", ondelete="CASCADE"), nullable=False),
    sa.Column("trial_index", sa.Integer, nullable=False),
    sa.Column("key", sa.Text),  # null if it must never be reused
    sa.Column("status", sa.Text),  # a `TrialStatus`; null until it has an outcome
    sa.Column("phase", sa.Text),  # the only phase that may reuse its outcome; null if both may
    _make_flag("is_reusable"),  # by other jobs, and after a resume
    sa.Column("input_record", sa.Text),
    _make_flag("cached"),
    sa.Column("duplicate_of", _Serial),
    sa.Column("weights", sa.Text),
    sa.Column("curve", sa.Text),  # the partial curve; null once `outcome` is set
    sa.Column("outcome", sa.Text),
    sa.Index("runs_by_job", "job_id", "id"),
    sa.Index("runs_by_task", "task_id", "trial_index"),
    sa.Index("runs_by_key", "key", "job_id"),
)

results = sa.Table(
    "results",
    metadata,
    _make_job_id(primary_key=True),
    sa.Column("document", sa.Text, nullable=False),
)

job_artifacts = sa.Table(
    "job_artifacts",
    metadata,
    _make_job_id(primary_key=True),
    sa.Column("artifact_id", sa.Text, primary_key=True),
    _make_flag("is_output"),  # saved weights, which are not sent to the job's workers
    sa.Index("job_artifacts_by_artifact", "artifact_id"),
)

artifact_holds = sa.Table(
    "artifact_holds",
    metadata,
    sa.Column("artifact_id", sa.Text, primary_key=True),
    sa.Column("expires_at", sa.Double, nullable=False),
)

schedulers = sa.Table(
    "schedulers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("queue", sa.Text, nullable=False),
    sa.Column("seen_at", sa.Double, nullable=False),
    sa.Column("workers", sa.Integer, nullable=False),
    sa.Column("busy_workers", sa.Integer, nullable=False),
    sa.Column("catalog", sa.Text, nullable=False),
    sa.Column("problem", sa.Text),  # why its workers do not start, or lack a plug-in
)
