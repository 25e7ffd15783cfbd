"""Arguments and options that several commands take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kenian_client.errors import KenianError


def _complete_job_id(ctx: typer.Context, incomplete: str) -> Iterator[tuple[str, str]]:
    from kenian_client.commands.session import connect_for_reading

    with suppress(KenianError), connect_for_reading(ctx.params.get("url")) as client:
        jobs = client.jobs(limit=200)
        yield from ((job.id, job.status) for job in jobs if job.id.startswith(incomplete))


Spec = Annotated[
    Path,
    typer.Argument(
        help="A JSON or YAML spec, a saved result to run again, or - for standard input."
    ),
]
JobId = Annotated[
    str,
    typer.Argument(
        metavar="ID", help="A job's id, as `kenian jobs` lists it.", autocompletion=_complete_job_id
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the JSON document and nothing else.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", help="A Python file that registers optimizers or workloads; repeatable."
    ),
]
InProcess = Annotated[
    bool,
    typer.Option("--in-process", help="Run trials in this process, without Ray."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]
Url = Annotated[
    str | None,
    typer.Option(help="The service; by default KENIAN_URL, or else http://127.0.0.1:8000."),
]
