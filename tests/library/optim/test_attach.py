"""`Kenian.attach` takes the probe batches from a model that returns its own loss."""

import copy
import pickle

import pytest
import torch
from torch import nn

from kenian.objective import BatchError
from kenian.optim import Kenian
from kenian.optim.gate_samples import read_samples
from tests.library.optim.training import ANY_LOSS, LOSS, assert_same_weights, make_batch, make_model


class ModelWithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_model(0.1)

    def forward(self, inputs, labels=None):
        outputs = self.layers(inputs)
        return outputs if labels is None else LOSS(outputs, labels)


def run_training(gate, is_attached, size=12, probed=(0,), rows=3, wrap=lambda model: model):
    model = ModelWithLoss()
    optimizer = Kenian(model.parameters(), 0.05, probe_interval=2, gate=gate, **ANY_LOSS)
    if is_attached:
        optimizer.attach(model)
    wrapped_model = wrap(model)
    for step in range(10):
        torch.manual_seed(step)
        optimizer.zero_grad()
        micro_batches = zip(
            *(tensor.split(size) for tensor in make_batch(step % 2 + step // 4)), strict=True
        )
        for index, (inputs, labels) in enumerate(micro_batches):
            wrapped_model(inputs, labels=labels).backward()
            if not is_attached and index in probed:
                optimizer.probe(model.layers, LOSS, (inputs[:rows], labels[:rows]))
        with torch.no_grad():  # calls under no_grad or in eval mode must not be probed
            model(*make_batch(50))
        model.eval()(*make_batch(51))
        model.train()
        optimizer.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["none", "auto"])
@pytest.mark.parametrize(
    ("size", "probed", "rows"), [(12, [0], 3), (4, [0, 1, 2], 1), (1, [0, 4, 8], 1)]
)
def test_attach_probes_a_quarter_of_each_steps_samples(gate, size, probed, rows):
    assert_same_weights(
        run_training(gate, True, size), run_training(gate, False, size, probed, rows), 1e-12
    )


def test_attach_works_inside_a_compiled_model():
    compiled = run_training("none", True, wrap=lambda model: torch.compile(model, backend="eager"))
    assert_same_weights(compiled, run_training("none", False), 1e-12)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_and_a_removed_hook_give_no_probes(clone):
    model = ModelWithLoss()
    optimizer = Kenian(model.parameters())
    handle = optimizer.attach(model)
    duplicate = clone(model)
    handle.remove()
    duplicate(*make_batch(0))
    model(*make_batch(0))
    assert not optimizer.has_probe


def test_a_model_that_returns_no_loss_is_rejected():
    model, (inputs, labels) = ModelWithLoss(), make_batch(0)
    optimizer = Kenian(model.parameters())
    with pytest.raises(ValueError, match="share must be"):
        optimizer.attach(model, share=0)
    optimizer.attach(model)
    LOSS(model(inputs), labels).backward()
    with pytest.raises(BatchError, match="must return its loss"):
        optimizer.step()


def test_fingerprints_do_not_depend_on_padding():
    def read_padded_samples(width, pad_left):
        tokens, mask = torch.full((2, width), 9), torch.zeros(2, width, dtype=torch.long)
        for row, text in enumerate([[0, 5, 6], [0, 5]]):
            span = slice(width - len(text), None) if pad_left else slice(len(text))
            tokens[row, span], mask[row, span] = torch.tensor(text), 1
        batch = {
            "input_ids": tokens,
            "attention_mask": mask,
            "labels": tokens.where(mask > 0, -100),
        }
        return read_samples((batch, None), None)[0]

    first, *others = [
        read_padded_samples(width, pad_left) for width in (3, 7) for pad_left in (False, True)
    ]
    assert all((other.fingerprints == first.fingerprints).all() for other in others)
    assert len(set(first.fingerprints)) == 2
    assert first.targets == 6
