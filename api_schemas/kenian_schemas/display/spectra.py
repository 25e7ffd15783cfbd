"""The tables of a trace job's eigenvalues, spectral density and diagonal."""

from kenian_schemas.display.formatting import format_count, format_number, format_numbers
from kenian_schemas.display.table import Table, transpose_columns
from kenian_schemas.trace_tasks import Density, Diagonal, DiagonalPart, Eigenvalues


def build_eigenvalue_table(eigenvalues: Eigenvalues) -> Table:
    rows = transpose_columns(
        [str(rank + 1) for rank in range(len(eigenvalues.values))],
        format_numbers(eigenvalues.values, 6),
        [f"{residual:.1e}" for residual in eigenvalues.residuals],
    )
    caption = "The matrix has an eigenvalue within the error bound of each value."
    return Table("Largest eigenvalues", ["rank", "eigenvalue", "error bound"], rows, caption)


def build_density_table(density: Density) -> Table:
    header = ["smallest eigenvalue found", "largest found", "smoothing width"]
    row = [format_number(value) for value in (density.smallest, density.largest, density.width)]
    row.append(format_count(density.products))
    return Table("Spectral density", [*header, "Hessian-vector products"], [row], labels=0)


def select_largest_parameters(diagonal: Diagonal, count: int | None) -> dict[str, DiagonalPart]:
    """Return the `count` parameters with the largest mean diagonal entry, in the model's order."""
    summaries = diagonal.per_parameter
    selected = set(sorted(summaries, key=lambda name: -abs(summaries[name].mean))[:count])
    return {name: summary for name, summary in summaries.items() if name in selected}


def build_diagonal_table(diagonal: Diagonal, max_rows: int | None = None) -> Table:
    selected = select_largest_parameters(diagonal, max_rows)
    is_excerpt = len(selected) < len(diagonal.per_parameter)
    summaries = [*selected.values(), diagonal.whole]
    statistics = ((row.mean, *row.percentiles[::2], row.stderr) for row in summaries)
    rows = transpose_columns(
        [*selected, "(all)"],
        [format_count(summary.size) for summary in summaries],
        *(format_numbers(column, 3) for column in zip(*statistics, strict=True)),
    )
    heading = f"{len(selected)} largest parameters" if is_excerpt else "parameter"
    header = [heading, "entries", "mean", "smallest", "median", "largest", "noise"]
    caption = "Noise is the typical standard error of one entry, and widens the entries' spread."
    return Table("Diagonal", header, rows, "" if diagonal.exact else caption)
