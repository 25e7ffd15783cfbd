"""What a redirected log shows while a job runs."""

from datetime import UTC, datetime

from kenian_client import progress
from kenian_schemas.jobs import JobSummary, Progress
from kenian_schemas.plans import ArmProgress, CostPlan


def build_job(stage, trials_done, **fields):
    return JobSummary(
        id="0",
        kind="benchmark",
        name="job",
        status="running",
        progress=Progress(
            stage=stage, fraction=0.1, trials_done=trials_done, trials_total=90, **fields
        ),
        headline=None,
        error=None,
        created_at=datetime.now(UTC),
        started_at=None,
        finished_at=None,
    )


def test_a_log_gets_the_plan_the_time_left_and_each_arms_best_value(capsys, monkeypatch):
    plans = iter(
        [
            CostPlan(min_runs=90, max_runs=490, summary="runs"),
            CostPlan(min_runs=90, max_runs=490, max_worker_hours=2, summary="runs and hours"),
        ]
    )
    arms = [
        ArmProgress(workload="w", label="adamw", runs=24, best_value=0.123456),
        ArmProgress(workload="w", label="a\nb", runs=0, best_value=None),
    ]
    display = progress.ProgressDisplay(plans.__next__, allow_live=True)
    display.update(build_job("loading", 0))
    display.update(build_job("tuning", 24, seconds_left=70.2, max_seconds_left=3700, arms=arms))
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", float("inf"))
    display.update(build_job("tuning", 30))
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    display.update(build_job("tuning", 31))
    display.update(build_job("tuning", 31))
    display.update(build_job("evaluating", 48))

    assert capsys.readouterr().err.splitlines() == [
        "Plan: runs",
        "loading 0/90 trials",
        "Plan: runs and hours",
        "tuning 24/90 trials, about 0:01:10 left (at most 1:01:40); "
        "adamw: 24 runs, best validation 0.1235; a b: 0 runs",
        "tuning 31/90 trials",
        "evaluating 48/90 trials",
    ]
