"""A model that violates an assumption raises an error that names the cause."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kenian.curvature.errors import UnsupportedModelError
from tests.library.curvature.structured.dense import compute_dense_traces, estimate_structured_trace
from tests.library.curvature.structured.zoo import FnModule


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(6, 3, dtype=torch.float64), torch.tensor([0, 1, 2, 0, 0, 1])


def build_mlp(activation, **attributes):
    """Build two linear layers with `activation(model, hidden)` between them."""
    layers = {"first": nn.Linear(3, 3), "last": nn.Linear(3, 3)}
    return FnModule(lambda m, x: m.last(activation(m, m.first(x))), **layers, **attributes).double()


class OnceDifferentiableTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0].cosh() ** 2


MODELS = {
    "BatchNorm1d 'norm'": lambda: build_mlp(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(3)),
    "no parameter has a per-sample gradient": lambda: FnModule(
        lambda m, x: m.layer(x).softmax(0), layer=nn.Linear(3, 3)
    ).double(),
    "once_differentiable": lambda: build_mlp(lambda m, x: OnceDifferentiableTanh.apply(x)),
    "marked once_differentiable": lambda: build_mlp(
        lambda m, x: OnceDifferentiableTanh.apply(x) + x.flip(1)
    ),
}


@pytest.mark.parametrize("cause", MODELS)
def test_the_error_for_an_unsupported_model_names_the_cause(cause, batch):
    with pytest.raises(UnsupportedModelError, match=cause):
        estimate_structured_trace(MODELS[cause](), F.cross_entropy, [batch])


def test_a_loss_that_couples_samples_is_rejected(batch):
    def compute_contrastive_loss(outputs, _):
        return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))

    for activation in [lambda m, x: x.tanh(), lambda m, x: x.softmax(1)]:
        with pytest.raises(UnsupportedModelError, match="loss couples the samples"):
            estimate_structured_trace(build_mlp(activation), compute_contrastive_loss, [batch])


def test_a_weight_penalty_in_the_loss_is_rejected(batch):
    model = build_mlp(lambda m, x: x.tanh())

    def compute_penalized_loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + model.last.weight.square().sum()

    for operator in ["hessian", "ggn"]:
        with pytest.raises(UnsupportedModelError, match=r"reads parameters|weight penalty"):
            estimate_structured_trace(model, compute_penalized_loss, [batch], operator)


def test_a_loss_that_reads_a_hidden_layer_is_rejected(batch):
    hidden_states = []
    model = build_mlp(lambda m, x: hidden_states.append(x) or x.tanh())
    with pytest.raises(UnsupportedModelError, match="did not return"):
        estimate_structured_trace(
            model, lambda f, y: F.cross_entropy(f, y) + hidden_states[-1].square().mean(), [batch]
        )


def test_fisher_needs_a_likelihood(batch):
    with pytest.raises(UnsupportedModelError, match="likelihood"):
        estimate_structured_trace(build_mlp(lambda m, x: x), F.multi_margin_loss, [batch], "fisher")


def test_inputs_scaled_by_the_batch_are_rejected_once_it_is_split(batch, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", 3)
    model = FnModule(lambda m, x: m.layer(x - x.mean(0)), layer=nn.Linear(3, 3)).double()
    with pytest.raises(UnsupportedModelError, match="when the other rows are left out"):
        estimate_structured_trace(model, F.cross_entropy, [batch])


def test_a_masked_mean_needs_count_fn_once_the_batch_is_split(batch, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", 3)
    model = build_mlp(lambda m, x: x.tanh())

    def compute_masked_loss(outputs, targets):
        return outputs[targets > 0].square().sum(1).mean()

    with pytest.raises(UnsupportedModelError, match="pass count_fn"):
        estimate_structured_trace(model, compute_masked_loss, [batch])
    estimate = estimate_structured_trace(
        model, compute_masked_loss, [batch], count_fn=lambda targets: (targets > 0).sum()
    )
    assert estimate.per_parameter == pytest.approx(
        compute_dense_traces(model, compute_masked_loss, batch)
    )


def test_a_budget_too_small_for_an_error_bar_is_rejected(batch):
    with pytest.raises(UnsupportedModelError, match="budget of at least 4"):
        estimate_structured_trace(
            build_mlp(lambda m, x: x.softmax(1)), F.cross_entropy, [batch], budget=2
        )


def test_an_error_from_the_progress_callback_propagates(batch):
    def cancel_estimate(fraction):
        if fraction > 0.02:
            raise RuntimeError("cancelled")

    model = build_mlp(lambda m, x: x.softmax(1))
    with pytest.raises(RuntimeError, match=r"^cancelled"):
        estimate_structured_trace(
            model, F.cross_entropy, [batch], budget=32, progress=cancel_estimate
        )


def test_a_model_with_a_fixed_batch_size_is_rejected_only_if_the_batch_is_split(batch, monkeypatch):
    def apply_softmax(_, x):
        if len(x) != 6:
            raise ValueError("expected six rows")
        return x.softmax(1)

    model = build_mlp(apply_softmax)
    expected = compute_dense_traces(model, F.cross_entropy, batch)
    assert estimate_structured_trace(
        model, F.cross_entropy, [batch]
    ).per_parameter == pytest.approx(expected)
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", 3)
    with pytest.raises(UnsupportedModelError, match="six rows"):
        estimate_structured_trace(model, F.cross_entropy, [batch])
