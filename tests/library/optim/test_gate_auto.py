"""When the default gate opens, and the steps before and after it opens."""

import copy
import io
import itertools
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, stack_module_state, vmap
from torch.testing import assert_close

from kenian.optim import AdamW, Kenian, PackedKenian, Settings
from kenian.optim.gate_samples import MAX_FINGERPRINTS, RepeatCounter, read_samples
from kenian.optim.gates import OverfittingGate
from kenian.taylor import functional_slice
from tests.library.optim.training import (
    ANY_LOSS,
    LOSS,
    assert_same_weights,
    flatten_tensors,
    make_batch,
    make_model,
    train_model,
)

REPEATING = [step % 3 for step in range(12)]


def count_epochs_until_open(sample_count, parameter_count, epochs=8, length=1, seed=0):
    """Simulate shuffled epochs in batches of 128, probing a quarter of every tenth batch."""
    gate, rng = OverfittingGate(), np.random.default_rng(seed)
    order = torch.from_numpy(np.concatenate([rng.permutation(sample_count) for _ in range(epochs)]))
    for start in range(0, len(order) - 128, 1280):
        ids = order[start : start + 32]
        [samples] = read_samples((ids, torch.zeros(32, length)), None)
        gate.observe_samples(samples, parameter_count, 10)
        gate.observe_loss(0.0, 1.0)
        if gate.is_open:
            return start / sample_count
    return None


@pytest.mark.parametrize("rows", [20_000, 300_000])
def test_the_gate_opens_after_about_three_epochs(rows):
    assert all(2 < count_epochs_until_open(rows, 10**9, seed=seed) < 4 for seed in range(3))


def test_the_gate_stays_closed_for_a_model_with_fewer_parameters_than_targets():
    assert count_epochs_until_open(20_000, 10_000) is None
    assert count_epochs_until_open(20_000, 50_000) is not None
    assert count_epochs_until_open(20_000, 50_000, length=8) is None


def test_a_few_very_common_rows_do_not_open_the_gate():
    gate, rng = OverfittingGate(), np.random.default_rng(0)
    for probe in range(200):
        ids = torch.arange(32) + 32 * probe + 10
        ids[:16] = torch.from_numpy(rng.integers(4, size=16))
        gate.observe_samples(read_samples((ids, None), None)[0], 10**9, 10)
        gate.observe_loss(0.0, 1.0)
        assert not gate.is_open


def test_the_repeat_counter_estimates_a_large_set_in_fixed_memory():
    repeat_counter = RepeatCounter()
    for ids in [*torch.arange(200_000).split(5000), *torch.arange(50_000).split(5000)]:
        repeat_counter.add(read_samples((ids, None), None)[0].fingerprints)
    distinct, repeated, retained_fraction = repeat_counter.get_counts()
    assert len(repeat_counter.fingerprints) == MAX_FINGERPRINTS
    assert distinct / retained_fraction == pytest.approx(200_000, rel=0.1)
    assert repeated / retained_fraction == pytest.approx(50_000, rel=0.2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.bool])
def test_a_fingerprint_depends_on_all_of_its_row_and_on_nothing_else(dtype):
    def hash_rows(inputs):
        batch = {"x": inputs.to(dtype), "note": "text", "one": torch.ones(())}, None
        return read_samples(batch, None)[0].fingerprints.tolist()

    rows = torch.cat([torch.eye(7), torch.zeros(1, 7)])
    assert len(set(hash_rows(rows))) == 8
    assert hash_rows(rows.T.contiguous().T.flip(0)) == hash_rows(rows)[::-1]
    assert hash_rows(rows[2:3]) == hash_rows(rows)[2:3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_repeats_kenian_equals_adamw_and_computes_one_slice(dtype):
    actual, reference = make_model(0.2, dtype), make_model(0.2, dtype)
    optimizer = Kenian(actual.parameters(), 0.05, probe_interval=2)
    train_model(reference, AdamW(reference.parameters(), 0.05), range(40))
    assert_same_weights(train_model(actual, optimizer, range(40)), reference)
    assert (optimizer.diagnostics().gate, optimizer.diagnostics().probes) == (0, 1)


def compute_expected_weights(model, lr, batches, opens_at):
    """Apply the update rule to one flat vector, with a probe at every step."""
    shapes = {name: param.shape for name, param in model.named_parameters()}

    def compute_gradient(theta, inputs, targets):
        def compute_loss(theta):
            chunks = zip(
                shapes.items(), theta.split([s.numel() for s in shapes.values()]), strict=True
            )
            named = {name: chunk.view(shape) for (name, shape), chunk in chunks}
            return LOSS(functional_call(model, named, inputs), targets)

        return grad(compute_loss)(theta)

    theta, h = flatten_tensors(model.parameters()), 3e-4
    m = v = average = torch.zeros_like(theta)
    for step, (inputs, targets) in enumerate(map(make_batch, batches)):
        probe, bias_correction = (inputs[:6], targets[:6]), 1 - 0.999 ** (step + 1)
        if step >= opens_at:
            probe_gradient = compute_gradient(theta, *probe)
            u = probe_gradient / (
                ((0.999 * v + 0.001 * probe_gradient**2) / bias_correction).sqrt() + 1e-8
            )
            up, down = (compute_gradient(theta + t * u / u.norm(), *probe) for t in (h, -h))
            average = 0.25 * average + 0.75 * (up - 2 * probe_gradient + down) / h**2
        g = compute_gradient(theta, inputs, targets)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        d = (v / bias_correction).sqrt() + 1e-8
        base = -lr * m / (1 - 0.9 ** (step + 1)) / d
        s = min(base @ base / 2, 0.2 * ((base**2 @ d) / ((average / d) ** 2 @ d)).sqrt())
        theta = theta * (1 - 0.01 * lr) + base - s * average / d
    return theta


@pytest.mark.parametrize("method", ["taylor", "central"])
def test_on_repeated_data_the_gate_opens_and_steps_match_the_reference(method):
    model = make_model()
    optimizer = Kenian(model.parameters(), 0.05, probe_interval=1, probe_method=method, **ANY_LOSS)
    train_model(model, optimizer, REPEATING)
    expected = compute_expected_weights(make_model(), 0.05, REPEATING, opens_at=3)
    assert_close(flatten_tensors(model.parameters()), expected, rtol=0, atol=1e-6)
    assert (
        expected - compute_expected_weights(make_model(), 0.05, REPEATING, 4)
    ).abs().max() > 1e-3
    assert optimizer.diagnostics().gate == 1


def test_the_gate_waits_until_the_average_loss_has_fallen_to_the_ratio():
    model, (inputs, targets) = make_model(), make_batch(0)
    optimizer = Kenian(model.parameters(), 0.05, probe_interval=1, fitted_ratio=1 / 3)
    losses, gates = [], []
    for _ in range(40):
        losses.append(LOSS(model(inputs[:6]), targets[:6]).item())
        train_model(model, optimizer, range(1))
        gates.append(optimizer.diagnostics().gate)
    averages = itertools.accumulate(losses[1:], lambda old, new: 0.75 * old + 0.25 * new)
    assert gates == [0, *(average <= losses[0] / 3 for average in averages)]
    assert 5 < gates.index(1) < 35
    assert optimizer.diagnostics().probes == 1 + sum(gates)


@pytest.mark.parametrize("has_ids", [False, True])
def test_augmented_samples_are_identified_by_sample_ids(has_ids):
    model, (inputs, targets) = make_model(), make_batch(0)
    optimizer = Kenian(model.parameters(), probe_interval=1, **ANY_LOSS)
    for _ in range(4):
        batch = inputs + 0.1 * torch.randn_like(inputs), targets
        LOSS(model(batch[0]), targets).backward()
        optimizer.probe(model, LOSS, batch, sample_ids=torch.arange(12) if has_ids else None)
        optimizer.step()
    assert optimizer.diagnostics().gate == has_ids


def test_accumulated_probes_give_the_step_of_one_large_batch():
    def run_training(sizes):
        model = make_model()
        optimizer = Kenian(model.parameters(), 0.05, probe_interval=2, fitted_ratio=0.95)
        for inputs, targets in map(make_batch, REPEATING):
            targets[[0, 1, 5]] = -100
            optimizer.zero_grad()
            LOSS(model(inputs), targets).backward()
            for batch in zip(inputs.split(sizes), targets.split(sizes), strict=True):
                optimizer.probe(model, LOSS, batch)
            optimizer.step()
        assert optimizer.diagnostics().correction_ratio > 0
        return model

    assert_same_weights(run_training([2, 0, 1, 9]), run_training([12]), 1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probes_preserve_gradients_buffers_and_rng_state_and_run_no_hooks(dtype):
    model = torch.nn.Sequential(make_model(0.5), torch.nn.BatchNorm1d(3)).to(dtype)
    optimizer, batch = (
        Kenian(model.parameters(), probe_interval=1, **ANY_LOSS),
        make_batch(0, dtype),
    )
    LOSS(model(batch[0]), batch[1]).backward()
    model[1].weight.register_hook(lambda _: pytest.fail("the probe ran a gradient hook"))

    def take_snapshot():
        tensors = [*model.buffers(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return copy.deepcopy(tensors)

    before = take_snapshot()
    for _ in range(3):
        optimizer.probe(model, LOSS, batch)
        with torch.no_grad():
            optimizer.step()
    assert_close(take_snapshot(), before, rtol=0, atol=0)
    assert optimizer.diagnostics().correction_ratio > 0


def test_a_model_that_cannot_be_probed_fails_in_the_first_step_though_the_gate_is_closed():
    model = make_model()
    foreign_parameter = torch.nn.Parameter(torch.ones(1))
    foreign_parameter.grad = torch.ones(1)
    with pytest.raises(ValueError, match="lacks 1 of the parameters"):
        train_model(model, Kenian([*model.parameters(), foreign_parameter]), range(1))


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["auto", "snr"])
@pytest.mark.parametrize("stop", [2, 5, 14])
def test_the_gate_state_is_saved_and_a_run_resumes_exactly(gate, stop):
    def start_training(batches):
        model = make_model(0.1)
        optimizer = Kenian(model.parameters(), 0.01, probe_interval=1, gate=gate, fitted_ratio=1.5)
        return train_model(model, optimizer, batches), optimizer

    batches = REPEATING * 2
    (model, stopped), (expected, uninterrupted) = (
        start_training(batches[:stop]),
        start_training(batches),
    )
    duplicate, file = copy.deepcopy((model, stopped)), io.BytesIO()
    torch.save(stopped.state_dict(), file)
    resumed = Kenian(model.parameters(), gate="none")
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_weights(train_model(model, resumed, batches[stop:]), expected)
    assert_same_weights(train_model(*duplicate, batches[stop:]), expected)
    assert resumed.state_dict()["param_groups"] == uninterrupted.state_dict()["param_groups"]
    assert uninterrupted.diagnostics().gate == 1


@pytest.mark.slow
def test_each_replica_has_a_separate_gate_that_is_saved_and_restored():
    settings = [
        Settings(lr=0.05, probe_interval=1, fitted_ratio=0.8),
        Settings(lr=0.02, probe_interval=2, max_grad_norm=0.5, **ANY_LOSS),
        Settings(lr=0.02, probe_interval=1),
        Settings(lr=0.01, probe_interval=1, gate="snr"),
        Settings(lr=0.02, probe_interval=3, gate="none"),
    ]
    batches = [REPEATING * 2, REPEATING * 2, range(24), REPEATING * 2, range(24)]
    models, template = [make_model(seed=seed) for seed in range(5)], make_model()
    params = {name: value.detach() for name, value in stack_module_state(models)[0].items()}
    pack = PackedKenian(params, settings)

    def compute_loss(weights, inputs, targets):
        return LOSS(functional_call(template, weights, inputs), targets)

    def compute_slices(weights, direction, *batch):
        return functional_slice(
            lambda perturbed: compute_loss(perturbed, *batch), weights, direction
        )

    for step, batch_indices in enumerate(zip(*batches, strict=True)):
        inputs, targets = map(torch.stack, zip(*map(make_batch, batch_indices), strict=True))
        grads, probe = (
            vmap(grad(compute_loss))(params, inputs, targets),
            (inputs[:, :6], targets[:, :6]),
        )
        pack.probe(
            grads,
            lambda direction, probe=probe: vmap(compute_slices)(params, direction, *probe),
            probe,
            lambda probe=probe: vmap(grad_and_value(compute_loss))(params, *probe)[::-1],
        )
        pack.step(grads)
        if step in (1, 10):
            saved, pack = pack.state_dict(), PackedKenian(params, settings)
            pack.load_state_dict(saved)
    for index, (model, replica_settings) in enumerate(zip(models, settings, strict=True)):
        optimizer = Kenian(model.parameters(), **asdict(replica_settings))
        expected = dict(train_model(model, optimizer, batches[index]).state_dict())
        assert_close({name: p[index] for name, p in params.items()}, expected, rtol=0, atol=1e-9)
        assert asdict(pack.diagnostics()[index]) == pytest.approx(asdict(optimizer.diagnostics()))
    assert [value.gate for value in pack.diagnostics()] == [1, 1, 0, 1, 1]


def test_a_pack_without_the_probes_batch_is_rejected():
    params = {"w": torch.ones(2, 3)}
    with pytest.raises(ValueError, match="gate='auto' needs"):
        PackedKenian(params, [Settings()] * 2).probe(params, lambda direction: direction)
