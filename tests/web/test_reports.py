"""Reports over REST, by the client and by the command."""

import csv
import io
import json
import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from importlib.resources import files
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kenian.stats import compare_table
from kenian_client import KenianError, RequestError
from tests.services.specs import create_benchmark, create_slow_benchmark
from tests.web.names import BASELINE, CANDIDATE, JOB, WORKLOAD


class ParsedHtml(HTMLParser):
    """A page's tags and texts, as an independent parser reads them."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    @property
    def tag_names(self):
        return {tag for tag, _ in self.tags}


@pytest.fixture(scope="module")
def report_directory(service, markup_job, tmp_path_factory):
    target = tmp_path_factory.mktemp("reports") / "named"
    process = service.run_command("report", markup_job[0], "-o", target)
    assert (process.returncode, process.stdout) == (0, f"{target / 'report.html'}\n")
    return target


def test_the_html_is_self_contained_and_names_are_escaped(report_directory, markup_job):
    page = ParsedHtml((report_directory / "report.html").read_text())
    assert {JOB, BASELINE, CANDIDATE, markup_job[1].summary} <= set(page.texts)
    assert not page.tag_names & {"script", "link", "img", "i", "a", "image"}
    links = [
        value
        for _, attributes in page.tags
        for name, value in attributes.items()
        if name.endswith(("href", "src"))
    ]
    assert links
    assert all(link.startswith("#") for link in links)


def test_each_figure_has_an_svg_and_a_pdf_and_names_are_escaped(report_directory):
    figures = sorted(report_directory.glob("*.svg"))
    assert len(figures) >= 9
    assert all(figure.with_suffix(".pdf").read_bytes()[:5] == b"%PDF-" for figure in figures)
    texts = {element.text for element in ElementTree.parse(report_directory / "tuning.svg").iter()}
    assert {BASELINE, CANDIDATE} <= texts


def test_the_csv_is_exact_and_holds_no_formula(report_directory, markup_job):
    rows = list(csv.DictReader(io.StringIO((report_directory / "seeds.csv").read_text())))
    (comparison,) = markup_job[1].comparisons
    assert [
        float(row["test_loss"]) for row in rows
    ] == comparison.baseline_values + comparison.candidate_values
    assert {(row["workload"], row["arm"]) for row in rows} == {
        (f"'{WORKLOAD}", f"'{BASELINE}"),
        (f"'{WORKLOAD}", CANDIDATE),
    }


def test_the_trials_csv_has_every_trial_and_holds_no_formula(report_directory, markup_job):
    rows = list(csv.DictReader(io.StringIO((report_directory / "trials.csv").read_text())))
    assert len(rows) == 2 * 6 * 3  # arms, seeds, and trials in each seed's search
    assert {row["workload"] for row in rows} == {f"'{WORKLOAD}"}
    (comparison,) = markup_job[1].comparisons
    verdict_rows = [row for row in rows if (row["arm"], row["role"]) == (f"'{BASELINE}", "verdict")]
    assert [float(row["test_value"]) for row in verdict_rows] == comparison.baseline_values
    assert json.loads(rows[0]["settings.betas"]) == [0.9, 0.999]


def test_the_csv_reads_back_to_the_same_verdicts(service, diverged_job):
    table = service.client.request("GET", f"jobs/{diverged_job[0]}/report/seeds.csv")
    for recomputed in (compare_table(table), service.client.compare(table)):
        for actual, expected in zip(
            recomputed.comparisons, diverged_job[1].comparisons, strict=True
        ):
            for name in ("candidate", "candidate_values", "mean_difference", "wins", "verdict"):
                assert getattr(actual, name) == getattr(expected, name)
            assert actual.p_value == expected.unadjusted_p_value
    assert diverged_job[1].comparisons[1].candidate_values == [None] * 3


def test_the_csv_of_an_accuracy_job_round_trips_its_accuracies(service):
    spec = create_benchmark(workload={"name": "digits-mlp", "width": 8}, steps=5, metric="accuracy")
    job = service.client.submit(spec)
    (comparison,) = service.client.wait(job.id, progress=False).comparisons
    table = service.client.request("GET", f"jobs/{job.id}/report/seeds.csv")
    recomputed = compare_table(table, lower_is_better=False)
    assert (recomputed.metric, recomputed.comparisons[0].baseline_values) == (
        comparison.metric,
        comparison.baseline_values,
    )


def test_markdown_renders_names_as_they_are(report_directory, markup_job):
    html = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .render((report_directory / "tables.md").read_text())
    )
    page = ParsedHtml(html)
    assert {JOB, WORKLOAD, BASELINE, CANDIDATE, markup_job[1].summary} <= set(page.texts)
    assert "table" in page.tag_names
    assert not page.tag_names & {"img", "i", "a", "code"}
    assert all("±" in text for text in re.findall("<em>(.*?)</em>", html))  # the main table's mark


def test_latex_contains_only_allowed_commands(report_directory):
    used = set(re.findall(r"\\([a-zA-Z]+)", (report_directory / "tables.tex").read_text()))
    allowed = re.findall(
        r"\w+",
        """usepackage begin end centering caption label smallskip medskip par providecommand
        unicodeletter ifdefined Umathcode else fi setlength tabcolsep parbox raggedright raggedleft
        strut allowbreak clearpage times pm dag fittable resizebox ifdim width linewidth multicolumn
        itshape addlinespace underline addtocounter fontsize selectfont""",
    )
    assert "textbackslash" in used
    assert all(name in allowed or name.startswith("text") or name.endswith("rule") for name in used)


def test_a_report_replaces_files_only_with_overwrite(service, markup_job, tmp_path):
    (tmp_path / "tables.tex").write_text("my edits")
    with pytest.raises(KenianError, match=r"tables\.tex exists"):
        service.client.save_report(markup_job[0], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my edits"]
    service.client.save_report(markup_job[0], tmp_path, overwrite=True)
    assert "tabular" in (tmp_path / "tables.tex").read_text()


def test_a_trace_report_holds_its_parameters_and_methods(service, trace_job, tmp_path):
    job_id, result = trace_job
    archive = zipfile.ZipFile(service.client.save_report(job_id, tmp_path / "trace.zip"))
    _, *parameters = csv.reader(io.StringIO(archive.read("parameters.csv").decode()))
    assert {name: float(value) for name, value in parameters} == result.per_parameter
    assert len(archive.read("seeds.csv").splitlines()) == 1 + 2 * 2 * 3
    assert {"convergence.pdf", "methods-products.svg", "tables.tex"} <= set(archive.namelist())


def test_a_notebook_shows_results_with_names_as_text(service, markup_job, trace_job):
    job_id, result = markup_job
    compared = service.client.compare(f"seed,{BASELINE},{CANDIDATE}\n0,1,2\n", metric="<i> loss")
    for displayed in (result, result.comparisons[0], compared, trace_job[1]):
        bundle = displayed._repr_mimebundle_(include=None, exclude=None)
        page = ParsedHtml(bundle["text/html"])
        assert bundle["text/plain"] == displayed.summary in page.texts
        assert "table" in page.tag_names
        assert "i" not in page.tag_names
    report = service.client.report(job_id)
    ((tag, frame),) = ParsedHtml(report._repr_html_()).tags
    assert (tag, frame["sandbox"], frame["srcdoc"]) == ("iframe", None, report.html)


def test_a_missing_report_gives_an_error_with_the_cause(service, markup_job):
    job = service.client.submit(create_slow_benchmark(60))
    service.client.cancel(job.id)
    process = service.run_command("report", job.id)
    assert process.returncode == 1
    assert "its status is cancelled" in process.stderr
    for route in (
        "nothing/report",
        f"{markup_job[0]}/report/x.svg",
        f"{markup_job[0]}/page?comparison=2",
    ):
        with pytest.raises(RequestError) as error:
            service.client.request("GET", f"jobs/{route}")
        assert error.value.status == 404


def test_compare_over_rest_names_the_invalid_input(service):
    def post_table(table, **options):
        response = service.http.post("/v1/compare", content=table, params=options)
        return response.status_code, response.json()["detail"]

    assert post_table("seed,a,b\n0,1,\n")[1].startswith("'b' has no value for seed 0")
    assert post_table("seed,a,b\n0,1,2\n", margin="2")[1].startswith("margin:")
    assert post_table("seed,a,b\n0,1,2\n", higher_is_better="true")[0] == 422
    assert post_table(b"x" * (9 << 20))[0] == 413


def test_every_page_has_a_strict_content_security_policy(service, markup_job):
    for route in ("/", "/docs", "/static/app.js", f"/v1/jobs/{markup_job[0]}/report", "/absent"):
        policy = service.http.get(route).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


def test_the_service_accepts_each_example_of_the_form(service):
    examples = json.loads((files("kenian_services.web") / "static/examples.json").read_text())
    for title, spec in examples.items():
        response = service.http.post("/v1/jobs", json=spec | {"priority": -100})
        if title == "Your own table":
            assert response.json()["errors"][0]["field"] == "workload.data"
        else:
            service.client.cancel(response.json()["id"])


def test_job_ids_complete_in_a_shell(service, markup_job):
    words = {"COMP_WORDS": f"kenian report {markup_job[0][:9]}", "COMP_CWORD": "2"}
    variables = service.environment | words | {"_KENIAN_COMPLETE": "complete_bash"}
    printed = subprocess.check_output([sys.executable, "-m", "kenian_client"], env=variables)
    assert printed.decode().split() == [markup_job[0]]


@pytest.mark.slow
def test_the_api_imports_no_slow_package_at_its_start():
    slow_packages = {"torch", "matplotlib", "pandas"}
    code = f"import sys, kenian_services.api.app; print({slow_packages} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
