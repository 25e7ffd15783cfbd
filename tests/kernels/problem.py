"""Seeded inputs for the update."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch

from kenian_kernels import Slot, Update, create_state_buffer


class Backend(NamedTuple):
    name: str
    device: str = "cpu"


REFERENCE = Backend("torch")
NEEDS_NVCC = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def make_settings(lr=1e-2, beta1=0.9, beta2=0.99, eps=1e-8, decay=0.1, cap=0.1, clip=0.0):
    return [lr, beta1, beta2, eps, decay, cap, clip]


class Problem:
    """Parameters in mid-training. `settings` is nested `[group][replica]`.

    Tensor i is in group i modulo the number of groups, and has taken i + 1 steps.
    """

    def __init__(self, backend, settings, sizes=(2048 + 24, 7), dtypes=(torch.float32,), seed=0):
        self.backend, self.settings = backend, np.array(settings, dtype=float)
        self.replicas = self.settings.shape[1]
        generator = torch.Generator().manual_seed(seed)
        self.slots, self.grads = [], []
        for index, size in enumerate(sizes):
            values = torch.randn(5, self.replicas, size, generator=generator).to(backend.device)
            param, grad = (x.to(dtypes[index % len(dtypes)], copy=True) for x in values[:2])
            state = (0.3 * values[2], 0.1 * values[3] ** 2 + 0.01, values[4])
            state = [create_state_buffer(param).copy_(x) for x in state]
            self.slots.append(Slot(param, *state, group=index % len(settings)))
            self.grads.append(grad)

    def run(self, steps=1):
        self.update = Update(self.slots, self.replicas, self.backend.name)
        for step in range(steps):
            counts = [step + index + 2 for index in range(len(self.slots))]
            self.update(self.grads, counts, self.settings)
        return self

    def get_tensors(self, replica=...):
        """Return the parameters and moments, on the CPU."""
        return [tensor[replica].cpu() for slot in self.slots for tensor in slot[:3]]

    def concatenate(self, field="param"):
        return torch.cat([getattr(slot, field) for slot in self.slots], dim=1).cpu().double()


def assert_bitwise_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_staged_steps(backend, record):
    """Compare eager steps with those of `record(update, grads)()`, which may be a replay.

    The first settings have no clipping and no correction, and later ones have both.
    """
    settings_schedule = [{"cap": 0}, {"lr": 0.1, "clip": 1}, {"cap": 0, "decay": 0}, {"beta1": 0.5}]
    expected, actual = (Problem(backend, [[make_settings()] * 2], (2050, 3)) for _ in range(2))
    eager = Update(expected.slots, 2, backend.name)
    staged = Update(actual.slots, 2, backend.name, capturable=True)
    for step, changes in enumerate(settings_schedule, 1):
        settings = np.array([[make_settings(**changes)] * 2], dtype=float)
        torch._foreach_mul_(expected.grads + actual.grads, -1.5)
        eager(expected.grads, [step] * 2, settings)
        if step == 1:
            staged(actual.grads, [step] * 2, settings)
            execute = record(staged, actual.grads)
        elif step == 3:  # an eager step between replays, on gradients at other addresses
            staged(expected.grads, [step] * 2, settings)
            expected.grads = [grad.clone() for grad in expected.grads]
        else:
            staged.stage([step] * 2, settings)
            settings.fill(np.nan)  # the staged values are a copy
            execute()
        assert_bitwise_equal(actual.get_tensors(), expected.get_tensors())


def check_rollback(backend):
    problem = Problem(backend, [[make_settings(clip=1)]], sizes=(9,))
    update = Update(problem.slots, 1, backend.name, capturable=True)
    update.stage([2], problem.settings)
    tensors = update.get_written_tensors()
    before = [tensor.clone() for tensor in tensors]
    for _ in range(2):
        torch._foreach_copy_(tensors, before)
        update.execute(problem.grads)
    expected = Problem(backend, [[make_settings(clip=1)]], sizes=(9,)).run()
    assert_bitwise_equal(problem.get_tensors(), expected.get_tensors())
