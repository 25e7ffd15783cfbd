import unicodedata

import pytest
import torch

from kenian_workers.data.bundled import load_python_reference
from kenian_workers.data.text import Passages, encode_subwords
from kenian_workers.errors import InputError
from kenian_workers.models import hub
from tests.workloads.building import assert_same_data, build_workload, prepare_batch

TEXT = "".join(f"Line {n} of a text on cafés, long enough to count as a copy.\n" for n in range(99))


def build_text_gpt(tmp_path, data, **settings):
    (tmp_path / "upload").write_bytes(data)
    return build_workload("text-gpt", data=tmp_path / "upload", context=8, **settings)


def test_windows_are_the_texts_bytes_and_targets_the_next(tmp_path):
    inputs, targets = build_text_gpt(tmp_path, TEXT.encode()).train.take(slice(None))
    assert TEXT.encode().startswith(inputs.numpy().tobytes())
    assert TEXT.encode()[1:].startswith(targets.numpy().tobytes())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\ufeff" + TEXT.replace("\n", " \r\n") + "\r\n", "utf-8"),
        (unicodedata.normalize("NFD", TEXT), "utf-8"),
        (TEXT, "utf-16"),
        (TEXT, "cp1252"),
    ],
    ids=range(4),
)
def test_encoding_and_line_endings_do_not_change_the_data(tmp_path, text, encoding):
    saved = build_text_gpt(tmp_path, text.encode(encoding), encoding=encoding)
    assert_same_data(saved, build_text_gpt(tmp_path, TEXT.encode()))


@pytest.mark.parametrize(
    ("data", "message"),
    [(TEXT.encode("cp1252"), "set `encoding`"), (b"a\0b", "zero bytes"), (b"", "too short")],
    ids=range(3),
)
def test_undecodable_or_empty_text_is_rejected(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        build_text_gpt(tmp_path, data)


@pytest.mark.parametrize(
    "text", [TEXT + TEXT[:300], load_python_reference()], ids=["own", "default"]
)
@pytest.mark.parametrize("seed", range(6))
def test_no_long_line_is_in_two_splits(text, seed):
    passages = Passages(text)
    held_out = passages.hold_out(seed, [])
    train = "".join(passage for i, passage in enumerate(passages.texts) if i not in held_out)
    lines = [
        {x for x in passage.split("\n") if len(x) >= 40} for passage in (train, *held_out.values())
    ]
    assert "".join(passages.texts) == text
    assert sum(map(len, lines)) == len(set.union(*lines))


@pytest.mark.parametrize("name", ["/models/gpt", "../gpt", "./gpt", "a/b/c", "~/gpt", ""])
def test_a_path_is_rejected_as_a_model_name(mirror, name):
    with pytest.raises(InputError, match="not a Hugging Face name"):
        build_workload("hub-lm", model=name)
    assert mirror.requests == []


def test_a_directory_of_the_models_name_is_not_read(mirror, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    (tmp_path / "own/model").mkdir(parents=True)
    (tmp_path / "own/model/config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"config\.json of own/model could not be fetched"):
        build_workload("hub-lm", model="own/model")


def test_a_model_that_needs_remote_code_is_rejected(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "x", "auto_map": {"AutoConfig": "x.X"}}')
    (tmp_path / "x.py").write_text("raise AssertionError('it ran')")
    monkeypatch.setattr(hub, "fetch_hub_file", lambda _, file, *_options: tmp_path / file)
    with pytest.raises(InputError, match="without remote code"):
        build_workload("hub-lm", model="own/model")


def test_the_error_without_transformers_names_the_hub_extra(monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"kenian\[hub\]"):
        build_workload("hub-lm", model="distilbert/distilgpt2")


@pytest.mark.hub
def test_distilgpt2_has_the_loss_and_tokens_that_transformers_gives():
    workload = build_workload("hub-lm", model="distilbert/distilgpt2")
    model = workload.build_model().eval()
    inputs, targets = prepare_batch(workload, [tensor[:2] for tensor in workload.test])
    sequences = torch.cat([inputs, targets[:, -1:]], 1)
    with torch.no_grad():
        loss = workload.loss_fn(model(inputs), targets)
        torch.testing.assert_close(loss, model.model(sequences, labels=sequences).loss)
    assert loss < 6  # untrained, it would be ln 50,257 = 10.8
    tokenizer, text = hub.Checkpoint.inspect("distilbert/distilgpt2").load_tokenizer(), TEXT * 9
    assert encode_subwords(tokenizer, text).tolist() == tokenizer.encode(text).ids
