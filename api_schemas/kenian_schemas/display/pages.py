"""Build a result's page, which the terminal, notebooks, the web view and reports all render."""

from kenian_schemas.compare import CompareResult
from kenian_schemas.display.comparison_page import build_comparison_page
from kenian_schemas.display.page import Page
from kenian_schemas.display.trace_page import build_trace_page
from kenian_schemas.results import Result
from kenian_schemas.trace_results import TraceResult


def build_page(result: Result | CompareResult) -> Page:
    if isinstance(result, TraceResult):
        return build_trace_page(result)
    return build_comparison_page(result)
