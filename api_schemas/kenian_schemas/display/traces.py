"""The tables of a trace estimate."""

from kenian_schemas.display.formatting import (
    MISSING,
    format_count,
    format_intervals,
    format_number,
    format_numbers,
    format_percentages,
)
from kenian_schemas.display.table import Table, transpose_columns
from kenian_schemas.trace_results import TraceResult


def build_estimate_table(result: TraceResult) -> Table:
    cells = {
        "matrix": result.operator,
        "estimator": result.method,
        "trace": format_number(result.value, 6),
        "95% interval": format_intervals([result.interval], 6)[0] if result.stderr else "exact",
        "data samples": format_count(result.samples),
        "matrix-vector products": format_count(result.products),
        "time (s)": format_number(result.seconds, 3),
    }
    caption = "The interval covers the estimator's randomness, and not the choice of data samples."
    return Table("Estimate", list(cells), [list(cells.values())], caption, labels=2)


def build_breakdown_table(
    result: TraceResult, unit: str = "layer", max_rows: int | None = None
) -> Table:
    """Return the `max_rows` largest traces by `unit` ("layer" or "parameter"), in model order."""
    traces = result.per_layer if unit == "layer" else result.per_parameter
    selected = set(sorted(traces, key=lambda name: -abs(traces[name]))[:max_rows])
    names = [name for name in traces if name in selected]
    rows = transpose_columns(
        [name or "(model)" for name in names],
        format_numbers(traces[name] for name in names),
        format_percentages(traces[name] / result.value if result.value else None for name in names),
    )
    heading = unit if len(names) == len(traces) else f"{len(names)} largest {unit}s"
    return Table(f"By {unit}", [heading, "trace", "of the total"], rows)


def build_training_table(result: TraceResult) -> Table:
    points = result.along_training
    columns = {
        "step": [format_count(point.at) for point in points],
        "trace": format_numbers(point.value for point in points),
        "95% interval": format_intervals([point.interval for point in points], 4),
    }
    spectra = [snapshot.eigenvalues for snapshot in result.snapshots if snapshot.eigenvalues]
    if spectra:
        columns["largest eigenvalue"] = format_numbers(spectrum.values[0] for spectrum in spectra)
    return Table("Along training", list(columns), transpose_columns(*columns.values()))


def build_estimator_table(result: TraceResult) -> Table:
    methods = result.methods
    variances = format_numbers((method.variance or None for method in methods), 3)
    columns = {
        "estimator": [method.label for method in methods],
        "verdict": ["refused" if row.runs.refusal else row.verdict or MISSING for row in methods],
        "mean": format_numbers(method.mean for method in methods),
        "variance": [
            "exact" if method.variance == 0 else text
            for method, text in zip(methods, variances, strict=True)
        ],
        "variance ratio": format_numbers((method.variance_ratio for method in methods), 3),
        "efficiency ratio": format_numbers((method.efficiency_ratio for method in methods), 3),
    }
    return Table(
        "Methods",
        list(columns),
        transpose_columns(*columns.values()),
        "Verdicts and ratios are against the first estimator that ran; a verdict compares squared "
        "errors seed by seed. Efficiency is 1 / (variance × seconds), so higher is better.",
        labels=2,
        groups=[f"at equal {method.runs.basis}" for method in methods],
        notes=list_refusals(result),
    )


def list_refusals(result: TraceResult) -> list[str]:
    refused = (method for method in result.methods if method.runs.refusal)
    return list(dict.fromkeys(f"{row.label} did not run: {row.runs.refusal}" for row in refused))
