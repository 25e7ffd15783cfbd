"""Print output: figures with unclipped labels, and tables that pdfLaTeX typesets legibly."""

import re
import subprocess
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from kenian_schemas.display.page import Finding, Page, Section
from kenian_schemas.display.table import Table
from kenian_services.web.figures.render import render_chart
from kenian_services.web.illustration import build_file_stem, build_illustrated_page
from kenian_services.web.latex.documents import write_tables
from tests.web.charts import compare_csv, draw_axes, get_legend, read_svg_text, remove_whitespace
from tests.web.names import LONG_LABELS
from tests.web.typesetting import compile_latex, read_pdf_pages, require_programs

METRIC = "top-1 accuracy on the held-out half of ImageNet-21k, in percent"


@pytest.fixture(scope="module")
def long_label_page():
    values = np.random.default_rng(0).normal(70, 1, (2, 6, len(LONG_LABELS))).round(2)
    values[0, 2, 2] = np.nan
    rows = [
        f"{workload},{seed},{','.join(map(str, values[index, seed]))}"
        for index, workload in enumerate(["imagenet_21k_with_long_tail_v1", "digits"])
        for seed in range(6)
    ]
    table = "\n".join([f"workload,seed,{','.join(LONG_LABELS)}", *rows])
    options = {"baseline": LONG_LABELS[1], "metric": METRIC, "lower_is_better": False}
    return build_illustrated_page(compare_csv(table, arms=LONG_LABELS, **options))


@require_programs("pdftotext")
def test_every_exported_label_lies_inside_its_figure_and_apart(
    long_label_page, markup_job, trace_job, tmp_path
):
    benchmark, trace = markup_job[1].model_copy(deep=True), trace_job[1].model_copy(deep=True)
    for arm, spec, label in zip(benchmark.arms, benchmark.spec.arms, LONG_LABELS[-2:], strict=True):
        arm.label = spec.label = label
    trace.per_layer = {f"encoder.blocks.{n}.self_attention.query_key_value": n for n in range(12)}
    summaries = list(trace.diagonal.per_parameter.values())
    trace.diagonal.per_parameter.update(zip(trace.per_layer, summaries, strict=False))
    findings = [
        *long_label_page.list_findings(5),
        *build_illustrated_page(benchmark).list_findings(),
        *build_illustrated_page(trace).list_findings(),
    ]
    for chart in (chart for finding in findings for chart in finding.charts):
        (path := tmp_path / f"{chart.name}.pdf").write_bytes(render_chart(chart, "pdf"))
        ((width, height, lines),) = read_pdf_pages(path)
        for text, left, top, right, bottom in lines:
            assert 0 <= left < right <= width, (chart.name, text)
            assert 0 <= top < bottom <= height, (chart.name, text)
        for (first_text, *first), (second_text, *second) in combinations(lines, 2):
            overlap = [min(first[n + 2], second[n + 2]) - max(first[n], second[n]) for n in (0, 1)]
            assert min(overlap) < 2, (chart.name, first_text, second_text)

        axes, svg_text = draw_axes(chart), read_svg_text(chart)
        ticks = ([x.get_text() for x in axis.get_ticklabels()] for axis in (axes.xaxis, axes.yaxis))
        for labels in (*ticks, get_legend(axes)):
            assert len(set(labels)) == len(labels), chart.name
            names = (label for label in labels if re.search("[a-df-z]", label))
            assert all(remove_whitespace(name) in svg_text for name in names), chart.name


def test_labels_of_any_allowed_length_are_drawn_whole(long_label_page):
    text = "".join(map(read_svg_text, long_label_page.overview.charts))
    assert all(remove_whitespace(label) in text for label in [*LONG_LABELS, METRIC])


def test_a_file_is_named_after_its_comparison(long_label_page):
    finding = long_label_page.findings[1]
    stem = build_file_stem(long_label_page, finding, next(finding.charts))
    assert stem.startswith("2-effect-adamw-warmup-10-cosine-decay-on-imagenet")


@require_programs("pdflatex", "pdftotext")
@pytest.mark.parametrize("options", ["onecolumn,12pt", "twocolumn"])
def test_pdflatex_typesets_the_tables_legibly_with_labels(
    service, long_label_page, markup_job, trace_job, tmp_path, options
):
    long_table = Table("Long", ["a", "b"], [[f"[{row}]*", "-1"] for row in range(120)])
    wide_table = Table("Wide", [f"workload_{n}" for n in range(30)], [["0.1234 ± 0.0012"] * 30])
    extra_finding = Finding("", sections=[Section("", tables=[long_table, wide_table])])
    findings = [*long_label_page.findings * 4, extra_finding]
    sources = [
        service.client.request("GET", f"jobs/{job_id}/report/tables.tex").decode()
        for job_id, _ in (markup_job, trace_job)
    ]
    sources.append(write_tables(replace(long_label_page, findings=findings), "x"))
    sources.append(write_tables(Page([extra_finding]), "y"))
    (tmp_path / "tables.tex").write_text("".join(sources), "utf-8")
    # Without graphicx nothing can be scaled, so the layout itself has to fit.
    document = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs}}"
    pdf_path = compile_latex(document + r"\begin{document}\input{tables}\end{document}", tmp_path)

    lines = [line for *_, lines in read_pdf_pages(pdf_path) for line in lines]
    assert min(bottom - top for text, _, top, _, bottom in lines if len(text) > 2) > 7.5
    printed = remove_whitespace("".join(text for text, *_ in lines))
    expected_texts = ("AdamWβ2=0.95", "$\\bad{$</text>", "[119]*", "U+527F")
    assert all(text in printed for text in expected_texts)
    labels = re.findall(r"\\newlabel\{(.*?)\}", pdf_path.with_suffix(".aux").read_text())
    assert len(set(labels)) == len(labels) == "".join(sources).count(r"\caption{")
    assert {"tab:x-verdicts", "tab:x-2-by-seed", "tab:y-long"} <= set(labels)


@require_programs("pdftotext")
def test_a_printed_report_has_its_collapsed_tables(page, service, markup_job, tmp_path):
    page.goto(service.client.save_report(markup_job[0], tmp_path / "r.html").as_uri())
    page.pdf(path=tmp_path / "r.pdf")
    printed = subprocess.check_output(["pdftotext", tmp_path / "r.pdf", "-"], text=True)
    assert all(
        text in printed for text in ("change (%)", "Each run's", "data hash", '"candidates"')
    )
