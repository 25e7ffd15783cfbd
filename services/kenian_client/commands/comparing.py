"""The `compare` command, for runs trained outside Kenian. It needs no service."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from kenian_client.commands.options import AsJson
from kenian_client.errors import KenianError

app = typer.Typer()

_FLAG_HINTS = {
    "lower_is_better": "--higher-is-better or --lower-is-better",
    "margin": "--margin",
    "metric": "--metric",
    "arms": "--arm for each",
    "seed_column": "--seed-column",
    "arm_column": "--arm-column",
    "unfinished": "--unfinished diverged or --unfinished skip",
    "decimal_comma": "--decimal-comma or --decimal-point",
}


class _PandasBlocker:
    """Fails PyArrow's optional import of pandas, which would take a quarter of the run time."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


@app.command("compare", epilog="Example: kenian compare examples/runs.csv")
def compare_runs(
    file: Annotated[Path, typer.Argument(help="A CSV or Parquet file, or - for standard input.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="By default the first arm in the file.")
    ] = None,
    lower_is_better: Annotated[
        bool | None,
        typer.Option(
            "--lower-is-better/--higher-is-better",
            help="Needed unless the values are a loss or an error.",
            show_default=False,
        ),
    ] = None,
    margin: Annotated[
        str,
        typer.Option(
            metavar="FRACTION", help="The relative equivalence margin, such as 0.01 or 1%."
        ),
    ] = "1%",
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column of values, or acc for adamw_acc, lion_acc."),
    ] = None,
    arms: Annotated[
        list[str] | None,
        typer.Option("--arm", metavar="ARM", help="Repeat it for each arm. By default all."),
    ] = None,
    seed_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="If it is not called seed.")
    ] = None,
    arm_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="If it is not called arm or optimizer.")
    ] = None,
    workload_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Compare separately for each of its values.")
    ] = None,
    unfinished: Annotated[
        Literal["diverged", "skip", "keep"] | None,
        typer.Option(help="A crashed run loses its pair, takes its seed out, or counts as it is."),
    ] = None,
    decimal_comma: Annotated[
        bool | None,
        typer.Option(
            "--decimal-comma/--decimal-point", help="Whether 3,160 is 3.16.", show_default=False
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare per-seed results that were made elsewhere.

    Runs are paired by seed, never by row order. Write nan for a run that diverged.

    \b
    Wide:                     Long:
      seed,adamw,kenian         optimizer,seed,loss
      0,3.1605,3.0479           adamw,0,3.1605
      1,3.1043,3.0781           kenian,0,3.0479
    """
    sys.meta_path.insert(0, _PandasBlocker())
    from kenian.stats import TableError, compare_table
    from kenian.stats.layout import MAX_TABLE_BYTES
    from kenian_schemas.compare import CompareResult

    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
            content = source.read(MAX_TABLE_BYTES + 1)
        comparison = compare_table(
            content,
            baseline=baseline,
            lower_is_better=lower_is_better,
            margin=margin,
            metric=metric,
            arms=arms,
            unfinished=unfinished,
            seed_column=seed_column,
            arm_column=arm_column,
            workload_column=workload_column,
            decimal_comma=decimal_comma,
        )
    except OSError as error:
        raise KenianError(f"cannot read {file}: {error.strerror}") from None
    except TableError as error:
        hint = f" Use {_FLAG_HINTS[error.setting]}." if error.setting in _FLAG_HINTS else ""
        raise KenianError(f"{file}: {error}{hint}") from None
    result = CompareResult.model_validate(comparison, from_attributes=True)
    for note in result.notes:  # names in notes are quoted, so they hold no control character
        print(f"Warning: {note}", file=sys.stderr)
    if as_json:
        print(result.model_dump_json(ensure_ascii=True))
    else:
        from kenian_client.terminal import open_console, print_compare_result

        print_compare_result(open_console(), result)
