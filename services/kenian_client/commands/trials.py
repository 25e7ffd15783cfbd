"""Commands that inspect or export a job's trials."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from kenian_client.commands.options import AsJson, Force, JobId, Url
from kenian_client.commands.session import connect_for_reading

app = typer.Typer()

# Copies of the types in `kenian_schemas.trials` and `exports`, whose import would slow `--help`.
TrialStatus = Literal[
    "queued", "running", "succeeded", "diverged", "stopped", "failed", "cancelled"
]
Tracker = Literal["tensorboard", "mlflow", "wandb"]


@app.command("logs", epilog="Example: kenian logs 3f9c2a71b0de --arm muon --details")
def show_logs(
    job_id: JobId,
    trial_id: Annotated[
        int | None, typer.Argument(metavar="[TRIAL]", help="Show this trial in detail.")
    ] = None,
    workload: Annotated[str | None, typer.Option(help="Only this workload's trials.")] = None,
    arm: Annotated[str | None, typer.Option(help="Only this arm's trials.")] = None,
    status: Annotated[TrialStatus | None, typer.Option(help="Only trials in this state.")] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Show each trial's curve, output and traceback.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List a job's trials, or show their settings, curves, output and tracebacks.

    It works while the job runs.
    """
    from kenian_client.terminal import open_console, print_trial, print_trials

    with connect_for_reading(url) as client:
        if trial_id is not None:
            trials = [client.get_trial(job_id, trial_id)]
        else:
            trials = client.list_trials(
                job_id, workload=workload, arm=arm, status=status, details=details or as_json
            )
    console = open_console()
    if as_json:
        print(f"[{','.join(trial.model_dump_json() for trial in trials)}]")
    elif trials and (trial_id is not None or details):
        for trial in trials:
            print_trial(console, trial)
    else:
        print_trials(console, trials)


@app.command("export", epilog="Example: kenian export 3f9c2a71b0de --to tensorboard")
def export_job(
    job_id: JobId,
    to: Annotated[Tracker, typer.Option(help="Needs the extra of the same name.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A directory; by default kenian-TRACKER.")
    ] = None,
    verdict_only: Annotated[
        bool, typer.Option("--verdict-only", help="Leave out the tuning trials.")
    ] = False,
    url: Url = None,
) -> None:
    """Write a benchmark's trials as an experiment tracker's runs, and print their location.

    W&B runs are written offline, for `wandb sync`. Without --output, MLflow runs go to
    MLFLOW_TRACKING_URI if that is set.
    """
    with connect_for_reading(url) as client:
        print(client.export(job_id, to, output, verdict_only=verdict_only))


@app.command("weights")
def download_weights(
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A directory; by default kenian-weights-ID."),
    ] = None,
    force: Force = False,
    url: Url = None,
) -> None:
    """Download the weights of a job with "save_weights": true, and print their paths."""
    with connect_for_reading(url) as client:
        print(*client.save_weights(job_id, output, overwrite=force), sep="\n")
