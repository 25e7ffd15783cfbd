"""Every layer rule, against dense derivatives."""

import pytest
import torch
from torch.nn import functional as F

from tests.library.curvature.structured.dense import (
    compute_dense_diagonals,
    compute_dense_traces,
    estimate_structured_diagonal,
    estimate_structured_trace,
)
from tests.library.curvature.structured.zoo import ZOO, build_case

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def approx(expected):
    return pytest.approx(expected, rel=1e-8, abs=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["hessian", "ggn"])
@pytest.mark.parametrize("name", ZOO)
def test_each_parameter_has_its_dense_trace_and_diagonal(name, operator):
    model, loss_fn, batch = build_case(name)
    estimate = estimate_structured_trace(model, loss_fn, [batch], operator)
    assert estimate.exact
    expected = compute_dense_diagonals(model, loss_fn, batch, operator)
    assert estimate.per_parameter == approx({k: float(v.sum()) for k, v in expected.items()})
    diagonal = estimate_structured_diagonal(model, loss_fn, [batch], operator)
    torch.testing.assert_close(diagonal.values, expected, rtol=1e-6, atol=1e-8)
    assert ("in parameter space" in " ".join(estimate.notes)) == name.startswith("leftover")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "tied_gpt", "convolutions", "routed_experts"])
def test_empirical_fisher_is_exact_in_one_product(name):
    model, loss_fn, batch = build_case(name)
    estimate = estimate_structured_trace(model, loss_fn, [batch], "empirical_fisher", budget=2)
    assert estimate.exact
    assert estimate.products <= 1
    assert estimate.per_parameter == approx(
        compute_dense_traces(model, loss_fn, batch, "empirical_fisher")
    )


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["hessian", "ggn"])
@pytest.mark.parametrize("name", ["tied_gpt", "recurrence"])
def test_an_unfactored_loss_gives_the_same_trace(name, operator, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.shard.MAX_FACTORED_OUTPUTS", 0)
    model, loss_fn, batch = build_case(name)
    estimate = estimate_structured_trace(model, loss_fn, [batch], operator)
    assert estimate.notes[0].endswith("used: per-sample diagonals.")
    assert estimate.per_parameter == approx(compute_dense_traces(model, loss_fn, batch, operator))


@pytest.mark.parametrize("name", ["cross_attention_tokens_first", "bare_parameters", "recurrence"])
def test_the_path_for_large_matrices_gives_the_same_trace(name, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.layer_rules.MIN_ONEDNN_MULTIPLICATIONS", 0)
    model, loss_fn, batch = build_case(name)
    estimate = estimate_structured_trace(model, loss_fn, [batch])
    assert estimate.per_parameter == approx(compute_dense_traces(model, loss_fn, batch))


def test_fisher_is_the_expected_squared_score():
    model, loss_fn, (inputs, labels) = build_case("residual_mlp")
    expected = 0.0
    for log_p in model(inputs).log_softmax(1).flatten():
        score = torch.autograd.grad(log_p, list(model.parameters()), retain_graph=True)
        expected += float(log_p.detach().exp() * sum(block.square().sum() for block in score))
    for loss in [loss_fn, lambda outputs, y: F.nll_loss(outputs.log_softmax(1), y)]:
        estimate = estimate_structured_trace(model, loss, [(inputs, labels)], "fisher")
        assert sum(estimate.per_parameter.values()) == approx(expected / len(inputs))
