"""The LaTeX files of a report: its tables, figures and methods, and a paper that combines them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from kenian.plotting import style
from kenian_schemas.display.page import Finding, Page
from kenian_schemas.display.table import Table
from kenian_services.web.figures.chart import Chart
from kenian_services.web.illustration import build_file_stem, create_slug
from kenian_services.web.latex.tabular import (
    COLUMN_GAP,
    COLUMN_WIDTH,
    TEXT_WIDTH,
    Block,
    build_tabulars,
    fits_one_column,
)
from kenian_services.web.latex.text import (
    PREAMBLE,
    escape_text,
    estimate_line_count,
    estimate_width,
)

_MACROS = (
    PREAMBLE
    + r"""
% With graphicx, a table that a wide font or a narrow page makes too wide is scaled down to fit.
\providecommand{\fittable}[1]{\ifdefined\resizebox
  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}\else#1\fi}"""
)
_PAGE_LINES = 50
_MAX_FLOAT_LINES = 47
_MAX_PENDING_FLOATS = 16  # LaTeX fails if it must defer too many
_MAX_APPENDIX_FIGURES = 8
_PAPER_TABLES = ("Main results", "Verdicts", "Ablations", "Speed-ups")


def write_tables(page: Page, label_prefix: str) -> str:
    """Return every table, labeled `tab:PREFIX-TITLE`, or `tab:PREFIX-NUMBER-TITLE` if the page has
    several comparisons and the table belongs to one of them."""
    floats = []
    for number, finding in enumerate(page.list_findings()):
        comparison = finding.title if page.overview else ""
        prefix = f"{label_prefix} {number}" if comparison else label_prefix
        floats += [x for table in finding.tables for x in _build_table(table, prefix, comparison)]
    floats += [x for table in page.appendix for x in _build_table(table, label_prefix)]
    return _join_blocks([r"% Needs \usepackage{booktabs}.", _MACROS, _join_floats(floats)])


def write_figures(page: Page, label_prefix: str, max_findings: int) -> str:
    """Return every figure with its caption and caveats, labeled `fig:PREFIX-NAME`."""
    floats = [
        source
        for finding in page.list_findings(max_findings)
        for chart in finding.charts
        for source in _build_figure(page, finding, chart, label_prefix)
    ]
    return _join_blocks([r"% Needs \usepackage{graphicx}.", _MACROS, _join_floats(floats)])


def build_methods_text(page: Page) -> str:
    return _join_blocks([PREAMBLE, _build_paragraph(page.methods)])


def write_paper(page: Page, title: str, label_prefix: str, max_findings: int) -> str:
    """Return an article with the methods, the main tables and figures, and the appendix."""
    summary, *details = page.list_findings(max_findings)
    main_tables = [table for table in summary.tables if table.title in _PAPER_TABLES]
    results = [source for table in main_tables for source in _build_table(table, label_prefix)]
    for chart in summary.charts:
        if chart.is_in_paper or chart.name in ("effect", "speedup"):
            results += _build_figure(page, summary, chart, label_prefix)
    other_tables = [table for table in summary.tables if table.title not in _PAPER_TABLES]
    tables = [*page.appendix, *(other_tables if page.overview else [])]
    appendix = [source for table in tables for source in _build_table(table, label_prefix)]
    # The baseline's figure recurs in each comparison, under the same title.
    figures = {
        x.title: (finding, x) for finding in details for x in finding.charts if x.is_in_paper
    }
    for finding, chart in list(figures.values())[:_MAX_APPENDIX_FIGURES]:
        appendix += _build_figure(page, finding, chart, label_prefix, with_comparison=False)
    return _join_blocks(
        [
            r"\documentclass{article}  % or [twocolumn]",
            r"\usepackage{booktabs,graphicx}",
            _MACROS,
            rf"\title{{{escape_text(title, allow_breaks=True)}}}\author{{}}\date{{}}",
            r"\begin{document}\maketitle",
            r"\section{Methods}",
            _build_paragraph(page.methods),
            r"\section{Results}",
            _build_paragraph(summary.sentence),
            _join_floats(results),
            r"\clearpage\appendix\section{Experimental details}\suppressfloats[t]",
            _join_floats(appendix),
            r"\end{document}",
        ]
    )


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks) + "\n"


def _join_floats(floats: Sequence[str]) -> str:
    groups = batched(floats, _MAX_PENDING_FLOATS, strict=False)
    return "\n\n\\clearpage\n".join("\n\n".join(group) for group in groups)


def _build_paragraph(text: str) -> str:
    source = escape_text(text, allow_breaks=True)
    return f"\\begin{{sloppypar}}\n{source}\n\\end{{sloppypar}}"


def _build_caption(title: str, comparison: str, text: str, label: str, line_width: float) -> Block:
    caption = f"{title}: {comparison}. {text}" if comparison else f"{title}. {text}"
    source = rf"\caption{{{escape_text(caption.strip(), allow_breaks=True)}}}\label{{{label}}}"
    return Block(source, 2 + estimate_line_count(caption, 0.75 * line_width))


def _build_notes(notes: Sequence[str], line_width: float) -> Iterator[Block]:
    """Yield the notes as pieces of one paragraph."""
    for note in notes:
        source = rf"\raggedright {escape_text(note, allow_breaks=True)}"
        yield Block(source, 1.15 * estimate_width(note) / line_width)


def _build_table(table: Table, label_prefix: str, comparison: str = "") -> Iterator[str]:
    is_narrow = fits_one_column(table)
    line_width = COLUMN_WIDTH if is_narrow else TEXT_WIDTH
    label = f"tab:{create_slug(f'{label_prefix} {table.title}')}"
    text = table.build_caption("Bold", "Underlined")
    caption = _build_caption(table.title, comparison, text, label, line_width)
    blocks = [
        Block(caption.source + r"\smallskip", caption.line_count),
        *build_tabulars(table, line_width, _MAX_FLOAT_LINES - caption.line_count),
        *_build_notes(table.notes, line_width),
    ]
    return _build_floats("table", "table" if is_narrow else "table*", blocks)


def _build_figure(
    page: Page, finding: Finding, chart: Chart, label_prefix: str, *, with_comparison: bool = True
) -> Iterator[str]:
    height_fraction = 0.6 if chart.height > style.HEIGHT else 0.42
    size = rf"width=\linewidth,height={height_fraction}\textheight,keepaspectratio"
    image = rf"\includegraphics[{size}]{{{build_file_stem(page, finding, chart)}.pdf}}"
    comparison = finding.title if page.overview and with_comparison else ""
    label = f"fig:{create_slug(f'{label_prefix} {chart.name}')}"
    caption = _build_caption(chart.title, comparison, chart.caption, label, COLUMN_WIDTH)
    line_count = height_fraction * _PAGE_LINES + caption.line_count
    figure = Block(f"{image}\n{caption.source}\\smallskip", line_count)
    return _build_floats("figure", "figure", [figure, *_build_notes(chart.notes, COLUMN_WIDTH)])


def _build_floats(counter: str, environment: str, blocks: Sequence[Block]) -> Iterator[str]:
    """Yield one float, or several with the same number if the blocks exceed a page.

    `longtable` would do this too, but it does not work in a two-column document.
    """
    continuation = Block(rf"\addtocounter{{{counter}}}{{-1}}\caption[]{{Continued.}}\smallskip", 2)
    pages: list[list[Block]] = [[]]
    for index, block in enumerate(blocks):
        line_count = sum(previous.line_count for previous in pages[-1]) + block.line_count
        if line_count > _MAX_FLOAT_LINES and (index > 1 or (index and counter == "figure")):
            pages.append([continuation])
        pages[-1].append(block)
    setup = r"\centering\fontsize{9}{11}\selectfont"
    setup += rf"\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}em}}"
    for page_blocks in pages:
        sources = (block.source for block in page_blocks)
        yield "\n".join([rf"\begin{{{environment}}}{setup}", *sources, rf"\end{{{environment}}}"])
