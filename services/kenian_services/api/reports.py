"""A job's page and report. They are under /v1, so they need the token."""

import threading
from collections import OrderedDict
from pathlib import PurePosixPath
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import HTMLResponse

from kenian_schemas.results import RESULT
from kenian_services.api.backend import UsesBackend
from kenian_services.api.jobs import ExistingJob, load_result
from kenian_services.api.problems import describe_content, describe_errors
from kenian_services.web import html
from kenian_services.web.report import JobReport

router = APIRouter(prefix="/jobs/{id}", tags=["reports"], responses=describe_errors(404, 409))

_MAX_CACHED_REPORTS = 4
_MEDIA_TYPES = {
    ".html": "text/html",
    ".svg": "image/svg+xml",
    ".pdf": "application/pdf",
    ".csv": "text/csv",
    ".md": "text/markdown",
    ".tex": "text/x-tex",
    ".json": "application/json",
}


class ReportCache:
    """An LRU cache of reports by job id and end time, since each figure is a separate request."""

    def __init__(self) -> None:
        self.reports: OrderedDict[object, JobReport] = OrderedDict()
        self.lock = threading.Lock()


def _load_report(job: ExistingJob, backend: UsesBackend, request: Request) -> JobReport:
    cache: ReportCache = request.app.state.reports
    key = job.id, job.finished_at
    with cache.lock:
        if key not in cache.reports:
            result = RESULT.validate_json(load_result(job, backend))
            cache.reports[key] = JobReport(job, result)
            if len(cache.reports) > _MAX_CACHED_REPORTS:
                cache.reports.popitem(last=False)
        cache.reports.move_to_end(key)
        return cache.reports[key]


UsesReport = Annotated[JobReport, Depends(_load_report)]


@router.get("/page", response_class=Response, responses=describe_content("text/html"))
def get_page(report: UsesReport, comparison: Annotated[int, Query(ge=1)] = 1) -> Response:
    """Return the result as the web view's HTML fragment, with placeholders for its figures."""
    if comparison > len(report.page.findings):
        raise HTTPException(404, f"the job's comparisons end at {len(report.page.findings)}")
    return HTMLResponse(html.render_fragment(report.page, comparison))


@router.get("/report", response_class=Response, responses=describe_content("text/html"))
def get_report(report: UsesReport) -> Response:
    """Return the report as one self-contained HTML file."""
    return get_report_file(report, "report.html")


@router.get("/report.zip", response_class=Response, responses=describe_content("application/zip"))
def get_report_archive(report: UsesReport, job: ExistingJob) -> Response:
    """Return a ZIP of the HTML report, each figure as SVG and PDF, the CSVs and the tables."""
    headers = {"Content-Disposition": f'attachment; filename="kenian-report-{job.id}.zip"'}
    return Response(report.build_archive(), headers=headers, media_type="application/zip")


@router.get(
    "/report/{file}", response_class=Response, responses=describe_content(*_MEDIA_TYPES.values())
)
def get_report_file(
    report: UsesReport,
    file: Annotated[str, Path(examples=["effect.pdf", "seeds.csv", "tables.tex"])],
) -> Response:
    """Return one file of the report."""
    if file not in report.files:
        names = ", ".join(list(report.files)[:40])
        raise HTTPException(404, f"the report has no file {file[:80]!r}; it has {names}")
    suffix = PurePosixPath(file).suffix
    headers = {"Content-Security-Policy": html.build_report_policy()} if suffix == ".html" else {}
    return Response(report.files[file](), headers=headers, media_type=_MEDIA_TYPES[suffix])
