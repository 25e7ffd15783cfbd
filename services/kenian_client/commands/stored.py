"""Commands on the jobs that a service, or `kenian run`, has stored."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from kenian_client.commands.options import AsJson, Force, JobId, Url
from kenian_client.commands.session import (
    build_job_error,
    connect_for_reading,
    print_result_document,
    print_stored_result,
)
from kenian_client.errors import JobError

app = typer.Typer()

Wait = Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")]
# Copies of the types in `kenian_schemas.jobs`, whose import would slow `--help`.
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind = Literal["benchmark", "trace"]


@app.command("jobs")
def list_jobs(
    status: Annotated[Status | None, typer.Option(help="Only jobs with this status.")] = None,
    kind: Annotated[Kind | None, typer.Option(help="Only jobs of this kind.")] = None,
    name: Annotated[str | None, typer.Option(help="Part of the name, id or file name.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List jobs, the newest first."""
    with connect_for_reading(url) as client:
        jobs = client.jobs(status=status, kind=kind, name=name, limit=limit)
    if as_json:
        print(f"[{','.join(job.model_dump_json() for job in jobs)}]")
    else:
        from kenian_client.terminal import open_console, print_jobs

        print_jobs(open_console(), jobs)


@app.command("results")
def show_results(
    job_id: JobId,
    wait: Wait = False,
    as_json: AsJson = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Accept the partial result of a failed job.")
    ] = False,
    url: Url = None,
) -> None:
    """Print a job's result, or the partial result of a failed or cancelled job."""
    with connect_for_reading(url) as client:
        if wait:
            with suppress(JobError):
                client.wait(job_id)
        if partial:
            print_result_document(client.results(job_id, partial=True), as_json)
        else:
            print_stored_result(client, job_id, as_json)


@app.command("report", epilog="Example: kenian report 3f9c2a71b0de --output paper/kenian")
def save_report(
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A directory; or FILE.html for the page alone, or FILE.zip. By default "
            "kenian-report-ID.",
        ),
    ] = None,
    force: Force = False,
    wait: Wait = False,
    url: Url = None,
) -> None:
    """Write a job's report, figures and tables.

    The report is one self-contained HTML file, whose path is printed. Beside it go the figures as
    SVG and PDF, the seeds and trials as CSV, and the tables as Markdown and LaTeX.
    """
    with connect_for_reading(url) as client:
        if wait:
            client.wait(job_id)
        print(client.save_report(job_id, output, overwrite=force))
        if (job := client.job(job_id)).status != "succeeded":
            raise build_job_error(job)


@app.command("cancel")
def cancel_job(job_id: JobId, url: Url = None) -> None:
    """Stop a job."""
    with connect_for_reading(url) as client:
        print(f"Job {client.cancel(job_id).id} is cancelled.")


@app.command("delete")
def delete_job(job_id: JobId, url: Url = None) -> None:
    """Delete a finished job with its results and files."""
    with connect_for_reading(url) as client:
        client.delete(job_id)
        print(f"Job {job_id} is deleted.")
