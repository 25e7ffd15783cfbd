"""Eigenvalues, density and the public operator, against dense matrices from finite differences."""

import functools
import types

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import nn

from kenian import curvature_operator, spectral_density, top_eigenvalues
from kenian.curvature.operators.matrix import MatrixOperator
from kenian.curvature.options import EstimatorOptions, Progress
from kenian.curvature.spectrum.density import estimate_density
from kenian.curvature.spectrum.eigenvalues import find_eigenvalues
from kenian.curvature.spectrum.lanczos import compute_inner_products
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_matrix,
    create_small_problem,
    take_snapshot,
)

OPERATORS = ("hessian", "ggn", "fisher", "empirical_fisher")


@functools.cache
def build_problem(kind, operator="hessian"):
    """A model, its batches and its dense matrix."""
    if kind == "cnn":
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 3, 2), nn.GELU(), nn.Conv2d(3, 2, 2), nn.Tanh(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(8, 3)).double()
        batches = [(torch.randn(n, 1, 4, 4).double(), torch.randint(3, (n,))) for n in (6, 3)]
    else:
        model, batches = create_small_problem(kind)
    dense = compute_dense_matrix(operator, model, batches)
    return model, batches, (dense + dense.T) / 2


def create_options(seed, budget=2000, rtol=1e-3):
    return EstimatorOptions(budget=budget, rtol=rtol, seed=seed, progress=Progress(None))


def create_operator_with_spectrum(values, memory=2**30, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(len(values), len(values), generator=generator).double()).Q
    return MatrixOperator(((basis * values) @ basis.T).to(dtype), None, memory)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cnn", "tied"])
@pytest.mark.parametrize(
    ("operator", "which"), [*((name, "largest") for name in OPERATORS), ("hessian", "smallest")]
)
def test_eigenpairs_are_the_dense_matrixs_within_their_residuals(kind, operator, which):
    model, batches, dense = build_problem(kind, operator)
    before = take_snapshot(model)
    top = top_eigenvalues(
        model, compute_cross_entropy, batches, k=4, operator=operator, which=which
    )
    values = torch.linalg.eigvalsh(dense)
    expected = values.flip(0)[:4] if which == "largest" else values[:4]
    assert top.converged
    assert which == "largest" or expected[0] < 0
    assert ((top.values - expected).abs() <= top.residuals + 1e-8).all()
    residual_norms = (top.vectors @ dense - top.values[:, None] * top.vectors).norm(dim=1)
    assert (residual_norms <= top.residuals + 1e-8).all()
    assert (top.residuals <= 1.001e-3 * expected.abs().clamp(min=0.01 * values.abs().max())).all()
    assert np.sum(list(top.per_layer.values()), 0) == pytest.approx(1)
    assert take_snapshot(model) == before


def test_each_output_of_a_linear_regression_repeats_its_eigenvalues():
    torch.manual_seed(0)
    inputs = torch.randn(200, 60) * torch.linspace(0.1, 1, 60) ** 4
    moments = torch.linalg.eigvalsh(inputs.double().T @ inputs.double()).flip(0) * 2 / 600
    model = nn.Linear(60, 3, bias=False)
    top = top_eigenvalues(model, nn.MSELoss(), (inputs, torch.zeros(200, 3)), k=7)
    assert ((top.values - moments.repeat_interleave(3)[:7]).abs() <= top.residuals).all()
    torch.testing.assert_close(top.vectors @ top.vectors.T, torch.eye(7))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_any_spectrum_gives_its_extreme_values_with_all_their_copies(seed):
    draw = np.random.default_rng(seed)
    size, sign = int(draw.choice([3, 12, 300, 300])), int(draw.choice([-1, 1]))
    bulk = draw.standard_t(3, size) * draw.choice([0, 0.1, 1], p=[0.1, 0.6, 0.3])
    outliers = np.repeat(draw.uniform(-12, 12, 6), draw.integers(1, 4, 6))
    values = torch.from_numpy(np.concatenate([outliers, bulk])[:size]) * 10.0 ** draw.integers(
        -6, 6
    )
    k = int(draw.integers(1, min(size, 8) + 1))
    memory = int(draw.choice([2 * k + 8, 1000])) * size * 8
    dtype = [torch.float32, torch.float64][seed % 2]
    top = find_eigenvalues(
        create_operator_with_spectrum(values, memory, dtype), k, sign, create_options(seed)
    )
    expected = sign * (sign * values).sort(descending=True).values[:k]
    assert top.converged
    assert ((top.values[:, None] - values).abs().amin(1) <= top.residuals).all()
    # In a cluster about as tight as the tolerance, a value may be its neighbour's.
    assert ((top.values - expected).abs() <= top.residuals + 3e-3 * expected.abs()).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("rtol", [1e-3, 1e-9])
def test_one_value_without_its_vector_takes_no_more_products_in_the_least_memory(seed, rtol):
    draw = np.random.default_rng(seed)
    sign, dtype = int(draw.choice([-1, 1])), [torch.float32, torch.float64][seed % 2]
    outliers = np.repeat(draw.uniform(-12, 12, 6), draw.integers(1, 4, 6))
    bulk = draw.standard_t(3, 300) * draw.choice([0, 0.1, 1], p=[0.1, 0.6, 0.3])
    values = torch.from_numpy(np.concatenate([outliers, bulk])[:300])
    low_memory = create_operator_with_spectrum(values, 4 * 300 * dtype.itemsize, dtype)
    top = find_eigenvalues(low_memory, 1, sign, create_options(seed, rtol=rtol), vectors=False)
    high_memory = find_eigenvalues(
        create_operator_with_spectrum(values, dtype=dtype), 1, sign, create_options(seed, rtol=rtol)
    )
    assert (top.converged, len(top.vectors)) == (True, 0)
    assert (top.values - sign * (sign * values).max()).abs() <= top.residuals
    assert rtol < 1e-3 or top.products <= 1.3 * high_memory.products


@pytest.mark.slow
def test_vectors_that_exceed_memory_go_to_disk_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model, batches, dense = build_problem("cnn")
    expected = torch.linalg.eigvalsh(dense).flip(0)
    solve = functools.partial(
        top_eigenvalues, model, compute_cross_entropy, batches, memory=2 * 4 * 68 * 8
    )
    top = solve(k=5)
    assert top.converged
    assert "on disk" in top.notes[-1]
    assert ((top.values - expected[:5]).abs() <= top.residuals + 1e-8).all()
    residual_norms = (top.vectors @ dense - top.values[:, None] * top.vectors).norm(dim=1)
    assert (residual_norms <= top.residuals + 1e-8).all()
    assert not list(tmp_path.iterdir())
    value_only = solve(vectors=False)
    assert (value_only.notes, value_only.per_layer["0"]) == ((), [])
    assert (value_only.values - expected[0]).abs() <= value_only.residuals
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=100))
    with pytest.raises(ValueError, match=r"need 10,880 bytes.*TMPDIR"):
        solve(k=5)


def test_an_exhausted_budget_is_reported_and_still_bounds_its_values():
    model, batches, dense = build_problem("cnn")
    top = top_eigenvalues(model, compute_cross_entropy, batches, k=3, budget=5)
    assert (top.converged, top.products) == (False, 5)
    assert "was not reached" in top.notes[-1]
    distances = (top.values[:, None] - torch.linalg.eigvalsh(dense)).abs().amin(1)
    assert (distances <= top.residuals).all()


def test_a_layer_has_the_eigenvalues_of_its_block():
    model, batches, dense = build_problem("cnn")
    expected = torch.linalg.eigvalsh(dense[15:41, 15:41])[-1].item()
    for layer in ("2", model[2], model[2].parameters(), ["2.bias", "2.weight"]):
        top = top_eigenvalues(model, compute_cross_entropy, batches, parameters=layer)
        assert top.values.item() == pytest.approx(expected, rel=1e-4)
    assert top.per_parameter["2.weight"].shape == (1, 2, 3, 2, 2)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 69}, "only 68 rows"),
        ({"which": "LM"}, "largest, smallest"),
        ({"operator": "kfac"}, "operator must be"),
        ({"parameters": "conv"}, "'conv', which is no trainable parameter"),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, cause):
    model, batches, _ = build_problem("cnn")
    with pytest.raises(ValueError, match=cause):
        top_eigenvalues(model, compute_cross_entropy, batches, **options)


def smooth_spectrum(values, grid, width):
    return torch.distributions.Normal(values, width).log_prob(grid[:, None]).exp().mean(1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cnn", "tied"])
@pytest.mark.parametrize("operator", ["hessian", "ggn"])
def test_the_density_is_the_dense_matrixs(kind, operator):
    model, batches, dense = build_problem(kind, operator)
    values = torch.linalg.eigvalsh(dense)
    exact_density = spectral_density(model, compute_cross_entropy, batches, operator=operator)
    assert exact_density.exact
    torch.testing.assert_close(exact_density.nodes, values)
    density = spectral_density(
        model, compute_cross_entropy, batches, operator=operator, steps=13, probes=3
    )
    grid, _, low, high = density.smoothed()
    expected = smooth_spectrum(values, grid, density.resolution)
    assert (density.exact, density.weights.sum().item()) == (False, pytest.approx(1))
    assert ((low <= expected) & (expected <= high)).double().mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("probes", "memory"), [(1, 2**30), (4, 2**15)])
def test_the_band_covers_the_density_and_is_not_too_wide(probes, memory):
    bulk = 0.3 * torch.randn(500, generator=torch.Generator().manual_seed(0)).double() ** 3
    values = torch.cat([bulk, torch.tensor([-9.0, 12, 20, 20, 30])])
    operator, covered, errors, widths = create_operator_with_spectrum(values, memory), [], 0, 0
    grid = torch.linspace(-10, 31, 83).double()
    expected = smooth_spectrum(values, grid, 1.0)
    for seed in range(30):
        density = estimate_density(operator, 40, probes, create_options(seed, 40 * probes))
        _, estimate, low, high = density.smoothed(grid, 1.0)
        covered.append((low <= expected) & (expected <= high))
        errors, widths = (
            errors + (estimate - expected).abs().sum(),
            widths + (high - low).sum(),
        )
    assert torch.stack(covered).double().mean() > 0.93
    assert widths < 8 * errors  # 4.9 times for normal errors and an exact band


def test_a_matrix_of_low_rank_ends_the_quadrature_early():
    values = torch.cat([torch.zeros(299), torch.ones(1)]).double()
    density = estimate_density(
        MatrixOperator(values.diag(), None, 2**30), 20, 2, create_options(0, 40)
    )
    assert density.products < 12
    assert density.weights[density.nodes.abs() < 1e-4].sum() > 0.95


def test_the_operator_multiplies_vectors_blocks_arrays_and_named_tensors():
    model, batches, dense = build_problem("cnn", "ggn")
    block = torch.randn(68, 3, dtype=torch.float64)
    with curvature_operator(model, compute_cross_entropy, iter(batches), operator="ggn") as matrix:
        torch.testing.assert_close(matrix @ block, dense @ block)
        with torch.inference_mode():
            torch.testing.assert_close(matrix @ block[:, 0].clone(), dense @ block[:, 0])
        np.testing.assert_allclose(block.numpy().T @ matrix, block.T @ dense)
        named = matrix @ {"5.bias": block[-3:, 0]}
        torch.testing.assert_close(named["0.bias"], dense[12:15, -3:] @ block[-3:, 0])
        [value], _ = scipy.sparse.linalg.eigsh(matrix.to_scipy(), 1)
        assert value == pytest.approx(torch.linalg.eigvalsh(dense)[-1].item())
        with pytest.raises(ValueError, match="68 elements"):
            matrix @ block.T
    with pytest.raises(ValueError, match="closed"):
        matrix @ block


def test_an_open_operator_does_not_change_the_model_and_detects_a_step():
    model, batches = create_small_problem("dropout")
    before, vector = take_snapshot(model.half()), torch.ones(18)
    with curvature_operator(
        model, compute_cross_entropy, [(x.half(), y) for x, y in batches], parameters="3"
    ) as matrix:
        first = matrix @ vector
        assert take_snapshot(model) == before
        assert model[0].weight.requires_grad
        model.eval()
        assert torch.equal(matrix @ vector, first)
        nn.init.zeros_(model[0].weight)
        with pytest.raises(RuntimeError, match="have changed"):
            matrix @ vector


def test_the_inner_product_of_a_long_heavy_tailed_vector_is_within_the_rounding_bound():
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(2, 2**23, generator=generator)
    vector = factors[0] * (1.5 * factors[1]).exp()
    expected = vector.double().square().sum().item()
    assert compute_inner_products(vector[None], vector)[0] == pytest.approx(expected, rel=1e-5)
