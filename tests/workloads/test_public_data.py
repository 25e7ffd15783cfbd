import gzip
import hashlib
import io
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from kenian_schemas.specs import BenchmarkSpec
from kenian_workers.data import fashion
from kenian_workers.errors import InputError
from kenian_workers.plugins.registry import WORKLOADS
from tests.workloads.building import assert_trains, build_workload, read_splits

RANDOM = np.random.default_rng(0)
TINY = {"width": 8, "depth": 1, "heads": 2}


@pytest.fixture
def small_fashion(mirror, monkeypatch):
    """Four small IDX files on the mirror, and their contents."""
    shapes = [(60, 28, 28), (60,), (10, 28, 28), (10,)]
    arrays = [RANDOM.integers(10, size=shape, dtype=np.uint8) for shape in shapes]
    files = []
    for file, array in zip(fashion.FILES, arrays, strict=True):
        data = (
            struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        )
        (mirror.directory / file.name).write_bytes(gzip.compress(data))
        files.append(file._replace(shape=array.shape, sha256=hashlib.sha256(data).hexdigest()))
    monkeypatch.setattr(fashion, "FILES", files)
    return arrays


def test_workers_that_start_together_download_each_file_once(mirror, small_fashion):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: fashion.load_fashion(), range(3)))
    assert len(mirror.requests) == 4
    for pool in results:
        train, validation, test = pool.get_split_rows(0)
        assert np.array_equal(pool.stored.inputs[np.r_[train, validation], 0], small_fashion[0])
        assert np.array_equal(pool.stored.targets[test], small_fashion[3])


def test_a_seed_chooses_validation_and_the_training_subset_and_the_test_split_stays(small_fashion):
    first, second = map(fashion.load_fashion(train_size=20).get_split_rows, (1, 2))
    assert list(first.test) == list(second.test) == list(range(60, 70))
    assert len({*first.train, *first.validation, *first.test}) == 20 + 2 + 10
    assert set(first.train) != set(second.train)
    assert set(first.validation) != set(second.validation)


@pytest.mark.parametrize("name", ["fashion-mlp", "fashion-cnn", "fashion-vit"])
def test_a_fashion_workload_trains(small_fashion, name):
    assert_trains(build_workload(name), steps=8)


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, small_fashion, tmp_path):
    (mirror.directory / fashion.FILES[0].name).write_bytes(gzip.compress(b"other"))
    with pytest.raises(InputError, match="wrong checksum"):
        fashion.load_fashion()
    assert [x for x in (tmp_path / "data/fashion-mnist").iterdir() if x.suffix != ".lock"] == []


def test_a_local_copy_is_checked_and_never_downloaded(mirror, small_fashion, tmp_path):
    directory = shutil.copytree(mirror.directory, tmp_path / "data/fashion-mnist")
    fashion.load_fashion()
    path = directory / fashion.FILES[2].name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged"):
        fashion.load_fashion()
    assert mirror.requests == []


@pytest.mark.parametrize("name", ["fashion-mlp", "cifar100-vit", "wikitext103-gpt"])
def test_the_error_for_a_missing_data_set_gives_the_remedy(mirror, name):
    with pytest.raises(InputError, match=r"could not be downloaded.*Put .*KENIAN_DATA_DIR"):
        build_workload(name)
    assert mirror.requests


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0)).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


@pytest.mark.parametrize("file_format", ["parquet", "binary"])
def test_cifar_is_read_with_its_fine_labels(mirror, tmp_path, file_format):
    images = RANDOM.integers(256, size=(50, 3, 32, 32), dtype=np.uint8)
    labels = RANDOM.integers(100, size=50)
    directory = tmp_path / "data/cifar100/unpacked"
    directory.mkdir(parents=True)
    for split, rows in {"train": slice(40), "test": slice(40, 50)}.items():
        x, y = images[rows], labels[rows]
        if file_format == "binary":
            np.c_[y // 5, y, x.reshape(len(x), -1)].astype(np.uint8).tofile(
                directory / f"{split}.bin"
            )
        else:
            table = pa.table(
                {"img": list(map(encode_png, x)), "fine_label": y, "coarse_label": y // 5}
            )
            parquet.write_table(table, directory / f"{split}-00000-of-00001.parquet")
    workload = build_workload("cifar100-vit", **TINY)
    assert [len(split_data.targets) for split_data in read_splits(workload)] == [38, 2, 10]
    mean, std = (reduce(images[:38], (0, 2, 3), keepdims=True) for reduce in (np.mean, np.std))
    expected = (images - mean) / std
    np.testing.assert_allclose(
        torch.cat([x.inputs for x in read_splits(workload)]), expected, atol=1e-5
    )
    assert np.array_equal(
        torch.cat([split_data.targets for split_data in read_splits(workload)]), labels
    )
    assert_trains(workload, steps=5)


def test_wikitext_joins_its_shards_and_tokenizes_a_changed_file_again(mirror, tmp_path):
    directory = tmp_path / "data/wikitext103"
    directory.mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(100)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))

    def write_file(name, start):
        lines = ["", *(f" {n} {n + 1} \n" for n in range(start, start + 10, 2))]
        parquet.write_table(pa.table({"text": lines}), directory / f"{name}.parquet")

    write_file("train-00000-of-00002", 0)
    write_file("train-00001-of-00002", 10)
    write_file("validation-00000-of-00001", 20)
    for start in (30, 60):
        write_file("test-00000-of-00001", start)
        workload = build_workload("wikitext103-gpt", context=4, **TINY)
        assert workload.train.inputs.flatten().tolist() == list(range(16))
        assert workload.test.targets.flatten().tolist() == list(range(start + 1, start + 9))
    assert_trains(workload, steps=3)


@pytest.mark.parametrize("path", sorted(Path("examples/published").glob("*.json")), ids=str)
def test_a_published_spec_is_valid(path):
    workload = BenchmarkSpec.model_validate_json(path.read_text()).workload
    assert workload.settings.keys() <= WORKLOADS[workload.name].entry.settings.keys()
