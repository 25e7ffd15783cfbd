"""Build pages and draw their charts without a service."""

from xml.etree import ElementTree

from matplotlib.figure import Figure

from kenian.stats import compare_table
from kenian_schemas.compare import CompareResult
from kenian_services.web.figures.render import render_chart
from kenian_services.web.illustration import build_illustrated_page


def compare_csv(table, **options):
    return CompareResult.model_validate(compare_table(table, **options), from_attributes=True)


def get_charts(result):
    findings = build_illustrated_page(result).list_findings()
    return {chart.name: chart for finding in findings for chart in finding.charts}


def get_tables(result):
    """Return the tables of the page's first finding and of its appendix, by title."""
    page = build_illustrated_page(result)
    return {table.title: table for table in [*page.list_findings()[0].tables, *page.appendix]}


def draw_axes(chart):
    chart.draw(axes := Figure().add_subplot())
    return axes


def get_lines(chart):
    return [line.get_xydata() for line in draw_axes(chart).lines]


def get_legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()] if axes.get_legend() else []


def remove_whitespace(text):
    return "".join(text.split())


def read_svg_text(chart):
    """Return all text of the rendered chart, without the whitespace that wrapping changes."""
    return remove_whitespace("".join(ElementTree.fromstring(render_chart(chart, "svg")).itertext()))
