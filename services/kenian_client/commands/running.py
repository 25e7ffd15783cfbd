"""Commands that plan or start jobs, or the service that runs them."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from kenian_client.commands.options import AsJson, Force, InProcess, JobId, Plugins, Spec, Url
from kenian_client.commands.session import (
    connect_client,
    connect_for_running,
    follow_job,
    print_job_heading,
)
from kenian_client.errors import KenianError

app = typer.Typer()


@app.command("run", epilog="Example: kenian run examples/digits.json")
def run_job(
    spec: Spec,
    as_json: AsJson = False,
    plugin: Plugins = None,
    in_process: InProcess = False,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Start Ray's dashboard.")] = False,
    report: Annotated[
        Path | None, typer.Option(help="Also write the report here, as `kenian report -o` does.")
    ] = None,
    force: Force = False,
) -> None:
    """Run a job on this machine, with no service to set up."""
    from kenian_client.client import Client
    from kenian_client.spec_file import read_spec

    document = read_spec(spec)
    with Client.embedded(plugin or [], dashboard=dashboard, in_process=in_process) as client:
        job = client.submit(document, base_directory=spec.parent)
        follow_job(client, job, as_json)
        if report:
            print(f"Report: {client.save_report(job.id, report, overwrite=force)}", file=sys.stderr)


@app.command("plan", epilog="Example: kenian plan examples/digits.json")
def plan_job(
    spec: Spec,
    timing: Annotated[
        bool, typer.Option(help="Time a few steps on a worker, to give worker hours.")
    ] = True,
    as_json: AsJson = False,
    plugin: Plugins = None,
    in_process: InProcess = False,
    url: Url = None,
) -> None:
    """Print the minimum and maximum cost of a spec, without running it.

    The plan comes from the service or, if none is running, from this machine. With --json it also
    prints the spec with every default filled in.
    """
    from kenian_client.spec_file import read_spec
    from kenian_client.terminal import open_console, print_plan

    document = read_spec(spec)
    with connect_for_running(url, plugin, in_process) as client:
        plan = client.plan(document, timing=timing, base_directory=spec.parent)
    for warning in plan.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if as_json:
        print(plan.model_dump_json())
    else:
        print_plan(open_console(), plan)


@app.command("extend", epilog="Example: kenian extend 3f9c2a71b0de --seeds 12 --candidate muon")
def extend_job(
    job_id: JobId,
    seeds: Annotated[int | None, typer.Option(min=1, help="The new total of seeds.")] = None,
    candidates: Annotated[
        list[str] | None,
        typer.Option(
            "--candidate", metavar="ARM", help="An optimizer's name or an arm as JSON; repeatable."
        ),
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="The new budget in runs.")] = None,
    worker_hours: Annotated[
        float | None, typer.Option(help="The new budget in worker hours.")
    ] = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
    in_process: InProcess = False,
    url: Url = None,
) -> None:
    """Run a benchmark again with more seeds, candidates or budget, and print its result.

    The new job reuses the trials of the old one, which is left unchanged.
    """
    budget_limits = {"runs": runs, "worker_hours": worker_hours}
    budget = {unit: limit for unit, limit in budget_limits.items() if limit is not None} or None
    arms = [_parse_arm(candidate) for candidate in candidates or []]
    if not (seeds or arms or budget):
        raise KenianError("give at least one of --seeds, --candidate, --runs and --worker-hours")
    with connect_for_running(url, plugin, in_process) as client:
        job = client.extend(job_id, seeds=seeds, candidates=arms, budget=budget)
        follow_job(client, job, as_json)


def _parse_arm(text: str) -> Any:
    from kenian_schemas.strict_json import parse_json

    try:
        return parse_json(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise KenianError(f"--candidate {text} is not valid JSON: {error}") from None


@app.command("resume", epilog="Example: kenian resume 3f9c2a71b0de")
def resume_job(
    job_id: JobId,
    as_json: AsJson = False,
    plugin: Plugins = None,
    in_process: InProcess = False,
    url: Url = None,
) -> None:
    """Continue a failed or cancelled job, and print its result.

    It repeats only the trials whose code, data or hardware has changed. With --plugin, or with no
    service, it runs on this machine as with `kenian run`.
    """
    with connect_for_running(url, plugin, in_process) as client:
        follow_job(client, client.resume(job_id), as_json)


@app.command("serve")
def serve_jobs(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs KENIAN_TOKEN.")] = "127.0.0.1",
    plugin: Plugins = None,
    scheduler: Annotated[bool, typer.Option(help="Run jobs as well as accept them.")] = True,
    dashboard: Annotated[bool, typer.Option(help="Start a local Ray's dashboard.")] = True,
) -> None:
    """Serve the REST API and the web view, and run the jobs."""
    from kenian_client.local_service import serve_forever

    with suppress(KeyboardInterrupt):
        serve_forever(host, port, plugin or [], scheduler, dashboard)


@app.command("submit", epilog="Example: kenian submit examples/trace.json --wait")
def submit_job(
    spec: Spec,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it and print the result.")] = False,
    as_json: AsJson = False,
    key: Annotated[str | None, typer.Option(help="Submit only once for this key.")] = None,
    url: Url = None,
) -> None:
    """Send a job to a service, and print its id."""
    with connect_client(url) as client:
        job = client.submit(spec, idempotency_key=key)
        if wait:
            follow_job(client, job, as_json)
            return
    print_job_heading(job)
    for warning in job.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if job.cost:
        print(f"Plan: {job.cost.summary}", file=sys.stderr)
    print(job.model_dump_json() if as_json else job.id)


@app.command("catalog")
def list_catalog(as_json: AsJson = False, url: Url = None) -> None:
    """List the workloads and optimizers that a service can run.

    With --json, also their settings, defaults and bounds.
    """
    from kenian_client.terminal import open_console, print_catalog

    with connect_client(url) as client:
        if as_json:
            print(client.request("GET", "catalog").decode())
        else:
            print_catalog(open_console(), client.catalog())
