"""Pages as HTML: a fragment for the web view, and a whole file for a report."""

import base64
import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from kenian_services.web.illustration import build_file_stem

if TYPE_CHECKING:
    import jinja2

    from kenian_schemas.display.page import Page
    from kenian_schemas.jobs import JobSummary
    from kenian_services.web.figures.chart import Chart

    ChartRenderer = Callable[[Chart], bytes]

MAX_DRAWN_COMPARISONS = 50  # in one report; its tables hold all comparisons


def render_fragment(page: Page, selected: int, draw: ChartRenderer | None = None) -> str:
    """Render the overview and finding `selected`. Without `draw`, the view fetches the figures."""
    return _load_template("fragment.html").render(page=page, selected=selected, draw=draw)


def render_document(page: Page, job: JobSummary, draw: ChartRenderer) -> str:
    return _load_template("report.html").render(
        page=page,
        job=job,
        draw=draw,
        max_findings=MAX_DRAWN_COMPARISONS,
        css=_read_css(),
        policy=build_report_policy(),
    )


def build_report_policy() -> str:
    """Return a report's Content-Security-Policy, which allows only its own style sheet."""
    digest = base64.b64encode(hashlib.sha256(_read_css().encode()).digest()).decode()
    return f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"


@cache
def _read_css() -> str:
    static = files(__package__) / "static"
    return "".join((static / name).read_text("utf-8") for name in ("base.css", "results.css"))


@cache
def _load_template(name: str) -> jinja2.Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["build_file_stem"] = build_file_stem
    return environment.get_template(name)
