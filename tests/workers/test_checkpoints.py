import itertools
import logging
import pickle
import random
import resource
import subprocess
import sys

import pytest
import torch
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers.context import Context
from tests.workers.toys import (
    BUILT_IN,
    build_mlp,
    build_noisy_mlp,
    create_task,
    get_active_settings,
    register_plugin,
    register_toy,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")
TRIALS = [(0, {"lr": 0.02}), (1, {"lr": 0.01})]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def create_trials(name, *extra_trials):
    trials = [*TRIALS, *extra_trials]
    return [(seed, settings | get_active_settings(name)) for seed, settings in trials]


def run_with_checkpoints(*task, save_steps, **options):
    """Run a task, and save a checkpoint before each of `save_steps`, counted over all trials."""
    paths, step_counter = [], itertools.count()
    context = Context(
        is_checkpoint_due=lambda: next(step_counter) in save_steps, save_checkpoint=paths.append
    )
    return list(map(strip_timing, run_trials(*task, context=context, **options))), paths


def resume_trials(*task, path, **options):
    progress = []
    outcomes = run_trials(
        *task, context=Context(resume_path=path, report_progress=progress.append), **options
    )
    return list(map(strip_timing, outcomes)), progress[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float32") for name in BUILT_IN), ("kenian", "float64")]
)
def test_a_resumed_task_ends_exactly_as_an_uninterrupted_one(name, precision):
    task = register_toy(build_noisy_mlp, {"precision": precision}), name, create_trials(name)
    save_steps = [13, 24 + 16]
    expected = list(map(strip_timing, run_trials(*task)))
    outcomes, paths = run_with_checkpoints(*task, save_steps=save_steps)
    assert outcomes == expected
    for steps, path in zip(save_steps, paths, strict=True):
        assert resume_trials(*task, path=path) == (expected, pytest.approx(steps / 48))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "kenian", "sam"])
def test_a_pack_resumes_with_a_diverged_member_and_its_buffers(name, monkeypatch):
    monkeypatch.setattr("kenian_workers.training.batched.packs.REBUILD_COST_RATIO", 0)
    task = (
        register_toy(lambda: build_mlp(nn.BatchNorm1d(8))),
        name,
        create_trials(name, (2, {"lr": 1e30})),
        True,
        "evaluation",
    )
    expected, save_steps = list(map(strip_timing, run_trials(*task))), [0, 5, 8, 23]
    outcomes, paths = run_with_checkpoints(*task, save_steps=save_steps)
    assert outcomes == expected
    for steps, path in zip(save_steps, paths, strict=True):
        assert resume_trials(*task, path=path) == (expected, pytest.approx(steps / 24))


@pytest.mark.slow
def test_another_process_resumes_with_the_elapsed_time():
    task = (
        Choice(name="friedman-mlp", settings={"steps": 40}),
        "kenian",
        create_trials("kenian"),
        True,
    )
    paths = []
    context = Context(
        is_checkpoint_due=iter([0] * 30 + [1] + [0] * 9).__next__, save_checkpoint=paths.append
    )
    expected = run_trials(*task, context=context)
    script = """
import pickle, sys
from kenian_workers.runner import Context, run_task
task, path = pickle.load(sys.stdin.buffer)
pickle.dump(run_task(task, Context(resume_path=path)).trials, sys.stdout.buffer)
"""
    payload = pickle.dumps((create_task(*task), paths[0]))
    outcomes = pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=payload))
    assert list(map(strip_timing, outcomes)) == list(map(strip_timing, expected))
    seconds = outcomes[0].curve.seconds
    assert seconds[:15] == expected[0].curve.seconds[:15]
    assert seconds == sorted(seconds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_state", "advance_state"),
    [
        (lambda: [0], lambda hidden: hidden.append(0)),
        (lambda: torch.zeros(1), lambda hidden: hidden.add_(1)),
        (lambda: random.Random(0), lambda hidden: hidden.random()),
        (torch.Generator, lambda hidden: torch.rand(1, generator=hidden)),
    ],
)
def test_an_optimizer_with_state_outside_its_state_dict_is_not_saved(create_state, advance_state):
    class HiddenStateSGD(torch.optim.SGD):
        def step(self):
            if self.defaults["momentum"]:
                advance_state(self.hidden)
            super().step()

    def build_optimizer(model, momentum=0.0):
        optimizer = HiddenStateSGD(model.parameters(), 0.1, momentum)
        optimizer.hidden = create_state()
        return optimizer

    workload, name = register_toy(), register_plugin(build_optimizer)
    assert len(run_with_checkpoints(workload, name, [(0, {})], save_steps=[5])[1]) == 1
    assert run_with_checkpoints(workload, name, [(0, {"momentum": 0.9})], save_steps=[5])[1] == []


def test_a_model_with_state_outside_its_tensors_is_not_saved():
    class CallCounter(nn.Identity):
        call_count = 0

        def forward(self, inputs):
            self.call_count += 1
            return inputs

    workload = register_toy(lambda: build_mlp(CallCounter()))
    assert run_with_checkpoints(workload, "adamw", TRIALS, save_steps=[5])[1] == []


def test_the_best_weights_so_far_are_resumed():
    task = register_toy(settings={"evaluations": 12}), "adamw", [(0, {"lr": 1.0})]
    expected, [path] = run_with_checkpoints(*task, save_steps=[23], checkpoint="best")
    assert expected[0].judged_step < 23
    assert resume_trials(*task, path=path, checkpoint="best")[0] == expected


def test_a_failed_checkpoint_write_does_not_affect_training(tmp_path):
    task, paths = (register_toy(), "adamw", TRIALS), []
    context = Context(is_checkpoint_due=lambda: True, save_checkpoint=paths.append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = list(map(strip_timing, run_trials(*task)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        logging.disable()  # pytest's capture is a file too
        outcomes = run_trials(*task, context=context)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    assert list(map(strip_timing, outcomes)) == expected
    assert paths == list(tmp_path.iterdir()) == []


class Payload:
    was_executed = False

    def __reduce__(self):
        return setattr, (Payload, "was_executed", True)


def test_a_truncated_mismatched_or_executable_checkpoint_restarts_the_task(tmp_path):
    workload, executable = register_toy(), tmp_path / "code"
    torch.save(Payload(), executable)
    expected, [truncated] = run_with_checkpoints(workload, "adamw", TRIALS, save_steps=[5])
    _, [mismatched] = run_with_checkpoints(workload, "adamw", TRIALS[::-1], save_steps=[5])
    truncated.write_bytes(truncated.read_bytes()[:-100])
    for path in (truncated, mismatched, executable):
        assert resume_trials(workload, "adamw", TRIALS, path=path) == (expected, 0)
    assert not Payload.was_executed


def test_tracked_curvature_resumes_with_its_warm_start():
    task = register_toy(), "adamw", TRIALS[:1]
    expected, [path] = run_with_checkpoints(*task, save_steps=[10], track_curvature=True)
    assert resume_trials(*task, path=path, track_curvature=True) == (expected, 10 / 24)
