"""Normalize the exports of W&B, MLflow and TensorBoard: prefixes, states, charts and run names."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from kenian.stats.names import split_words
from kenian.tables import Table, TableError, normalize_name, quote_text
from kenian.tables.errors import require_cells

FINISHED = {
    *("", "finished", "completed", "complete", "done", "ok", "success", "succeeded"),
    "terminated",  # Ray Tune's word for a trial that ran to its end
}
UNFINISHED = {"crashed", "failed", "killed", "running", "pending", "scheduled", "error", "diverged"}
_PREFIXES = {
    *("params", "param", "parameters", "config", "cfg", "args", "hparams", "metrics", "summary"),
    *("tags", "mlflow", "attributes", "trainer"),
}
_SUFFIXES = {"name", "type", "class", "target"}

STEP_HEADERS = ("step", "global step", "iteration", "iter", "epoch")
RUN_NAME_HEADERS = (
    *("name", "run", "runname", "display", "experiment", "dir", "logdir", "log dir", "path"),
)
_SEPARATORS = " _-./=:,"
# In order of preference. The last, a bare number, needs a seed column that confirms it.
_SEED_PATTERNS = [
    re.compile(rf"[-_./,: ]*{prefix}(\d{{1,40}})(?!\d|[.,]\d|e-?\d)", re.IGNORECASE)
    for prefix in (r"(?<![a-z])seed[-_=: ]?", r"(?<![a-z\d])s", r"[-_/ ](?=\d+$)")
]


def normalize_header(name: str) -> str:
    """Remove a tracker's prefix and suffix: `params.optimizer.name` becomes `optimizer`."""
    name_words = split_words(name)
    while len(name_words) > 1 and name_words[0] in _PREFIXES:
        del name_words[0]
    return " ".join(
        name_words[:-1] if len(name_words) > 1 and name_words[-1] in _SUFFIXES else name_words
    )


def find_state_column(table: Table) -> int | None:
    for index, name in enumerate(table.names):
        if normalize_header(name) in ("state", "status", "run state", "run status"):
            states = set(map(normalize_name, table.get_column(index).read_texts())) - {""}
            if states & (FINISHED | UNFINISHED):
                return index
    return None


def unpack_dictionaries(table: Table, max_cells: int) -> Table:
    """Expand W&B's `config` and `summary` dictionaries into one column per key."""
    names: list[str] = []
    columns = []
    for index, name in enumerate(table.names):
        runs = (
            _parse_dictionaries(table.get_column(index).read_texts())
            if name in ("config", "summary")
            else []
        )
        keys = dict.fromkeys(key for run in runs for key in run)
        require_cells(len(table.rows), len(names) + len(keys), max_cells)
        names += [f"{name}.{key}" for key in keys] or [name]
        unpacked = [pa.array([run.get(key, "") for run in runs]) for key in keys]
        columns += unpacked or [table.cells.column(index)]
    return replace(table, names=names, cells=pa.table(columns, list(map(str, range(len(names))))))


def unpivot_chart(table: Table) -> Table:
    """Convert a chart's export, with a column for each run, to a row for each logged value.

    W&B names such a column `RUN - METRIC`, and adds one each with `__MIN` and `__MAX`.
    """
    headers, all_names = list(map(normalize_header, table.names)), set(table.names)
    step_index = next((headers.index(name) for name in STEP_HEADERS if name in headers), None)
    series = {
        index: name.rpartition(" - ")[::2] if " - " in name else (name, "value")
        for index, name in enumerate(table.names)
        if not name.endswith(("__MIN", "__MAX")) and " - _" not in name
        if f"{name}__MIN" in all_names
        or (step_index is not None and _SEED_PATTERNS[0].sub("", name) not in ("", name))
    }
    # Columns such as `loss_seed0` that differ only in the seed are not runs of a chart.
    if len({_SEED_PATTERNS[0].sub("", run) for run, _ in series.values()}) < 2:
        return table
    steps = table.get_column(step_index or 0).read_texts()
    points = [
        (row, run, metric, steps[row], text)
        for index, (run, metric) in series.items()
        for row, text in enumerate(table.get_column(index).read_texts())
        if text or not row  # keep one row of a run that has no values
    ]
    rows, *columns = zip(*points, strict=True)
    names = ["run", "metric", "step", "value"]
    cells = pa.table(list(map(pa.array, columns)), names)
    return replace(table, names=names, cells=cells, rows=table.rows[list(rows)])


def split_run_names(
    table: Table, name_indices: Sequence[int], seed_index: int | None
) -> tuple[Table, int | None]:
    """Split run names such as `adamw-seed0` into an arm and a seed.

    Returns:
        The table and the index of the first of `name_indices` that holds such names, or None. In
        that column the arm replaces the name. A seed column is added if there is none.
    """
    state_index = find_state_column(table)
    states = (
        [""] * len(table.rows)
        if state_index is None
        else table.get_column(state_index).read_texts()
    )
    finished_rows = [row for row, state in enumerate(states) if normalize_name(state) in FINISHED]
    seeds = None if seed_index is None else table.get_column(seed_index).read_texts()
    for index in name_indices:
        names = table.get_column(index).read_texts()
        for pattern in _SEED_PATTERNS[: 2 if seeds is None else 3]:
            matches = [pattern.search(name[:400]) for name in names]
            invalid_rows = [
                row
                for row in finished_rows
                if not (match := matches[row])
                or (seeds is not None and seeds[row].removesuffix(".0") != str(int(match[1])))
            ]
            if finished_rows and not invalid_rows:
                return _replace_run_names(table, index, names, matches, seeds is None), index
            if seeds is None and 2 * len(invalid_rows) < len(finished_rows):
                row = invalid_rows[0]
                raise TableError(
                    f"Row {table.rows[row]}: the run name {quote_text(names[row])} has no seed, "
                    "unlike the others. Rename the run, delete the row, or add a seed column."
                )
    return table, None


def _replace_run_names(
    table: Table, index: int, names: list[str], matches: list[re.Match[str] | None], add_seeds: bool
) -> Table:
    arms = [
        (name[: match.start()] + name[match.end() :]).strip(_SEPARATORS) if match else ""
        for name, match in zip(names, matches, strict=True)
    ]
    cells = table.cells.set_column(index, str(index), pa.array(arms))
    if not add_seeds:
        return replace(table, cells=cells)
    table.notes.append(f"Seeds were read from the run names in {quote_text(table.names[index])}.")
    seeds = pa.array([match[1] if match else "" for match in matches])
    return replace(table, names=[*table.names, "seed"], cells=cells.append_column("seed", seeds))


def _parse_dictionaries(texts: list[str]) -> list[dict[str, str]]:
    try:  # parsed, never evaluated; `literal_eval` would reject the nan of a diverged run
        trees = [ast.parse(text or "{}", mode="eval").body for text in texts]
        runs = [dict(_flatten_dictionary(tree, "")) for tree in trees if isinstance(tree, ast.Dict)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return runs if len(runs) == len(texts) else []


def _flatten_dictionary(tree: ast.Dict, prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in zip(tree.keys, tree.values, strict=True):
        path = prefix + _format_node(name or value)
        if isinstance(value, ast.Dict):
            yield from _flatten_dictionary(value, f"{path}.")
        else:
            yield path, _format_node(value)


def _format_node(node: ast.expr) -> str:
    text = str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
    return text.encode(errors="replace").decode()
