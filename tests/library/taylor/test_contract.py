"""Every rule agrees with float64 central differences, and every rule has a case."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from kenian.taylor import functional_curvature, functional_slice
from kenian.taylor.mode import JetMode
from kenian.taylor.registry import RULES
from tests.library.taylor import cases_layers, cases_numeric, cases_structure  # noqa: F401
from tests.library.taylor.cases import CASES
from tests.library.taylor.oracle import (
    compute_differences,
    compute_relative_error,
    create_generator,
)

# These do not run in float64 on a CPU. test_precision.py and test_hugging_face.py cover them.
TESTED_ELSEWHERE = {"float", "half", "bfloat16", "cuda", "_grouped_mm"}

parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)


def make_loss(case, has_second_order):
    """Return a loss that depends on every order of the outputs of `case.function`."""
    if case.rule == "aminmax" and torch.__version__ < "2.12":
        pytest.skip("this PyTorch has no gradient of aminmax to compare with")

    def compute_loss(parameters):
        torch.manual_seed(0)
        operands = [p + 0.3 * p.sin() if has_second_order else p for p in parameters.values()]
        total = 0
        for output in tree_leaves(case.function(*operands)):
            if isinstance(output, torch.Tensor) and output.is_complex():
                output = output.real + 2 * output.imag
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                phase = torch.arange(output.numel()).reshape(output.shape)
                total = total + (0.5 * output + phase).sin().sum()
        return total

    return compute_loss


def draw_tensors(case, seed, scale=1.0):
    generator = create_generator(seed)
    return {
        str(index): scale * torch.randn(shape, generator=generator, dtype=torch.float64)
        for index, shape in enumerate(case.shapes)
    }


def check_case(loss, parameters, direction):
    """Assert uᵀHu, and return the actual and expected slices. Leaves select the fused backward."""
    leaves = [p.requires_grad_() for p in parameters.values()]
    curvature = functional_curvature(loss, parameters, direction)
    actual = torch.autograd.grad(curvature, leaves, materialize_grads=True)
    blocks = [direction.get(name, torch.zeros_like(p)) for name, p in parameters.items()]
    expected, expected_curvature = compute_differences(
        lambda: loss(parameters), leaves, blocks, 2e-4
    )
    torch.testing.assert_close(curvature, expected_curvature, rtol=1e-5, atol=1e-4)
    return actual, expected


def test_every_rule_has_a_case():
    assert {case.rule for case in CASES} == set(RULES) - TESTED_ELSEWHERE


@pytest.mark.slow
@parametrize_cases
def test_rule_matches_central_differences(case, monkeypatch):
    used_rules, evaluate = [], JetMode._evaluate_operation

    def record_operation(self, operation, *args):
        used_rules.append(operation.rule)
        return evaluate(self, operation, *args)

    monkeypatch.setattr(JetMode, "_evaluate_operation", record_operation)
    actual, expected = check_case(
        make_loss(case, has_second_order=True), draw_tensors(case, 0), draw_tensors(case, 1, 0.5)
    )
    assert compute_relative_error(actual, expected) < 1e-5
    assert any(rule is RULES[case.rule] for rule in used_rules)


@pytest.mark.slow
@parametrize_cases
def test_rule_handles_zero_coefficients(case):
    """One operand is linear in t, and the others are constants that require a gradient."""
    for name, block in draw_tensors(case, 1, 0.5).items():
        actual, expected = check_case(
            make_loss(case, has_second_order=False), draw_tensors(case, 0), {name: block}
        )
        torch.testing.assert_close(list(actual), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", [c for c in CASES if c.supports_vmap], ids=lambda case: case.rule)
def test_rule_works_under_vmap(case):
    loss = make_loss(case, has_second_order=True)
    members = [(draw_tensors(case, seed), draw_tensors(case, seed + 1, 0.5)) for seed in (2, 0)]
    stacked = [
        {name: torch.stack([member[name] for member in pair]) for name in pair[0]}
        for pair in zip(*members, strict=True)
    ]
    slices = torch.vmap(lambda p, u: functional_slice(loss, p, u))(*stacked)
    parameters, direction = members[1]
    leaves = [p.requires_grad_() for p in parameters.values()]
    expected, _ = compute_differences(
        lambda: loss(parameters), leaves, list(direction.values()), 2e-4
    )
    assert compute_relative_error([x[1] for x in slices.values()], expected) < 1e-5
