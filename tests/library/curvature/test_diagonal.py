"""The diagonal against dense matrices from finite differences, and its errors against the truth."""

from functools import cache

import pytest
import torch
from torch import nn

from kenian import estimate_diagonal
from kenian_workers.models import GPT
from tests.library.curvature.dense import compute_cross_entropy, compute_dense_matrix


@cache
def build_problem(name):
    torch.manual_seed(0)
    if name == "transformer":
        model = GPT(8, context=3, width=4, depth=1, heads=2)
        inputs, targets = torch.randint(8, (2, 7, 3))
        targets[0, 1:] = -100
    else:
        norm = nn.BatchNorm2d(3) if name == "batch norm" else nn.GroupNorm(1, 3)
        model = nn.Sequential(nn.Conv2d(1, 3, 2), norm, nn.GELU(), nn.Flatten(), nn.Linear(27, 3))
        inputs, targets = torch.randn(7, 1, 4, 4, dtype=torch.float64), torch.randint(3, (7,))
    for parameter in model.double().parameters():
        parameter.data.normal_(0, 0.5)
    return model, list(zip(inputs.split(4), targets.split(4), strict=True))


@cache
def compute_reference(name, operator="hessian"):
    return compute_dense_matrix(operator, *build_problem(name)).diagonal()


def run_estimator(name, **options):
    model, batches = build_problem(name)
    return estimate_diagonal(model, compute_cross_entropy, batches, **options)


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["ggn", "fisher", "empirical_fisher"])
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_few_outputs_give_an_exact_diagonal_at_the_default_budget(name, operator):
    diagonal = run_estimator(name, operator=operator)
    assert diagonal.exact
    assert not flatten_tensors(diagonal.stderr).any()
    torch.testing.assert_close(flatten_tensors(diagonal.values), compute_reference(name, operator))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "budget"),
    [
        ("cnn", "structured", 6),
        ("transformer", "structured", 8),
        ("batch norm", "deflated probes", 12),
    ],
)
def test_entries_are_unbiased_and_their_errors_cover_the_dense_diagonal(name, method, budget):
    runs = [run_estimator(name, budget=budget, seed=seed) for seed in range(12)]
    assert all(run.method == method and not run.exact and run.products <= budget for run in runs)
    errors = torch.stack([flatten_tensors(run.values) for run in runs]) - compute_reference(name)
    stderr = torch.stack([flatten_tensors(run.stderr) for run in runs])
    noisy = stderr > 1e-7
    assert errors[~noisy].abs().sum() < 1e-4
    assert 0.92 < (errors.abs() <= 1.96 * stderr)[noisy].double().mean() < 0.985
    assert errors.mean(0).square().sum() < 2 * errors.var(0).sum() / len(runs)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rtol"), [("transformer", 0.04), ("batch norm", 0.12)])
def test_rtol_adds_rounds_until_the_whole_diagonal_is_that_close(name, rtol):
    diagonal = run_estimator(name, rtol=rtol)
    assert diagonal.converged
    assert diagonal.products > 32
    assert (
        flatten_tensors(diagonal.values) - compute_reference(name)
    ).norm() < rtol * compute_reference(name).norm()


def test_a_budget_that_runs_out_is_reported():
    diagonal = run_estimator("batch norm", rtol=1e-6, budget=50)
    assert not diagonal.converged
    assert "was not reached" in diagonal.notes[-1]


@pytest.mark.parametrize("name", ["cnn", "batch norm"])
def test_a_subset_is_its_part_of_the_diagonal(name):
    diagonal = run_estimator(name, parameters=["0", "1.weight"])
    assert diagonal.exact
    assert list(diagonal.values) == ["0.weight", "0.bias", "1.weight"]
    torch.testing.assert_close(
        flatten_tensors(diagonal.values), compute_reference(name)[:18], rtol=1e-6, atol=1e-8
    )
