import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from kenian.optim import AdamW
from kenian.optim.layer_adaptive import LayerAdaptiveAdamW
from tests.library.curvature.dense import compute_cross_entropy, create_small_problem, take_snapshot


class TwoLayers(nn.Module):
    """Under a quadratic loss the Hessian is diagonal (16 and 1), so a probe is exact."""

    def __init__(self):
        super().__init__()
        self.sharp, self.flat = (nn.Parameter(torch.ones(2).double()) for _ in range(2))

    def forward(self, inputs):
        return torch.cat([4 * self.sharp, self.flat])


def compute_quadratic_loss(outputs, targets):
    return outputs.square().sum() / 2


def train_model(model, optimizer, batch, steps, loss_fn=compute_cross_entropy):
    for _ in range(steps):
        model.zero_grad()
        loss_fn(model(batch[0]), batch[1]).backward()
        if hasattr(optimizer, "probe"):
            optimizer.probe(model, loss_fn, batch)
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(("max_scale", "factor"), [(4, 2), (1.5, 1.5)])
def test_the_step_taken_follows_each_layers_curvature_and_decay_does_not(max_scale, factor):
    model = TwoLayers()
    optimizer = LayerAdaptiveAdamW(model.parameters(), 0.1, weight_decay=0.5, max_scale=max_scale)
    weights = train_model(
        model, optimizer, (torch.ones(1), torch.ones(1)), 1, compute_quadratic_loss
    )
    assert weights.tolist() == pytest.approx([0.95 - 0.1 / factor] * 2 + [0.95 - 0.1 * factor] * 2)


def test_power_zero_is_adamw_bit_for_bit():
    model, [batch, _] = create_small_problem("plain")
    reference_model = copy.deepcopy(model)
    adaptive = train_model(model, LayerAdaptiveAdamW(model.parameters(), power=0), batch, 5)
    assert torch.equal(
        adaptive, train_model(reference_model, AdamW(reference_model.parameters()), batch, 5)
    )


def test_probes_under_accumulation_equal_one_large_batch_and_change_no_state():
    model, batches = create_small_problem("plain")
    combined = tuple(map(torch.cat, zip(*batches, strict=True)))
    scales = []
    for micro_batches in (batches, [combined]):
        optimizer = LayerAdaptiveAdamW(model.parameters())
        before = take_snapshot(model)
        for micro_batch in micro_batches:
            optimizer.probe(model, compute_cross_entropy, micro_batch)
        assert take_snapshot(model) == before
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.param_groups[0].update(lr=0.0)
        optimizer.step()
        scales.append(list(optimizer.get_lr_scales().values()))
    assert scales[0] == pytest.approx(scales[1])
    assert len(set(scales[0])) == 2


def test_a_saved_run_resumes_exactly():
    model, [batch, _] = create_small_problem("plain")
    optimizer = LayerAdaptiveAdamW(model.parameters(), probe_interval=3)
    train_model(model, optimizer, batch, 4)
    reference_model = copy.deepcopy(model)
    resumed = LayerAdaptiveAdamW(reference_model.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(
        train_model(model, optimizer, batch, 4), train_model(reference_model, resumed, batch, 4)
    )


def test_a_missing_probe_raises_instead_of_running_adamw():
    model = TwoLayers()
    optimizer = LayerAdaptiveAdamW(model.parameters())
    model(None).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="no probe"):
        optimizer.step()
