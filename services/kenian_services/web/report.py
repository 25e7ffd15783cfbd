"""A finished job's page and files. Each figure is drawn when it is first requested."""

import io
import threading
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Literal

from kenian_schemas.display.table import Table
from kenian_schemas.jobs import JobSummary
from kenian_schemas.result_parts import WorkloadRecord
from kenian_schemas.results import Result
from kenian_services.web import html
from kenian_services.web.figures.chart import Chart
from kenian_services.web.illustration import build_file_stem, build_illustrated_page
from kenian_services.web.latex import documents
from kenian_services.web.markdown import write_markdown
from kenian_services.web.spreadsheets import list_csv_writers

type FigureFormat = Literal["svg", "pdf"]

_FIGURE_FORMATS: tuple[FigureFormat, ...] = ("svg", "pdf")
_HASH_LENGTH = 16


def draw_chart(chart: Chart, file_format: FigureFormat = "svg") -> bytes:
    from kenian_services.web.figures.render import render_chart

    return render_chart(chart, file_format)


def preload_renderer() -> None:
    """Import matplotlib in a thread, so that the first figure does not wait for the import."""
    module = "kenian_services.web.figures.render"
    threading.Thread(target=import_module, args=(module,), name="plots", daemon=True).start()


class JobReport:
    """`files` maps each file name to a function that returns the file's content."""

    def __init__(self, job: JobSummary, result: Result) -> None:
        self.page = page = replace(
            build_illustrated_page(result),
            provenance=list(map(_build_provenance_table, result.provenance.workloads)),
            spec=result.spec.model_dump_json(indent=2),
            file_names=list(result.spec.file_names.values()),
        )
        self._figures: dict[tuple[str, str], bytes] = {}
        max_findings = html.MAX_DRAWN_COMPARISONS
        text_files: dict[str, Callable[[], str]] = {
            "report.html": partial(html.render_document, page, job, self._get_figure),
            "tables.md": partial(write_markdown, page, job.name),
            "tables.tex": partial(documents.write_tables, page, job.id),
            "figures.tex": partial(documents.write_figures, page, job.id, max_findings),
            **list_csv_writers(result),
            "result.json": result.model_dump_json,
        }
        if page.methods:
            text_files["methods.tex"] = partial(documents.build_methods_text, page)
            paper = partial(documents.write_paper, page, job.name, job.id, max_findings)
            text_files["paper.tex"] = paper
        self.files: dict[str, Callable[[], str | bytes]] = {
            **text_files,
            **{
                f"{stem}.{file_format}": partial(self._get_figure, chart, file_format)
                for finding in page.list_findings()
                for chart in finding.charts
                for stem in (chart.name, build_file_stem(page, finding, chart))
                for file_format in _FIGURE_FORMATS
            },
        }
        self._archived_names = list(text_files) + [
            f"{build_file_stem(page, finding, chart)}.{file_format}"
            for finding in page.list_findings(max_findings)
            for chart in finding.charts
            for file_format in _FIGURE_FORMATS
        ]

    def build_archive(self) -> bytes:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name in self._archived_names:
                archive.writestr(name, self.files[name]())
        return content.getvalue()

    def _get_figure(self, chart: Chart, file_format: FigureFormat = "svg") -> bytes:
        if (chart.name, file_format) not in self._figures:
            self._figures[chart.name, file_format] = draw_chart(chart, file_format)
        return self._figures[chart.name, file_format]


def _build_provenance_table(record: WorkloadRecord) -> Table:
    versions = record.environment.versions.items()
    rows = [
        ("device", record.environment.device),
        ("platform", record.environment.platform),
        ("versions", ", ".join(f"{name} {version}" for name, version in versions)),
        ("parameters", f"{record.parameter_count:,}"),
        ("examples", ", ".join(f"{size:,} {name}" for name, size in record.split_sizes.items())),
        ("data hash", record.data_hash[:_HASH_LENGTH]),
        ("code hash", record.workload_code_hash[:_HASH_LENGTH]),
    ]
    return Table(f"Environment of {record.workload}", (), rows, labels=2)
