import torch
from torch import nn

from kenian import Kenian, estimate_trace
from tests.proofs.lean_values import assert_equals_lean, parametrize_cases, to_floats, to_tensor


class PowerModel(nn.Module):
    """Σ_j input_j · w_j^p / p!, whose pth derivative in w_j is the input itself."""

    def __init__(self, size, power):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=torch.float64))
        self.power, self.factorial = power, {2: 2, 3: 6}[power]

    def forward(self, inputs):
        return inputs @ self.weight**self.power / self.factorial


def compute_weighted_mean(outputs, weights):
    return (outputs * weights).sum() / weights.sum()


def count_weights(weights):
    return weights.sum().item()


def make_shards(case):
    pairs = zip(case["values"], case["weights"], strict=True)
    return [(to_tensor(values)[:, None], to_tensor(weights)) for values, weights in pairs]


def compute_slice_average(rounds, beta):
    """Return κ̂ after one optimizer step for each list of batches in `rounds`.

    A gradient of ones keeps every u_j² at 1 / size, so a slice is its batch's mean input over size.
    """
    size = rounds[0][0][0].shape[1]
    model = PowerModel(size, 3)
    optimizer = Kenian(model.parameters(), probe_interval=1, slice_beta=beta, gate="none")
    for batches in rounds:
        model.weight.grad = torch.ones_like(model.weight)
        for batch in batches:
            optimizer.probe(model, compute_weighted_mean, batch, count_fn=count_weights)
        optimizer.step()
    return optimizer.state[model.weight]["slice_avg"] * size


def make_single_probe_rounds(slices):
    return [[(row[None], row.new_ones(1))] for row in slices]


@parametrize_cases("shards")
def test_probes_of_shards_give_the_full_batch_slice(case):
    assert_equals_lean(compute_slice_average([make_shards(case)], beta=0.0), [case["mean"]])


@parametrize_cases("shards")
def test_a_trace_over_shards_equals_the_full_batch_trace(case):
    trace = estimate_trace(
        PowerModel(1, 2), compute_weighted_mean, make_shards(case), count_fn=count_weights
    )
    assert_equals_lean(trace.value, case["mean"])


@parametrize_cases("averages")
def test_the_slice_average_matches_lean(case):
    average = compute_slice_average(
        make_single_probe_rounds(to_tensor(case["slices"])), to_floats(case["beta"])
    )
    assert_equals_lean(average, case["average"])


@parametrize_cases("averages")
def test_the_slice_averages_squared_weights_add_up_to_the_noise_share(case):
    unit_slices = torch.eye(len(case["slices"]), dtype=torch.float64)
    weights = compute_slice_average(make_single_probe_rounds(unit_slices), to_floats(case["beta"]))
    assert_equals_lean(weights.square().sum(), case["noise_share"])
