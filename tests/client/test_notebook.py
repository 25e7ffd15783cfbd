"""The example notebook runs in a real kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "own_optimizer.ipynb"

# Appended to the notebook: an edit that stops the optimizer from training, and a second job.
EDIT_AND_RERUN = """
import sys

SignMomentum.step = lambda self, closure=None: None
with Client.embedded(in_process=True) as client:
    edited = client.run(spec, progress=False)
baseline, candidate = edited.arms[:2]
(
    edited.comparisons[0].verdict,
    all(run.cached for run in baseline.runs),
    any(run.cached for run in candidate.runs),
    "ray" in sys.modules,
)
"""


@pytest.mark.server
def test_an_optimizer_defined_in_a_cell_gets_a_verdict_a_table_and_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("KENIAN_HOME", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(EDIT_AND_RERUN))
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()

    verdict, table, report, rerun = (
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if output.output_type == "execute_result"
    )
    assert "sign-momentum" in verdict["text/html"]
    assert "p-value" in verdict["text/html"]
    assert table["text/plain"].split()[:3] == ["arm", "adamw", "sign-momentum"]
    assert report["text/html"].count("&lt;svg") + report["text/html"].count("&lt;img") >= 3
    assert rerun["text/plain"] == "('worse', True, False, False)"
