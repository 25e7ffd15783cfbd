"""The page of a trace job."""

from collections.abc import Iterator

from kenian_schemas.display import spectra, traces
from kenian_schemas.display.formatting import (
    format_count,
    format_intervals,
    format_memory,
    format_number,
)
from kenian_schemas.display.page import Fact, Finding, Page, Section
from kenian_schemas.display.table import Table
from kenian_schemas.trace_results import TraceResult

_MAX_EXCERPT_ROWS = 12


def build_trace_page(result: TraceResult) -> Page:
    notes = [*result.notes, *traces.list_refusals(result)]
    facts, sections = list(_list_facts(result)), list(_list_sections(result))
    return Page([Finding(result.summary, notes=notes, facts=facts, sections=sections)])


def _list_facts(result: TraceResult) -> Iterator[Fact]:
    loss = format_number(result.loss)
    yield Fact("Trace", format_number(result.value, 6), f"where the loss is {loss}")
    if result.stderr:
        (interval,) = format_intervals([result.interval], 4)
        yield Fact("95% interval", interval, "from the estimator's random vectors")
    else:
        yield Fact("95% interval", "exact", "on these data samples")
    if eigenvalues := result.eigenvalues:
        detail = f"within {eigenvalues.residuals[0]:.2g}"
        value = format_number(eigenvalues.values[0], 6)
        yield Fact(
            "Largest eigenvalue", value, detail if eigenvalues.converged else "not converged"
        )
    sampling_error = result.sampling_stderr
    yield Fact(
        "Sampling error",
        "unknown" if sampling_error is None else f"± {format_number(sampling_error, 3)}",
        f"one standard error, from the choice of {result.samples} data samples",
    )
    yield Fact(
        "Estimator", result.method, f"{format_count(result.products)} matrix-vector products"
    )
    (memory,) = format_memory([result.peak_memory_bytes])
    yield Fact("Time", f"{format_number(result.seconds, 3)} s", f"peak memory {memory}")


def _list_sections(result: TraceResult) -> Iterator[Section]:
    training = traces.build_training_table(result)
    excerpt = traces.build_breakdown_table(result, max_rows=_MAX_EXCERPT_ROWS)
    breakdowns = (traces.build_breakdown_table(result, unit) for unit in ("layer", "parameter"))
    yield Section(
        "",
        "estimate",
        fallback_tables=_drop_empty(excerpt, training),
        collapsed_tables=_drop_empty(traces.build_estimate_table(result), *breakdowns, training),
    )
    tables = [spectra.build_eigenvalue_table(result.eigenvalues)] if result.eigenvalues else []
    tables += [spectra.build_density_table(result.density)] if result.density else []
    if tables:
        yield Section("Eigenvalues", "eigenvalues", fallback_tables=tables, collapsed_tables=tables)
    if result.diagonal:
        yield Section(
            "Diagonal",
            "diagonal",
            fallback_tables=[spectra.build_diagonal_table(result.diagonal, _MAX_EXCERPT_ROWS)],
            collapsed_tables=[spectra.build_diagonal_table(result.diagonal)],
        )
    if result.methods:
        text = "Each estimator ran on the same seeds."
        yield Section(
            "Estimators compared", "methods", text, [traces.build_estimator_table(result)]
        )


def _drop_empty(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]
