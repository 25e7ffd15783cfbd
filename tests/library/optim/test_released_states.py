"""Checkpoints from version 0.1.0 resume to the same weights as in that version.

That version wrote `released_states.pt` by running this file as a script.
"""

from pathlib import Path

import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, stack_module_state, vmap
from torch.testing import assert_close

from kenian.optim import GATES, Kenian, PackedKenian, Settings
from kenian.taylor import functional_slice
from tests.library.optim.training import ANY_LOSS, LOSS, make_batch, make_model, train_model

STATES_PATH = Path(__file__).with_name("released_states.pt")
BATCHES = [step % 3 for step in range(18)]
CHECKPOINT_STEP = 11
SETTINGS = [
    *(Settings(lr=0.02, probe_interval=2, gate=gate, **ANY_LOSS) for gate in GATES),
    Settings(lr=0.02, correction_cap=0),
]


def train_pack(params, pack, batch_indices):
    template = make_model()

    def compute_loss(weights, inputs, targets):
        return LOSS(functional_call(template, weights, inputs), targets)

    def compute_slices(weights, direction, *batch):
        return functional_slice(
            lambda perturbed: compute_loss(perturbed, *batch), weights, direction
        )

    for batch_index in batch_indices:
        batch = tuple(
            tensor.expand(len(SETTINGS), *tensor.shape) for tensor in make_batch(batch_index)
        )
        grads = vmap(grad(compute_loss))(params, *batch)
        pack.probe(
            grads,
            lambda direction, batch=batch: vmap(compute_slices)(params, direction, *batch),
            batch,
            lambda batch=batch: vmap(grad_and_value(compute_loss))(params, *batch)[::-1],
        )
        pack.step(grads)


@pytest.mark.parametrize("gate", GATES)
def test_a_released_state_continues_to_the_same_weights(gate):
    weights, state, final_weights, final_state = torch.load(STATES_PATH)[gate]
    model = make_model(0.1)
    model.load_state_dict(weights)
    optimizer = Kenian(model.parameters())
    optimizer.load_state_dict(state)
    train_model(model, optimizer, BATCHES[CHECKPOINT_STEP:])
    assert_close(model.state_dict(), final_weights, rtol=0, atol=1e-10)
    actual, expected = (
        saved_state["param_groups"][0] for saved_state in (optimizer.state_dict(), final_state)
    )
    assert actual.keys() == expected.keys()
    for name in ("steps", "last_probe", "probes", "dropped_probes", "probe_cost"):
        assert actual[name] == expected[name]


def test_a_released_pack_continues_to_the_same_weights():
    params, state, final_params, final_state = torch.load(STATES_PATH)["pack"]
    pack = PackedKenian(params, SETTINGS)
    pack.load_state_dict(state)
    train_pack(params, pack, BATCHES[CHECKPOINT_STEP:])
    assert_close(params, final_params, rtol=0, atol=1e-10)
    assert pack.state_dict()["counters"] == final_state["counters"]
    assert pack.probe_costs == pytest.approx(final_state["probe_costs"])


if __name__ == "__main__":
    from copy import deepcopy

    saved = {gate: [] for gate in (*GATES, "pack")}
    for settings in SETTINGS[:-1]:
        model = make_model(0.1)
        optimizer = Kenian(model.parameters(), **vars(settings))
        for batch_indices in (BATCHES[:CHECKPOINT_STEP], BATCHES[CHECKPOINT_STEP:]):
            train_model(model, optimizer, batch_indices)
            saved[settings.gate] += deepcopy([model.state_dict(), optimizer.state_dict()])
    stacked, _ = stack_module_state([make_model(seed=seed) for seed in range(len(SETTINGS))])
    params = {name: parameter.detach() for name, parameter in stacked.items()}
    pack = PackedKenian(params, SETTINGS)
    for batch_indices in (BATCHES[:CHECKPOINT_STEP], BATCHES[CHECKPOINT_STEP:]):
        train_pack(params, pack, batch_indices)
        saved["pack"] += deepcopy([params, pack.state_dict()])
    torch.save(saved, STATES_PATH)
