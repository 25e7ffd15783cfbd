"""`stage_step` and `execute_step`, and their capture in a CUDA graph."""

import copy

import pytest
import torch
from torch.testing import assert_close

from kenian.optim import AdamW, Kenian, PackedKenian, Settings
from tests.library.optim.training import (
    ANY_LOSS,
    LOSS,
    assert_same_weights,
    make_batch,
    make_model,
    train_model,
)

BATCHES = [step % 3 for step in range(12)]
OPTIMIZERS = {
    "adamw": AdamW,
    "published": lambda *args, **kwargs: Kenian(*args, gate="none", probe_interval=2, **kwargs),
    "late gate": lambda *args, **kwargs: Kenian(*args, probe_interval=1, **ANY_LOSS, **kwargs),
}
parametrize_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def capture_function(function, device):
    """Return a CUDA graph's replay of `function`, or on the CPU `function` itself."""
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@parametrize_device
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_staged_steps_equal_ordinary_steps_under_a_schedule(name, device):
    def build_components(capturable):
        model = make_model().to(device)
        optimizer = OPTIMIZERS[name](
            model.parameters(), 0.05, max_grad_norm=0.5, capturable=capturable
        )
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    expected, ordinary, scheduler = build_components(capturable=False)
    train_model(expected, ordinary, BATCHES, scheduler)
    model, optimizer, scheduler = build_components(capturable=True)
    train_model(model, optimizer, BATCHES[:1], scheduler)
    inputs, targets = (tensor.to(device) for tensor in make_batch(0))

    def run_device_step():
        optimizer.zero_grad()
        LOSS(model(inputs), targets).backward()
        optimizer.execute_step()

    optimizer.zero_grad()
    replay = capture_function(run_device_step, device)
    for index in BATCHES[1:]:
        for buffer, values in zip((inputs, targets), make_batch(index), strict=True):
            buffer.copy_(values)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))  # keeps the graph valid
        if name != "adamw":
            optimizer.probe(model, LOSS, (inputs[:6], targets[:6]))
        optimizer.stage_step()
        replay()
        scheduler.step()
    assert_same_weights(model, expected)
    if name != "adamw":
        assert optimizer.diagnostics() == ordinary.diagnostics()
        assert optimizer.diagnostics().correction_ratio > 0


@parametrize_device
def test_staged_steps_of_a_pack_equal_ordinary_steps(device):
    settings = [Settings(lr=0.1, gate="none", probe_interval=2), Settings(correction_cap=0)]
    weights = [torch.linspace(-1, 2, 10, device=device).view(2, 5) for _ in range(2)]
    ordinary = PackedKenian({"w": weights[0]}, settings)
    staged = PackedKenian({"w": weights[1]}, settings, capturable=True)

    def run_device_step():
        staged.execute_step({"w": weights[1].sin()})

    replay = run_device_step
    for step in range(6):
        for pack, weight in zip((ordinary, staged), weights, strict=True):
            pack.probe({"w": weight.sin()}, lambda direction: {"w": direction["w"].exp()})
        ordinary.step({"w": weights[0].sin()}, 0.9**step)
        staged.stage_step(0.9**step)
        replay()
        if step == 0:
            replay = capture_function(run_device_step, device)
    assert_close(weights[1], weights[0], rtol=0, atol=0)


def test_a_capturable_optimizer_loads_into_its_existing_tensors():
    model = make_model()
    optimizer = AdamW(model.parameters(), capturable=True)
    train_model(model, optimizer, range(1))
    saved, buffer = copy.deepcopy(optimizer.state_dict()), optimizer.get_step_tensors()[1]
    train_model(model, optimizer, range(1))
    optimizer.load_state_dict(saved)
    assert torch.equal(buffer, saved["state"][0]["exp_avg"])


def test_staging_can_precede_the_gradients_but_not_the_first_step():
    model, expected = make_model(), make_model()
    optimizer = AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="first step"):
        optimizer.stage_step()
    train_model(model, optimizer, range(1)).zero_grad()
    optimizer.stage_step()
    with pytest.raises(RuntimeError, match="6 of the staged parameters have no gradient"):
        optimizer.execute_step()
    inputs, targets = make_batch(1)
    LOSS(model(inputs), targets).backward()
    optimizer.execute_step()
    assert_same_weights(model, train_model(expected, AdamW(expected.parameters()), range(2)))
