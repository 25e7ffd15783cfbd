"""Render a result's page for a notebook, without figures."""

from collections.abc import Iterator, Sequence
from html import escape

from kenian_schemas.compare import CompareResult
from kenian_schemas.display.comparison_page import build_finding
from kenian_schemas.display.page import Finding
from kenian_schemas.display.pages import build_page
from kenian_schemas.display.table import Table
from kenian_schemas.results import BenchmarkResult, Comparison, PairedResult
from kenian_schemas.trace_results import TraceResult

_MAX_DETAILED_FINDINGS = 6


def build_mime_bundle(result: object) -> dict[str, str]:
    assert isinstance(result, BenchmarkResult | CompareResult | PairedResult | TraceResult)
    if isinstance(result, PairedResult):
        metric = result.metric if isinstance(result, Comparison) else "value"
        findings = [build_finding(result, metric, result.adjusted_p_value == result.p_value)]
    else:
        findings = build_page(result).list_findings()
    is_detailed = len(findings) <= 1 + _MAX_DETAILED_FINDINGS
    body = "".join(
        block
        for index, finding in enumerate(findings)
        for block in _render_finding(finding, with_tables=is_detailed or index == 0)
    )
    # These classes stop MathJax from typesetting names that contain dollar signs.
    html = f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
    return {"text/plain": result.summary, "text/html": html}


def _render_finding(finding: Finding, with_tables: bool) -> Iterator[str]:
    yield f"<p><strong>{escape(finding.sentence)}</strong></p>"
    if finding.notes:
        yield f"<ul>{_render_elements('li', finding.notes)}</ul>"
    if with_tables:
        yield from map(_render_table, finding.plain_tables)


def _render_table(table: Table) -> str:
    header = _render_elements("th", table.header)
    rows = "".join(f"<tr>{_render_elements('td', row)}</tr>" for row in table.rows)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>"


def _render_elements(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
