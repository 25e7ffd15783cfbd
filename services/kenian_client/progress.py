"""A job's cost and progress on standard error: a live bar in a terminal, and lines in a log."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from kenian_schemas.display.formatting import format_number
from kenian_schemas.display.table import to_single_line
from kenian_schemas.jobs import JobSummary, Progress
from kenian_schemas.plans import CostPlan

if TYPE_CHECKING:
    from rich.live import Live

LOG_INTERVAL_SECONDS = 30


class ProgressDisplay:
    """Shows each state that is passed to `update`.

    A log gets a line at each new stage, and one every `LOG_INTERVAL_SECONDS` while trials finish.

    Args:
        get_cost: Returns the job's current cost plan. It is called at each new stage, until the
            plan has worker hours.
        allow_live: Whether to show a live bar in a terminal or a notebook. The bar interferes with
            a debugger.
    """

    def __init__(self, get_cost: Callable[[], CostPlan | None], *, allow_live: bool) -> None:
        self._get_cost = get_cost
        self._allows_live = allow_live
        self._live: Live | None = None
        self._cost: CostPlan | None = None
        self._stage: str | None = None
        self._printed_lines: set[str] = set()
        self._logged_at, self._logged_trial_count = 0.0, 0

    def update(self, job: JobSummary) -> None:
        is_new_stage = job.progress.stage != self._stage
        if self._stage is None and self._allows_live:
            self._live = _start_live_display()
        self._stage = job.progress.stage
        if is_new_stage and not (self._cost and self._cost.max_worker_hours is not None):
            self._cost = self._get_cost()
        lines = [f"Warning: {warning}" for warning in job.warnings]
        for line in lines + ([f"Plan: {self._cost.summary}"] if self._cost else []):
            if line not in self._printed_lines:
                self._printed_lines.add(line)
                print(to_single_line(line), file=sys.stderr)
        if self._live:
            _draw_progress(self._live, job.progress)
        elif not job.finished and (is_new_stage or self._is_log_line_due(job.progress)):
            self._logged_at, self._logged_trial_count = time.monotonic(), job.progress.trials_done
            line = "; ".join([format_status(job.progress), *format_arms(job.progress)])
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _is_log_line_due(self, progress: Progress) -> bool:
        is_overdue = time.monotonic() - self._logged_at >= LOG_INTERVAL_SECONDS
        return is_overdue and progress.trials_done != self._logged_trial_count


def format_status(progress: Progress) -> str:
    """Return a line such as `tuning 24/90 trials, about 0:01:10 left (at most 0:06:00)`."""
    text = progress.stage
    if progress.trials_total:
        text += f" {progress.trials_done}/{progress.trials_total} trials"
    if progress.seconds_left is not None:
        time_left = _format_duration(progress.seconds_left)
        max_time_left = _format_duration(progress.max_seconds_left or progress.seconds_left)
        text += f", about {time_left} left"
        text += f" (at most {max_time_left})" if max_time_left != time_left else ""
    return text


def format_arms(progress: Progress) -> list[str]:
    """Return a line for each arm, with its finished runs and its best validation value."""
    is_suite = len({arm.workload for arm in progress.arms}) > 1
    lines = []
    for arm in progress.arms:
        line = f"{arm.label}{f' on {arm.workload}' if is_suite else ''}: {arm.runs} runs"
        if arm.best_value is not None:
            line += f", best validation {format_number(arm.best_value)}"
        lines.append(to_single_line(line))
    return lines


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _start_live_display() -> Live | None:
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return None
    live = Live(console=console, transient=True, redirect_stdout=False)
    live.start()
    return live


def _draw_progress(live: Live, progress: Progress) -> None:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid()
    grid.add_row(ProgressBar(total=1, completed=progress.fraction, width=40))
    for line in (format_status(progress), *format_arms(progress)):
        grid.add_row(Text(line))
    live.update(grid)
