import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets

from kenian_workers.data.augmentation import crop_and_flip
from kenian_workers.data.bundled import generate_friedman, load_digits
from kenian_workers.data.scaling import Scaler
from kenian_workers.data.splits import group_duplicates, split_rows
from kenian_workers.data.tables import ColumnRoles, read_examples
from tests.workloads.building import assert_same_data, assert_trains, build_workload, read_splits


@given(st.integers(200, 900), st.integers(2, 6), st.integers(0, 99))
def test_splits_partition_the_rows_and_share_no_inputs(size, classes, seed):
    random = np.random.default_rng(seed)
    inputs = random.integers(size, size=(size, 1)).astype(float)
    rows = split_rows(group_duplicates([inputs], size, []), random.integers(classes, size=size))
    assert sorted(np.concatenate(rows)) == list(range(size))
    assert sum(len(np.unique(inputs[indices])) for indices in rows) == len(np.unique(inputs))


def test_splits_are_stratified_and_a_single_example_class_stays_in_training():
    classes = np.repeat([0, 1, 2], [200, 20, 1])
    counts = [np.bincount(classes[x], minlength=3) for x in split_rows(np.arange(221), classes)]
    assert np.array_equal(counts, [[140, 14, 1], [30, 3, 0], [30, 3, 0]])


@pytest.mark.parametrize("shape", [(300_000, 2), (50, 3, 4, 4)])
def test_scaling_equals_numpys_despite_a_large_offset(shape):
    x = np.random.default_rng(0).normal(1e9, 3, shape)
    axes = {"axis": (0, *range(2, x.ndim)), "keepdims": True}
    scaled = Scaler.fit(torch.from_numpy(x))(torch.from_numpy(x))
    np.testing.assert_allclose(scaled, (x - x.mean(**axes)) / x.std(**axes), atol=1e-4)


def test_friedman_equals_scikit_learns():
    x, y = datasets.make_friedman1(50, noise=1.0, random_state=0)
    pool = generate_friedman(50, 1.0)
    train = pool.stored.take(torch.from_numpy(pool.get_split_rows(0).train))
    np.testing.assert_allclose(np.c_[train.inputs, train.targets], np.c_[x, y])


def test_digits_equal_scikit_learns():
    pixels, labels = load_digits().stored
    actual = np.c_[pixels.flatten(1), labels]
    expected = np.column_stack(datasets.load_digits(return_X_y=True))
    assert sorted(actual.tolist()) == sorted(expected.tolist())


@pytest.mark.parametrize("name", ["friedman-mlp", "digits-mlp", "text-gpt"])
def test_a_bundled_workload_trains_and_does_not_depend_on_the_global_seed(name):
    workload = build_workload(name)
    assert_trains(workload, steps=5)
    assert_same_data(workload, build_workload(name))


@pytest.fixture
def table(tmp_path):
    """A CSV file with a target, an input with missing values, a category, and a rare outlier."""
    random = np.random.default_rng(0)
    rows = [
        f"{i + 0.5},{random.normal() if i % 7 else ''},{'abc'[i % 3]},{1e6 * (i < 3)}"
        for i in range(200)
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["y,a,b,c", *rows]))
    return path


@pytest.mark.parametrize("name", ["friedman-mlp", "digits-mlp", "table-mlp", "array-mlp"])
def test_each_seed_has_its_own_split_scaled_by_its_own_training_rows(name, table, monkeypatch):
    arrays, random = table.with_suffix(".npz"), np.random.default_rng(0)
    np.savez(arrays, x=random.normal(5, 3, (200, 4)), y=random.normal(size=200))
    settings = {"table-mlp": {"data": table, "target": "y"}, "array-mlp": {"data": arrays}}
    workload = build_workload(name, **settings.get(name, {}))
    seeded = [workload.resplit(seed) for seed in range(1, 6)]
    assert len({float(variant.validation.inputs.sum()) for variant in [workload, *seeded]}) == 6
    for variant in seeded:
        inputs = variant.train.inputs[:, 0] if name != "digits-mlp" else variant.train.inputs
        assert abs(inputs.mean()) < 1e-5
        assert variant.test.inputs.shape[1:] == workload.test.inputs.shape[1:]
        if not variant.classification:
            assert variant.train.targets.std(correction=0) == pytest.approx(1, rel=1e-5)
    monkeypatch.setattr("kenian_workers.data.pool.MAX_COPIED_VALUES", 0)
    large = [workload.resplit(seed) for seed in (1, 2)]
    assert large[0].train.stored is large[1].test.stored
    assert_same_data(large[0], seeded[0])


def test_a_feature_constant_in_a_seeds_training_rows_is_zero(table):
    pool = read_examples(table, ColumnRoles("y"), [])
    seed = next(seed for seed in range(999) if not {0, 1, 2} & set(pool.get_split_rows(seed).train))
    inputs = torch.cat([split.inputs for split in pool.create_splits(seed)])
    assert inputs.count_nonzero(0).tolist() == [171, 29, 67, 67, 66, 0]


def test_a_seeds_training_windows_avoid_its_held_out_text(tmp_path):
    (path := tmp_path / "text").write_text("".join(f"{i:07}\n" for i in range(2000)))
    workload, held_out = build_workload("text-gpt", data=path, context=16), set()
    for seed in range(1, 5):
        texts = [bytes(x.inputs.flatten().tolist()) for x in read_splits(workload.resplit(seed))]
        train, validation, test = (set(text.split()) for text in texts)
        assert len(train) > 1780
        assert len(train | validation | test) == len(train) + len(validation) + len(test)
        held_out.add(min(test))
    assert len(held_out) > 1


def test_crop_and_flip_gives_each_image_one_of_the_reflected_crops():
    image = torch.arange(2 * 8 * 9.0).view(1, 2, 8, 9)
    padded = torch.nn.functional.pad(image, (4, 4, 4, 4), mode="reflect")[0]
    crops = [padded[:, i : i + 8, j : j + 9] for i in range(9) for j in range(9)]
    expected = torch.stack([*crops, *(crop.flip(-1) for crop in crops)])
    augmented = crop_and_flip(image.expand(3000, -1, -1, -1), torch.Generator().manual_seed(0))
    assert torch.equal(augmented.unique(dim=0), expected.unique(dim=0))
