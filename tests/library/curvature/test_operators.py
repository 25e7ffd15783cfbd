from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.problem import Problem
from tests.library.curvature.components import Wrapped
from tests.library.curvature.dense import (
    MODELS,
    compute_cross_entropy,
    compute_dense_hessian,
    compute_dense_matrix,
    compute_flat_gradient,
    create_small_problem,
)

OPERATORS = ("hessian", "ggn", "fisher", "empirical_fisher")


@contextmanager
def open_operator(model, batches, name="hessian", loss_fn=compute_cross_entropy, memory=2**30):
    with Problem(model, loss_fn, batches, memory=memory) as problem:
        yield ModelOperator(problem, name)


def compute_operator_matrix(*args, **options):
    with open_operator(*args, **options) as operator:
        return operator.multiply(torch.eye(operator.size).to(operator.prototype)).rows


def assert_matrices_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", OPERATORS)
def test_products_are_those_of_the_dense_matrix(name, kind):
    model, batches = create_small_problem(kind)
    assert_matrices_close(
        compute_operator_matrix(model, batches, name), compute_dense_matrix(name, model, batches)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_low_memory_limit_does_not_change_the_matrix(kind):
    model, batches = create_small_problem(kind, sizes=(7,))
    assert_matrices_close(
        compute_operator_matrix(model, batches, memory=4000), compute_dense_hessian(model, batches)
    )


def test_a_large_batch_runs_in_chunks_that_fit():
    model, batches = create_small_problem("plain", sizes=(1000,))
    lengths = []
    with open_operator(model, batches, memory=200_000) as operator:
        operator.multiply(torch.ones(1, operator.size).double())
        model.register_forward_hook(lambda _, inputs, outputs: lengths.append(len(outputs)))
        product = operator.multiply(torch.ones(1, operator.size).double()).rows
    assert 500 <= sum(lengths) < 1000  # the first chunks' graphs are cached
    with open_operator(*create_small_problem("plain", sizes=(1000,))) as unsplit:
        assert_matrices_close(product, unsplit.multiply(torch.ones_like(product)).rows)
    assert max(lengths) * 8 * (3 + 5 + 5 + 3) < 200_000 / 2  # inputs and three activations


def test_a_loss_that_couples_samples_is_not_split():
    def compute_contrastive_loss(outputs, labels):
        return functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))

    model, batches = create_small_problem("plain", sizes=(8,))
    actual = compute_operator_matrix(model, batches, loss_fn=compute_contrastive_loss, memory=4000)
    assert_matrices_close(actual, compute_dense_hessian(model, batches, compute_contrastive_loss))


@pytest.mark.parametrize("memory_limit", [2**30, 0], ids=["in memory", "on disk"])
def test_loaders_that_shuffle_run_once_or_reuse_buffers_give_one_matrix(memory_limit, monkeypatch):
    monkeypatch.setattr("kenian.curvature.batches.DEFAULT_MEMORY", memory_limit)
    model, [(inputs, labels)] = create_small_problem("plain", sizes=(8,))

    def yield_reused_buffers():
        buffer = torch.empty_like(inputs[:4])
        for rows in (slice(4), slice(4, 8)):
            yield buffer.copy_(inputs[rows]), labels[rows]

    shuffling = DataLoader(TensorDataset(inputs, labels), batch_size=3, shuffle=True)
    expected = compute_dense_hessian(model, [(inputs, labels)])
    for loader in (yield_reused_buffers(), shuffling, (inputs, labels)):
        assert_matrices_close(compute_operator_matrix(model, loader), expected)


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]).double(), label_smoothing=0.1),
    ],
)
def test_batches_combine_as_the_loss_combines_samples(loss_fn):
    model, batches = create_small_problem("plain")
    assert_matrices_close(
        compute_operator_matrix(model, batches, loss_fn=loss_fn),
        compute_dense_hessian(model, batches, loss_fn),
    )


def test_the_fisher_matrix_is_the_same_for_log_probabilities():
    model, batches = create_small_problem("plain")
    expected = compute_dense_matrix("fisher", model, batches)
    model.append(nn.LogSoftmax(1))
    assert_matrices_close(compute_operator_matrix(model, batches, "fisher", nn.NLLLoss()), expected)


def test_the_fisher_matrix_of_probabilities_is_the_expected_outer_product_of_scores():
    model, [(inputs, _)] = create_small_problem("plain", sizes=(4,))
    probabilities = model.append(nn.Sigmoid())(inputs).flatten()
    scores = torch.stack(
        [compute_flat_gradient(p, model) / (p * (1 - p)).sqrt() for p in probabilities]
    )
    actual = compute_operator_matrix(
        model, [(inputs, torch.ones(4, 3).double())], "fisher", nn.BCELoss()
    )
    assert_matrices_close(actual, scores.T @ scores / 12)


UNUSUAL_LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(2, 1, 2, 0.2, "gelu", batch_first=True),
    "lstm": lambda: Wrapped(nn.LSTM(2, 2, batch_first=True), lambda lstm, x: lstm(x)[0]),
    "sparse": lambda: Wrapped(nn.Embedding(2, 2, sparse=True), lambda e, x: e(x[..., 0].gt(0) * 1)),
    "checkpoint": lambda: Wrapped(
        nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)),
        lambda inner, x: checkpoint(inner, x, use_reentrant=False),
    ),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)).eval(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL_LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_hessian_is_correct_through_pytorchs_own_layers(name, dtype):
    torch.manual_seed(0)
    model, inputs, labels = UNUSUAL_LAYERS[name](), torch.randn(3, 4, 2), torch.randint(2, (3, 4))
    actual = compute_operator_matrix(model.to(dtype), [(inputs.to(dtype), labels)]).double()
    expected = compute_dense_hessian(model.double(), [(inputs.double(), labels)], step=1e-6)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
