"""Add figures to a result's page by each section's `topic`, and name their files."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kenian_schemas.compare import CompareResult
from kenian_schemas.display.comparison_page import get_arms, get_criterion, split_ablations
from kenian_schemas.display.page import Finding, Page
from kenian_schemas.display.pages import build_page
from kenian_schemas.results import BenchmarkResult, Result
from kenian_schemas.trace_results import TraceResult
from kenian_services.web.figures import curves, paired, spectra, traces, trends, tuning
from kenian_services.web.figures.chart import Chart

_TRACE_BUILDERS = {
    "estimate": traces.build_estimate_charts,
    "eigenvalues": spectra.build_eigenvalue_charts,
    "diagonal": spectra.build_diagonal_charts,
    "methods": traces.build_estimator_charts,
}
_JOB_BUILDERS = {
    "all-curves": curves.build_all_arm_charts,
    "sweeps": trends.build_sweep_charts,
    "trend": trends.build_trend_charts,
}


def build_illustrated_page(result: Result | CompareResult) -> Page:
    page = build_page(result)
    if isinstance(result, TraceResult):
        return Page([_add_charts(page.findings[0], lambda topic: _TRACE_BUILDERS[topic](result))])
    findings = [
        _add_charts(
            finding, partial(_build_charts, result, index), f"{index + 1}-" if page.overview else ""
        )
        for index, finding in enumerate(page.findings)
    ]
    overview = page.overview and _add_charts(page.overview, partial(_build_charts, result, 0))
    return replace(page, findings=findings, overview=overview)


def build_file_stem(page: Page, finding: Finding, chart: Chart) -> str:
    """Return `chart.name`, with slugs of the titles that the numbers in that name refer to."""
    figure_title = chart.title if chart.name[-1].isdigit() else ""
    comparison = finding.title if page.overview else ""
    return "-".join(filter(None, [chart.name, create_slug(figure_title), create_slug(comparison)]))


def create_slug(text: str) -> str:
    """Return the ASCII letters and digits of `text`, for a file name or a LaTeX label."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).lower()
    return "-".join(re.findall("[a-z0-9]+", unaccented))[:80].rstrip("-")


def _add_charts(
    finding: Finding, build_charts: Callable[[str], Sequence[Chart]], prefix: str = ""
) -> Finding:
    """Fill each section's charts, and drop the sections that stay empty."""
    sections = []
    for section in finding.sections:
        charts = build_charts(section.topic) if section.topic else []
        charts = [replace(chart, name=prefix + chart.name) for chart in charts]
        # A single figure leaves room beside it for the first fallback table.
        tables = [*section.tables, *section.fallback_tables[: len(charts) == 1]]
        if charts or tables or section.collapsed_tables:
            sections.append(replace(section, charts=charts, tables=tables))
    return replace(finding, sections=sections)


def _build_charts(result: BenchmarkResult | CompareResult, index: int, topic: str) -> list[Chart]:
    """Return the charts of `topic`, for comparison `index` unless the topic spans the job."""
    criterion = get_criterion(result)
    if topic == "effect":
        return paired.build_pair_charts(result.comparisons[index], criterion, result.notes)
    if topic in ("effects", "ablations"):
        comparisons = split_ablations(result)[topic == "ablations"]
        return paired.build_effect_charts(topic, comparisons, criterion, result.notes)
    assert isinstance(result, BenchmarkResult)
    if topic in _JOB_BUILDERS:
        return _JOB_BUILDERS[topic](result)
    comparison = result.comparisons[index]
    arms = get_arms(result, comparison)
    match topic:
        case "learning":
            return curves.build_learning_charts(result, comparison, arms)
        case "sharpness":
            return curves.build_sharpness_charts(arms)
        case "tuning":
            return tuning.build_tuning_charts(arms, comparison, result.spec.metric)
        case "speedup":
            return [trends.build_speedup_chart(comparison)]
    return curves.build_diagnostic_charts(arms)
