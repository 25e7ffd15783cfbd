"""Traces that can be worked out by hand, and that are easy to get wrong."""

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from kenian import estimate_trace, spectral_density, top_eigenvalues
from kenian.curvature import UnsupportedModelError
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_hessian,
    create_small_problem,
    take_snapshot,
)
from tests.library.gloo import run_on_ranks

METHODS = ("auto", "hutchinson", "coloring", "hutch++", "xtrace", "structured", "exact")
parametrize_methods = pytest.mark.parametrize("method", METHODS)

INPUTS = torch.tensor([[1.0], [1.0], [1.0], [1.0], [10.0]])
TRACE = 2 * (1 + 1 + 1 + 1 + 100) / 5


def build_scalar_model():
    return nn.Linear(1, 1, bias=False)


def split_into_batches(sizes, dtype=torch.float32):
    return [(block, torch.zeros_like(block)) for block in INPUTS.to(dtype).split(sizes)]


def assert_trace_matches(trace, expected):
    """Assert that `expected` is in the interval, or within four standard errors."""
    assert abs(trace.value - expected) <= 4 * trace.stderr + 1e-5 * abs(expected)
    if trace.stderr == 0:
        assert trace.interval[0] <= expected <= trace.interval[1]


@pytest.mark.slow
@parametrize_methods
@pytest.mark.parametrize("sizes", [5, [4, 1], 1], ids=str)
def test_batching_does_not_change_the_trace(method, sizes):
    trace = estimate_trace(
        build_scalar_model(), nn.MSELoss(), split_into_batches(sizes), method=method
    )
    assert trace.value == pytest.approx(TRACE)
    assert_trace_matches(trace, TRACE)


@parametrize_methods
def test_a_summed_loss_adds_up_over_batches(method):
    trace = estimate_trace(
        build_scalar_model(), nn.MSELoss(reduction="sum"), split_into_batches([4, 1]), method=method
    )
    assert trace.value == pytest.approx(5 * TRACE)


class UnusedLayerModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.frozen = (
            build_scalar_model(),
            build_scalar_model(),
            build_scalar_model().requires_grad_(False),
        )
        nn.init.ones_(self.frozen.weight)

    def forward(self, inputs):
        return self.frozen(self.used(inputs))


@parametrize_methods
def test_an_unused_layer_counts_zero_and_a_frozen_one_is_left_out(method):
    trace = estimate_trace(UnusedLayerModel(), nn.MSELoss(), split_into_batches(5), method=method)
    expected = {"used.weight": TRACE, "unused.weight": 0}
    assert trace.per_parameter == pytest.approx(expected, abs=1e-4)


@parametrize_methods
def test_a_second_estimate_repeats_the_first_and_neither_changes_the_model(method):
    model = build_scalar_model()
    model.weight.grad = torch.full((1, 1), 7.0)
    before = take_snapshot(model)
    for _ in range(2):
        trace = estimate_trace(model, nn.MSELoss(), split_into_batches(5), method=method)
        assert trace.value == pytest.approx(TRACE)
    assert take_snapshot(model) == before


@pytest.mark.parametrize("kind", ["batchnorm", "dropout"])
@pytest.mark.parametrize("method", ["auto", "xtrace"])
def test_buffers_and_random_state_survive_also_a_cancellation(kind, method):
    def cancel_estimate(fraction):
        raise KeyboardInterrupt

    model, batches = create_small_problem(kind)
    before = take_snapshot(model.half())
    batches = [(inputs.half(), labels) for inputs, labels in batches]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, shuffle=True)
    estimate_trace(model, compute_cross_entropy, loader, method=method)
    with pytest.raises(KeyboardInterrupt):
        estimate_trace(
            model, compute_cross_entropy, loader, method=method, progress=cancel_estimate
        )
    assert take_snapshot(model) == before


@pytest.mark.slow
@parametrize_methods
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_a_loss_scale_does_not_overflow(method, dtype):
    def compute_scaled_loss(outputs, targets):
        return 2**16 * functional.mse_loss(outputs, targets)

    model, [(inputs, targets)] = build_scalar_model().to(dtype), split_into_batches(5, dtype)
    compute_scaled_loss(
        model(inputs), targets
    ).backward()  # as training leaves it: in float16, not finite
    with torch.autocast("cpu", dtype):
        baseline = estimate_trace(model, nn.MSELoss(), [(inputs, targets)], method=method)
    assert baseline.value == pytest.approx(TRACE, rel=1e-5)
    large = estimate_trace(model, compute_scaled_loss, [(inputs, targets)], method=method)
    assert large.value / 2**16 == pytest.approx(TRACE, rel=1e-5)
    assert model.weight.dtype == dtype


@pytest.mark.slow
@parametrize_methods
@pytest.mark.parametrize("operator", ["hessian", "ggn", "fisher", "empirical_fisher"])
def test_batches_are_weighted_by_counted_targets(method, operator):
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    batches = [
        (torch.full((2, 1), value), torch.tensor(labels))
        for value, labels in [(1.0, [0, 1]), (3.0, [0, -100]), (5.0, [-100, -100])]
    ]
    trace = estimate_trace(
        model, nn.CrossEntropyLoss(), batches, operator=operator, method=method, budget=256
    )
    assert trace.stderr < 0.14  # so that 2.5, the mean over batches, is ruled out
    assert_trace_matches(trace, (1 + 1 + 9) / 2 / 3)


class Saddle(nn.Module):
    """With `compute_quadratic_loss`, the loss is ½wᵀAw for A = [[-1, 3], [3, -1]]."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 2, bias=False)

    def forward(self, inputs):
        return self.layer(inputs)


def compute_quadratic_loss(outputs, targets):
    return ((outputs @ torch.tensor([[-1.0, 3.0], [3.0, -1.0]])) * outputs).sum(1).mean() / 2


@pytest.mark.slow
@parametrize_methods
def test_a_run_to_a_tolerance_does_not_stop_on_equal_probes(method):
    batches, runs = [(torch.ones(1, 1), torch.zeros(1))], 100 if method == "hutchinson" else 10
    traces = [
        estimate_trace(
            Saddle(), compute_quadratic_loss, batches, method=method, rtol=0.75, seed=seed
        )
        for seed in range(runs)
    ]
    assert sum(t.interval[0] <= -2 <= t.interval[1] for t in traces) >= 0.92 * runs
    assert all(trace.converged for trace in traces)


@parametrize_methods
def test_the_trace_is_split_by_parameter(method):
    model = nn.Sequential(build_scalar_model(), build_scalar_model())
    nn.init.constant_(model[0].weight, 2)
    nn.init.constant_(model[1].weight, 3)
    batch = torch.ones(1, 1), torch.zeros(1, 1)
    trace = estimate_trace(model, nn.MSELoss(), [batch], method=method, budget=256)
    for name, expected in {"0.weight": 18, "1.weight": 8}.items():
        error = abs(trace.per_parameter[name] - expected)
        assert error < 4 * trace.per_parameter_stderr[name] + 1e-4
        assert trace.per_parameter_stderr[name] < 2


def run_rank(rank, directory):
    model, shard = DistributedDataParallel(build_scalar_model()), [split_into_batches([4, 1])[rank]]
    group = {"process_group": distributed.group.WORLD}
    values_by_method = {}
    for method in METHODS:
        values_by_method[method] = estimate_trace(model, nn.MSELoss(), shard, method=method).value
        unbalanced_shard = split_into_batches(1) * rank  # the first rank has no data
        trace = estimate_trace(model.module, nn.MSELoss(), unbalanced_shard, method=method, **group)
        values_by_method[f"{method}, lopsided"] = trace.value
    network, batches = create_small_problem("batchnorm")
    with pytest.raises(UnsupportedModelError, match="BatchNorm"):
        estimate_trace(
            network, compute_cross_entropy, [batches[rank]], method="structured", **group
        )
    sharded = estimate_trace(network, compute_cross_entropy, [batches[rank]], **group)
    top = top_eigenvalues(network, compute_cross_entropy, [batches[rank]], k=3, **group)
    density = spectral_density(network, compute_cross_entropy, [batches[rank]], **group)
    broken = [(batches[rank][0] / rank, batches[rank][1])]
    with pytest.raises(ValueError, match="the loss of batch 0 is nan"):
        top_eigenvalues(network, compute_cross_entropy, broken, **group)
    torch.save((values_by_method, sharded.value, top.values, density.nodes), directory / str(rank))


@pytest.mark.slow
def test_two_ranks_both_get_the_curvature_of_all_the_data(tmp_path):
    run_on_ranks(run_rank, tmp_path)
    network, batches = create_small_problem("batchnorm")
    separate = estimate_trace(network, compute_cross_entropy, batches)
    values = torch.linalg.eigvalsh(compute_dense_hessian(network, batches))
    assert_trace_matches(separate, values.sum().item())
    for rank in range(2):
        values_by_method, sharded, top, nodes = torch.load(tmp_path / str(rank))
        assert values_by_method == pytest.approx(dict.fromkeys(values_by_method, TRACE))
        assert sharded == pytest.approx(separate.value)
        torch.testing.assert_close(top, values.flip(0)[:3], rtol=1e-3, atol=0)
        torch.testing.assert_close(nodes, values, rtol=0, atol=1e-6)
