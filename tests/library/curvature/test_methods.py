from functools import cache

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn

from kenian import estimate_trace
from kenian.curvature import UnsupportedModelError, estimate_matrix_trace
from kenian.curvature.probes import draw_signs
from tests.library.curvature.dense import (
    MODELS,
    compute_block_traces,
    compute_cross_entropy,
    compute_dense_hessian,
    create_small_problem,
)

PROBING_METHODS = ("hutchinson", "coloring", "hutch++", "xtrace")


@cache
def get_problem_and_hessian(kind):
    model, batches = create_small_problem(kind)
    blocks = {name: tuple(p.shape) for name, p in model.named_parameters()}
    return model, batches, compute_dense_hessian(model, batches), blocks


def create_matrix_with_spectrum(values):
    noise = torch.randn(len(values), len(values), generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(noise.double()).Q
    return rotation * torch.as_tensor(values).double() @ rotation.T


DECAYING_SPECTRUM = create_matrix_with_spectrum(1 / torch.arange(1, 101))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("method", [*PROBING_METHODS, "exact"])
def test_a_model_gives_what_its_dense_hessian_gives_with_the_same_probes(method, kind):
    model, batches, hessian, blocks = get_problem_and_hessian(kind)
    estimate = estimate_trace(
        model, compute_cross_entropy, batches, method=method, budget=12, seed=1
    )
    dense = estimate_matrix_trace(hessian, blocks=blocks, method=method, budget=12, seed=1)
    assert estimate.per_parameter == pytest.approx(dense.per_parameter, abs=1e-6)
    assert estimate.interval == pytest.approx(dense.interval, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "batchnorm", "dropout"])
@pytest.mark.parametrize("method", PROBING_METHODS)
def test_each_parameter_is_unbiased_and_the_interval_covers(method, kind):
    model, _, hessian, blocks = get_problem_and_hessian(kind)
    runs = [
        estimate_matrix_trace(hessian, blocks=blocks, method=method, seed=s) for s in range(200)
    ]
    values = np.array([list(run.per_parameter.values()) for run in runs])
    errors = values.mean(0) - list(compute_block_traces(hessian, model).values())
    assert (np.abs(errors) < 4 * values.std(0) / 200**0.5 + 1e-7).all()
    covered = np.mean([run.interval[0] <= hessian.trace() <= run.interval[1] for run in runs])
    assert 0.92 <= covered < 1
    reported = np.mean([run.stderr**2 for run in runs])
    assert 0.7 < reported / values.sum(1).var() < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_auto_always_selects_a_method_and_notes_it(kind):
    model, batches, hessian, _ = get_problem_and_hessian(kind)
    for budget in (2, 8, 32):
        trace = estimate_trace(model, compute_cross_entropy, batches, budget=budget)
        assert trace.notes[0].startswith(f"auto chose {trace.method}")
        assert trace.products <= budget
    assert abs(trace.value - hessian.trace()) < 4 * trace.stderr + 1e-6
    assert ("BatchNorm" in " ".join(trace.notes)) == (kind == "batchnorm")


def test_xtrace_is_the_mean_of_estimates_that_each_leave_one_probe_out():
    probes = draw_signs(4, range(6), 100, DECAYING_SPECTRUM)
    estimates = []
    for index, probe in enumerate(probes):
        basis = torch.linalg.qr(DECAYING_SPECTRUM @ probes[torch.arange(6) != index].T).Q
        remainder = probe - basis @ (basis.T @ probe)
        estimates.append(
            (basis.T @ DECAYING_SPECTRUM @ basis).trace()
            + remainder @ DECAYING_SPECTRUM @ remainder
        )
    trace = estimate_matrix_trace(DECAYING_SPECTRUM, method="xtrace", budget=12, seed=4)
    assert trace.value == pytest.approx(np.mean(estimates))


@pytest.mark.parametrize("method", ["hutch++", "xtrace"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spectrum", [[5.0, -2.0, 0.5], [0.0]])
def test_deflation_is_exact_at_low_rank(method, dtype, spectrum):
    matrix = create_matrix_with_spectrum(spectrum + [0] * 60).to(dtype)
    trace = estimate_matrix_trace(matrix, method=method)
    assert trace.value == pytest.approx(sum(spectrum), rel=1e-5)
    assert trace.interval[0] <= sum(spectrum) <= trace.interval[1]


@pytest.mark.parametrize("method", PROBING_METHODS)
@pytest.mark.parametrize("memory", [2**30, 20_000])
def test_a_tolerance_is_reached_in_any_memory_and_progress_only_rises(method, memory):
    fractions = []
    trace = estimate_matrix_trace(
        DECAYING_SPECTRUM, method=method, rtol=0.03, memory=memory, progress=fractions.append
    )
    assert trace.converged
    assert trace.interval[1] - trace.interval[0] <= 0.0601 * trace.value
    assert trace.value == pytest.approx(DECAYING_SPECTRUM.trace().item(), rel=0.06)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert trace.history[-1] == (trace.products, trace.value, trace.interval)


@pytest.mark.parametrize("method", PROBING_METHODS)
@pytest.mark.parametrize("memory", [2**30, 20_000])
def test_products_never_exceed_the_budget(method, memory):
    for budget in (8, 11, 13, 45, 77):
        for rtol in (None, 1e-9):
            options = {"method": method, "budget": budget, "rtol": rtol, "memory": memory}
            trace = estimate_matrix_trace(DECAYING_SPECTRUM, **options)
            assert budget - 8 < trace.products <= budget
            assert trace.converged == (rtol is None)


def test_the_history_holds_what_smaller_budgets_would_have_given():
    for method in ("hutchinson", "xtrace"):
        for products, value, _ in estimate_matrix_trace(DECAYING_SPECTRUM, method=method).history:
            shorter = estimate_matrix_trace(DECAYING_SPECTRUM, method=method, budget=int(products))
            assert shorter.value == pytest.approx(value)


def test_a_probe_depends_on_its_seed_and_index_alone():
    joint_signs = draw_signs(7, range(4), 1000, DECAYING_SPECTRUM)
    assert torch.equal(joint_signs[2:], draw_signs(7, [2, 3], 1000, DECAYING_SPECTRUM))
    assert (joint_signs @ joint_signs.T - 1000 * torch.eye(4)).abs().max() < 130
    assert not torch.equal(joint_signs, draw_signs(8, range(4), 1000, DECAYING_SPECTRUM))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "structured", "hutchinson", "xtrace"])
def test_the_sampling_error_is_that_of_a_mean_over_samples(method):
    inputs = torch.randn(25, 3, generator=torch.Generator().manual_seed(0)).double()
    batches = [(row[None], torch.zeros(1, 1).double()) for row in inputs]
    model = nn.Linear(3, 1).double()
    trace = estimate_trace(model, nn.MSELoss(), batches, method=method, budget=256)
    sample_traces = 2 * (inputs.square().sum(1) + 1)
    tolerance = 1e-6 if trace.exact else 0.2
    assert trace.sampling_stderr == pytest.approx(sample_traces.std().item() / 5, rel=tolerance)


@pytest.mark.parametrize(
    "convert",
    [np.array, scipy.sparse.csr_matrix, torch.tensor, lambda m: torch.tensor(m).to_sparse()],
)
def test_a_matrix_may_be_dense_or_sparse_and_need_not_be_symmetric(convert):
    matrix = convert([[1, 5, 0], [0, 2, 0], [7, 0, 4]])
    for method in ("auto", "xtrace", "hutch++"):
        assert estimate_matrix_trace(matrix, method=method).value == pytest.approx(7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lanczos"}, "method must be one of"),
        ({"operator": "hesian"}, "operator must be one of"),
        ({"budget": 1}, "budget must be an integer of at least 2"),
        ({"rtol": 0}, "rtol must be a positive"),
        ({"method": "xtrace", "budget": 4}, "at least 8"),
        ({"method": "coloring", "graph": np.eye(3)}, "3 vertices.*38"),
        ({"batches": iter([])}, "batches is empty"),
        ({"batches": [torch.ones(2, 3)]}, "must be a pair"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "one element"),
        ({"loss_fn": lambda out, y: out.sum() * torch.nan}, "loss of batch 0 is nan"),
        ({"loss_fn": lambda out, y: out.square().mean(), "operator": "fisher"}, "likelihood"),
        ({"count_fn": lambda targets: 0}, "target count over . batches is 0"),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, message):
    model, batches = create_small_problem("plain")
    with pytest.raises(ValueError, match=message):
        estimate_trace(
            **{"model": model, "loss_fn": compute_cross_entropy, "batches": batches} | options
        )


def test_exact_takes_a_closed_form_or_refuses_a_large_model():
    model = nn.Sequential(nn.Linear(80_000, 2, bias=False))
    batch = torch.ones(2, 80_000), torch.zeros(2, 2)
    trace = estimate_trace(model, nn.MSELoss(), [batch], method="exact")
    assert (trace.value, trace.exact) == (pytest.approx(2 * 80_000), True)
    with pytest.raises(UnsupportedModelError, match="160,004 trainable"):
        estimate_trace(model.append(nn.BatchNorm1d(2)), nn.MSELoss(), [batch], method="exact")
