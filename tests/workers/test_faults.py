"""An error that a trial's settings cause fails only that trial."""

import errno

import pytest
import torch
from torch import nn

from kenian_workers import Split
from tests.workers.toys import build_mlp, register_plugin, register_toy, run_trials, strip_timing

pytestmark = pytest.mark.usefixtures("registry")
packed_and_single = pytest.mark.parametrize("packed", [False, True])
TRIALS = [(0, {"lr": 0.1}), (1, {"lr": 0.5}), (2, {"lr": 0.2})]


def register_faulty_sgd(fault):
    """Register an SGD that, at `lr=0.5`, calls `fault` after the closure of its ninth step."""

    class FaultySGD(torch.optim.SGD):
        step_count = 0

        def step(self, closure):
            super().step(closure)
            self.step_count += 1
            if self.step_count == 9 and self.defaults["lr"] == 0.5:
                fault()

    return register_plugin(lambda model, lr=0.1: FaultySGD(model.parameters(), lr))


def raise_key_error():
    return {}["momentum"]


@pytest.mark.slow
@packed_and_single
def test_an_exception_in_training_fails_only_its_trial(packed):
    workload = register_toy()
    healthy = run_trials(workload, register_faulty_sgd(dict), TRIALS, packed)
    first, failed, last = run_trials(workload, register_faulty_sgd(raise_key_error), TRIALS, packed)
    assert (failed.diverged, failed.test_value) == (True, None)
    line_number = raise_key_error.__code__.co_firstlineno + 1
    assert failed.error == f"KeyError: 'momentum' (at {__file__}:{line_number})"
    assert failed.traceback.startswith("Traceback")
    assert 'return {}["momentum"]' in failed.traceback
    assert [strip_timing(first), strip_timing(last)] == [
        strip_timing(healthy[0]),
        strip_timing(healthy[2]),
    ]


@pytest.mark.slow
@packed_and_single
@pytest.mark.parametrize("name", ["adamw", "sam"])
def test_a_setting_that_the_builder_rejects_fails_only_its_trial(name, packed):
    rejected, healthy = run_trials(
        register_toy(), name, [(0, {"betas": [0.9, 1.0]}), (0, {})], packed
    )
    assert rejected.diverged
    assert f"{name!r} refuses its settings: betas" in rejected.error
    assert (healthy.diverged, healthy.error) == (False, None)


@packed_and_single
def test_a_loss_that_rejects_nonfinite_outputs_fails_only_that_trial(packed):
    def loss_fn(outputs, targets):
        return nn.functional.binary_cross_entropy(outputs.sigmoid()[:, 0], (targets == 0).float())

    diverging, healthy = run_trials(
        register_toy(loss_fn=loss_fn), "adamw", [(0, {"lr": 1e30}), (0, {})], packed
    )
    assert (diverging.diverged, healthy.diverged) == (True, False)


@pytest.mark.slow
@packed_and_single
def test_a_transient_fault_does_not_change_the_outcome(packed):
    workload, divisors = register_toy(), [0]
    flaky = register_faulty_sgd(lambda: divisors and 1 / divisors.pop())
    expected = run_trials(workload, register_faulty_sgd(dict), TRIALS, packed)
    assert list(map(strip_timing, run_trials(workload, flaky, TRIALS, packed))) == list(
        map(strip_timing, expected)
    )
    assert not divisors


def raise_wrapped_memory_error():
    try:
        raise torch.OutOfMemoryError
    except RuntimeError as error:
        raise FloatingPointError("cannot go on") from error


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@packed_and_single
@pytest.mark.parametrize(
    "fault",
    [lambda: torch.empty(2**50), lambda: bytes(2**50), raise_disk_full, raise_wrapped_memory_error],
)
def test_a_fault_of_the_machine_fails_the_task(fault, packed):
    with pytest.raises((RuntimeError, MemoryError, OSError, FloatingPointError)):
        run_trials(register_toy(), register_faulty_sgd(fault), TRIALS, packed)


@packed_and_single
def test_a_fault_of_the_workload_fails_the_task(packed):
    with pytest.raises(RuntimeError, match="shapes"):
        run_trials(
            register_toy(test=Split(torch.zeros(5, 99), torch.zeros(5).long())),
            "adamw",
            TRIALS,
            packed,
        )
    with pytest.raises(RuntimeError, match="shapes"):
        run_trials(register_toy(lambda: build_mlp(nn.Linear(7, 8))), "adamw", TRIALS, packed)
