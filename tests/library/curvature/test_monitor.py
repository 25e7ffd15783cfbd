"""The monitor, preconditioners, warm starts and users' operators, against dense matrices."""

import copy
import io
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import nn, optim

from kenian import CurvatureMonitor, curvature_operator, spectral_density, top_eigenvalues
from kenian.curvature import estimate_matrix_trace
from kenian.curvature.probes import fill_uniform
from kenian.optim import AdamW
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_hessian,
    create_small_problem,
)


def train_model(model, batches, optimizer, steps):
    for _ in range(steps):
        for inputs, targets in batches:
            optimizer.zero_grad()
            compute_cross_entropy(model(inputs), targets).backward()
            optimizer.step()


def compute_top_eigenvalue(matrix, diagonal=None):
    """Of P⁻¹H, by the nonsymmetric solver."""
    scaled = matrix if diagonal is None else matrix / diagonal[:, None]
    return torch.linalg.eigvals(scaled).real.max().item()


def read_adam_diagonal(model, optimizer):
    states = [optimizer.state[parameter] for parameter in model.parameters()]
    moments = [state["exp_avg_sq"] / (1 - 0.999 ** float(state["step"])) for state in states]
    return torch.cat([moment.flatten() for moment in moments]).sqrt() + 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_type", [optim.Adam, partial(AdamW, backend="torch")])
def test_monitored_values_match_dense_hessians_along_a_run(optimizer_type):
    model, batches = create_small_problem("plain")
    optimizer = optimizer_type(model.parameters(), lr=0.02)
    monitor = CurvatureMonitor(
        model, compute_cross_entropy, iter(batches), optimizer=optimizer, trace=True, rtol=1e-3
    )
    first = monitor.measure()
    assert (first.preconditioned_sharpness, first.stability_threshold) == (None, None)
    assert "must take a step" in first.notes[-1]
    for step in range(1, 4):
        train_model(model, batches, optimizer, 3)
        record, hessian = monitor.measure(6 * step), compute_dense_hessian(model, batches)
        expected = compute_top_eigenvalue(hessian, read_adam_diagonal(model, optimizer))
        assert record.sharpness == pytest.approx(compute_top_eigenvalue(hessian), rel=1e-4)
        assert record.preconditioned_sharpness == pytest.approx(expected, rel=1e-4)
        assert record.stability_threshold == pytest.approx(38 / 0.02)
        assert abs(record.trace - hessian.trace()) <= 5 * record.trace_stderr + 1e-6
    assert monitor.to_dataframe()["step"].tolist() == [0, 6, 12, 18]


OPTIMIZERS = {
    "gradient descent": optim.SGD,
    "heavy ball": partial(optim.SGD, momentum=0.8, dampening=0.5),
    "nesterov": partial(optim.SGD, momentum=0.8, nesterov=True),
    "adam": partial(optim.Adam, betas=(0.8, 0.999), eps=10.0),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True, eps=10.0),
    "adagrad": partial(optim.Adagrad, eps=10.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("ratio", [0.95, 1.05])
def test_a_quadratic_diverges_exactly_above_the_stability_threshold(name, ratio):
    """The weights are tiny, so that P stays constant. Two groups have different learning rates."""

    def run_training(rate, steps):
        model = nn.Linear(1, 1).double()
        for parameter in model.parameters():
            nn.init.constant_(parameter, 1e-60)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": rate / 3}]
        optimizer = OPTIMIZERS[name](groups, lr=rate)
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
        return model, optimizer

    batch = torch.tensor([[1.0], [2.0]]).double(), torch.zeros(2, 1).double()
    model, optimizer = run_training(1e-3, 1)
    record = CurvatureMonitor(model, nn.MSELoss(), batch, optimizer=optimizer).measure()
    critical_rate = 1e-3 * record.stability_threshold / record.preconditioned_sharpness
    model, _ = run_training(ratio * critical_rate, 150)
    assert (model.weight.abs().item() > 1e-59) == (ratio > 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dropout", "batchnorm"])
def test_monitoring_leaves_training_bit_for_bit_the_same(kind):
    states = []
    for is_monitored in (False, True):
        model, batches = create_small_problem(kind)
        torch.manual_seed(0)
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        monitor = CurvatureMonitor(
            model, compute_cross_entropy, batches, optimizer=optimizer, trace=True
        )
        if is_monitored:
            optimizer.register_step_pre_hook(lambda *_, m=monitor: m.measure() and None)
        train_model(model, batches, optimizer, 2)
        states.append([model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()])
    assert len(monitor.records) == 4
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_restored_monitor_repeats_the_next_measurement():
    model, batches = create_small_problem("plain")
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    saved, restored = (
        CurvatureMonitor(model, compute_cross_entropy, batches, optimizer=optimizer)
        for _ in range(2)
    )
    train_model(model, batches, optimizer, 1)
    saved.measure()
    torch.save(saved.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train_model(model, batches, optimizer, 1)
    expected, actual = saved.measure(), restored.measure()
    assert vars(actual) | {"seconds": 0} == vars(expected) | {"seconds": 0}


def test_an_unknown_optimizer_gives_a_note_in_the_monitor_and_an_error_in_the_solver():
    model, batches = create_small_problem("plain")
    optimizer = optim.Adamax(model.parameters())
    train_model(model, batches, optimizer, 1)
    record = CurvatureMonitor(model, compute_cross_entropy, batches, optimizer=optimizer).measure()
    assert record.preconditioned_sharpness is None
    assert "Adamax" in record.notes[-1]
    with pytest.raises(ValueError, match="cannot read a preconditioner from Adamax"):
        top_eigenvalues(model, compute_cross_entropy, batches, preconditioner=optimizer)


def test_every_form_of_a_preconditioner_gives_the_same_matrix():
    model, batches = create_small_problem("plain")
    optimizer = optim.Adam(model.parameters())
    train_model(model, batches, optimizer, 2)
    flat = read_adam_diagonal(model, optimizer)
    parameters = dict(model.named_parameters())
    blocks = zip(
        parameters.items(), flat.split([p.numel() for p in parameters.values()]), strict=True
    )
    named = {name: block.view_as(parameter) for (name, parameter), block in blocks}
    expected = compute_top_eigenvalue(compute_dense_hessian(model, batches), flat)

    def apply_inverse_root(vector):
        return {name: block / named[name].sqrt() for name, block in vector.items()}

    problem = model, compute_cross_entropy, batches
    for form in (optimizer, [optimizer], flat, flat.numpy(), named, apply_inverse_root):
        top = top_eigenvalues(*problem, preconditioner=form)
        assert top.values.item() == pytest.approx(expected, rel=1e-5)
    density = spectral_density(*problem, preconditioner=optimizer)
    assert density.nodes[-1].item() == pytest.approx(expected, rel=1e-5)
    record = CurvatureMonitor(*problem, preconditioner=apply_inverse_root).measure()
    assert record.preconditioned_sharpness == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preconditioner": torch.zeros(38)}, "must be positive"),
        ({"preconditioner": torch.ones(3)}, "vector of 38 elements"),
        ({"preconditioner": {"0.weight": torch.ones(5, 3)}}, "no entry for '0.bias'"),
        (
            {"initial_vectors": torch.full((1, 38), torch.nan)},
            r"initial_vectors\[0\] is not finite",
        ),
    ],
)
def test_invalid_vectors_are_refused_by_name(options, message):
    model, batches = create_small_problem("plain")
    with pytest.raises(ValueError, match=message):
        top_eigenvalues(model, compute_cross_entropy, batches, **options)


@pytest.mark.parametrize("seed", range(5))
def test_a_warm_start_saves_products_and_a_misleading_one_still_finds_the_top(seed):
    values = torch.cat([torch.tensor([10.0, 8, 7, 6, 5, 4]), torch.linspace(-1, 1, 5000) ** 9])
    solve = partial(top_eigenvalues, scipy.sparse.diags_array(values.numpy()), seed=seed)
    cold = solve()
    warm = solve(initial_vectors=cold.vectors)
    misleading_start = solve(initial_vectors=nn.functional.one_hot(torch.tensor(1), len(values)))
    assert [top.values.item() for top in (cold, warm, misleading_start)] == pytest.approx(
        [10] * 3, rel=1e-4
    )
    assert warm.products < cold.products


def test_a_users_own_operator_gives_its_eigenvalues_density_and_trace():
    model, batches = create_small_problem("plain")
    hessian = compute_dense_hessian(model, batches)
    expected = torch.linalg.eigvalsh(hessian)
    with curvature_operator(copy.deepcopy(model), compute_cross_entropy, batches) as operator:
        for matrix in (operator, scipy.sparse.linalg.aslinearoperator(hessian.numpy()), hessian):
            assert top_eigenvalues(matrix, k=2).values.tolist() == pytest.approx(
                expected.flip(0)[:2].tolist(), rel=1e-4
            )
            torch.testing.assert_close(spectral_density(matrix).nodes, expected)
            trace = estimate_matrix_trace(matrix, budget=38)
            assert trace.value == pytest.approx(hessian.trace().item())
    with pytest.raises(TypeError, match="such as k, by keyword"):
        top_eigenvalues(hessian, 2)
    with pytest.raises(ValueError, match="not symmetric"):
        top_eigenvalues(scipy.sparse.linalg.aslinearoperator(np.triu(np.ones((30, 30)))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "threshold"), [("gradient descent", 2 / 0.2), ("Adam", 38 / 0.003)]
)
def test_the_example_reaches_the_edge_of_stability(name, threshold):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/edge_of_stability.py"))
    monitor = example["train_with_monitor"](name, seed=1)
    assert example["compute_plateau"](monitor) == pytest.approx(threshold, rel=0.1)


def test_a_first_measurement_finds_a_top_eigenvector_that_its_start_vector_barely_overlaps():
    start = fill_uniform(torch.empty(400), seed=0, index=0).abs()
    top_index, second_index = (start / start.max() - 0.02).abs().argmin(), start.argmax()
    eigenvalues = torch.full((400,), 0.01)
    eigenvalues[top_index], eigenvalues[second_index] = 1.2, 1.0
    batch = (eigenvalues / 2).sqrt().diag(), torch.zeros(400, 1)
    monitor = CurvatureMonitor(nn.Linear(400, 1, bias=False), nn.MSELoss(reduction="sum"), batch)
    assert monitor.measure().sharpness == pytest.approx(1.2, rel=1e-4)
