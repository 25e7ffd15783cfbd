import random
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from kenian.objective import (
    BatchError,
    Objective,
    WeightedSum,
    copy_batch,
    count_rows,
    isolate_model,
    take_rows,
)

SCORES = torch.randn(6, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LABELS = torch.tensor([0, 2, -100, 1, 2, 2])
WEIGHTS = torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64)

VALUES = SCORES.flip(0)


def compute_masked_loss(out, y):
    return (out.square().sum(1) * (y > 0)).sum() / (y > 0).sum()


LOSSES = {
    "module": (nn.CrossEntropyLoss(), LABELS),
    "weighted": (nn.CrossEntropyLoss(weight=WEIGHTS, label_smoothing=0.1), LABELS),
    "custom ignore_index": (nn.NLLLoss(ignore_index=2), LABELS.clamp(min=0)),
    "scaled": (lambda out, y: 3 * functional.cross_entropy(out, y, WEIGHTS) / 4, LABELS),
    "unreduced": (lambda out, y: functional.cross_entropy(out, y, reduction="none").mean(), LABELS),
    "sum over rows": (
        lambda out, y: functional.cross_entropy(out, y, reduction="sum") / 2 / len(y),
        LABELS,
    ),
    "masked": (compute_masked_loss, LABELS),
    "selected": (lambda out, y: out[y > 0].square().mean(), LABELS),
    "regularised": (lambda out, y: WEIGHTS.square().sum() + compute_masked_loss(out, y), LABELS),
    "probabilities": (nn.CrossEntropyLoss(weight=WEIGHTS), VALUES.softmax(1)),
    "squared error": (functional.mse_loss, VALUES),
    "divergence": (nn.KLDivLoss(reduction="batchmean"), VALUES.softmax(1)),
    "margin": (nn.MultiMarginLoss(), LABELS.clamp(min=0)),
    "by column": (lambda out, y: (out - y).abs().mean(0).sum(), VALUES),
    "loop": (lambda out, y: sum(map(functional.mse_loss, out, y)) / len(y), VALUES),
    "in place": (lambda out, y: out.clone().sub_(y).square().sum().div_(len(y)), VALUES),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), LABELS),
    "scaled sum": (lambda out, y: (out - y).square().sum() / 1000, VALUES),
    "mean times rows": (lambda out, y: functional.mse_loss(out, y) * len(y), VALUES),
    "dot product": (lambda out, y: out.flatten() @ y.flatten(), VALUES),
}


class ModelWithLoss(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, scores, labels):
        accuracy = (scores.argmax(1) == 0).sum() / len(scores)
        return {"loss": self.loss_fn(scores, labels), "accuracy": accuracy}


def compute_combined_loss(objective, batches):
    total = WeightedSum([SCORES.new_zeros(())])
    for batch in batches:
        evaluation = objective.evaluate(batch)
        total.add([evaluation.loss], evaluation.count, evaluation.is_sum)
    return total.finish()[0][0].item()


@pytest.mark.parametrize("form", ["loss_fn", "mapping", "positional", "output key"])
@pytest.mark.parametrize("name", LOSSES)
def test_micro_batches_combine_to_the_full_batch_loss(name, form):
    loss_fn, targets = LOSSES[name]
    keyword_inputs = {"scores": SCORES, "labels": targets}
    objective, batch = {
        "loss_fn": (Objective(nn.Identity(), loss_fn), (SCORES, targets)),
        "mapping": (Objective(ModelWithLoss(loss_fn), None), UserDict(keyword_inputs)),
        "positional": (Objective(ModelWithLoss(loss_fn), None), [SCORES, targets]),
        "output key": (
            Objective(ModelWithLoss(loss_fn), lambda out, _: out["loss"]),
            (keyword_inputs, None),
        ),
    }[form]
    micro_batches = [take_rows(batch, rows) for rows in (slice(2, 3), slice(2), slice(3, 6))]
    assert compute_combined_loss(objective, micro_batches) == pytest.approx(
        loss_fn(SCORES, targets).item()
    )


def test_a_sum_is_detected_at_zero_loss():
    assert Objective(nn.Identity(), LOSSES["scaled sum"][0]).evaluate((SCORES, SCORES)).is_sum


@pytest.mark.slow
def test_a_causal_model_counts_its_shifted_labels():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    objective = Objective(transformers.LlamaForCausalLM(config), None)
    for length in (12, 2):
        tokens = torch.randint(9, (3, length))
        batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
        evaluation = objective.evaluate(batch)
        assert (evaluation.count, evaluation.is_sum) == (3 * (length - 1), False)
    accumulated = objective.evaluate({**batch, "num_items_in_batch": torch.tensor(36)})
    assert (accumulated.count, accumulated.is_sum) == (3, True)
    with pytest.raises(BatchError, match="Put the labels in the batch"):
        objective({"input_ids": tokens})
    with pytest.raises(BatchError, match=r"out\.logits"):
        Objective(objective.model, nn.CrossEntropyLoss())((tokens, tokens))


@pytest.mark.parametrize("name", ["weighted", "masked", "sum"])
def test_weighting_reads_no_value_after_the_first_batch(name):
    loss_fn, targets = LOSSES[name]
    objective = Objective(nn.Identity(), loss_fn)
    assert objective.evaluate((SCORES, targets)).count > 0
    if name == "weighted":
        objective = Objective(nn.Identity(), nn.CrossEntropyLoss(WEIGHTS.to("meta")))
    evaluation = objective.evaluate((SCORES.to("meta"), targets.to("meta")))  # it has no values
    total = WeightedSum([evaluation.loss])
    total.add([evaluation.loss], evaluation.count, evaluation.is_sum)
    assert total.finish()[1].is_meta


def test_count_fn_overrides_the_count_and_is_validated():
    batch = SCORES, LABELS
    objective = Objective(nn.Identity(), compute_masked_loss, lambda y: (y > 1).sum())
    assert objective.evaluate(batch).count == 3
    with pytest.raises(ValueError, match="count_fn"):
        _ = Objective(nn.Identity(), compute_masked_loss, lambda y: -1).evaluate(batch).count


def test_an_incompatible_batch_raises_with_a_remedy():
    objective = Objective(ModelWithLoss(compute_masked_loss), compute_masked_loss)
    with pytest.raises(BatchError, match=r"forward\(scores, labels\).*as a mapping"):
        objective(((SCORES, LABELS), LABELS))
    with pytest.raises(BatchError, match="loss_fn=None"):
        objective({"scores": SCORES, "labels": LABELS})


@dataclass(frozen=True)
class Graph:
    nodes: torch.Tensor
    names: list
    table: torch.Tensor


def test_take_rows_indexes_nested_batches_and_keeps_shared_tensors():
    batch = UserDict(graph=Graph(SCORES, list("abcdef"), WEIGHTS)), torch.arange(12)
    inputs, targets = take_rows(batch, torch.tensor([4, 1]))
    assert (count_rows(batch), count_rows(inputs)) == (6, 2)
    assert torch.equal(inputs["graph"].nodes, SCORES[[4, 1]])
    assert (inputs["graph"].names, targets.tolist()) == (["e", "b"], [8, 9, 2, 3])
    assert inputs["graph"].table is WEIGHTS


def test_a_copy_preserves_aliasing_and_requires_grad():
    points = SCORES.clone().requires_grad_()
    inputs, targets = copy_batch((points, {"at": points}))
    assert inputs is targets["at"]
    assert inputs.requires_grad
    assert inputs.data_ptr() != points.data_ptr()


def test_isolate_model_preserves_buffers_random_states_and_pending_graphs():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
    pending_loss = model(SCORES).sum()
    buffers = [buffer.clone() for buffer in model.buffers()]
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with isolate_model(model):
        model(SCORES), random.random(), np.random.rand(700)
    assert all(map(torch.equal, buffers, model.buffers()))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])
    pending_loss.backward()


@pytest.mark.parametrize("create_generator", [torch.Generator, lambda: torch.default_generator])
def test_the_dropout_mask_depends_only_on_the_generator(create_generator):
    model = nn.Dropout()

    def draw_mask(generator):
        with isolate_model(model, generator):
            return model(torch.ones(64))

    generator = create_generator().manual_seed(1)
    first, second = draw_mask(generator), draw_mask(generator)
    assert torch.equal(first, draw_mask(create_generator().manual_seed(1)))
    assert not torch.equal(first, second)
