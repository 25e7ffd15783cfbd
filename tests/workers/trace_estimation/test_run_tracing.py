import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from kenian_schemas.catalog import Choice
from kenian_schemas.trace_tasks import Estimator, Tracing
from kenian_workers.context import Context
from kenian_workers.curvature import measure_flatness
from kenian_workers.errors import InputError
from kenian_workers.loading import load_workload
from kenian_workers.trace_estimation import run_trace_estimation
from kenian_workers.training import train_model
from tests.library.curvature.dense import compute_block_traces, compute_dense_hessian


def create_task(steps=0, **changes):
    settings = {"steps": steps, "width": 4, "precision": "float64"}
    default = Tracing(
        workload=Choice(name="friedman-mlp", settings=settings),
        optimizer=Choice(name="adamw", settings={"lr": 0.02}),
        weights=None,
        seed=3,
        operator="hessian",
        estimator=Estimator(method="auto"),
        budget=None,
        rtol=None,
        split="validation",
        samples=16,
        checkpoints=0,
        compare=[],
        compare_seeds=3,
    )
    return replace(default, **changes)


def train_reference(task):
    loaded_workload = load_workload(task.workload, Context())
    return loaded_workload, train_model(loaded_workload, task.optimizer, task.seed, lambda _: None)


def upload_weights(tmp_path, weights):
    save_file(weights, tmp_path / "weights")
    return Context(artifacts={"upload": tmp_path / "weights"})


def test_the_trace_is_that_of_the_trained_model_on_the_split():
    task = create_task(steps=20, samples=10**6)
    outcome = run_trace_estimation(task, Context())
    loaded_workload, model = train_reference(task)
    batch = loaded_workload.load_batch(loaded_workload.get_split("validation"), slice(None))
    expected = compute_block_traces(
        compute_dense_hessian(model, [batch], functional.mse_loss), model
    )
    assert outcome.per_parameter == pytest.approx(expected)
    assert sum(outcome.per_layer.values()) == pytest.approx(outcome.value)
    assert outcome.loss == pytest.approx(functional.mse_loss(model(batch[0]), batch[1]).item())
    assert outcome.samples == len(batch[1])
    assert "all were used" in outcome.notes[-1]
    json.dumps(asdict(outcome), allow_nan=False)


@pytest.mark.slow
def test_eigenvalues_density_and_diagonal_are_those_of_the_dense_hessian_along_training():
    task = create_task(
        steps=6, samples=10**6, checkpoints=2, eigenvalues=3, density=True, diagonal=True
    )
    outcome = run_trace_estimation(task, Context())
    assert [snapshot.step for snapshot in outcome.snapshots] == [0, 6]
    assert outcome.eigenvalues == outcome.snapshots[-1].eigenvalues
    for snapshot in outcome.snapshots:
        loaded_workload, model = train_reference(create_task(steps=snapshot.step))
        batch = loaded_workload.load_batch(loaded_workload.get_split("validation"), slice(None))
        hessian = compute_dense_hessian(model, [batch], functional.mse_loss).numpy()
        values, density = np.linalg.eigvalsh(hessian), snapshot.density
        assert snapshot.eigenvalues.values == pytest.approx(values[:-4:-1], rel=1e-3)
        kernels = np.exp(-0.5 * ((np.array(density.grid)[:, None] - values) / density.width) ** 2)
        expected = kernels.mean(1) / (density.width * (2 * np.pi) ** 0.5)
        assert density.values == pytest.approx(expected, rel=1e-3, abs=1e-6)
        percentiles = np.percentile(hessian.diagonal(), [0, 5, 50, 95, 100])
        assert snapshot.diagonal.whole.percentiles == pytest.approx(percentiles, abs=1e-7)
    block_traces = {
        name: summary.mean * summary.size
        for name, summary in outcome.diagonal.per_parameter.items()
    }
    assert block_traces == pytest.approx(outcome.per_parameter)
    json.dumps(asdict(outcome), allow_nan=False)


def test_parameters_restrict_the_matrix_and_a_wrong_request_fails_before_training():
    full_outcome = run_trace_estimation(create_task(), Context())
    layer, value = next(iter(full_outcome.per_layer.items()))
    assert run_trace_estimation(create_task(parameters=[layer]), Context()).value == pytest.approx(
        value
    )
    for invalid, cause in [
        ({"parameters": ["nope"]}, "'nope'"),
        ({"eigenvalues": 100}, "has only"),
    ]:
        with pytest.raises(InputError, match=cause):
            run_trace_estimation(create_task(steps=10**6, **invalid), Context())


@pytest.mark.slow
def test_flatness_is_that_of_the_training_loss_and_has_no_side_effects(monkeypatch):
    monkeypatch.setattr("kenian_workers.curvature.FLATNESS_SAMPLES", 10**6)
    loaded_workload, model = train_reference(create_task(steps=6))
    batch = loaded_workload.load_batch(loaded_workload.get_split("train"), slice(None))
    values = torch.linalg.eigvalsh(
        compute_dense_hessian(model, [batch], functional.mse_loss)
    ).tolist()
    state = torch.get_rng_state()
    flatness = measure_flatness(loaded_workload, model.train(), seed=0)
    assert flatness == pytest.approx({"trace": sum(values), "top_eigenvalue": values[-1]}, rel=1e-3)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    next(model.parameters()).data.fill_(torch.nan)
    assert measure_flatness(loaded_workload, model, seed=0) == {}


def test_checkpoints_run_from_the_untrained_model_to_the_result_and_change_nothing():
    fractions = []
    outcome = run_trace_estimation(
        create_task(steps=9, checkpoints=4), Context(report_progress=fractions.append)
    )
    assert [point.at for point in outcome.along_training] == [0, 3, 6, 9]
    assert outcome.along_training[0].value == run_trace_estimation(create_task(), Context()).value
    assert (
        outcome.along_training[-1].value
        == run_trace_estimation(create_task(steps=9), Context()).value
    )
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_uploaded_weights_give_the_trace_of_the_model_that_saved_them(tmp_path, prefix):
    _, model = train_reference(create_task(steps=9))
    context = upload_weights(tmp_path, {prefix + name: v for name, v in model.state_dict().items()})
    expected = run_trace_estimation(create_task(steps=9), Context()).value
    assert run_trace_estimation(create_task(weights="upload"), context).value == pytest.approx(
        expected
    )


def test_bad_weights_are_rejected_with_the_cause(tmp_path):
    weights = train_reference(create_task())[1].state_dict()
    name = next(iter(weights))
    for invalid, cause in [
        (weights | {name: torch.zeros(2, 2)}, f"(?s)do not fit.*{name}"),
        (weights | {name: weights[name] * torch.nan}, f"NaN.*{name}"),
        (weights | {name: weights[name] * torch.inf}, "cannot be estimated"),
    ]:
        with pytest.raises(InputError, match=cause):
            run_trace_estimation(create_task(weights="upload"), upload_weights(tmp_path, invalid))
    torch.save(weights, tmp_path / "pickle")
    with pytest.raises(InputError, match="not a safetensors file"):
        run_trace_estimation(
            create_task(weights="upload"), Context(artifacts={"upload": tmp_path / "pickle"})
        )


@pytest.mark.slow
def test_a_comparison_shares_seeds_and_reports_an_unsupported_estimator():
    hutchinson, exact = Estimator(method="hutchinson"), Estimator(method="exact")
    one_color = Estimator(method="coloring", distance=0)
    too_many_colors = Estimator(method="coloring", distance=20)
    task = create_task(budget=8, compare=[hutchinson, one_color, exact, too_many_colors])
    outcome = run_trace_estimation(task, Context())
    runs = {(entry.basis, entry.estimator): entry for entry in outcome.compared}
    assert len(runs) == 8
    assert runs["products", hutchinson].values == runs["products", one_color].values
    assert len(set(runs["products", hutchinson].values)) == 3
    assert runs["products", hutchinson].products == runs["time", hutchinson].products == [8, 8, 8]
    assert runs["time", exact].values == pytest.approx([outcome.value] * 3)
    assert runs["time", too_many_colors].values == []
    assert "budget of at least 42" in runs["time", too_many_colors].refusal


def test_a_cancelled_job_stops_inside_an_estimate():
    def report_progress(fraction):
        if fraction > 0.1:
            raise KeyboardInterrupt(fraction)

    with pytest.raises(KeyboardInterrupt) as stop:
        run_trace_estimation(
            create_task(estimator=Estimator(method="xtrace")),
            Context(report_progress=report_progress),
        )
    assert stop.value.args[0] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hutchinson", "xtrace", "hutch++"])
def test_every_method_reports_the_sampling_error_of_the_exact_one(method):
    task = create_task(workload=Choice(name="digits-mlp", settings={"steps": 100}), samples=256)
    expected = run_trace_estimation(task, Context())
    actual = run_trace_estimation(replace(task, estimator=Estimator(method=method)), Context())
    assert expected.stderr == 0
    assert actual.sampling_stderr == pytest.approx(expected.sampling_stderr, rel=0.2)
