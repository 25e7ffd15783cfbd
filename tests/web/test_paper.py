"""The report of `examples/paper.json`: its tables, figures and methods, and their typesetting."""

import html
import json
import math
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from kenian_schemas.results import RESULT
from kenian_services.web.report import JobReport
from tests.services.planning.simulation import Simulation, resolve_document
from tests.web.charts import (
    draw_axes,
    get_charts,
    get_legend,
    get_tables,
    read_svg_text,
    remove_whitespace,
)
from tests.web.typesetting import compile_latex, read_pdf_pages, require_programs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
JOB = SimpleNamespace(id="x", name="Σ-descent against AdamW", kind="benchmark", finished_at=None)
LABELS = {
    "AdamW": "AdamW β₂=0.95",
    "Muon": "muon_with_five_newton_schulz_iterations_and_nesterov_momentum",
    "Signum": "Σ-descent (λ→∞, ε=1e-8)",
    "Signum without momentum": "Σ-descent without momentum, warm-up or any decay of its step size",
}
ADAMW, MUON, FULL_METHOD, ABLATION = LABELS.values()
BATCH_SIZES = [32, 64, 128]


def compute_final_loss(optimizer, settings):
    """AdamW and Muon tie, SGD is 20% better with momentum 0.8, and fewer steps are worse."""
    level = 0.8 + (settings["momentum"] - 0.8) ** 2 if optimizer == "sgd" else 1
    rate_penalty = 0.05 * math.log10(settings["lr"] / 0.02) ** 2
    return (level + rate_penalty) * (1 + 20 / settings["steps"])


@pytest.fixture(scope="module")
def result():
    """The example with simulated losses, long labels, and SGD in place of its plug-in."""
    spec = json.loads((ROOT / "examples/paper.json").read_text())
    for arm in [spec["baseline"], *spec["candidates"]]:
        arm["optimizer"] = arm["optimizer"].replace("my-optimizer", "sgd")
        arm |= {field: LABELS[arm[field]] for field in ("label", "against") if field in arm}
    spec["tuning"]["trials"] = 12

    def compute_curve(optimizer, settings):
        return [factor * compute_final_loss(optimizer, settings) for factor in (3, 1.5, 1)]

    return Simulation(compute_curve, noise=0.002).run(resolve_document(**spec))


def get_test_values(result, workload, label):
    arm = next(arm for arm in result.arms if (arm.workload, arm.label) == (workload, label))
    return [run.outcome.test_value for run in arm.runs]


def test_the_main_table_has_means_and_standard_errors_and_marks_the_best(result):
    table = get_tables(result)["Main results"]
    assert list(table.header[1:]) == [f"batch {size}" for size in BATCH_SIZES]
    assert [row[0] for row in table.rows] == [ADAMW, MUON, FULL_METHOD, ABLATION]
    for label, *cells in table.rows:
        for workload, cell in zip(table.header[1:], cells, strict=True):
            values = get_test_values(result, workload, label)
            mean, _, error, *_ = cell.removeprefix("† ").split()
            expected = (np.mean(values), stats.sem(values))
            assert (float(mean), float(error)) == pytest.approx(expected, abs=6e-5)
    assert table.marks == {(2, 1): "best", (2, 2): "best", (2, 3): "best"}


def test_an_optimizer_tied_with_the_best_is_marked_in_every_format():
    spec = resolve_document(baseline={"params": {"lr": 0.01}}, candidates=["muon", "sgd"], seeds=8)
    levels = {"adamw": 1, "muon": 1.0001, "sgd": 2}
    result = Simulation(lambda optimizer, _: levels[optimizer], noise=0.01).run(spec)
    table = get_tables(result)["Main results"]
    assert table.marks.keys() == {(0, 1), (1, 1)}
    cells = {mark: table.rows[row][1] for (row, _), mark in table.marks.items()}
    files = JobReport(JOB, result).files
    assert f"**{cells['best']}**" in files["tables.md"]()
    assert f"| *{cells['tied']}* |" in files["tables.md"]()
    assert rf"\textbf{{{cells['best'].split()[0]}" in files["tables.tex"]()
    assert rf"\underline{{{cells['tied'].split()[0]}" in files["tables.tex"]()


def test_an_ablation_is_compared_with_the_full_method(result):
    tables = get_tables(result)
    assert len(tables["Verdicts"].rows) == 6
    assert FULL_METHOD in tables["Ablations"].caption
    for workload, row in zip(tables["Ablations"].groups, tables["Ablations"].rows, strict=True):
        full, ablated = (get_test_values(result, workload, x) for x in (FULL_METHOD, ABLATION))
        assert row[0].startswith(ABLATION)
        assert row[1] == "worse"
        assert float(row[2]) == pytest.approx(100 * (np.mean(ablated) / np.mean(full) - 1), abs=0.1)


def test_one_figure_has_every_optimizers_curve(result):
    axes = draw_axes(get_charts(result)["curves-2"])
    assert get_legend(axes) == list(LABELS.values())
    final_losses = [line.get_ydata()[-1] for line in axes.lines]
    assert final_losses == pytest.approx(np.array([1, 1, 0.8, 1.44]) * (1 + 20 / 160), rel=0.03)


def test_a_sensitivity_curve_follows_the_true_loss_with_its_interval(result):
    axes = draw_axes(get_charts(result)["sensitivity-2"])
    momenta, means = axes.lines[0].get_data()
    assert (axes.get_xlabel(), list(momenta)) == ("momentum", [0.3, 0.6, 0.8, 0.95])
    assert means == pytest.approx((0.8 + (momenta - 0.8) ** 2) * (1 + 20 / 320), rel=0.02)
    (sweep,) = (
        x
        for arm in result.arms
        for x in arm.sweeps
        if (arm.workload, x.setting) == ("batch 32", "momentum")
    )
    for bar, point in zip(axes.collections, sweep.points, strict=True):
        expected = stats.ttest_1samp(point.test_values, 0).confidence_interval()
        assert bar.get_segments()[0][:, 1] == pytest.approx(expected)


def test_the_trend_is_by_batch_size_and_says_whether_samples_are_equal(result):
    chart = get_charts(result)["trend"]
    axes = draw_axes(chart)
    batch_sizes, means = axes.lines[2].get_data()
    assert (axes.get_xlabel(), list(batch_sizes)) == ("batch size", BATCH_SIZES)
    assert means == pytest.approx(0.8 * (1 + 20 / (10240 / batch_sizes)), rel=0.02)
    assert "trains on about 10,240 samples" in chart.caption
    workloads = [{"name": "friedman-mlp", "batch_size": size, "steps": 10} for size in (8, 16)]
    spec = resolve_document(workloads=workloads, baseline={"params": {"lr": 0.01}}, seeds=2)
    assert (
        "unequal numbers of samples: 80 to 160"
        in get_charts(Simulation().run(spec))["trend"].caption
    )


def test_the_rate_by_decay_map_puts_the_best_runs_near_the_best_rate(result):
    axes = draw_axes(get_charts(result)["1-rate-by-decay-baseline"])
    *groups, _ = axes.lines
    points = [point for point in result.arms[0].tuning if point.role == "search"]
    expected = sorted((p.settings["lr"], p.settings["weight_decay"] ** 0.25) for p in points)
    np.testing.assert_allclose(
        sorted(map(tuple, np.vstack([x.get_xydata() for x in groups]))), expected
    )
    distances = [np.abs(np.log(group.get_xdata() / 0.02)).mean() for group in groups]
    assert distances[0] < distances[-1]


def test_the_methods_and_the_appendix_state_what_ran(result):
    methods, tables = JobReport(JOB, result).page.methods, get_tables(result)
    assert f"{MUON} and {FULL_METHOD} with {ADAMW}, and {ABLATION} with {FULL_METHOD}" in methods
    for text in ("320 steps at batch size 32", "pairs 10 seeds", "sign-flip", "lr, momentum"):
        assert all(word in methods for word in text.split(", ")), text
    assert methods.count("Workload friedman-mlp: A simulated loss.") == 1
    assert ("width", "32") in tables["Data and models"].rows
    assert tables["Fixed hyperparameters"].rows[0][1] == "eps=1e-08"  # both betas were tuned
    search = tables["Hyperparameter search"]
    rows = {(group, row[0]): row for group, row in zip(search.groups, search.rows, strict=True)}
    summary = result.comparisons[1].tuning_summary
    (run_count,) = re.findall(rf"{re.escape(FULL_METHOD)} was tuned over .* in (\d+) runs", summary)
    group = f"{FULL_METHOD} on batch 32: {run_count} tuning runs, one search"
    _, initial_range, _, tuned_text = rows[group, "momentum"]
    assert initial_range == "0.3 to 0.97"
    assert float(tuned_text.split()[0]) == pytest.approx(0.8, abs=0.1)


def test_caveats_and_under_tuned_optimizers_accompany_every_verdict(result):
    result = result.model_copy(deep=True)
    result.notes.append("A caveat of the job.")
    result.comparisons[0].notes.append("A caveat of one comparison.")
    result.comparisons[0].under_tuned = [ADAMW]
    result.rankings[0].arms[0].under_tuned = True
    tables, charts = get_tables(result), get_charts(result)
    effect_names = [name for name in charts if name.startswith("effects")]
    figures = (charts[effect_names[0]], charts["1-effect"])
    for item in (tables["Main results"], tables["Verdicts"], *figures):
        assert "A caveat of the job." in item.notes
        assert any(note.endswith("A caveat of one comparison.") for note in item.notes)
    verdicts = tables["Verdicts"]
    (marker,) = (x.split()[0] for x in verdicts.notes if x.endswith("of one comparison."))
    has_marker = [int(marker[1:-1]) in json.loads(x or "[]") for x in verdicts.note_references]
    assert has_marker == [True] + [False] * 5
    assert f"{ADAMW} under-tuned" in verdicts.rows[0][0]
    assert tables["Main results"].rows[0][1].startswith("†")
    for chart in figures:
        text = read_svg_text(chart)
        assert remove_whitespace(f"{ADAMW} under-tuned") in text
        assert "caveats" in text
    files = JobReport(JOB, result).files
    for name in ("tables.md", "tables.tex", "figures.tex", "paper.tex"):
        assert files[name]().count("A caveat of one comparison.") >= 2, name


@pytest.fixture(scope="module")
def paper_directory(result, tmp_path_factory):
    """The LaTeX files, and the figures that `paper.tex` includes."""
    directory, files = tmp_path_factory.mktemp("paper"), JobReport(JOB, result).files
    paper = files["paper.tex"]()
    for name, get_content in files.items():
        if name.endswith(".tex"):
            (directory / name).write_text(get_content(), "utf-8")
        elif f"{{{name}}}" in paper:
            (directory / name).write_bytes(get_content())
    return directory


@require_programs("pdflatex", "pdftotext")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_the_paper_compiles_with_no_overfull_box(paper_directory, columns):
    source = rf"\PassOptionsToClass{{{columns}}}{{article}}\input{{paper}}"
    pages = list(read_pdf_pages(compile_latex(source, paper_directory)))
    printed = remove_whitespace("".join(text for *_, lines in pages for text, *_ in lines))
    for text in ("Methods", "Main results", "Ablations", "Sensitivity to momentum", "Trend with"):
        assert remove_whitespace(text) in printed
    # Without graphicx nothing is scaled, so the layout itself has to fit.
    source = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    compile_latex(source + r"\input{methods}\input{tables}\end{document}", paper_directory)
    tables = (paper_directory / "tables.tex").read_text().split(r"\begin{table")
    assert [table.count(r"\begin{tabular}") for table in tables[1:3]] == [1, 1]


@pytest.mark.parametrize("schema", ["0001", "0002"])
def test_results_stored_by_earlier_versions_give_a_whole_report(schema, tmp_path):
    with tarfile.open(ROOT / f"tests/services/home-{schema}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "kenian.db")) as database:
        documents = [document for (document,) in database.execute("SELECT document FROM results")]
    results = list(map(RESULT.validate_json, documents))
    assert {stored.kind for stored in results} == {"benchmark", "trace"}
    for stored in results:
        files = JobReport(JOB, stored).files
        assert all(files[name]() for name in files if not name.endswith((".pdf", ".svg")))
        assert html.escape(stored.summary[:20], quote=False) in files["report.html"]()
        if stored.kind == "benchmark":
            verdicts = [row[1] for row in get_tables(stored)["Verdicts"].rows]
            assert verdicts == [comparison.verdict for comparison in stored.comparisons]
