"""Print results, plans, jobs, trials and the catalog in a terminal, with users' text escaped."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from kenian_schemas.catalog import Catalog
from kenian_schemas.display.formatting import format_number, format_settings
from kenian_schemas.display.page import Page
from kenian_schemas.display.pages import build_page
from kenian_schemas.display.table import Table, to_single_line
from kenian_schemas.results import Result

if TYPE_CHECKING:
    from kenian_schemas.compare import CompareResult
    from kenian_schemas.jobs import JobPlan, JobSummary
    from kenian_schemas.trials import TrialRecord

_STYLES = {"better": "bold green", "worse": "bold red"}


def open_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets each sentence on one line
    return console


def escape_text(text: object, style: str = "") -> Text:
    """Return text with no markup, and no control character that a terminal would act on."""
    return Text(to_single_line(str(text)), style)


def print_error(error: Exception) -> None:
    """Print the error's notes, which hold a job's traceback, and then its message."""
    for line in "\n".join([*getattr(error, "__notes__", []), f"Error: {error}"]).split("\n"):
        print(to_single_line(line), file=sys.stderr)


def print_result(console: Console, result: Result) -> None:
    _print_page(console, build_page(result))
    if cached_count := result.provenance.cached_trials:
        console.print(f"{cached_count} of {result.provenance.trials} trials came from the cache.")


def print_compare_result(console: Console, result: CompareResult) -> None:
    """Print the comparisons. The caller prints `result.notes` as warnings."""
    _print_page(console, build_page(result.model_copy(update={"notes": []})))
    direction = "lower" if result.lower_is_better else "higher"
    baseline = result.comparisons[0].baseline
    console.print(escape_text(f"The baseline is {baseline}, and {direction} is better."))


def print_jobs(console: Console, jobs: Sequence[JobSummary]) -> None:
    rows = [
        (
            job.id,
            job.status if job.finished else f"{job.progress.stage} {job.progress.fraction:.0%}",
            f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
            job.name,
        )
        for job in jobs
    ]
    table = _render_table(Table("Jobs", ("id", "status", "submitted", "name"), rows, labels=4))
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    console.print(table if jobs else "No jobs.")


def print_plan(console: Console, plan: JobPlan) -> None:
    console.print(escape_text(plan.name, "bold"))
    console.print(escape_text(plan.summary))


def print_trials(console: Console, trials: Sequence[TrialRecord]) -> None:
    header = ("trial", "workload", "arm", "stage", "status", "seed", "validation", "test")
    rows = [
        (
            str(trial.id),
            trial.workload,
            trial.arm or "",
            trial.stage,
            _describe_status(trial),
            "" if trial.seed is None else str(trial.seed),
            format_number(trial.validation_value),
            format_number(trial.test_value),
        )
        for trial in trials
    ]
    console.print(_render_table(Table("Trials", header, rows, labels=5)) if rows else "No trials.")


def print_trial(console: Console, trial: TrialRecord) -> None:
    """Print a trial's settings, curve, output and traceback."""
    seed = None if trial.seed is None else f"seed {trial.seed}"
    labels = (trial.workload, trial.arm, seed, trial.stage, _describe_status(trial))
    console.print(escape_text(f"Trial {trial.id}: {', '.join(filter(None, labels))}", "bold"))
    if trial.settings:
        console.print(escape_text(f"Settings: {format_settings(trial.settings)}"))
    if curve := trial.curve:
        points = zip(curve.steps, curve.train_loss, curve.validation_loss, strict=False)
        rows = [
            (str(step), format_number(train), format_number(validation))
            for step, train, validation in points
        ]
        header = ("step", "training loss", "validation loss")
        console.print(_render_table(Table("Curve", header, rows, labels=0)))
    texts = {
        "Fallbacks": "\n".join(trial.outcome.fallbacks if trial.outcome else []),
        "Output": trial.output,
        "Error": trial.traceback or trial.error,
    }
    for heading, text in texts.items():
        if text:
            console.print(f"{heading}:")
            for line in text.splitlines():
                console.print(escape_text(f"  {line}"), soft_wrap=True)
    console.print()


def _describe_status(trial: TrialRecord) -> str:
    if trial.status == "running":
        return f"running {trial.progress:.0%}"
    return f"{trial.status} (cached)" if trial.cached else trial.status


def print_catalog(console: Console, catalog: Catalog) -> None:
    for kind, entries in (("workload", catalog.workloads), ("optimizer", catalog.optimizers)):
        rows = sorted((name, entry.description) for name, entry in entries.items())
        console.print(_render_table(Table(kind, (kind, ""), rows, labels=2)))


def _print_page(console: Console, page: Page) -> None:
    for finding in page.list_findings():
        console.print(escape_text(finding.sentence, _STYLES.get(finding.verdict or "", "bold")))
        if finding.verdict:
            console.print(f"Verdict: {finding.verdict}.")
        for table in finding.plain_tables:
            console.print(_render_table(table))
        for note in finding.notes:
            console.print(escape_text(f"Note: {note}"))
        if finding.notes:
            console.print()


def _render_table(table: Table) -> rich.table.Table:
    rendered = rich.table.Table(box=box.SIMPLE_HEAD, show_header=bool(table.header))
    for index, title in enumerate(table.header or [""] * table.labels):
        justify: rich.console.JustifyMethod = "left" if index < table.labels else "right"
        rendered.add_column(escape_text(title), overflow="fold", justify=justify)
    for row in table.rows:
        rendered.add_row(*map(escape_text, row))
    return rendered
