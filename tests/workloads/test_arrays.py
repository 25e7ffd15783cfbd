import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kenian_workers.data import arrays
from kenian_workers.errors import InputError
from tests.workloads.building import (
    assert_same_data,
    assert_trains,
    build_workload,
    prepare_batch,
    read_splits,
)

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(5, 2, (120, 3)), np.arange(120) % 3
IMAGES = RANDOM.integers(256, size=(120, 8, 8, 3), dtype=np.uint8)


@pytest.fixture
def upload(tmp_path):
    def save_arrays(name="array-mlp", settings=None, **contents):
        with (tmp_path / "upload").open("wb") as file:
            np.savez_compressed(file, **contents)
        return build_workload(name, data=tmp_path / "upload", **settings or {})

    return save_arrays


def test_inputs_stay_aligned_with_targets_and_scaling_is_fitted_on_training_rows(upload):
    workload = upload(x=X, y=3 * X[:, :2] + 1)
    for inputs, targets in read_splits(workload):
        torch.testing.assert_close(inputs[:, :2], targets)
    assert workload.train.inputs.mean(0).abs().max() < 1e-6 < workload.test.inputs.mean().abs()


def test_equivalent_files_give_the_same_data(upload, tmp_path):
    expected = upload(x=X, y=Y)
    assert_same_data(upload(Features=X.astype(">f8"), labels=np.eye(3)[Y]), expected)
    assert_same_data(upload(X=np.asfortranarray(X), y=np.array(list("abc"))[Y]), expected)
    assert_same_data(upload(settings={"inputs": "a", "targets": "b"}, a=X, b=Y + 1), expected)
    save_file({"inputs": torch.tensor(X), "targets": torch.tensor(Y).bfloat16()}, tmp_path / "s")
    assert_same_data(build_workload("array-mlp", data=tmp_path / "s"), expected)


@pytest.mark.parametrize("name", ["array-mlp", "array-cnn", "array-vit"])
@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0].astype(np.uint16)], ids=["rgb", "gray"])
def test_images_are_scaled_and_train(upload, name, images):
    workload = upload(name, x=images, y=Y)
    assert prepare_batch(workload, workload.train)[0].std() == pytest.approx(1, abs=1e-3)
    assert_trains(workload, steps=8)


def test_channels_may_come_first_or_last(upload):
    first = upload("array-cnn", x=IMAGES.transpose(0, 3, 1, 2), y=Y)
    assert_same_data(first, upload("array-cnn", x=IMAGES, y=Y))


def test_a_files_test_split_is_kept_and_its_duplicates_are_removed_from_training(tmp_path):
    path = tmp_path / "images.npz"
    np.savez(path, x_train=IMAGES[:100], y_train=Y[:100], x_test=IMAGES[90:], y_test=Y[90:])
    pool = arrays.read_arrays(path, [])
    fixed, seeded = (
        [
            {x.numpy().tobytes() for x in pool.stored.inputs[rows]}
            for rows in pool.get_split_rows(seed)
        ]
        for seed in (0, 1)
    )
    assert fixed[2] == seeded[2] == {x.tobytes() for x in IMAGES[90:]}
    assert fixed[0] ^ fixed[1] == seeded[0] ^ seeded[1] == {x.tobytes() for x in IMAGES[:90]}
    assert fixed[1] != seeded[1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "pickles"),
        ({"arr_0": X, "arr_1": Y}, r"Set `inputs`.*'arr_0' \(120, 3\)"),
        ({"x": X, "y": Y[:-1]}, r"\(119,\)"),
        ({"x": np.where(X[7, 1] == X, np.nan, X), "y": Y}, r"x\[7, 1\] is nan"),
        ({"x": X + 1j, "y": Y}, "real numbers"),
        ({"x": X[:5], "y": Y[:5]}, "at least 20"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "pair up"),
    ],
)
def test_bad_arrays_are_rejected_with_the_cause(upload, contents, message):
    with pytest.raises(InputError, match=message):
        upload(**contents)


def test_a_file_that_unpacks_past_the_limit_is_rejected(upload, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 100_000)
    with pytest.raises(InputError, match="unpacks to more"):
        upload(x=np.zeros((120, 1000)), y=Y)


def test_a_header_that_claims_terabytes_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "upload", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="no readable NPZ"):
        build_workload("array-mlp", data=tmp_path / "upload")
