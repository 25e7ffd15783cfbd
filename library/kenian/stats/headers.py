"""Recognize a table's header row, and the headers that name seeds, arms and metadata."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kenian.stats.exports import RUN_NAME_HEADERS, normalize_header, split_run_names
from kenian.tables import DecimalMark, Table, normalize_name

ARM_HEADERS = (
    *("arm", "optimizer", "optimiser", "optim", "opt", "method", "algorithm", "algo", "variant"),
    "condition",
)
WORKLOAD_HEADERS = ("workload", "dataset", "data set", "task", "benchmark")
METADATA_HEADERS = {
    *("unnamed 0", "index", "id", "run", "run id", "trial", "step", "steps", "epoch", "epochs"),
    *("lr", "learning rate", "weight decay", "batch size", "time", "seconds", "runtime"),
    *("duration", "timestamp", "start time", "end time", "created", "experiment id", "sweep"),
    *("note", "notes", "comment", "comments", "remark", "remarks", "tags", "user", "p value"),
    *("wall time", "global step", "iteration", "iter", "trial id"),
}
SUMMARY_HEADERS = {"mean", "average", "avg", "median", "total", "min", "max", "best"}
SEED_HEADER = re.compile(r"(?:seed ?)?(\d{1,40})")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The caller's options. A column that is None is found by its usual headers."""

    metric: str | None = None
    arms: Sequence[str] | None = None
    seed_column: str | None = None
    arm_column: str | None = None
    workload_column: str | None = None
    decimal: DecimalMark | None = None


def extract_run_seeds(table: Table, choices: TableOptions) -> tuple[Table, int | None]:
    headers = list(map(normalize_header, table.names))
    if choices.seed_column:
        seed_indices = [
            i for i, h in enumerate(headers) if h == normalize_header(choices.seed_column)
        ]
    else:
        seed_indices = [index for index, header in enumerate(headers) if "seed" in header.split()]
    requested_headers = [normalize_header(choices.arm_column)] if choices.arm_column else []
    name_indices = [
        index
        for name in (*requested_headers, *RUN_NAME_HEADERS, *ARM_HEADERS)
        if name in headers and (index := headers.index(name)) not in seed_indices
    ]
    return split_run_names(
        table, name_indices, min(seed_indices, key=lambda i: len(headers[i]), default=None)
    )


def is_header_row(choices: TableOptions, row: list[str]) -> bool:
    if choices.seed_column:
        return normalize_name(choices.seed_column) in map(normalize_name, row)
    headers = list(map(normalize_header, row[:1000]))
    # A data row may hold a run name such as `adamw-seed0`; a header holds several, and no number.
    seed_count = sum(bool(re.search(r"\bseed ?\d", header)) for header in headers)
    has_numbers = any(header.replace(" ", "").isdecimal() for header in headers)
    return (seed_count > 1 and not has_numbers) or any(
        header in (*ARM_HEADERS, "config", "name", "run") or re.search(r"\bseed(?! ?\d)", header)
        for header in headers
    )
