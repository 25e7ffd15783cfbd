"""`llama-lm` on token shards."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kenian_workers.errors import InputError
from tests.workloads.building import build_workload
from tests.workloads.shard_files import write_shard


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A data set whose tokens count upward: 0-99 for training, and 1000-1040 held out."""
    monkeypatch.setenv("KENIAN_DATA_DIR", str(tmp_path))
    write_shard(tmp_path / "web/web_train_000001.bin", range(100))
    write_shard(tmp_path / "web/web_val_000000.bin", range(1000, 1041))
    return tmp_path / "web"


def load_shards(dataset="web", **options):
    return build_workload(
        "llama-lm", dataset=dataset, **{"context": 4, "width": 8, "depth": 1} | options
    )


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.integers(0, 5000), min_size=2, max_size=2), st.integers(2, 19), st.randoms())
def test_rows_are_the_windows_of_each_shard_in_name_order(directory, lengths, context, random):
    shard_tokens = [np.random.default_rng(n).integers(2**16, size=n) for n in (50, *lengths)]
    for index, tokens in enumerate(shard_tokens, 1):
        write_shard(directory / f"web_train_{index:06}.bin", tokens)
    expected = torch.tensor(
        [
            tokens[start : start + context + 1].tolist()
            for tokens in shard_tokens
            for start in range(0, len(tokens) - context, context)
        ]
    )
    train = load_shards(context=context, vocabulary=2**16).train
    assert train.size == len(expected)
    shuffled = torch.tensor([train.size - 1, *random.choices(range(train.size), k=9)])
    for rows in (shuffled, slice(1, 10**9), slice(0)):
        tokens, labels = train.take(rows)
        assert torch.equal(tokens, expected[rows, :-1])
        assert torch.equal(labels, expected[rows, 1:])


@pytest.mark.parametrize(("evaluation_tokens", "count"), [(None, 20), (9, 8)])
def test_validation_and_test_are_disjoint_ranges(directory, evaluation_tokens, count):
    workload = load_shards(evaluation_tokens=evaluation_tokens)
    validation = workload.validation.take(slice(None)).targets.flatten().tolist()
    test = workload.test.take(torch.arange(workload.test.size)).targets.flatten().tolist()
    assert validation == list(range(1001, 1001 + count))
    assert test == list(range(1001 + count, 1001 + 2 * count))
    assert workload.build_model().head.out_features == 50_304


@pytest.mark.parametrize("name", ["../web", "/etc", "web/", ".", "..", "", "a\\b", "web\n", "~"])
def test_a_dataset_is_a_name_and_never_a_path(directory, name):
    with pytest.raises(InputError, match="not a path"):
        load_shards(name)


@pytest.mark.parametrize(
    ("corrupt_shard", "message"),
    [
        (lambda path: path.write_bytes(b""), "has 0 bytes"),
        (lambda path: path.write_bytes(b"version https://git-lfs" * 99), "not 20240520 and 1"),
        (lambda path: write_shard(path, range(9), magic=20240801, version=7), "20240801 and 7"),
        (lambda path: os.truncate(path, 1100), "100 tokens that its header declares need 1,224"),
        (lambda path: os.truncate(path, 2000), "has 2,000 bytes"),
        (lambda path: write_shard(path, [1, 60_000] * 9), "60000, but `vocabulary` is 50304"),
        (lambda path: write_shard(path, range(4)), "training shards of 'web' hold 0 windows"),
        (lambda path: path.unlink(), r"no token shards named \*_train_\*\.bin"),
        (lambda path: (path.unlink(), path.symlink_to("absent")), "cannot be read"),
        (lambda path: (path.unlink(), path.symlink_to("web_val_000000.bin")), "both a training"),
    ],
)
def test_a_bad_shard_is_rejected_with_its_cause_and_no_server_path(
    directory, corrupt_shard, message
):
    corrupt_shard(directory / "web_train_000001.bin")
    with pytest.raises(InputError, match=message) as raised:
        load_shards()
    assert str(directory.parent) not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "absent"}, "no directory 'absent'"),
        ({"data": "upload.txt"}, "not both"),
        ({"dataset": None, "vocabulary": 100}, "at least 256"),
        ({"width": 12}, "twice heads"),
        ({"context": 30}, "validation shards of 'web' hold 1 windows"),
    ],
)
def test_inconsistent_settings_are_rejected(directory, options, message):
    with pytest.raises(InputError, match=message):
        load_shards(**options)


def test_a_token_outside_the_vocabulary_is_found_when_its_row_is_read(directory):
    write_shard(directory / "web_train_000001.bin", [0] * 4001 + [2000] + [0] * 4000)
    train = load_shards(vocabulary=2000).train
    with pytest.raises(InputError, match="token id 2000"):
        train.take(torch.tensor([1000]))


def test_the_data_version_changes_with_the_files_and_a_stale_split_raises(directory):
    path = write_shard(directory / "web_train_000001.bin", [0] * 9000)
    (directory / "._web_train_000001.bin").write_bytes(b"macOS metadata")
    before = load_shards()
    assert load_shards().train.data_version == before.train.data_version
    assert before.validation.data_version != before.test.data_version
    modified = path.stat().st_mtime_ns + 10**9
    os.utime(write_shard(path, [0] * 4500 + [1] + [0] * 4499), ns=(modified, modified))
    assert load_shards().train.data_version != before.train.data_version
    with pytest.raises(InputError, match="changed during the job"):
        before.train.take(slice(1))


TRAIN_UNDER_A_MEMORY_CAP = """
import json, resource, sys
import psutil, torch
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Inspection, Training, Trial
from kenian_workers.context import Context
from kenian_workers.runner import run_task

def measure_memory(dataset):
    sizes = {"vocabulary": 256, "context": 16, "width": 8, "depth": 1, "heads": 1}
    recipe = {"steps": 30, "batch_size": 16, "micro_batch_size": 8,
              "evaluations": 1, "evaluation_tokens": 256}
    workload = Choice(name="llama-lm", settings={"dataset": dataset, **sizes, **recipe})
    inspected = run_task(Inspection(workload=workload, optimizers=["adamw"]), Context())
    trials = [Trial(seed=0, settings={"lr": 0.05})]
    task = Training(
        workload=workload, optimizer="adamw", trials=trials, phase="evaluation", packed=False
    )
    [outcome] = run_task(task, Context()).trials
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return inspected.split_sizes["train"], outcome.test_loss, peak

torch.set_num_threads(1)
small = measure_memory("small")
cap = psutil.Process().memory_info().vms + int(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print(json.dumps([small, measure_memory("large"), cap]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and sparse files")
def test_peak_memory_is_constant_on_shards_ten_times_the_memory_cap(directory):
    """The cap is on address space, which mapping one whole shard would already exceed.

    The baseline has 67 MB, so that it also has the fixed cost of hashing 2²⁰ row indices.
    """
    shard_tokens, shard_count = 2**31 - 1, 24
    for name, counts in {"small": [2**25], "large": [shard_tokens] * shard_count}.items():
        write_shard(directory.parent / name / "x_val_0.bin", [], token_count=1000)
        for index, count in enumerate(counts):
            write_shard(directory.parent / name / f"x_train_{index}.bin", [], token_count=count)
    command = [sys.executable, "-c", TRAIN_UNDER_A_MEMORY_CAP, str(256 << 20)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    (_, _, small_peak), (row_count, loss, large_peak), cap = json.loads(result.stdout)
    print(f"peak resident bytes: {small_peak:,} and {large_peak:,}; cap {cap:,}")
    assert row_count == shard_count * ((shard_tokens - 1) // 16)
    assert 2 * shard_tokens * shard_count > 10 * cap
    assert loss < 1  # every token is 0, and the untrained loss is log(256) = 5.5
    assert large_peak - small_peak < 32 << 20
