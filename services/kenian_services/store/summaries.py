"""Store the partial result, headline and traceback of a failed or cancelled job."""

import logging

import sqlalchemy as sa

from kenian_schemas.results import RESULT, BenchmarkResult
from kenian_schemas.specs import BenchmarkSpec
from kenian_schemas.tasks import TrainingOutcome
from kenian_services.planning.planner import compute_partial_result
from kenian_services.store.database import Database
from kenian_services.store.documents import MAX_TRACEBACK_LENGTH, sanitize_text
from kenian_services.store.legacy_results import recompute_partial_result
from kenian_services.store.lifecycle import save_result, update_job
from kenian_services.store.plans import History, Plans
from kenian_services.store.tables import jobs, results

log = logging.getLogger(__name__)


def summarize_ended_job(database: Database, plans: Plans, job_id: str) -> None:
    """Store the job's partial result, headline and traceback, and clear `needs_summary`.

    This runs the planner, so it happens on the first read of the job and not in the transaction
    that ends it. A partial result from before a resume stays if it has more comparisons.
    """
    if (history := plans.load_history(job_id)) is None:
        return
    with database.read() as connection:  # every job since schema 0003 has a cost
        is_legacy = connection.scalar(sa.select(jobs.c.cost).where(jobs.c.id == job_id)) is None
    result = _compute_partial_result(history, is_legacy=is_legacy)
    job_query = sa.select(*jobs.c["error", "traceback"]).where(
        jobs.c.id == job_id, jobs.c.needs_summary, jobs.c.resumes == history.resumes
    )
    with database.write() as connection:
        if (job := connection.execute(job_query.with_for_update()).first()) is None:
            return
        document = connection.scalar(
            sa.select(results.c.document).where(results.c.job_id == job_id)
        )
        previous = RESULT.validate_json(document) if document else None
        if isinstance(previous, BenchmarkResult) and (
            result is None or len(previous.comparisons) > len(result.comparisons)
        ):
            result = previous
        elif result:
            save_result(connection, job_id, result.model_dump_json())
        update_job(
            connection,
            job_id,
            needs_summary=False,
            headline=result and result.summary,
            traceback=job.traceback or _find_traceback(history, job.error or ""),
        )


def _compute_partial_result(history: History, *, is_legacy: bool) -> BenchmarkResult | None:
    if not history.finished or not isinstance(history.spec, BenchmarkSpec):
        return None
    compute_result = recompute_partial_result if is_legacy else compute_partial_result
    try:
        result = compute_result(history.spec, history.finished)
    except Exception:  # the planner error that failed the job must not fail reads of the job
        log.exception("computing the partial result failed", extra={"job": history.job_id})
        return None
    return result if isinstance(result, BenchmarkResult) else None


def _find_traceback(history: History, job_error: str) -> str | None:
    """Return the traceback of the first trial whose error `job_error` quotes."""
    for finished in history.finished.values():
        if isinstance(finished.outcome, TrainingOutcome):
            for trial in finished.outcome.trials:
                if trial.error and trial.traceback and trial.error in job_error:
                    return sanitize_text(trial.traceback, MAX_TRACEBACK_LENGTH)
    return None
