import pytest
import torch

from kenian.taylor import functional_curvature, functional_slice
from kenian.taylor.jet import Jet, add_series, multiply_series
from kenian.taylor.rules.pointwise import raise_to_power
from tests.proofs.lean_values import assert_equals_lean, parametrize_cases, to_tensor


def make_jet(rationals):
    """Return a jet with None for each zero higher coefficient, as in the engine."""
    value, *higher = to_tensor(rationals)
    return Jet(value, *(x if x != 0 else None for x in higher))


def get_coefficients(series):
    return [0.0 if x is None else x.item() for x in series]


def evaluate_program(program, point):
    match program:
        case int():
            return point[program]
        case str():
            return to_tensor(program)
        case {"add": [left, right]}:
            return evaluate_program(left, point) + evaluate_program(right, point)
        case {"mul": [left, right]}:
            return evaluate_program(left, point) * evaluate_program(right, point)


@parametrize_cases("jets")
def test_jets_follow_the_proved_sum_and_product_rules(case):
    a, b = make_jet(case["a"]), make_jet(case["b"])
    assert_equals_lean(get_coefficients(add_series(a, b)), case["sum"])
    assert_equals_lean(get_coefficients(multiply_series(a, b)), case["product"])


@pytest.mark.parametrize("is_grad_enabled", [False, True])  # the engine has a path for each
@parametrize_cases("jets")
def test_jets_follow_the_proved_chain_rule(case, is_grad_enabled):
    with torch.set_grad_enabled(is_grad_enabled):
        assert_equals_lean(get_coefficients(raise_to_power(make_jet(case["a"]), 3)), case["cube"])


@parametrize_cases("polynomials")
def test_curvature_and_slice_match_lean(case):
    def compute_loss(parameters):
        return evaluate_program(case["program"], parameters["x"])

    arguments = {"x": to_tensor(case["point"])}, {"x": to_tensor(case["direction"])}
    assert_equals_lean(functional_curvature(compute_loss, *arguments), case["curvature"])
    assert_equals_lean(functional_slice(compute_loss, *arguments)["x"], case["slice"])
