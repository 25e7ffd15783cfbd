import gc
import math
import time
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import kenian
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Calibration
from kenian_workers import InputError, Split, Workload
from kenian_workers.context import Context
from kenian_workers.loading import LoadedWorkload, load_workload
from kenian_workers.plugins.workload import Recipe
from kenian_workers.reproducibility import permutation
from kenian_workers.runner import run_task
from kenian_workers.training import calibration, train_model
from kenian_workers.training.inputs import Batches
from tests.workers.toys import (
    build_mlp,
    build_noisy_mlp,
    create_split,
    get_losses,
    register_plugin,
    register_toy,
    run_trial,
    run_trials,
)

ADAMW = Choice(name="adamw", settings={"lr": 0.02})
pytestmark = pytest.mark.usefixtures("registry")


def ignore_progress(_):
    pass


def test_a_trial_matches_a_plain_pytorch_loop():
    recipe = {"precision": "float64", "clip": 0.2, "warmup": 0.25, "final_rate": 0.3}
    workload = register_toy(settings=recipe)
    outcome = run_trial(workload, seed=5, phase="evaluation", lr=0.03)

    loaded_workload, schedules = load_workload(workload, Context()), torch.optim.lr_scheduler
    model, losses = loaded_workload.build_model(5), []
    inputs, targets = loaded_workload.definition.train
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    warmup = schedules.LinearLR(optimizer, 1 / 6, total_iters=5)
    decay = schedules.CosineAnnealingLR(optimizer, 17, eta_min=0.3 * 0.03)
    schedule = schedules.SequentialLR(optimizer, [warmup, decay], [6])
    for rows in Batches(loaded_workload, 5).get_rows(0, 24).split(16):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs[rows].double()), targets[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    inputs, targets = loaded_workload.definition.test
    outputs = model(inputs.double())
    assert outcome.test_loss == pytest.approx(nn.CrossEntropyLoss()(outputs, targets).item(), 1e-9)
    assert outcome.test_accuracy == (outputs.argmax(1) == targets).double().mean()
    assert outcome.curve.steps == [8, 16, 24]
    assert outcome.curve.train_loss == pytest.approx(
        [sum(losses[i : i + 8]) / 8 for i in (0, 8, 16)]
    )


@given(row_count=st.integers(1, 40), batch_size=st.integers(1, 50), seed=st.integers(-5, 2**70))
def test_every_epoch_has_every_row_once_in_full_batches(row_count, batch_size, seed):
    data = Split(torch.arange(row_count), torch.arange(row_count))
    workload = Workload(build_model=build_mlp, loss_fn=max, train=data, validation=data, test=data)
    loaded_workload = LoadedWorkload(workload, Recipe(batch_size=batch_size), torch.device("cpu"))
    rows_by_step = torch.stack(
        [Batches(loaded_workload, seed).load_batch(step)[0] for step in range(row_count)]
    )
    assert rows_by_step.shape == (row_count, min(batch_size, row_count))
    assert (rows_by_step.view(-1, row_count).sort().values == torch.arange(row_count)).all()
    assert torch.equal(Batches(loaded_workload, seed).load_block(0, row_count)[0], rows_by_step)


def test_hashes_depend_on_the_seed_and_not_on_the_step_count():
    short, other = run_trials(register_toy(settings={"steps": 2}), "adamw", [(0, {}), (1, {})])
    long = run_trial(register_toy())
    assert short.initial_weights_hash == long.initial_weights_hash != other.initial_weights_hash
    assert short.batch_order_hash == long.batch_order_hash != other.batch_order_hash


def test_evaluation_weighs_chunks_by_their_counted_targets():
    inputs, targets = create_split(10_000, 3)
    targets[:4500] = -100  # the whole first chunk, and a part of the second
    workload = register_toy(settings={"steps": 0}, test=Split(inputs, targets))
    outcome = run_trial(workload, phase="evaluation")
    outputs = load_workload(workload, Context()).build_model(0)(inputs)
    assert outcome.test_loss == pytest.approx(nn.CrossEntropyLoss()(outputs, targets).item())
    assert outcome.test_accuracy == pytest.approx((outputs.argmax(1) == targets).sum() / 5500)
    assert (outcome.curve.steps, outcome.curve.train_loss) == ([0], [None])


def test_evaluations_change_nothing_and_are_not_timed(monkeypatch):
    now = 0.0

    class ClockAdvancing(nn.Dropout):
        def forward(self, inputs):
            nonlocal now
            now += 1 if self.training else 1000
            return super().forward(inputs) + 0 * torch.rand(())

    monkeypatch.setattr(time, "perf_counter", lambda: now)
    few, many = (
        run_trial(register_toy(lambda: build_mlp(ClockAdvancing()), {"evaluations": n}))
        for n in (2, 99)
    )
    assert few.validation_loss == many.validation_loss
    assert few.curve.seconds == [12, 24]
    assert many.curve.seconds == many.curve.steps == list(range(1, 25))


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    dtypes = set()

    def build_model():
        model = build_mlp()
        model[0].register_forward_hook(
            lambda layer, _, out: dtypes.add((layer.bias.dtype, out.dtype))
        )
        return model

    run_trial(register_toy(build_model, {"precision": "bfloat16-mixed"}))
    assert dtypes == {(torch.float32, torch.bfloat16)}


def test_a_schedule_free_optimizer_gets_the_warm_up_and_no_decay():
    def build_optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    schedule_free = run_trial(
        register_toy(settings={"warmup": 0.5}), register_plugin(build_optimizer, schedule_free=True)
    )
    constant = run_trial(
        register_toy(settings={"warmup": 0.5, "schedule": "constant"}),
        register_plugin(build_optimizer),
    )
    assert (
        get_losses(schedule_free)
        == get_losses(constant)
        != get_losses(run_trial(register_toy(), register_plugin(build_optimizer)))
    )


def record_rates(workload, **settings):
    rates = []

    class RateRecording(torch.optim.SGD):
        def step(self):
            rates.append(self.param_groups[0]["lr"])

    run_trial(
        workload, register_plugin(lambda model: RateRecording(model.parameters(), 1.0)), **settings
    )
    return rates[-load_workload(workload, Context()).recipe.steps :]


def test_an_arm_overrides_the_warm_up_and_schedule():
    workload = register_toy(
        settings={"steps": 13, "warmup": 0, "final_rate": 0.2, "schedule": "constant"}
    )
    assert record_rates(workload, warmup=None, schedule=None) == [1.0] * 13
    rates = record_rates(workload, warmup=2 / 13, schedule="wsd")
    assert rates == pytest.approx([0.5, *[1.0] * 10, 0.6, 0.2])


def test_beta2_replaces_the_second_beta_and_a_builders_keywords_take_precedence():
    assert get_losses(run_trial(register_toy(), beta2=0.5)) == get_losses(
        run_trial(register_toy(), betas=[0.9, 0.5])
    )
    arguments = []

    def build_optimizer(model, betas=(0.9, 0.99), beta2=0.1, warmup=100):
        arguments.append((betas, beta2, warmup))
        return torch.optim.SGD(model.parameters(), 0.1)

    name = register_plugin(build_optimizer)
    assert get_losses(run_trial(register_toy(), name, beta2=0.5, warmup=7)) == get_losses(
        run_trial(register_toy(), name)
    )
    assert ((0.9, 0.99), 0.5, 7) in arguments


def test_peak_memory_counts_one_trials_tensors():
    def build_model():
        return nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 3))

    weight_bytes = 4 * sum(parameter.numel() for parameter in build_model().parameters())
    workload = register_toy(build_model, {"steps": 3})
    baseline = register_plugin(lambda m: torch.optim.SGD(m.parameters()))
    kenian, adamw, sgd = (
        run_trial(workload, name, phase="evaluation").peak_memory_bytes / weight_bytes
        for name in ("kenian", "adamw", baseline)
    )
    assert 2 <= sgd < 2.3  # weights and gradients
    assert 4 <= adamw < 4.3  # and two moments
    assert kenian >= 7  # and the slice's average, a direction and a slice


@pytest.mark.parametrize("packed", [False, True])
def test_progress_is_reported_at_every_step_and_can_cancel(packed):
    fractions, trials = [], [(0, {}), (1, {})]
    run_trials(
        register_toy(),
        "adamw",
        trials,
        packed=packed,
        context=Context(report_progress=fractions.append),
    )
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1], len(set(fractions))) == (0, 1, 25 if packed else 49)

    def cancel_task(fraction):
        if fraction > 0.3:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        run_trials(
            register_toy(),
            "adamw",
            trials,
            packed=packed,
            context=Context(report_progress=cancel_task),
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["hutchinson", "coloring"])
def test_the_trace_penalty_reduces_the_hessian_trace(method):
    loaded_workload = load_workload(register_toy(settings={"steps": 40}), Context())

    def train_and_estimate_trace(weight):
        settings = {"lr": 0.03, "trace_penalty": weight, "trace_penalty_method": method}
        model = train_model(
            loaded_workload, Choice(name="adamw", settings=settings), 0, ignore_progress
        )
        loss_fn, train = loaded_workload.definition.loss_fn, loaded_workload.definition.train
        return kenian.estimate_trace(model, loss_fn, [tuple(train)], method="exact").value

    assert train_and_estimate_trace(0.3) < 0.7 * train_and_estimate_trace(0.0)


def test_train_model_returns_the_trials_model_regardless_of_visits():
    workload, visits = register_toy(build_noisy_mlp), []
    loaded_workload = load_workload(workload, Context())

    def visit(step, model):
        visits.append((step, model.training, torch.rand(())))

    model = train_model(
        loaded_workload, ADAMW, 3, ignore_progress, visit_steps={0, 5, 24}, visit=visit
    )
    assert [record[:2] for record in visits] == [(0, False), (5, False), (24, False)]
    inputs, targets = loaded_workload.definition.validation
    loss = nn.functional.cross_entropy(model(inputs), targets).item()
    assert loss == pytest.approx(run_trial(workload, seed=3, lr=0.02).validation_loss, rel=1e-7)


def test_train_model_starts_from_weights_in_which_a_tied_one_appears_once():
    def build_model():
        model = build_mlp(nn.Linear(8, 8), nn.Linear(8, 8))
        model[3].weight = model[2].weight
        return model

    loaded_workload = load_workload(register_toy(build_model, {"steps": 0}), Context())
    source = build_model()
    weights = {name: tensor.detach() for name, tensor in source.named_parameters()}
    model = train_model(loaded_workload, ADAMW, 0, ignore_progress, weights=weights)
    torch.testing.assert_close(model.state_dict(), source.state_dict())
    del weights["0.bias"]
    with pytest.raises(InputError, match=r"(?s)do not fit.*0\.bias"):
        train_model(loaded_workload, ADAMW, 0, ignore_progress, weights=weights)


def test_train_model_raises_when_it_diverges():
    diverging = Choice(name="adamw", settings={"lr": 1e30})
    with pytest.raises(InputError, match="diverged"):
        train_model(load_workload(register_toy(), Context()), diverging, 0, ignore_progress)


@pytest.mark.slow
@pytest.mark.parametrize("period", [None, "update_freq"])
def test_calibration_gives_the_mean_over_whole_periods(period, monkeypatch):
    now, step_count = 0.0, 0

    class PeriodicSGD(torch.optim.SGD):
        steps = 0

        def step(self):
            nonlocal now, step_count
            self.steps, step_count = self.steps + 1, step_count + 1
            now += 0.01 + (1.0 if self.steps % self.defaults["period"] == 0 else 0)

    def build_periodic(model, update_freq=50):
        optimizer = PeriodicSGD(model.parameters())
        optimizer.defaults["period"] = update_freq
        return optimizer

    monkeypatch.setattr(time, "perf_counter", lambda: now)
    name = register_plugin(build_periodic, period=period)
    workload = register_toy(settings={"steps": 99})
    arms = [Choice(name=name, settings=settings) for settings in ({}, {"update_freq": 2})]
    task = Calibration(workload=workload, optimizers=arms, packed=False, width=1)
    assert run_task(task, Context()).seconds_per_step == pytest.approx([0.03, 0.51])
    step_count = 0
    assert run_task(replace(task, quick=True), Context()).seconds_per_step[1] == pytest.approx(0.51)
    assert step_count <= 2 * 14


def test_calibration_times_packs(monkeypatch):
    monkeypatch.setattr(calibration, "MIN_SECONDS", 0)
    arms = [ADAMW, Choice(name="kenian", settings={})]
    task = Calibration(workload=register_toy(), optimizers=arms, packed=True, width=3)
    adamw, kenian = run_task(task, Context()).seconds_per_step
    assert 0 < adamw < math.inf
    assert 0 < kenian < math.inf


def test_batch_norm_holds_the_statistics_of_a_schedule_free_optimizers_average():
    loaded_workload = load_workload(register_toy(lambda: build_mlp(nn.BatchNorm1d(8))), Context())
    choice = Choice(name="schedule-free-adamw", settings={"lr": 0.3})
    model = train_model(loaded_workload, choice, 0, ignore_progress)
    # The statistics are recomputed over 50 batches, which are exactly 16 epochs.
    expected = model[:2](loaded_workload.definition.train.inputs).mean(0)
    torch.testing.assert_close(model[2].running_mean, expected)


def test_lazy_layers_and_class_weights_are_cast_to_the_precision():
    weights = torch.tensor([1.0, 2.0, 5.0])
    settings, loss_fn = {"precision": "float64", "steps": 0}, nn.CrossEntropyLoss(weights)
    workload = register_toy(lambda: nn.LazyLinear(3), settings, loss_fn=loss_fn)
    loaded_workload = load_workload(workload, Context())
    inputs, targets = loaded_workload.definition.validation
    expected = loss_fn(loaded_workload.build_model(0).float()(inputs), targets).item()
    assert run_trial(workload).validation_loss == pytest.approx(expected)


def test_a_model_that_trials_would_share_is_rejected():
    body = build_mlp()
    with pytest.raises(InputError, match="a new model at every call"):
        run_trial(register_toy(lambda: nn.Sequential(body, nn.Linear(3, 3))))
    body.requires_grad_(False)
    assert not run_trial(register_toy(lambda: nn.Sequential(body, nn.Linear(3, 3)))).diverged


def test_a_frozen_batch_norm_keeps_its_statistics_while_the_other_is_recomputed():
    class FrozenBatchNorm(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    workload = register_toy(lambda: build_mlp(FrozenBatchNorm(8), nn.BatchNorm1d(8)))
    loaded_workload = load_workload(workload, Context())
    choice = Choice(name="schedule-free-adamw", settings={"lr": 0.3})
    model = train_model(loaded_workload, choice, 0, ignore_progress)
    assert not model[2].running_mean.any()
    torch.testing.assert_close(
        model[3].running_mean, model[:3](loaded_workload.definition.train.inputs).mean(0)
    )


def test_peak_memory_depends_on_a_real_valued_setting():
    def build_sgd(model, rank_fraction=0.01):
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.basis = torch.zeros(1000, round(1000 * rank_fraction))
        return optimizer

    trials = [(0, {"rank_fraction": 0.01}), (0, {"rank_fraction": 0.9})]
    small, large = run_trials(register_toy(), register_plugin(build_sgd), trials)
    assert large.peak_memory_bytes - small.peak_memory_bytes == 4 * 1000 * (900 - 10)


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**56), start=st.integers(0, 3000))
def test_a_computed_permutation_is_a_bijection_whose_slices_agree(size, seed, start):
    with mock.patch.object(permutation, "MAX_STORED_ROWS", 0):
        rows = permutation.Permutation(size, [seed])
    assert sorted(rows[:]) == list(range(size))
    assert rows[start : start + 7].tolist() == rows[:][start : start + 7].tolist()


def test_a_permutation_of_ten_billion_rows_is_uniform_and_uncorrelated():
    size = 10**10
    first, second = (permutation.Permutation(size, [0, epoch])[:20_000] / size for epoch in (0, 1))
    assert stats.kstest(first, "uniform").pvalue > 0.001
    assert stats.pearsonr(first[:-1], first[1:]).pvalue > 0.001
    assert stats.pearsonr(first, second).pvalue > 0.001


@pytest.mark.parametrize("optimizer", ["adamw", "kenian"])
def test_models_are_freed_without_the_garbage_collector(optimizer):
    models, live_counts = weakref.WeakSet(), []

    def build_model():
        live_counts.append(len(models))
        models.add(model := build_mlp())
        return model

    workload = register_toy(build_model)
    gc.disable()
    try:
        run_trials(workload, optimizer, [(0, {}), (1, {})])
        assert (len(models), max(live_counts)) == (0, 0)
    finally:
        gc.enable()
