"""Write a result's numbers as CSV at full precision, with spreadsheet formulas escaped."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress

from kenian_schemas.display.comparison_page import get_arms
from kenian_schemas.display.formatting import format_settings
from kenian_schemas.display.table import to_single_line
from kenian_schemas.results import ArmResult, BenchmarkResult, Result
from kenian_schemas.trace_results import TraceResult

type _Rows = Iterator[Sequence[object]]

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def list_csv_writers(result: Result) -> dict[str, Callable[[], str]]:
    """Return, by file name, a function that returns each CSV file of `result`."""
    if isinstance(result, BenchmarkResult):
        rows = {
            "seeds.csv": partial(_list_runs, result),
            "trials.csv": partial(_list_trials, result),
        }
    else:
        rows = {"parameters.csv": partial(_list_parameters, result)}
        rows |= {"seeds.csv": partial(_list_estimates, result)} if result.methods else {}
    return {name: partial(_write_csv, list_rows) for name, list_rows in rows.items()}


def _list_runs(result: BenchmarkResult) -> _Rows:
    """Yield a long table of the verdict runs, which `kenian compare` can read."""
    has_metric = result.spec.metric != "loss"
    yield (
        *("workload", "arm", "seed", "test_loss", "test_accuracy", "validation_loss"),
        *("steps", "train_seconds", "gradient_evaluations", "peak_memory_bytes"),
        *("metric", "value") * has_metric,
        "tuned",
    )
    for workload, arms in _group_paired_arms(result).items():
        for arm in arms:
            for run in arm.runs:
                outcome = run.outcome
                loss = math.nan if outcome.test_loss is None else outcome.test_loss
                value = math.nan if outcome.test_value is None else outcome.test_value
                yield (
                    *(workload, arm.label, run.seed, loss, outcome.test_accuracy),
                    *(outcome.validation_loss, arm.steps, outcome.train_seconds),
                    *(outcome.gradient_evaluations, outcome.peak_memory_bytes),
                    *(f"test {result.spec.metric}", value) * has_metric,
                    format_settings(run.tuned or arm.tuned),
                )


def _group_paired_arms(result: BenchmarkResult) -> dict[str, list[ArmResult]]:
    """Group the arms that can be paired with each other, under their workload's name.

    A workload's comparisons may differ in protocol, seeds or execution path. Its groups then have
    that difference after the name.
    """
    groups: dict[str, dict[tuple[str, ...], dict[str, ArmResult]]] = {}
    for comparison in result.comparisons:
        baseline, candidate = get_arms(result, comparison)
        key: tuple[str, ...] = (
            "packed" if baseline.packed else "single",
            comparison.protocol or "",
            f"{len(comparison.seeds)} seeds",
        )
        arms = groups.setdefault(comparison.workload, {}).setdefault(key, {})
        arms |= {baseline.label: baseline, candidate.label: candidate}
    named_groups = {}
    for workload, arms_by_key in groups.items():
        is_varying = [len(set(values)) > 1 for values in zip(*arms_by_key, strict=True)]
        for key, arms in arms_by_key.items():
            suffix = ", ".join(compress(key, is_varying))
            named_groups[f"{workload} ({suffix})" if suffix else workload] = list(arms.values())
    return named_groups


def _list_trials(result: BenchmarkResult) -> _Rows:
    rows = result.to_rows()
    yield list(rows[0])
    yield from (list(row.values()) for row in rows)


def _list_parameters(result: TraceResult) -> _Rows:
    yield ("parameter", "trace")
    yield from result.per_parameter.items()


def _list_estimates(result: TraceResult) -> _Rows:
    yield ("method", "at_equal", "seed", "estimate", "products", "seconds")
    for method in result.methods:
        runs = method.runs
        for seed, run in enumerate(zip(runs.values, runs.products, runs.seconds, strict=True)):
            yield (method.label, runs.basis, seed, *run)


def _write_csv(list_rows: Callable[[], Iterable[Sequence[object]]]) -> str:
    text = io.StringIO()
    # Quoting all text keeps a semicolon in a name from starting a new cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_cell, row) for row in list_rows())
    return text.getvalue()


def _escape_cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = to_single_line(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
