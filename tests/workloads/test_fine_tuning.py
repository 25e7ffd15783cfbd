import csv
import itertools

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from kenian_workers import InputError
from kenian_workers.models import hub
from tests.workloads.building import assert_trains, build_workload, prepare_batch, read_splits

WORDS = ["[PAD]", "[CLS]", "[SEP]", "good", "bad", *"abcdef"]


@pytest.fixture
def fine_tune(tmp_path, monkeypatch):
    """A builder of `hub-classifier`, with a tiny random BERT instead of a hub model."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=11, num_hidden_layers=3, initializer_range=0.5, **sizes
    )
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0  # losses are compared
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(hub, "fetch_hub_file", lambda _, file, *_options: tmp_path / file)
    rows = [
        (f"{sentiment} {'a ' * length}{letter}", letter, sentiment.upper())
        for sentiment, length, letter in itertools.product(("good", "bad"), range(5), "bcdef")
    ]
    with (tmp_path / "table").open("w", newline="") as file:
        csv.writer(file).writerows([("Review", "note", "label"), *rows, *rows[:9]])
    defaults = {
        "model": "tiny/bert",
        "data": tmp_path / "table",
        "text": "review",
        "target": "label",
    }
    return lambda **settings: build_workload("hub-classifier", **defaults | settings)


def test_padding_does_not_change_the_logits_of_a_text_pair(fine_tune):
    workload = fine_tune(text_pair="note")
    model, (inputs, labels) = workload.build_model().eval(), prepare_batch(workload, workload.test)
    assert inputs.shape[2] <= 10
    for row, label, logits in zip(inputs, labels, model(inputs), strict=True):
        tokens = row[0][row[0] >= 0][None]
        segments = (torch.arange(tokens.numel()) >= tokens.numel() - 2).long()[None]
        assert WORDS[tokens[0, 1]] == ["bad", "good"][label]
        torch.testing.assert_close(logits, model.model(tokens, token_type_ids=segments).logits[0])
    assert_trains(fine_tune(), steps=20)


def test_no_text_is_in_two_splits_of_a_seed(fine_tune):
    texts = [{str(row) for row in x.inputs.tolist()} for x in read_splits(fine_tune().resplit(3))]
    assert sum(map(len, texts)) == len(set.union(*texts)) == 50


@pytest.mark.parametrize(("trainable_layers", "expected_layers"), [(0, ""), (2, "12"), (9, "012")])
def test_only_the_last_layers_and_the_head_train(fine_tune, trainable_layers, expected_layers):
    model = fine_tune(trainable_layers=trainable_layers).build_model().model
    names = [name.split(".") for name, p in model.named_parameters() if p.requires_grad]
    trained = {name[3] if "layer" in name else name[name[0] == "bert"] for name in names}
    assert trained == {*expected_layers, "pooler", "classifier"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": "label"}, "same column"),
        ({"text": "body"}, "body"),
        ({"max_tokens": 999}, "at most 512"),
    ],
)
def test_invalid_settings_are_rejected_by_name(fine_tune, settings, message):
    with pytest.raises(InputError, match=message):
        fine_tune(**settings)
