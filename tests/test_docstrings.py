"""The docstrings' examples run, and the site with the API reference builds."""

import doctest
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.workers.conftest import registry  # noqa: F401

ROOT = Path(__file__).parents[1]
MODULE_NAMES = sorted(
    ".".join(path.relative_to(ROOT / directory).with_suffix("").parts).removesuffix(".__init__")
    for directory in ("kernels", "library", "api_schemas", "workers", "services")
    for path in (ROOT / directory).rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.slow
@pytest.mark.parametrize("module_name", MODULE_NAMES)
@pytest.mark.usefixtures("registry")
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module_name), optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.slow
def test_the_site_builds_without_warnings_and_documents_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    page = (tmp_path / "reference" / "api.html").read_text(encoding="utf-8")
    public_names = [
        f"{package}.{name}"
        for package in ("kenian", "kenian_workers", "kenian_client")
        for name in import_module(package).__all__
    ]
    assert [name for name in public_names if f'id="{name}"' not in page] == []
    assert "estimate_trace" in (tmp_path / "search" / "search_index.json").read_text("utf-8")
