"""Batches, chunks, budgets and error bars."""

import math
import statistics
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.library.curvature.structured.dense import compute_dense_traces, estimate_structured_trace
from tests.library.curvature.structured.zoo import build_case


@cache
def compute_reference(name):
    return compute_dense_traces(*build_case(name))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "name",
    [
        "shared_positions_and_transposed_head",
        "padded_embedding",
        "leftover_layers",
        "routed_experts",
    ],
)
def test_chunks_add_up_to_the_batch(name, rows, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", rows)
    model, loss_fn, batch = build_case(name)
    batch[1][1] = -100  # in a chunk of one row, this sample's mean loss is undefined
    expected = compute_dense_traces(model, loss_fn, batch)
    assert estimate_structured_trace(model, loss_fn, [batch]).per_parameter == pytest.approx(
        expected
    )


def test_each_batch_uses_one_dropout_mask(monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", 2)
    model, loss_fn, batch = build_case("normalized_mlp")
    model.insert(1, nn.Dropout(0.4))
    traces = [compute_dense_traces(model, loss_fn, batch, index=index) for index in range(2)]
    assert traces[0] != traces[1]
    expected = {name: (traces[0][name] + traces[1][name]) / 2 for name in traces[0]}
    assert estimate_structured_trace(model, loss_fn, [batch, batch]).per_parameter == pytest.approx(
        expected
    )


def test_uneven_batches_are_weighted_by_target_count():
    model, loss_fn, (inputs, targets) = build_case("padded_embedding")
    ignored = inputs[:2], torch.full_like(targets[:2], -100)
    batches = [(inputs[:1], targets[:1]), ignored, (inputs[1:], targets[1:])]
    estimate = estimate_structured_trace(model, loss_fn, batches)
    assert estimate.per_parameter == pytest.approx(compute_reference("padded_embedding"))
    assert estimate.loss == pytest.approx(loss_fn(model(inputs), targets).item())


def test_a_summed_loss_adds_its_batches():
    model, _, (inputs, targets) = build_case("residual_mlp")
    batches = list(zip(inputs.split(2), targets.split(2), strict=True))
    estimate = estimate_structured_trace(model, nn.CrossEntropyLoss(reduction="sum"), batches)
    assert estimate.value == pytest.approx(
        len(inputs) * sum(compute_reference("residual_mlp").values())
    )


def test_a_loss_may_read_several_outputs():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.heads = nn.Linear(2, 3), nn.Linear(3, 4)

        def forward(self, x):
            outputs = self.heads(self.body(x).tanh())
            return {"logits": outputs[:, :3], "size": outputs[:, 3], "unread": outputs.exp()}

    def loss_fn(outputs, labels):
        return F.cross_entropy(outputs["logits"] * outputs["size"][:, None], labels)

    _, _, batch = build_case("residual_mlp")
    model = TwoHeads().double()
    expected = compute_dense_traces(model, loss_fn, batch)
    assert estimate_structured_trace(model, loss_fn, [batch]).per_parameter == pytest.approx(
        expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budget"), [("shared_positions_and_transposed_head", 10), ("leftover_layers", 16)]
)
def test_probes_are_unbiased_and_stderr_matches_the_deviation_over_seeds(name, budget):
    model, loss_fn, batch = build_case(name)
    runs = [
        estimate_structured_trace(model, loss_fn, [batch], budget=budget, seed=seed)
        for seed in range(60)
    ]
    assert all(not run.exact and run.products <= budget for run in runs)
    for parameter, expected in compute_reference(name).items():
        values = [run.per_parameter[parameter] for run in runs]
        error = statistics.stdev(values) / math.sqrt(len(runs))
        assert statistics.mean(values) == pytest.approx(expected, abs=4 * error + 1e-9)
    expected = sum(compute_reference(name).values())
    intervals = [run.interval for run in runs]
    assert sum(low <= expected <= high for low, high in intervals) >= 52
    reported = math.sqrt(statistics.mean(run.stderr**2 for run in runs))
    assert reported == pytest.approx(statistics.stdev(run.value for run in runs), rel=0.3)


def test_rtol_adds_rounds_until_the_interval_is_narrow():
    model, loss_fn, batch = build_case("tied_gpt")
    fractions = []
    estimate = estimate_structured_trace(
        model, loss_fn, [batch], budget=None, rtol=0.002, progress=fractions.append
    )
    low, high = estimate.interval
    assert len(estimate.history) > 1
    assert (high - low) / 2 <= 0.002 * estimate.value
    assert estimate.value == pytest.approx(sum(compute_reference("tied_gpt").values()), rel=0.004)
    assert fractions == sorted(fractions)


def test_budget_limits_the_products_when_rtol_is_not_met():
    model, loss_fn, batch = build_case("tied_gpt")
    assert (
        32 < estimate_structured_trace(model, loss_fn, [batch], budget=45, rtol=1e-9).products <= 45
    )


def test_a_seeded_estimate_is_deterministic_and_has_no_side_effects():
    model, loss_fn, batch = build_case("dropout_gpt")
    state = torch.get_rng_state()
    first, repeated, other = (
        estimate_structured_trace(model, loss_fn, [batch], budget=6, seed=s) for s in (1, 1, 2)
    )
    assert first.per_parameter == repeated.per_parameter != other.per_parameter
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
