"""The docs' snippets run, and the names and links that they show exist."""

import json
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from kenian_client.cli import app
from kenian_schemas.catalog import Choice
from kenian_schemas.specs import JOB_SPEC, Arm, BenchmarkSpec
from kenian_schemas.tasks import Training, Trial
from kenian_schemas.trace_specs import TraceSpec
from kenian_services.planning.resolution import resolve_spec
from kenian_services.settings import ServiceSettings
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS
from kenian_workers.runner import run_task
from tests.services.serving import KENIAN
from tests.workers.conftest import registry  # noqa: F401

ROOT = Path(__file__).parents[1]
DOC_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES_WITH_LINKS = [*DOC_PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("examples/**/*.md"))]
COMMAND = typer.main.get_command(app)
UPLOAD_ID = "sha256:" + 64 * "0"


@cache
def parse_tokens(page):
    """Return the page's blocks, each followed by its inline tokens."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def list_fences(page, *languages):
    return [
        token for token in parse_tokens(page) if token.type == "fence" and token.info in languages
    ]


def list_code_lines(page):
    """Return each line of shell, and each inline piece of code."""
    lines = [line for fence in list_fences(page, "sh") for line in fence.content.splitlines()]
    return lines + [token.content for token in parse_tokens(page) if token.type == "code_inline"]


def find_in_code(pattern, pages=DOC_PAGES):
    matches = {
        match
        for page in pages
        for text in list_code_lines(page)
        for match in re.findall(pattern, text)
    }
    assert matches
    return matches


def build_script(page):
    """Return the page's Python blocks as one program, each at its own line for the traceback."""
    text = ""
    for fence in list_fences(page, "python"):
        text += "\n" * (fence.map[0] + 1 - text.count("\n")) + fence.content
    return text


def needs_service(page):
    return "kenian_client" in build_script(page)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    """Run a page's Python in a temporary directory, which has the examples."""

    def run_page(page):
        path = tmp_path / "page.py"
        path.write_text(build_script(page), encoding="utf-8")
        with mock.patch.dict(os.environ):  # Trainer writes to it
            runpy.run_path(str(path))

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield run_page
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(True)


def check_spec(text, catalog):
    spec = json.loads(text)
    for workload in spec.get("workloads") or [spec["workload"]]:
        if "data" in workload:  # the client would upload the file
            workload["data"] = UPLOAD_ID
    resolve_spec(JOB_SPEC.validate_python(spec), catalog)


def check_training(workload, optimizer):
    task = Training(
        workload=Choice(name=workload, settings={"steps": 12}),
        optimizer=optimizer,
        trials=[Trial(seed=0, split=0, settings={})],
        phase="evaluation",
        packed=False,
    )
    (outcome,) = run_task(task, Context()).trials
    assert not outcome.diverged, outcome.error


@pytest.mark.slow
@parametrize_pages(
    [page for page in DOC_PAGES if list_fences(page, "python", "json") and not needs_service(page)]
)
@pytest.mark.usefixtures("registry")
def test_a_pages_python_runs_its_plug_ins_train_and_its_specs_resolve(page, run_python):
    built_in = load_catalog()
    run_python(page)
    catalog = load_catalog()
    for optimizer in catalog.optimizers.keys() - built_in.optimizers.keys():
        check_training("friedman-mlp", optimizer)
    for workload in catalog.workloads.keys() - built_in.workloads.keys():
        if f'register_command("{workload}"' not in build_script(page):  # names the reader's script
            check_training(workload, "kenian")
    for fence in list_fences(page, "json"):
        check_spec(fence.content, catalog)


@parametrize_pages([page for page in DOC_PAGES if needs_service(page)])
def test_a_pages_client_runs(page, service, run_python, monkeypatch):
    monkeypatch.setenv("KENIAN_URL", service.url)
    run_python(page)
    for fence in list_fences(page, "json"):
        check_spec(fence.content, service.client.catalog())


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_session_runs(service):
    (fence,) = (
        block for page in DOC_PAGES for block in list_fences(page, "sh") if "curl" in block.content
    )
    command = ["bash", "-euo", "pipefail", "-c", fence.content]
    variables = service.environment | {"no_proxy": "127.0.0.1"}
    process = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@parametrize_pages([page for page in DOC_PAGES if list_fences(page, "console")])
def test_a_shown_output_is_what_the_command_prints(page):
    for fence in list_fences(page, "console"):
        line, *expected = fence.content.splitlines()
        command = [*KENIAN, *shlex.split(line.removeprefix("$ kenian"))]
        output = subprocess.check_output(command, cwd=ROOT, text=True)
        assert [row.rstrip() for row in output.splitlines()] == expected


def test_every_code_block_is_in_a_known_language():
    languages = {
        token.info for page in DOC_PAGES for token in parse_tokens(page) if token.type == "fence"
    }
    assert languages <= {"python", "json", "sh", "console", "toml", "diff"}


def list_options(*commands):
    options = [option for command in commands for option in command.params]
    return {name for option in options for name in (*option.opts, *option.secondary_opts)} | {
        "--help"
    }


def parse_options(line):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", line.partition("#")[0]))


def test_the_commands_and_options_shown_exist():
    for name, arguments in find_in_code(r"^kenian (\w*)(.*)"):
        assert parse_options(arguments) <= list_options(
            COMMAND.commands[name] if name else COMMAND
        ), arguments
    pages = [page for page in DOC_PAGES if page.name != "results.md"]  # it has scripts' options
    assert find_in_code(r"^--[a-z-]+", pages) <= list_options(*COMMAND.commands.values())


def test_every_command_is_in_the_reference():
    assert find_in_code(r"^kenian (\w+)", [ROOT / "docs/reference/client.md"]) == set(
        COMMAND.commands
    )


def test_the_files_and_make_targets_shown_exist():
    directories = (
        "api_schemas|benchmarks|deploy|examples|kernels|lean|library|services|tests|workers"
    )
    paths = find_in_code(rf"(?<![\w/])(?:{directories})/[\w./*-]*")
    assert not {path for path in paths if not any(ROOT.glob(path))}
    targets = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
    assert find_in_code(r"\bmake ([a-z-]+)") <= set(targets)


def test_the_dotted_names_shown_exist():
    for name in find_in_code(r"^kenian\w*(?:\.\w+)+"):
        pkgutil.resolve_name(name)


def test_the_variables_shown_are_the_settings():
    settings = {f"KENIAN_{name.upper()}" for name in ServiceSettings.model_fields}
    read_elsewhere = {"KENIAN_URL", "KENIAN_DATA_DIR", "KENIAN_USER_HOME"}
    assert find_in_code(r"KENIAN_\w+", [ROOT / "docs/reference/service.md"]) >= settings
    files = (ROOT / "docker-compose.yml", *ROOT.glob("deploy/*.yml"), ROOT / "deploy/slurm.sbatch")
    deploy_variables = {
        name for file in files for name in re.findall(r"KENIAN_\w+", file.read_text())
    }
    assert find_in_code(r"KENIAN_\w+") <= settings | read_elsewhere | deploy_variables


def test_the_routes_shown_exist():
    paths = json.loads((ROOT / "api_schemas/openapi.json").read_text())["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert find_in_code(r"^(GET|POST|DELETE) (\S+)") <= routes


def test_every_field_of_a_spec_is_in_the_reference():
    fields = {name for model in (BenchmarkSpec, TraceSpec, Arm) for name in model.model_fields}
    assert fields <= find_in_code(r"^\w+", [ROOT / "docs/reference/specs.md"])


def test_every_built_in_name_is_in_the_reference():
    load_catalog()
    for registered, page in ((OPTIMIZERS, "plugins.md"), (WORKLOADS, "workloads.md")):
        names = {name for name, item in registered.items.items() if item.is_built_in}
        assert names <= find_in_code(r".+", [ROOT / "docs/reference" / page])


def test_every_benchmark_is_in_the_results():
    files = ROOT.glob("benchmarks/*.py")
    programs = {file.name for file in files if "__main__" in file.read_text(encoding="utf-8")}
    assert programs == find_in_code(r"benchmarks/(\w+\.py)", [ROOT / "docs/results.md"])


def list_anchors(page):
    """Return the headings' ids, as GitHub makes them."""
    titles = [b.content for a, b in pairwise(parse_tokens(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def list_links(page):
    """Return the file and the anchor of each relative link."""
    targets = (token.attrGet("href") or token.attrGet("src") for token in parse_tokens(page))
    urls = [url for url in map(urlsplit, filter(None, targets)) if not url.scheme]
    return [((page.parent / (url.path or page.name)).resolve(), url.fragment) for url in urls]


@parametrize_pages(PAGES_WITH_LINKS)
def test_a_pages_links_resolve(page):
    for file, anchor in list_links(page):
        assert file.exists()
        assert not anchor or anchor in list_anchors(file), f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    assert {file for file, _ in list_links(DOC_PAGES[0])} >= set(DOC_PAGES[1:])
