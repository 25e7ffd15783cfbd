"""The closed forms: perceptrons, and the Gauss-Newton trace of a model with few outputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.library.curvature.structured.dense import (
    compute_dense_diagonals,
    compute_dense_traces,
    estimate_structured_diagonal,
    estimate_structured_trace,
)
from tests.library.curvature.structured.zoo import build_case

ACTIVATIONS = [nn.GELU, nn.Tanh, nn.ReLU, nn.Identity, nn.Softplus, nn.Dropout, nn.SiLU]
CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64)
LOSSES = [
    F.cross_entropy,
    nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1),
    nn.CrossEntropyLoss(reduction="sum"),
    lambda outputs, labels: F.mse_loss(outputs, F.one_hot(labels, 3).double()),
    lambda outputs, labels: F.binary_cross_entropy_with_logits(outputs[:, 0], labels / 2.0),
    lambda outputs, labels: (outputs.prod(1) - labels).cos().mean(),  # not convex
]


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    hidden=st.lists(st.tuples(st.integers(1, 4), st.sampled_from(ACTIVATIONS)), max_size=4),
    last=st.sampled_from([nn.Identity, nn.Sigmoid]),
    bias=st.booleans(),
    loss_fn=st.sampled_from(LOSSES),
    operator=st.sampled_from(["hessian", "ggn"]),
)
def test_any_perceptron_is_exact_within_three_products(hidden, last, bias, loss_fn, operator):
    torch.manual_seed(0)
    model, features = nn.Sequential(), 2
    for width, activation in [*hidden, (3, last)]:
        model.extend([nn.Linear(features, width, bias, dtype=torch.float64), activation()])
        features = width
    batch = torch.randn(4, 2, dtype=torch.float64), torch.tensor([0, 1, 2, 0])
    estimate = estimate_structured_trace(model, loss_fn, [batch], operator, budget=3)
    assert "closed form for perceptrons" in estimate.notes[0]
    assert estimate.exact
    expected = compute_dense_traces(model, loss_fn, batch, operator)
    assert estimate.per_parameter == pytest.approx(expected, rel=1e-6, abs=1e-12)
    diagonal = estimate_structured_diagonal(model, loss_fn, [batch], operator)
    torch.testing.assert_close(
        diagonal.values, compute_dense_diagonals(model, loss_fn, batch, operator)
    )


@pytest.mark.parametrize("name", ["residual_mlp", "normalized_mlp", "frozen_and_unused"])
def test_other_architectures_do_not_use_the_perceptron_closed_form(name):
    model, loss_fn, batch = build_case(name)
    assert "perceptron" not in estimate_structured_trace(model, loss_fn, [batch]).notes[0]


def test_ten_classes_have_an_exact_gauss_newton_trace_within_three_products():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.GELU(), nn.Flatten(), nn.Linear(6, 10)).double()
    batch = torch.randn(3, 1, 4, dtype=torch.float64), torch.tensor([0, 4, 9])
    estimate = estimate_structured_trace(model, F.cross_entropy, [batch], "ggn", budget=3)
    assert estimate.exact
    assert estimate.products <= 3
    assert estimate.per_parameter == pytest.approx(
        compute_dense_traces(model, F.cross_entropy, batch, "ggn")
    )


def test_a_relu_network_has_an_exact_hessian_trace_at_the_default_budget():
    torch.manual_seed(0)
    layers = nn.Conv1d(1, 3, 2), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(6, 10)
    model = nn.Sequential(*layers).double()
    batch = torch.randn(3, 1, 5, dtype=torch.float64), torch.tensor([0, 4, 9])
    estimate = estimate_structured_trace(model, F.cross_entropy, [batch], budget=32)
    assert estimate.exact
    assert estimate.per_parameter == pytest.approx(
        compute_dense_traces(model, F.cross_entropy, batch)
    )
