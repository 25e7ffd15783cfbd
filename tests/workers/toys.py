"""Tiny workloads, and functions that run tasks on them. They need the fixture `registry`."""

import itertools
from dataclasses import replace

import torch
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Inspection, Training, Trial
from kenian_workers import Split, Workload, register_optimizer, register_workload
from kenian_workers.context import Context
from kenian_workers.runner import run_task

BUILT_IN = [
    "adamw",
    "kenian",
    "layer-adaptive",
    "sgd",
    "muon",
    "schedule-free-adamw",
    "sam",
    "soap",
]
_counter = itertools.count()


def get_active_settings(optimizer):
    """Return settings under which Kenian's gate opens within a toy's few steps."""
    return {"probe_interval": 1, "fitted_ratio": 100.0} if optimizer == "kenian" else {}


class Lambda(nn.Module):
    """Applies `function(layer, inputs)`, and has state of several kinds for it to use."""

    def __init__(self, function):
        super().__init__()
        self.function, self.call_count, self.scale = function, 0, torch.rand(8)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, inputs):
        return self.function(self, inputs)


def build_mlp(*hidden_layers):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *hidden_layers, nn.Linear(8, 3))


def build_noisy_mlp():
    return build_mlp(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))


def create_split(row_count, seed):
    inputs = torch.randn(row_count, 4, generator=torch.Generator().manual_seed(seed))
    return Split(inputs, inputs[:, :3].argmax(1))


def register_toy(build_model=build_mlp, settings=None, **fields):
    """Register a three-class workload with `build_model`, and return its `Choice`."""
    name = f"toy-{next(_counter)}"
    workload = Workload(
        build_model=build_model,
        loss_fn=nn.functional.cross_entropy,
        train=create_split(50, 0),
        validation=create_split(30, 1),
        test=create_split(40, 2),
        classification=True,
        pack_width=8,
    )
    register_workload(name, steps=24, batch_size=16, evaluations=3)(
        lambda: replace(workload, **fields)
    )
    return Choice(name=name, settings=settings or {})


def register_plugin(build, **options):
    name = f"plug-in-{next(_counter)}"
    register_optimizer(name, **options)(build)
    return name


def create_task(workload, optimizer, trials, packed=False, phase="evaluation", **fields):
    """Return a `Training` task. Each trial is `(seed, settings)` or `(seed, settings, split)`."""
    trials = [
        Trial(**dict(zip(("seed", "settings", "split"), trial, strict=False))) for trial in trials
    ]
    return Training(
        workload=workload, optimizer=optimizer, trials=trials, phase=phase, packed=packed, **fields
    )


def run_trials(*arguments, context=None, **options):
    return run_task(create_task(*arguments, **options), context or Context()).trials


def run_trial(workload, optimizer="adamw", seed=0, phase="evaluation", **settings):
    return run_trials(workload, optimizer, [(seed, settings)], phase=phase)[0]


def inspect_workload(workload, optimizers=("adamw",)):
    return run_task(Inspection(workload=workload, optimizers=list(optimizers)), Context())


def get_losses(outcome):
    return outcome.curve.train_loss, outcome.curve.validation_loss, outcome.test_loss


def strip_timing(outcome):
    return replace(outcome, train_seconds=0, curve=replace(outcome.curve, seconds=[]))
