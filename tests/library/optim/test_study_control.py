"""The optimizer study's control overrides a private method, so a rename could disable it."""

import runpy
from pathlib import Path

import torch
from torch import nn

from kenian import Kenian

RIVALS = Path(__file__).parents[3] / "examples/optimizer_study/rivals.py"


def compute_first_slice(optimizer_type):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = optimizer_type(model.parameters(), gate="none", probe_interval=1)
    batch = torch.randn(8, 4), torch.randn(8, 1)
    while not optimizer.diagnostics().probes:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        optimizer.probe(model, nn.functional.mse_loss, batch)
        optimizer.step()
    return optimizer.state[model[0].weight]["slice_avg"]


def test_the_control_has_the_slices_magnitudes_and_random_signs(monkeypatch):
    monkeypatch.setattr("kenian_workers.register_optimizer", lambda *_, **__: lambda build: build)
    control = compute_first_slice(runpy.run_path(str(RIVALS))["RandomSigns"])
    expected = compute_first_slice(Kenian)
    assert torch.equal(control.abs(), expected.abs())
    assert 0.3 < (control != expected).float().mean() < 0.7
