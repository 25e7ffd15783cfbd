"""The probe schedule, the accumulation of probes, and their lack of side effects."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from kenian.optim import GATES, Kenian
from tests.library.optim.training import (
    ANY_LOSS,
    LOSS,
    assert_same_weights,
    flatten_tensors,
    make_batch,
    make_model,
    make_ungated,
    train_model,
)
from tests.library.taylor.components import COMPONENTS


def get_slice_average(optimizer):
    return flatten_tensors(state["slice_avg"] for state in optimizer.state.values())


def run_backward(model, batch):
    model.zero_grad()
    LOSS(model(batch[0]), batch[1]).backward()


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [2, 1, 9], [7, 2, 3]])
def test_probes_under_accumulation_give_the_step_of_one_large_batch(sizes, reduction):
    def run_probes(sizes):
        model = make_model()
        optimizer = make_ungated(model.parameters(), 0.05, correction_cap=10.0, probe_interval=2)
        for step in range(5):
            inputs, targets = make_batch(step)
            targets[[0, 1, 5, 7, 8]] = -100  # some micro-batches have a target count of 0
            optimizer.zero_grad()
            for batch in zip(inputs.split(sizes), targets.split(sizes), strict=True):
                total = LOSS(model(batch[0]), batch[1], reduction="sum")
                (total / 7 if reduction == "mean" else total).backward()
                optimizer.probe(model, partial(LOSS, reduction=reduction), batch)
            optimizer.step()
        assert optimizer.diagnostics().probes == 3
        return model

    assert_same_weights(run_probes(sizes), run_probes([12]), 1e-11)


def test_a_custom_loss_is_weighted_by_count_fn():
    def compute_masked_loss(outputs, targets):
        return ((outputs[:, 0] - 1) ** 2 * (targets > 0)).sum() / (targets > 0).sum()

    def run_probes(sizes):
        model, (inputs, targets) = make_model(), make_batch(0)
        optimizer = make_ungated(model.parameters())
        compute_masked_loss(model(inputs), targets).backward()
        for batch in zip(inputs.split(sizes), targets.split(sizes), strict=True):
            optimizer.probe(
                model, compute_masked_loss, batch, count_fn=lambda targets: (targets > 0).sum()
            )
        optimizer.step()
        return get_slice_average(optimizer)

    assert_close(run_probes([3, 9]), run_probes([12]))


@pytest.mark.parametrize("method", ["taylor", "central"])
def test_probes_preserve_gradients_buffers_modes_and_rng_state(method):
    model = nn.Sequential(make_model(0.5), nn.BatchNorm1d(3).double())
    optimizer = make_ungated(model.parameters(), probe_interval=1, probe_method=method)

    def take_snapshot():
        tensors = [*model.buffers(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return copy.deepcopy([tensors, [module.training for module in model.modules()]])

    for step in range(2):
        run_backward(model, make_batch(step))
        before = take_snapshot()
        optimizer.probe(model, LOSS, make_batch(step))
        optimizer.probe(model, LOSS, make_batch(step + 9))
        optimizer.step()
        assert_close(take_snapshot(), before, rtol=0, atol=0)
    assert optimizer.diagnostics().probes == 2


def test_a_probes_dropout_follows_its_own_seed_and_not_the_global_one():
    def run_probes(seed, global_seed):
        model = make_model(0.5)
        optimizer = make_ungated(model.parameters(), seed=seed)
        run_backward(model, make_batch(0))
        torch.manual_seed(global_seed)
        optimizer.probe(model, LOSS, make_batch(0))
        optimizer.step()
        return get_slice_average(optimizer)

    assert torch.equal(run_probes(seed=0, global_seed=1), run_probes(seed=0, global_seed=2))
    assert not torch.allclose(run_probes(seed=0, global_seed=1), run_probes(seed=1, global_seed=1))


def test_the_first_probe_sees_the_mode_and_the_batch_as_they_were_at_the_call():
    def run_probes(modify):
        model, batch = make_model(0.5).eval(), make_batch(0)
        optimizer = make_ungated(model.parameters())
        run_backward(model, batch)
        optimizer.probe(model, LOSS, batch)
        if modify:
            model.train()
            batch[0].zero_()
        optimizer.step()
        assert model[3].training is modify
        return get_slice_average(optimizer)

    assert torch.equal(run_probes(modify=True), run_probes(modify=False))


def test_probes_run_in_full_precision_under_autocast():
    def run_probes(autocast):
        model = make_model(dtype=torch.float32)
        optimizer = make_ungated(model.parameters(), probe_interval=1)
        for step in range(2):
            batch = make_batch(step, torch.float32)
            run_backward(model, batch)
            with torch.autocast("cpu", enabled=autocast):
                optimizer.probe(model, LOSS, batch)
                optimizer.step()
        return get_slice_average(optimizer)

    assert torch.equal(run_probes(autocast=True), run_probes(autocast=False))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_gradient_scaling_and_its_skipped_steps_do_not_change_the_result(unscale_first):
    expected_model, model = make_model(0.2, torch.float32), make_model(0.2, torch.float32)
    train_model(
        expected_model, make_ungated(expected_model.parameters(), 0.05, probe_interval=2), range(5)
    )
    optimizer = make_ungated(model.parameters(), 0.05, probe_interval=2)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    overflow_step = 99
    for step in (overflow_step, overflow_step, 0, 1, overflow_step, 2, overflow_step, 3, 4):
        inputs, targets = make_batch(step, torch.float32)
        torch.manual_seed(step)
        model.zero_grad()
        loss = LOSS(model(inputs), targets)
        scaler.scale(loss * 1e38 if step == overflow_step else loss).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        optimizer.probe(model, LOSS, (inputs[:6], targets[:6]))
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**6
    assert_same_weights(model, expected_model)


def test_a_closure_may_probe_and_its_loss_is_returned():
    expected_model, model, losses = make_model(), make_model(), []
    train_model(
        expected_model, make_ungated(expected_model.parameters(), 0.05, probe_interval=2), range(3)
    )
    optimizer = make_ungated(model.parameters(), 0.05, probe_interval=2)

    def closure(inputs, targets):
        optimizer.zero_grad()
        losses.append(LOSS(model(inputs), targets))
        losses[-1].backward()
        optimizer.probe(model, LOSS, (inputs[:6], targets[:6]))
        return losses[-1]

    for step in range(3):
        with torch.no_grad():
            assert optimizer.step(partial(closure, *make_batch(step))) is losses[-1]
    assert_same_weights(model, expected_model)


def test_a_second_step_without_a_probe_raises_and_a_probe_recovers():
    model = make_model()
    optimizer = make_ungated(model.parameters())
    run_backward(model, make_batch(0))
    optimizer.step()
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"no probe.*optimizer\.probe\("):
        optimizer.step()
    assert_same_weights(model, before)
    train_model(model, optimizer, range(1))
    assert optimizer.diagnostics().correction_ratio > 0


def test_kenian_warns_once_when_probes_stop():
    model = make_model()
    optimizer = make_ungated(model.parameters(), probe_interval=2)
    train_model(model, optimizer, range(1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(9):
            optimizer.step()
    assert ["stale" in str(warning.message) for warning in caught] == [True]


def test_a_probe_is_due_every_interval_and_a_missed_one_stays_due():
    model, due = make_model(), []
    optimizer = make_ungated(model.parameters(), probe_interval=3)
    run_backward(model, make_batch(0))
    for step in range(8):
        due.append(optimizer.probe_due)
        if step != 3:
            optimizer.probe(model, LOSS, make_batch(0) if due[-1] else None)
        optimizer.step()
    assert [step for step in range(8) if due[step]] == [0, 3, 4, 6]


def test_a_non_finite_slice_is_skipped_and_counted():
    model = make_model()
    optimizer = make_ungated(model.parameters(), probe_interval=1)
    train_model(model, optimizer, range(1))
    before, (inputs, targets) = get_slice_average(optimizer), make_batch(1)
    optimizer.probe(model, LOSS, (inputs * float("nan"), targets))
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert torch.equal(get_slice_average(optimizer), before)
    assert (optimizer.diagnostics().probes, optimizer.diagnostics().dropped_probes) == (1, 1)
    assert flatten_tensors(model.parameters()).isfinite().all()


def test_a_probe_of_another_model_or_of_no_batch_is_rejected():
    model = make_model()
    optimizer = make_ungated(model.parameters(), probe_interval=1)
    train_model(model, optimizer, range(1))
    with pytest.raises(ValueError, match="lacks 6 of the parameters"):
        optimizer.probe(make_model(), LOSS, make_batch(0))
    with pytest.raises(TypeError, match="pair"):
        optimizer.probe(model, LOSS, make_batch(0)[0])


def test_the_auto_gate_counts_a_non_finite_slice_at_the_next_read():
    model = make_model()
    # The loss below detaches its outputs, so it would fail the check that each new loss gets.
    optimizer = Kenian(model.parameters(), probe_interval=1, probe_method="unchecked", **ANY_LOSS)
    train_model(model, optimizer, [0] * 3)
    before, probes = get_slice_average(optimizer), optimizer.diagnostics().probes
    frequency = 1e300  # its gradient is finite, and so gives a direction
    optimizer.probe(
        model, lambda y, _: (frequency * (y - y.detach())).sin().sum() / frequency, make_batch(0)
    )
    optimizer.step()
    with pytest.warns(RuntimeWarning, match="not finite"):
        counts = optimizer.state_dict()["param_groups"][0]
    assert (counts["probes"], counts["dropped_probes"]) == (probes, 1)
    assert torch.equal(get_slice_average(optimizer), before)


class DeviceReadCounter(TorchFunctionMode):
    """Counts the calls that would synchronize if the float64 tensors were on a GPU."""

    def __init__(self):
        super().__init__()
        self.count, self.copies = 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "cpu":
            self.count += 1
            self.copies.append(args[0])
        elif name in ("item", "tolist", "__bool__", "__float__", "new_tensor"):
            is_copied = any(args[0]._base is copy for copy in self.copies)
            self.count += args[0].dtype == torch.float64 and not is_copied
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("gate", GATES)
def test_a_probe_reads_from_the_device_twice_and_a_step_never(gate):
    model, counts = make_model(), []
    optimizer = Kenian(model.parameters(), probe_interval=2, gate=gate, **ANY_LOSS)
    train_model(model, optimizer, [0] * 2)
    for _ in range(4):
        with DeviceReadCounter() as reads:
            train_model(model, optimizer, [0])
        counts.append(reads.count)
    assert counts == [2, 0, 2, 0]
    assert optimizer.diagnostics().probes == 3


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["none", "auto"])
@pytest.mark.parametrize("name", ["reentrant", "compiled", "hardsigmoid", "input gradient"])
def test_unusual_layers_match_central_differences(name, gate):
    def run_probes(method):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), COMPONENTS[name](), make_model()).double()
        optimizer = Kenian(
            model.parameters(), 0.05, probe_interval=1, gate=gate, probe_method=method, **ANY_LOSS
        )
        train_model(model, optimizer, [0] * 3)
        return get_slice_average(optimizer), optimizer.probe_route

    (actual, route), (expected, _) = run_probes("auto"), run_probes("central")
    assert route == ("central" if name == "input gradient" else "taylor")
    assert (actual - expected).norm() < 1e-4 * expected.norm()
