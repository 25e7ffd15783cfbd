"""Derivatives with a closed form, including two that PyTorch computes incorrectly."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from kenian import third_order_slice
from kenian.taylor import directional_curvature, functional_curvature, functional_slice


class ScalarModel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.t, self.function = nn.Parameter(torch.ones((), dtype=torch.float64)), function

    def forward(self, _):
        return self.function(self.t)


def create_scalar_problem(function):
    return ScalarModel(function), lambda value, _: value, (None, None), {"t": torch.ones(())}


def compute_first_normalized(t):
    return F.layer_norm(torch.stack([t, torch.zeros_like(t)]), (2,), eps=0.25)[0]


def attend_with_one_query(t):
    keys = torch.tensor([1.0, 0.0], dtype=t.dtype).reshape(1, 1, 2, 1)
    return F.scaled_dot_product_attention(t.reshape(1, 1, 1, 1), keys, keys).sum()


@pytest.mark.parametrize("method", ["taylor", "central"])
def test_third_derivative_of_layer_norm(method):
    third = third_order_slice(*create_scalar_problem(compute_first_normalized), method=method)["t"]
    assert float(third) == pytest.approx(0.795495, abs=1e-6)


@pytest.mark.parametrize("method", ["taylor", "central"])
def test_third_derivative_of_default_attention(method):
    third = third_order_slice(*create_scalar_problem(attend_with_one_query), method=method)["t"]
    assert float(third) == pytest.approx(-0.035326, abs=1e-6)


def test_first_and_second_derivatives_of_default_attention():
    # The second derivative of (t − 1)·f(t) at 1 is 2f′(1).
    first = directional_curvature(
        *create_scalar_problem(lambda t: (t - 1) * attend_with_one_query(t) / 2)
    )
    assert first.item() == pytest.approx(0.196612, abs=1e-6)
    second = directional_curvature(*create_scalar_problem(attend_with_one_query))
    assert second.item() == pytest.approx(-0.090858, abs=1e-6)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(-3, 3), min_size=1, max_size=6), st.integers(-2, 2), st.integers(-2, 2))
def test_polynomials_are_differentiated_exactly(coefficients, x, u):
    def compute_loss(parameters):
        total = 0 * parameters["x"]
        for coefficient in reversed(coefficients):
            total = total * parameters["x"] + coefficient
        return total

    point, direction = {"x": torch.tensor(float(x))}, {"x": torch.tensor(float(u))}
    terms = list(enumerate(coefficients))
    second = sum(k * (k - 1) * c * x ** (k - 2) for k, c in terms[2:])
    third = sum(k * (k - 1) * (k - 2) * c * x ** (k - 3) for k, c in terms[3:])
    assert functional_curvature(compute_loss, point, direction) == second * u**2
    assert functional_slice(compute_loss, point, direction)["x"] == third * u**2
