"""A trace job's eigenvalues, density and diagonal, from the spec to the figures."""

import zipfile

import numpy as np
import pytest

from kenian_schemas.trace_results import TraceResult
from tests.web.charts import draw_axes, get_charts

OPTIONAL_FIELDS = {"eigenvalues", "density", "diagonal"}


@pytest.fixture(scope="module")
def job(service):
    spec = {
        "kind": "trace",
        "workload": {"name": "friedman-mlp", "steps": 10, "width": 4},
        "samples": 16,
        "checkpoints": 3,
        "eigenvalues": 3,
        "density": True,
        "diagonal": True,
    }
    submitted = service.client.submit(spec)
    return submitted.id, service.client.wait(submitted.id, progress=False)


def draw_figure(result, name):
    return draw_axes(get_charts(result)[name])


def test_the_figures_show_what_was_measured(job):
    _, result = job
    assert f"{result.eigenvalues.values[0]:.6g}" in result.summary
    assert (
        list(draw_figure(result, "eigenvalues").lines[-1].get_ydata()) == result.eigenvalues.values
    )
    top = draw_figure(result, "eigenvalues-training").lines[0]
    assert list(top.get_xdata()) == [0, 5, 10]
    assert list(top.get_ydata()) == [
        snapshot.eigenvalues.values[0] for snapshot in result.snapshots
    ]
    grid, density = draw_figure(result, "density").lines[0].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, rel=1e-3)
    assert np.trapezoid(density * grid, grid) * result.diagonal.whole.size == pytest.approx(
        result.value, rel=1e-2
    )
    medians = [summary.percentiles[2] for summary in result.diagonal.per_parameter.values()]
    assert list(draw_figure(result, "diagonal").lines[0].get_xdata()) == medians


def test_the_report_holds_every_figure_and_table(service, job, tmp_path):
    archive = zipfile.ZipFile(service.client.save_report(job[0], tmp_path / "trace.zip"))
    stems = {f"{name}{suffix}" for name in OPTIONAL_FIELDS for suffix in ("", "-training")}
    assert {f"{stem}.pdf" for stem in stems} <= set(archive.namelist())
    tables = archive.read("tables.tex").decode()
    assert all(title in tables for title in ["Largest eigenvalues", "Spectral density", "Diagonal"])


def test_a_result_stored_without_spectral_fields_has_no_spectral_figures(job):
    fields = dict.fromkeys([*OPTIONAL_FIELDS, "snapshots"], True)
    settings = {*OPTIONAL_FIELDS, "parameters", "memory_gb"}
    stored = job[1].model_dump_json(exclude={**fields, "spec": settings})
    assert list(get_charts(TraceResult.model_validate_json(stored))) == ["layers", "along-training"]
