"""Any map-style Dataset is a valid split, and the cache key covers the model's inputs."""

import multiprocessing
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Inspection
from kenian_workers import InputError, Split, register_workload
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.reproducibility import hashes
from kenian_workers.runner import run_task
from tests.workers.test_checkpoints import resume_trials, run_with_checkpoints
from tests.workers.toys import (
    build_mlp,
    build_noisy_mlp,
    create_split,
    get_active_settings,
    get_losses,
    inspect_workload,
    register_toy,
    run_trial,
)
from tests.workers.trace_estimation.test_run_tracing import create_task as create_tracing_task

pytestmark = pytest.mark.usefixtures("registry")
SPLITS = {
    "train": create_split(50, 0),
    "validation": create_split(30, 1),
    "test": create_split(40, 2),
}


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build_noisy_mlp()

    def forward(self, features, labels=None):
        logits = self.layers(features)
        if labels is None:
            return logits
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def create_hugging_face_dataset(x, y):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"features": x.tolist(), "labels": y.tolist()})


SPLIT_FORMATS = {
    "pairs": (TensorDataset, {}),
    "named inputs": (lambda x, y: Split({"features": x}, y), {}),
    "own loss": (lambda x, y: Split({"features": x, "labels": y}, None), {"loss_fn": None}),
    "collate": (
        lambda x, y: np.c_[x, y].tolist(),
        {
            "collate": lambda rows: (
                torch.tensor(rows)[:, :4].clone(),
                torch.tensor(rows)[:, 4].long(),
            )
        },
    ),
    "hugging face": (create_hugging_face_dataset, {"loss_fn": None}),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SPLIT_FORMATS)
def test_every_form_of_a_split_trains_as_two_tensors_do(form):
    convert_split, fields = SPLIT_FORMATS[form]
    workload = register_toy(
        OwnLoss, {"steps": 6}, **{k: convert_split(*x) for k, x in SPLITS.items()}, **fields
    )
    settings = get_active_settings("kenian") | {"trace_penalty": 0.01}
    outcome, reference = (
        run_trial(x, "kenian", **settings)
        for x in (workload, register_toy(build_noisy_mlp, {"steps": 6}))
    )
    assert (outcome.error, get_losses(outcome), outcome.test_accuracy) == (
        None,
        get_losses(reference),
        reference.test_accuracy,
    )
    assert outcome.batch_order_hash == reference.batch_order_hash
    assert inspect_workload(workload).pack_width == (
        8 if form in ("named inputs", "own loss") else 1
    )


def test_a_trace_of_a_models_own_loss_on_a_dataset_is_that_on_tensors():
    rows = {
        k: [{"features": a, "labels": b} for a, b in zip(*x, strict=True)]
        for k, x in SPLITS.items()
    }
    outcome, reference = (
        run_task(create_tracing_task(workload=workload), Context()).value
        for workload in (
            register_toy(OwnLoss, {"steps": 3}, loss_fn=None, **rows),
            register_toy(build_noisy_mlp, {"steps": 3}),
        )
    )
    assert outcome == pytest.approx(reference, rel=1e-5)


class Stream(IterableDataset):
    def __iter__(self): ...


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (Stream(), "not Stream"),
        (tuple(SPLITS["train"]), "not tuple"),
        ([], "no examples"),
        ([{"features": torch.zeros(4)}], "loss_fn=None"),
        (Split({"features": torch.zeros(5, 4)}, torch.zeros(6)), "5 inputs and 6 targets"),
    ],
)
def test_an_invalid_split_is_rejected_with_the_cause(train, message):
    with pytest.raises(InputError, match=message):
        run_trial(register_toy(train=train))


class FileDataset(Dataset):
    """A slow data set with random noise, whose rows are read by seeking in one open file."""

    def __init__(self, file, reader_directory):
        self.file, self.reader_directory = file, reader_directory

    def __len__(self):
        return 50

    def __getitem__(self, row):
        self.file.seek(16 * row)
        time.sleep(1e-4)
        (self.reader_directory / multiprocessing.current_process().name).touch()
        inputs = torch.frombuffer(bytearray(self.file.read(16)), dtype=torch.float32)
        return inputs + 0.1 * torch.randn(4) * np.random.rand(), inputs[:3].argmax()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_prefetching_and_resuming_change_no_loss(tmp_path):
    (tmp_path / "rows").write_bytes(SPLITS["train"].inputs.numpy().tobytes())
    (reader_directory := tmp_path / "reader_directory").mkdir()
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        splits = dict.fromkeys(SPLITS, FileDataset(file, reader_directory))
        expected = run_trial(register_toy(build_noisy_mlp, loaders=0, **splits))
        assert len(list(reader_directory.iterdir())) == 1
        task = register_toy(build_noisy_mlp, loaders=2, **splits), "adamw", [(0, {})]
        [prefetched], [checkpoint_path] = run_with_checkpoints(*task, save_steps=[10])
        assert len(list(reader_directory.iterdir())) > 2
        [resumed], _ = resume_trials(*task, path=checkpoint_path)
        assert get_losses(prefetched) == get_losses(resumed) == get_losses(expected)
    checkpoint_path.unlink()


@pytest.mark.parametrize("reader", ["builder", "prepare", "dataset", "build_model", "loss_fn"])
def test_the_cache_key_depends_on_a_file_that_any_part_of_a_plug_in_reads(
    reader, tmp_path, monkeypatch
):
    base, file = load_workload(register_toy(), Context()).definition, tmp_path / "number"

    def read_number():
        return float(file.read_text())

    class Rows(TensorDataset):
        def __getitem__(self, row):
            inputs, target = super().__getitem__(row)
            return inputs * (read_number() if row == 39 else 1), target

    def build_shifted_model():
        model = build_mlp()
        model[0].bias.data += read_number()
        return model

    fields = {
        "builder": lambda: {"test": Split(base.test.inputs * read_number(), base.test.targets)},
        "prepare": lambda: {"prepare": lambda inputs, targets: (inputs * read_number(), targets)},
        "dataset": lambda: {"test": Rows(*base.test)},
        "build_model": lambda: {"build_model": build_shifted_model},
        "loss_fn": lambda: {"loss_fn": lambda *pair: read_number() * base.loss_fn(*pair)},
    }
    register_workload("reading")(lambda: replace(base, pack_width=1, **fields[reader]()))
    monkeypatch.setitem(hashes._loaded_hashes, Path(__file__), "as if it were a plug-in file")
    task, keys = Inspection(workload=Choice(name="reading", settings={}), optimizers=[]), []
    for job, text in zip(["a", "b", "c", None, None], "11221", strict=True):
        file.write_text(text)
        inspected = run_task(task, Context(job=job))
        keys.append((inspected.data_hash, inspected.workload_code_hash))
    assert keys[0] == keys[1] == keys[4] != keys[2] == keys[3]


def test_large_data_is_hashed_by_a_sample_of_its_rows():
    loaded_rows = []

    class HugeDataset(Dataset):
        def __init__(self, size, last_value):
            self.size, self.last_value = size, last_value

        def __len__(self):
            return self.size

        def __getitem__(self, row):
            loaded_rows.append(row)
            return torch.full((4,), self.last_value * (row == self.size - 1)), 0

    def hash_data(job, *arguments):
        task = Inspection(workload=register_toy(train=HugeDataset(*arguments)), optimizers=[])
        return run_task(task, Context(job=job)).data_hash

    reference = hash_data("a", 10**9, 0.0)
    assert len(loaded_rows) < 200
    assert hash_data("b", 10**9, 0.0) == reference
    assert reference not in (hash_data("a", 10**9, 1.0), hash_data("a", 10**9 + 1, 0.0))
