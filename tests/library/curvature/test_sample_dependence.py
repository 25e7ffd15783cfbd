"""Results must not depend on the rows' order, the batches' sizes, or how a loss is written."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from kenian import curvature_operator, estimate_trace, third_order_slice, top_eigenvalues
from kenian.curvature import UnsupportedModelError
from kenian.taylor import Route
from kenian.taylor.operations import classify_operation
from kenian.taylor.registry import RULES
from tests.library.curvature.components import SavedSwish, Wrapped
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_hessian,
    compute_flat_gradient,
)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def compute_slice_error(model, reference, loss_fn, batch, reference_loss_fn=None):
    """Against second differences of the float64 `reference` model's gradient."""
    generator = torch.Generator().manual_seed(0)
    direction = {n: torch.randn(p.shape, generator=generator) for n, p in model.named_parameters()}
    inputs, targets = (t.double() if t.is_floating_point() else t for t in batch)
    gradients, step = [], 1e-4
    for offset in (step, 0, -step):
        moved = copy.deepcopy(reference)
        for parameter, block in zip(moved.parameters(), direction.values(), strict=True):
            parameter.data += offset * block.double()
        loss = (reference_loss_fn or loss_fn)(moved(inputs), targets)
        gradients.append(compute_flat_gradient(loss, moved))
    expected = (gradients[0] - 2 * gradients[1] + gradients[2]) / step**2
    slices = third_order_slice(model, loss_fn, batch, direction)
    actual = torch.cat([block.flatten() for block in slices.values()])
    assert actual.dtype == torch.float32
    return (actual - expected).norm() / expected.norm()


SQUARED_DISTANCES = {
    "plain": lambda x, centers: (x[:, None] - centers).square().sum(2),
    "cdist": lambda x, centers: torch.cdist(x, centers) ** 2,
    "norm": lambda x, centers: (x[:, None] - centers).norm(dim=2).square(),
    "abs": lambda x, centers: ((x[:, None] - centers).abs() ** 2).sum(2),
}


class RadialBasis(nn.Module):
    def __init__(self, centers, form):
        super().__init__()
        self.centers, self.head, self.form = nn.Parameter(centers.clone()), nn.Linear(3, 2), form

    def forward(self, inputs):
        return self.head(torch.exp(-SQUARED_DISTANCES[self.form](inputs, self.centers)))


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "first_center"), [(12, 0), (12, 7), (40, 35)])
@pytest.mark.parametrize("form", ["cdist", "norm", "abs"])
def test_a_zero_distance_in_any_row_keeps_its_curvature(form, row_count, first_center):
    inputs, targets = torch.randn(row_count, 2), torch.randint(2, (row_count,))
    model = RadialBasis(inputs[first_center : first_center + 3], form)
    reference = copy.deepcopy(model).double()
    reference.form = "plain"
    expected = compute_dense_hessian(reference, [(inputs.double(), targets)]).trace().item()
    for size in (row_count, 5):
        batches = list(zip(inputs.split(size), targets.split(size), strict=True))
        trace = estimate_trace(model, compute_cross_entropy, batches)
        assert trace.value == pytest.approx(expected, rel=1e-5)
    for batch in ((inputs + 1, targets), (inputs, targets)):  # the first caches a passed check
        assert compute_slice_error(model, reference, compute_cross_entropy, batch) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("row", [0, 11])
@pytest.mark.parametrize("activation", [SavedSwish.apply, functional.silu])
def test_a_fault_that_only_one_row_reaches_is_found(activation, row):
    def build_component(layer, function):
        return Wrapped(layer, lambda m, x: torch.where(x[:, :1] > 5, function(m(x)), m(x)))

    layer, inputs = nn.Linear(3, 3).double(), torch.randn(12, 3).double()
    inputs[row, 0] = 6
    batches = list(zip(inputs.split(6), torch.randint(3, (2, 6)), strict=True))
    trace = estimate_trace(build_component(layer, activation), compute_cross_entropy, batches)
    expected = (
        compute_dense_hessian(build_component(layer, functional.silu), batches).trace().item()
    )
    assert trace.value == pytest.approx(expected, rel=1e-5)


def test_an_operation_on_a_branch_of_a_later_batch_is_checked():
    def call_layer(bag, tokens):
        return bag(tokens) if len(tokens) == 3 else bag.weight[tokens].mean(1)

    model = Wrapped(nn.EmbeddingBag(4, 3).double(), call_layer)
    batches = [(torch.randint(4, (n, 2)), torch.randint(3, (n,))) for n in (8, 3)]
    expected = compute_dense_hessian(model, batches).trace().item()
    assert estimate_trace(model, compute_cross_entropy, batches).value == pytest.approx(
        expected, rel=1e-5
    )


def select_target(values, labels):
    return values.gather(1, labels[:, None])[:, 0]


SATURATED_LOSSES = {
    "cross entropy": functional.cross_entropy,
    "logsumexp": lambda z, y: (z.logsumexp(1) - select_target(z, y)).mean(),
    "categorical": lambda z, y: -torch.distributions.Categorical(logits=z).log_prob(y).mean(),
    "softmax": lambda z, y: functional.nll_loss(z.softmax(1).log(), y),
    "sigmoid": lambda z, y: functional.binary_cross_entropy((z[:, 1] - z[:, 0]).sigmoid(), y.to(z)),
    "softplus": lambda z, y: (functional.softplus(d := z[:, 1] - z[:, 0], 1, 50) - y * d).mean(),
    "exponentials": lambda z, y: (z.exp().sum(1).log() - select_target(z, y)).mean(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SATURATED_LOSSES)
def test_a_saturated_loss_is_correct_however_it_is_written(name):
    model, labels = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2)), torch.arange(16) % 2
    inputs = torch.randn(2, 3)[labels] + 1e-3 * torch.randn(16, 3)
    logits = 20 * torch.eye(2) - 10
    model[2].weight.data.copy_((torch.linalg.pinv(model[:2](inputs[:2])) @ logits).T)
    model[2].bias.data.zero_()
    reference = copy.deepcopy(model).double()

    def compute_stable_loss(logits, labels):
        return functional.softplus((1 - 2 * labels) * (logits[:, 1] - logits[:, 0])).mean()

    assert compute_stable_loss(model(inputs), labels) < 1e-8
    hessian = compute_dense_hessian(
        reference, [(inputs.double(), labels)], compute_stable_loss, 1e-6
    )
    problem = model, SATURATED_LOSSES[name], (inputs, labels)
    assert estimate_trace(*problem).value == pytest.approx(hessian.trace().item(), rel=1e-3)
    top = top_eigenvalues(*problem)
    assert top.values.item() == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=1e-3)
    assert top.vectors.dtype == torch.float32
    assert compute_slice_error(model, reference, *problem[1:], compute_stable_loss) < 1e-3


@pytest.mark.parametrize("update", ["fused", "data", "transposed"])
def test_an_open_operator_detects_a_write_that_no_version_counter_records(update):
    model, batch = nn.Linear(3, 3), (torch.randn(8, 3), torch.randint(3, (8,)))
    compute_cross_entropy(model(batch[0]), batch[1]).backward()
    with curvature_operator(model, compute_cross_entropy, batch) as matrix:
        matrix @ torch.ones(12)
        if update == "fused":
            torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True).step()
        else:
            model.weight.data.copy_(-model.weight if update == "data" else model.weight.T.clone())
        with pytest.raises(RuntimeError, match="parameters have changed"):
            matrix @ torch.ones(12)


NONADDITIVE_LOSSES = {
    "rmse": lambda z, y: functional.mse_loss(z, y).sqrt(),
    "dice": lambda z, y: 1 - 2 * (z.sigmoid() * y).sum() / (z.sigmoid() + y).sum(),
    "contrastive": lambda z, y: functional.cross_entropy(z @ y.T, torch.arange(len(z))),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", NONADDITIVE_LOSSES)
def test_a_loss_that_is_no_sum_over_samples_is_refused_on_several_batches(name, size):
    model, loss_fn = nn.Linear(3, 2).double(), NONADDITIVE_LOSSES[name]
    batch = torch.randn(16, 3).double(), torch.rand(16, 2).double()
    expected = torch.linalg.eigvalsh(compute_dense_hessian(model, [batch], loss_fn))[-1].item()
    assert top_eigenvalues(model, loss_fn, batch).values.item() == pytest.approx(expected, rel=1e-4)
    batches = list(zip(*(tensor.split(size) for tensor in batch), strict=True))
    with pytest.raises(UnsupportedModelError, match=r"not a sum.*per_batch_loss=True"):
        top_eigenvalues(model, loss_fn, batches)


def test_per_batch_loss_gives_the_mean_of_the_batches_matrices():
    model, loss_fn = nn.Linear(3, 2).double(), NONADDITIVE_LOSSES["rmse"]
    batches = [(torch.randn(4, 3).double(), torch.rand(4, 2).double()) for _ in range(2)]
    expected = (
        sum(compute_dense_hessian(model, [batch], loss_fn).trace().item() for batch in batches) / 2
    )
    trace = estimate_trace(model, loss_fn, batches, per_batch_loss=True)
    assert trace.value == pytest.approx(expected)


def test_a_gradient_scaled_by_frequency_gives_the_true_curvature():
    model = nn.Sequential(nn.Embedding(6, 2, scale_grad_by_freq=True), nn.Tanh(), nn.Linear(2, 3))
    batch = torch.tensor([0, 1, 2, 3, 4, 4, 4, 5, 5]), torch.randint(3, (9,))
    reference = copy.deepcopy(model).double()
    reference[0].scale_grad_by_freq = False
    hessian = compute_dense_hessian(reference, [batch])
    with curvature_operator(model, compute_cross_entropy, batch) as matrix:
        torch.testing.assert_close(matrix @ torch.eye(21), hessian.float())
    trace = estimate_trace(model, compute_cross_entropy, batch, budget=16)
    assert abs(trace.value - hessian.trace()) <= 5 * trace.stderr + 1e-5
    assert compute_slice_error(model, reference, compute_cross_entropy, batch) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["structured", "hutchinson", "xtrace", "hutch++", "coloring"])
def test_the_sampling_error_of_few_batches_is_that_of_the_samples(method):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    inputs, labels = torch.randn(64, 8) ** 3, torch.randint(3, (64,))
    # Within a layer a ReLU network is linear, so its Hessian's trace is the Gauss-Newton one.
    traces = []
    for log_probabilities in model(inputs).log_softmax(1):
        scores = [compute_flat_gradient(entry, model).square().sum() for entry in log_probabilities]
        traces.append(torch.stack(scores) @ log_probabilities.detach().exp())
    batches = list(zip(inputs.split(32), labels.split(32), strict=True))
    trace = estimate_trace(model, compute_cross_entropy, batches, method=method)
    assert trace.sampling_stderr == pytest.approx(torch.stack(traces).std().item() / 8, rel=0.05)


def test_deep_batch_normalization_over_single_pixels_keeps_autograds_products():
    blocks = [(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8, 1e-9), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(8, 3))
    reference = copy.deepcopy(model).double()
    parameters = list(reference.parameters())
    for _ in range(4):
        inputs, labels = torch.randn(16, 8), torch.randint(3, (16,))
        loss = compute_cross_entropy(reference(inputs.double()), labels)
        gradients = torch.autograd.grad(loss, parameters, create_graph=True)
        expected = compute_flat_gradient(sum(gradient.sum() for gradient in gradients), reference)
        with curvature_operator(model, compute_cross_entropy, (inputs, labels)) as matrix:
            assert (matrix @ torch.ones_like(expected) - expected).norm() < 1e-3 * expected.norm()
            assert not matrix.notes


@pytest.mark.hub
@pytest.mark.slow
def test_a_pretrained_resnet_in_training_mode_gets_autograds_products():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/sharpness_models.py"))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = script["build_resnet18"](weights).train()
    parameters = list(model.parameters())
    for _ in range(2):
        inputs, labels = torch.randn(16, 3, 32, 32), torch.randint(1000, (16,))
        loss = compute_cross_entropy(model(inputs), labels)
        gradients = torch.autograd.grad(loss, parameters, create_graph=True)
        vector = torch.randn(sum(parameter.numel() for parameter in parameters))
        expected = compute_flat_gradient(
            torch.cat([g.flatten() for g in gradients]) @ vector, model
        )
        with curvature_operator(model, compute_cross_entropy, (inputs, labels)) as matrix:
            # Rounding flips a few ReLUs between the two float32 runs.
            assert (matrix @ vector - expected).norm() < 2e-2 * expected.norm()
            assert not matrix.notes


@pytest.mark.parametrize(
    "error_type", [NameError, AttributeError, TypeError, KeyError, RuntimeError]
)
def test_a_bug_in_the_engine_is_never_a_silent_fallback(error_type, monkeypatch, request):
    def raise_error(*args):
        raise error_type("bug")

    monkeypatch.setitem(RULES, "sin", RULES["sin"]._replace(run=raise_error))
    classify_operation.cache_clear()
    request.addfinalizer(classify_operation.cache_clear)
    model, route = Wrapped(nn.Linear(2, 2), lambda layer, x: layer(x).sin()), Route()
    expectation = pytest.raises(error_type, match="bug")
    with pytest.warns(match="failed: bug") if error_type is RuntimeError else expectation:
        batch = torch.randn(4, 2), torch.randint(2, (4,))
        route.slice(model, compute_cross_entropy, batch, {"inner.bias": torch.ones(2)})


def test_a_repeated_slice_is_checked_once():
    row_counts = []
    model = Wrapped(nn.Linear(2, 2), lambda layer, x: row_counts.append(len(x)) or layer(x).sin())
    for _ in range(2):
        row_counts.clear()
        batch = torch.randn(5, 2), torch.randint(2, (5,))
        third_order_slice(model, compute_cross_entropy, batch, {"inner.bias": torch.ones(2)})
    assert row_counts == [5]
