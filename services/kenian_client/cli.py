"""The `kenian` command."""

import io
import signal
import sys
from typing import Annotated, NoReturn

import typer

from kenian_client.commands import comparing, running, stored, trials
from kenian_client.errors import KenianError

app = typer.Typer(
    epilog="Exit status: 0 done; 1 the job failed, was cancelled or has no results; 2 bad input; "
    "3 the service cannot be reached or started; 130 interrupted.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (running, stored, trials, comparing):
    app.add_typer(group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("kenian"))
        raise typer.Exit


@app.callback()
def _read_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Paired-seed optimizer benchmarks and curvature traces.

    \b
    Start with one of:
      kenian run examples/digits.json     is Kenian better than a tuned AdamW?
      kenian serve                        the web view and the REST API
      kenian compare examples/runs.csv    a verdict on runs made elsewhere
    """


def main() -> NoReturn:
    # Clean up as after Ctrl-C, unless the signal is ignored, as under nohup.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # ASCII locales cannot encode every label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kenian")
    except KenianError as error:
        from kenian_client.terminal import print_error

        print_error(error)
        sys.exit(error.exit_status)
    sys.exit(0)
