"""Every slice comes from a method that finite differences confirm, or raises an error."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from kenian import Kenian, third_order_slice
from kenian.objective import UnsupportedModelError
from kenian.taylor import Route, directional_curvature
from kenian.taylor.operations import classify_operation
from kenian.taylor.registry import RULES
from tests.library.taylor.components import COMPONENTS, LOSSES, Component
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_reference_slice,
    compute_relative_error,
    compute_slice_error,
    create_generator,
    create_small_batch,
    draw_direction,
)

NEEDS_DIFFERENCES = {
    "own checkpoint",
    "no rule",
    "spectrum",
    "input gradient",
    "vmap",
    "jacobian",
    "ctc",
}


def measure_default_route(names, loss, dtype):
    """Return the relative error and the selected method of `Route()` on the components `names`."""
    torch.manual_seed(0)
    model = TwoLayerModel(nn.Sequential(*(COMPONENTS[name]() for name in names))).float().double()
    direction, (inputs, targets) = draw_direction(model), create_small_batch()
    arguments = model, LOSSES[loss], (inputs.float().double(), targets), direction
    # The smaller step has rounding errors near 1e-3, so use it only if the larger step's quotient
    # is inflated, as when that step changes the indices of `topk`.
    coarse, fine = (compute_reference_slice(*arguments, step) for step in (1e-4, 1e-5))
    expected = fine if compute_relative_error(coarse, fine) > 0.05 else coarse
    route, batch = Route(), (inputs.float().to(dtype), targets)
    actual = route.slice(
        model.to(dtype), LOSSES[loss], batch, direction, generator=create_generator()
    )
    assert all(p.grad is None for p in model.parameters())
    return compute_relative_error(actual, expected), route.selected_method


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loss"), [*((name, "cross-entropy") for name in COMPONENTS), ("gelu", "ctc")]
)
def test_each_component_is_correct_and_uses_taylor_where_supported(name, loss):
    error, method = measure_default_route([name], loss, torch.float32)
    assert error < 1e-4
    assert method == ("central" if NEEDS_DIFFERENCES & {name, loss} else "taylor")


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(sorted(COMPONENTS)), min_size=2, max_size=4),
    st.sampled_from(sorted(LOSSES)),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_any_composition_of_components_is_correct(names, loss, dtype):
    error, method = measure_default_route(names, loss, dtype)
    assert error < 1e-3
    assert method == ("central" if NEEDS_DIFFERENCES & {*names, loss} else "taylor")


@pytest.fixture
def broken_sine(monkeypatch):
    """Make the rule for `sin` wrong by 2%, as a change in PyTorch might."""

    def run_rule(*args):
        jet = original_rule(*args)
        return jet._replace(second=0.98 * jet.second)

    original_rule = RULES["sin"].run
    monkeypatch.setitem(RULES, "sin", RULES["sin"]._replace(run=run_rule))
    classify_operation.cache_clear()
    yield
    classify_operation.cache_clear()


@pytest.mark.usefixtures("broken_sine")
def test_a_wrong_rule_is_detected_and_auto_falls_back_to_differences():
    arguments = TwoLayerModel(torch.sin), F.cross_entropy, create_small_batch()
    assert compute_slice_error(*arguments, method="unchecked") > 1e-3
    assert compute_slice_error(*arguments, method="auto") < 1e-5
    with pytest.raises(UnsupportedModelError, match=r"disagree, most of all in '\w+\.weight'"):
        compute_slice_error(*arguments, method="taylor")


@pytest.mark.usefixtures("broken_sine")
def test_samples_without_targets_do_not_satisfy_the_check():
    batch = create_small_batch()[0], torch.tensor([-100, -100, -100, 0, 1])
    assert (
        compute_slice_error(TwoLayerModel(torch.sin), F.cross_entropy, batch, method="auto") < 1e-5
    )


def test_a_route_checks_once():
    calls, route = [], Route()
    model = TwoLayerModel(lambda x: calls.append(len(x)) or x.sin())
    for _ in range(2):
        calls.clear()
        route.slice(model, F.cross_entropy, create_small_batch(), draw_direction(model))
    assert calls == [5]


def test_a_noisy_gradient_raises_with_the_parameter_name():
    noise = torch.Generator()

    def apply_noisy_sine(x):
        x.register_hook(lambda g: g + 1e-3 * torch.randn(g.shape, generator=noise))
        return x.sin()

    with pytest.raises(UnsupportedModelError, match=r"gradient of 'before\.\w+' jumps or is noisy"):
        compute_slice_error(
            TwoLayerModel(apply_noisy_sine), F.cross_entropy, create_small_batch(), method="auto"
        )


def test_a_physics_informed_loss_has_a_slice_and_a_curvature():
    class Poisson(nn.Sequential):
        def forward(self, x):
            [slope] = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.float().sum(), x, create_graph=True)[0]

    torch.manual_seed(0)
    model = Poisson(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1, bias=False))
    x, direction = torch.linspace(-1, 1, 9)[:, None], draw_direction(model)

    def compute_closed_form_loss(parameters):
        w, b, v = (p.double() for p in parameters)
        y = (x.double() @ w.T + b).tanh()
        return F.mse_loss((-2 * y * (1 - y * y) * w.T**2) @ v.T, x.sin().double())

    parameters = list(model.parameters())
    derivatives = [(compute_closed_form_loss(parameters), None)]
    for _ in range(3):
        blocks = torch.autograd.grad(derivatives[-1][0], parameters, create_graph=True)
        derivative = sum((a * u).sum() for a, u in zip(blocks, direction.values(), strict=True))
        derivatives.append((derivative, blocks))
    arguments = model, F.mse_loss, (x.clone().requires_grad_(), x.sin()), direction
    assert compute_relative_error(third_order_slice(*arguments), derivatives[3][1]) < 1e-5
    curvature = directional_curvature(*arguments)
    torch.testing.assert_close(curvature, derivatives[2][0])
    assert (
        compute_relative_error(torch.autograd.grad(curvature, parameters), derivatives[3][1]) < 1e-5
    )


def test_a_loss_may_differentiate_with_respect_to_captured_inputs():
    model, x = TwoLayerModel(torch.sin), create_small_batch()[0].requires_grad_()

    def loss_fn(outputs, _):
        return torch.autograd.grad(outputs.sum(), x, create_graph=True)[0].square().mean()

    assert compute_slice_error(model, loss_fn, (x, None), method="auto") < 1e-5
    optimizer = Kenian(model.parameters())
    loss_fn(model(x), None).backward()
    optimizer.probe(model, loss_fn, (x, None))
    optimizer.step()
    assert (optimizer.probe_route, optimizer.diagnostics().probes) == ("central", 1)


def test_a_model_may_write_to_its_inputs():
    model, (inputs, targets) = TwoLayerModel(torch.sin), create_small_batch()
    direction = draw_direction(model)
    expected = compute_reference_slice(model, F.cross_entropy, (2 * inputs, targets), direction)
    model.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    actual = third_order_slice(
        model, F.cross_entropy, (inputs, targets), direction, method="taylor"
    )
    assert compute_relative_error(actual, expected) < 1e-5


def test_the_curvature_of_a_rounded_weight_is_that_of_the_loss_at_the_rounded_weight():
    def apply_rounded(layer, x):
        w = layer.weight
        return F.linear(x, w + ((8 * w).round() / 8 - w).detach(), layer.bias).tanh()

    model = TwoLayerModel(Component(apply_rounded, nn.Linear(4, 4)))
    reference_model, direction = copy.deepcopy(model), draw_direction(model)
    reference_model.middle.function = lambda layer, x: layer(x).tanh()
    reference_model.middle.layer.weight.data.mul_(8).round_().div_(8)
    expected = directional_curvature(
        reference_model, F.cross_entropy, create_small_batch(), direction
    )
    for method in ("taylor", "central"):
        arguments = model, F.cross_entropy, create_small_batch(), direction
        actual = directional_curvature(*arguments, method=method)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_a_model_that_returns_its_loss_needs_no_loss_fn():
    class ModelWithLoss(TwoLayerModel):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    (x, labels), model = create_small_batch(), TwoLayerModel(torch.sin)
    direction = draw_direction(model)
    actual = third_order_slice(
        ModelWithLoss(torch.sin), None, {"x": x, "labels": labels}, direction
    )
    expected = compute_reference_slice(model, F.cross_entropy, (x, labels), direction)
    assert compute_relative_error(actual, expected) < 1e-5


def test_an_out_of_memory_error_propagates_without_a_retry():
    calls = []

    def allocate_too_much(x):
        calls.append(x)
        return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate memory"):
        compute_slice_error(
            TwoLayerModel(allocate_too_much),
            F.cross_entropy,
            create_small_batch(),
            method="auto",
            oracle=None,
        )
    assert len(calls) == 1
