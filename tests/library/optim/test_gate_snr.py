"""The signal-to-noise gate, on simulated slices and in training."""

import numpy as np
import pytest
import torch

from kenian.optim import AdamW, Kenian, PackedKenian, Settings
from tests.library.optim.training import (
    LOSS,
    assert_same_weights,
    make_batch,
    make_model,
    make_ungated,
)


def measure_open_fractions(draw_slices, beta, replicas=400, probes=120):
    """Return the fraction of open gates after each probe, for slices from `draw_slices`."""
    shape = draw_slices(replicas).shape
    grads = {"w": torch.ones(shape)}
    settings = [Settings(gate="snr", slice_beta=beta, probe_interval=1)] * replicas
    pack, fractions = PackedKenian({"w": torch.zeros(shape)}, settings), []
    for _ in range(probes):
        pack.probe(grads, lambda _: {"w": torch.from_numpy(draw_slices(replicas))})
        pack.step(grads)
        fractions.append(np.mean([gate.is_open for gate in pack.gates]))
    return np.array(fractions)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.7, 0.95])
@pytest.mark.parametrize("size", [1, 4, 300])
@pytest.mark.parametrize("spread", [0.0, 1.5])
def test_noise_opens_the_gate_at_no_more_than_five_percent_of_the_probes(beta, size, spread):
    rng = np.random.default_rng(0)

    def draw_noise(count):  # with spread > 0, slice norms vary by a factor of hundreds
        return rng.normal(size=(count, size)) * rng.lognormal(0, spread, (count, 1))

    assert measure_open_fractions(draw_noise, beta)[20:].mean() <= 0.05


@pytest.mark.slow
def test_the_false_positive_rate_is_near_its_bound_and_a_weak_signal_is_detected():
    rng = np.random.default_rng(0)
    assert measure_open_fractions(lambda n: rng.normal(size=(n, 300)), 0.95)[40:].mean() > 0.035
    # Two slices then have a cosine of 0.01.
    assert (
        measure_open_fractions(lambda n: rng.normal(0.1, size=(n, 300)), 0.95, 100)[80:].mean()
        > 0.95
    )


def test_a_step_equals_adamw_if_the_gate_is_closed_and_ungated_kenian_if_open():
    model, gate_values = make_model(), set()
    optimizer = Kenian(model.parameters(), 0.02, probe_interval=1, gate="snr")
    for step in range(25):
        batch, duplicate, saved = make_batch(0), make_model(), optimizer.state_dict()
        duplicate.load_state_dict(model.state_dict())

        def take_step(model, optimizer, batch=batch):
            model.zero_grad()
            LOSS(model(batch[0]), batch[1]).backward()
            if isinstance(optimizer, Kenian):
                optimizer.probe(model, LOSS, batch)
            optimizer.step()

        others = [AdamW(duplicate.parameters()), make_ungated(duplicate.parameters())]
        for other in others:
            other.load_state_dict(saved)
        others[0].param_groups[0]["correction_cap"], others[1].param_groups[0]["gate"] = 0, "none"
        take_step(model, optimizer)
        gate_values.add(gate := optimizer.diagnostics().gate)
        take_step(duplicate, others[int(gate)])
        assert_same_weights(model, duplicate)
        assert optimizer.diagnostics().probes == step + 1
    assert gate_values == {0, 1}


def test_slice_beta_zero_is_rejected():
    with pytest.raises(ValueError, match="slice_beta above 0"):
        Kenian(make_model().parameters(), gate="snr", slice_beta=0)
