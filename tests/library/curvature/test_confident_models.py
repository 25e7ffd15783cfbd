import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from kenian import curvature_operator, estimate_trace, top_eigenvalues
from kenian.curvature.operators import routes


def build_partly_saturated(margin):
    """The check takes the first few rows, whose curvature then lies near rounding."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 3))
    inputs = torch.cat([torch.randn(1, 3).expand(4, 3), 0.1 * torch.randn(60, 3)])
    with torch.no_grad():
        first, second = model(inputs[0]).topk(2).values
        for parameter in model[2].parameters():
            parameter *= margin / (first - second)
        targets = model(inputs).argmax(1)
    targets[4:] = torch.randint(3, (60,))
    return model, inputs, targets


@pytest.mark.slow
def test_saturated_first_samples_are_accepted_and_rarely_lose_the_exact_trace():
    inexact_count = 0
    for margin in [*torch.arange(8, 25, 0.2).tolist(), 40]:
        model, *batch = build_partly_saturated(margin)
        expected = compute_reference_hessian(model, functional.cross_entropy, *batch).trace()
        estimate = estimate_trace(model, functional.cross_entropy, [batch])
        assert estimate.value == pytest.approx(float(expected), rel=1e-3, abs=5 * estimate.stderr)
        inexact_count += not estimate.exact
    assert inexact_count <= 5


def get_signs(labels):
    return 2 * functional.one_hot(labels, 2) - 1


LIKELIHOODS = {
    "cross entropy": functional.cross_entropy,
    "weighted": lambda z, y: functional.cross_entropy(z, y, z.new_tensor([1, 2]), reduction="sum"),
    "log softmax": lambda z, y: functional.nll_loss(z.log_softmax(1), y),
    "binary": lambda z, y: functional.binary_cross_entropy_with_logits(z, (get_signs(y) > 0).to(z)),
    "log sigmoid": lambda z, y: -functional.logsigmoid(z * get_signs(y)).mean(),
}


def build_saturated(margin):
    """A float32 model that gives every sample logits of about ±`margin`, and its batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
    targets = torch.arange(16) % 2
    inputs = torch.randn(2, 3)[targets] + 1e-3 * torch.randn(16, 3)
    with torch.no_grad():
        weight = torch.linalg.pinv(model[:2](inputs[:2])) @ get_signs(targets[:2]).float()
        model[2].weight.copy_(margin * weight.T)
        model[2].bias.zero_()
    return model, inputs, targets


def compute_reference_hessian(model, loss_fn, inputs, targets):
    model = copy.deepcopy(model).double()
    parameters = list(model.parameters())

    def compute_gradient(value):
        blocks = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
        return torch.cat([block.flatten() for block in blocks])

    gradient_pair = compute_gradient(loss_fn(model(inputs.double()), targets))
    return torch.stack([compute_gradient(slope) for slope in gradient_pair]).detach()


@pytest.mark.slow
@pytest.mark.parametrize("linearized", [False, True])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_curvature_below_float32_rounding_is_correct(name, linearized, monkeypatch):
    monkeypatch.setattr(routes, "MIN_LINEARIZED_WORK", 0 if linearized else math.inf)
    model, inputs, targets = build_saturated(17 if name in ("binary", "log sigmoid") else 8.5)
    expected = compute_reference_hessian(model, LIKELIHOODS[name], inputs, targets)
    problem = (model, LIKELIHOODS[name], [(inputs, targets)])

    def compute_error(estimate, expected):
        return (estimate - expected).norm() / expected.norm()

    with curvature_operator(*problem) as matrix:
        assert compute_error(matrix @ torch.eye(len(expected)), expected) < 1e-4
    assert compute_error(estimate_trace(*problem).value, expected.trace()) < 1e-4
    assert (
        compute_error(top_eigenvalues(*problem, k=1).values, torch.linalg.eigvalsh(expected)[-1])
        < 1e-3
    )


def test_saturation_is_detected_despite_ignored_targets():
    model, inputs, targets = build_saturated(8.5)
    inputs[4:], targets[4:] = inputs[:2].mean(0), -100
    expected = compute_reference_hessian(model, functional.cross_entropy, inputs, targets).trace()
    estimate = estimate_trace(model, functional.cross_entropy, [(inputs, targets)])
    assert estimate.value == pytest.approx(float(expected), rel=1e-4)
