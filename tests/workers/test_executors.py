"""One contract for every executor: a trial has the same bits as under eager execution."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers.context import Context
from kenian_workers.training import trainer
from kenian_workers.training.executors import CAPTURE_BY_DEVICE, CHECKED_CALLS, Executor
from kenian_workers.training.executors.cuda_graph import capture_cuda_graph
from kenian_workers.training.executors.replay import capture_replay
from tests.workers.toys import (
    Lambda,
    build_mlp,
    build_noisy_mlp,
    get_active_settings,
    register_plugin,
    register_toy,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")


class Backend:
    """Runs trials with one capture function, and counts its replays."""

    def __init__(self, device, capture, monkeypatch):
        self.device, self._capture, self._monkeypatch = device, capture, monkeypatch
        self.replay_count = 0

    def capture_function(self, function, tensors):
        replay = self._capture(function, tensors)

        def count_replay():
            self.replay_count += 1
            return replay()

        return count_replay

    def assert_equals_eager(self, workload, optimizer, **settings):
        """Return the fallbacks of a trial, after checking all else against eager execution."""
        outcomes = []
        for capture in (None, self.capture_function):
            self._monkeypatch.setitem(CAPTURE_BY_DEVICE, self.device, capture)
            context = Context(self.device)
            outcomes += run_trials(workload, optimizer, [(1, settings)], context=context)
        expected, actual = map(strip_timing, outcomes)
        assert not expected.diverged, expected.traceback
        assert replace(actual, fallbacks=[]) == expected, actual.traceback
        return actual.fallbacks


@pytest.fixture(params=["replay", pytest.param("cuda graph", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "replay":
        return Backend("cpu", capture_replay, monkeypatch)
    return Backend("cuda", capture_cuda_graph, monkeypatch)


class KeepsGradient(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            previous = self.state[parameter].get("previous", parameter.grad)
            parameter.data.sub_(previous, alpha=self.param_groups[0]["lr"])
            self.state[parameter]["previous"] = parameter.grad


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{}, {"micro_batch_size": 6}], ids=["whole", "accumulated"])
@pytest.mark.parametrize(
    "name", ["adamw", "kenian", "sgd", "schedule-free-adamw", "keeps gradient"]
)
def test_a_replayed_trial_with_dropout_and_batch_norm_equals_the_eager_one(backend, name, recipe):
    if name == "keeps gradient":
        name = register_plugin(lambda model, lr: KeepsGradient(model.parameters(), lr))
    workload = register_toy(build_noisy_mlp, recipe | {"steps": 9})
    assert backend.assert_equals_eager(workload, name, lr=0.01, **get_active_settings(name)) == []
    assert backend.replay_count >= 9


def test_a_closure_replays_the_same_batch_and_masks(backend):
    name = register_plugin(lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2))
    workload = register_toy(lambda: build_mlp(nn.Dropout(0.2)), {"steps": 5})
    assert backend.assert_equals_eager(workload, name) == []
    assert backend.replay_count >= 10


def count_calls(layer, inputs):
    layer.call_count += layer.training
    return inputs * (layer.call_count < 20)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, inputs: inputs * float(inputs.detach().mean()), "differs|capture failed"),
        (lambda _, inputs: inputs * (random.random() < 0.9), "random numbers on the host"),
        (count_calls, "changes its attributes"),
    ],
    ids=["reads a value", "host generator", "counter"],
)
def test_a_model_that_a_capture_would_freeze_runs_eagerly_and_says_so(backend, function, cause):
    workload = register_toy(lambda: build_mlp(Lambda(function), nn.Dropout(0.1)))
    [fallback] = backend.assert_equals_eager(workload, "sgd")
    assert "ran eagerly" in fallback
    assert any(text in fallback for text in cause.split("|"))


@pytest.mark.parametrize("change", ["replace", "freeze"])
def test_a_change_to_the_model_after_the_check_ends_the_replay(backend, change):
    class Changing(torch.optim.SGD):
        step_count = 0

        def step(self):
            super().step()
            self.step_count += 1
            weight = self.param_groups[0]["params"][0]
            if self.step_count == 15 and change == "replace":
                weight.data = weight.data / 2
            elif self.step_count == 15:
                weight.requires_grad_(False)

    name = register_plugin(lambda model: Changing(model.parameters(), 0.1))
    [fallback] = backend.assert_equals_eager(register_toy(), name)
    assert "changed between steps" in fallback
    assert backend.replay_count == 15


def test_an_optimizers_hook_runs_at_every_step(backend):
    def build_optimizer(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def raise_weight_decay(layer, _):
            optimizer.param_groups[0]["weight_decay"] += 0.1 * layer.training

        model[0].register_forward_pre_hook(raise_weight_decay)
        return optimizer

    [fallback] = backend.assert_equals_eager(register_toy(), register_plugin(build_optimizer))
    assert "hooks" in fallback


def test_a_module_that_the_optimizer_swaps_in_runs_at_every_step(backend):
    def build_optimizer(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        class DecayRaiser(torch.nn.Sequential):
            def forward(self, inputs):
                optimizer.param_groups[0]["weight_decay"] += 0.1 * self.training
                return super().forward(inputs)

        model[0] = DecayRaiser(model[0])
        return optimizer

    [fallback] = backend.assert_equals_eager(register_toy(), register_plugin(build_optimizer))
    assert "modules" in fallback


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "kenian", "muon"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("friedman-mlp", {"dropout": 0.1}),
        ("llama-lm", {"width": 16, "heads": 1, "depth": 1, "context": 8, "evaluation_tokens": 256}),
    ],
)
def test_a_long_trial_of_a_packable_model_replays_on_a_cpu(name, settings, optimizer, monkeypatch):
    workload = Choice(name=name, settings=settings | {"steps": trainer.MIN_REPLAYED_STEPS})
    counter = Backend("cpu", capture_replay, monkeypatch)
    monkeypatch.setattr(trainer, "capture_replay", counter.capture_function)
    [actual] = run_trials(workload, optimizer, [(1, {"lr": 0.01})])
    assert counter.replay_count == trainer.MIN_REPLAYED_STEPS
    monkeypatch.setitem(CAPTURE_BY_DEVICE, "cpu", None)
    [expected] = run_trials(workload, optimizer, [(1, {"lr": 0.01})])
    assert strip_timing(actual) == strip_timing(expected)


def test_batches_of_varying_shape_run_eagerly(backend):
    def augment(inputs, generator):
        return inputs[:, None].expand(-1, 1 + int(torch.randint(3, (), generator=generator)), -1)

    def build_model():
        return nn.Sequential(
            build_mlp(), Lambda(lambda _, outputs: outputs.view(len(outputs), -1, 3).sum(1))
        )

    [fallback] = backend.assert_equals_eager(register_toy(build_model, augment=augment), "sgd")
    assert "batch shapes" in fallback


def test_an_update_that_freezes_its_rate_is_rejected(backend):
    class FrozenRate(torch.optim.SGD):
        capturable = True

        def stage_step(self):
            pass

        def execute_step(self):
            self.step()

        def get_step_tensors(self):
            return self.param_groups[0]["params"]

    name = register_plugin(lambda model: FrozenRate(model.parameters(), 0.1), closure="never")
    [fallback] = backend.assert_equals_eager(register_toy(), name)
    assert fallback.startswith("The optimizer's update ran eagerly")
    assert "differs from eager" in fallback


def test_after_the_checks_a_call_only_replays(backend):
    state, eager_calls = torch.ones(4, device=backend.device), []

    def double_state():
        eager_calls.append(None)
        return [state.mul_(2).sum()]

    executor = Executor(double_state, lambda: [state], backend.capture_function, "", nn.Identity())
    totals = [float(executor()[0]) for _ in range(CHECKED_CALLS)]
    eager_calls.clear()
    totals += [float(executor()[0]) for _ in range(3)]
    assert totals == [4 * 2**power for power in range(1, CHECKED_CALLS + 4)]
    assert eager_calls == executor.fallbacks == []


def accumulate_inplace(a, b):
    total = torch.zeros_like(a)
    total += b
    total[:, 0] *= a[:, 1]
    return total


OPERATIONS = [
    accumulate_inplace,
    lambda a, b: a + b,
    lambda a, b: 2.5 - a / 3,
    lambda a, b: torch.add(a, b, alpha=-2),
    lambda a, b: a @ b.mT,
    lambda a, b: a[..., :1] @ b[:, :1],
    lambda a, b: (a.mT @ b[..., :1]).expand(-1, -1, 3),
    lambda a, b: a.mT,
    lambda a, b: a.clone().unsqueeze_(0).tanh_().squeeze_(0),
    lambda a, b: torch.where(a > b, a, torch.ones(3)),
    lambda a, b: (a > 0) * b,
    lambda a, b: a.sort(1).values,
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: a.softmax(-1) * b.sum(),
    lambda a, b: a.double().sin().float(),
    lambda a, b: torch.addcmul(a, a, b.sigmoid()),
    lambda a, b: nn.functional.layer_norm(a, (3,)),
]


@pytest.mark.parametrize("is_stacked", [False, True])
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), max_size=25))
def test_a_cpu_replay_of_any_program_follows_its_inputs(is_stacked, program):
    generator = torch.Generator().manual_seed(0)
    inputs = list(torch.randn(2, 2, 3, 3, generator=generator).unbind())

    def run_program():
        values = list(inputs)
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[-1 - second % 2]))
        return [values[-1], values[len(values) // 2]]

    replay = capture_replay(run_program, inputs, is_stacked)
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_(generator=generator)
        torch.testing.assert_close(replay(), run_program(), rtol=1e-4, atol=1e-4)
