"""A trial is reused only while all the code and files that it read are unchanged."""

import os
import socket
import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kenian_schemas.catalog import Choice
from kenian_schemas.fingerprints import compute_fingerprint, get_inspection_task
from kenian_schemas.tasks import Training, Trial
from kenian_workers import register_optimizer
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.inspection import input_records
from kenian_workers.inspection.input_records import (
    save_input_record,
    start_recording,
    stop_recording,
)
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS
from kenian_workers.reproducibility.hashes import mark_loaded
from kenian_workers.runner import run_task

pytestmark = pytest.mark.usefixtures("registry")

OPTIMIZER = """
import importlib, os, socket, subprocess
from pathlib import Path
import numpy as np, torch
from safetensors import safe_open
from kenian_workers import register_optimizer

HERE = Path(__file__).parent

@register_optimizer("mine")
def build(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr * float({scale}))
"""
LOOP = """
import numpy as np, torch
from pathlib import Path
from torch.utils.data import DataLoader, Dataset
from kenian_workers import Workload, register_training, register_workload

HERE = Path(__file__).parent

class Rows(Dataset):
    def __len__(self):
        return {row_count}

    def __getitem__(self, row):
        return torch.ones(1), torch.tensor([float({target})])

@register_training("loop", steps=4)
def train(trial):
    model = torch.nn.Linear(1, 1)
    optimizer = trial.build_optimizer(model)
    loader = DataLoader(Rows(), 16, num_workers={loaders},
                        multiprocessing_context='fork' if {loaders} else None)
    for _, (inputs, targets) in zip(range(trial.steps), loader):
        (loss := (model(inputs) - targets).square().mean()).backward()
        optimizer.step()
    return dict(validation=loss, test=loss)

@register_workload("rows", steps=2, evaluations=1)
def build():
    held_out = torch.utils.data.Subset(Rows(), range(4))
    return Workload(build_model=lambda: torch.nn.Linear(1, 1), loss_fn=torch.nn.MSELoss(),
                    train=Rows(), validation=held_out, test=held_out, loaders=0)
"""


class CachedRunner:
    """Runs one trial for each job, and reuses results by the same rule as the store."""

    def __init__(self, directory):
        self.directory, self.entries = directory, []

    def run_job(self, workload="loop", optimizer="adamw"):
        """Return the test loss, and whether it came from the cache."""
        self._unload_plugins()
        plugins = sorted(self.directory.glob("plugin_*.py"))
        start_recording()
        load_catalog(plugins)
        for plugin in plugins:
            mark_loaded(plugin)
        task = Training(
            workload=Choice(name=workload, settings={}),
            optimizer=optimizer,
            trials=[Trial(seed=0, settings={})],
            phase="evaluation",
            packed=False,
        )
        context = Context(job=uuid.uuid4().hex)
        inspected = run_task(get_inspection_task(task), context)
        key = compute_fingerprint(task, inspected)
        for stored_key, record_id, loss in self.entries:
            if stored_key == key and record_id in (None, *inspected.valid_input_records):
                return loss, True
        (outcome,) = run_task(task, context).trials
        assert outcome.error is None
        self.entries.append((key, save_input_record(task, context), outcome.test_loss))
        stop_recording()
        return outcome.test_loss, False

    def write_file(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def _unload_plugins(self):
        for registry in (OPTIMIZERS, WORKLOADS):
            registry.items = {
                name: item
                for name, item in registry.items.items()
                if not item.source.is_relative_to(self.directory)
            }
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(self.directory)):
                del sys.modules[name]


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setenv("KENIAN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    runner = CachedRunner(tmp_path / "project")
    runner.write_file("plugin_loop.py", LOOP.format(row_count=64, target=1, loaders=0))
    (site_packages := runner.directory / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site_packages)
    yield runner
    stop_recording()
    runner._unload_plugins()


def test_only_the_records_of_the_latest_working_directories_are_kept(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(input_records, "MAX_DIRECTORIES", 2)
    runner.write_file("scale.txt", "1")
    runner.write_file(
        "plugin_optimizer.py", OPTIMIZER.format(scale="(HERE / 'scale.txt').read_text()")
    )
    was_cached = []
    for name in "abcca":
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        was_cached.append(runner.run_job(optimizer="mine")[1])
    assert was_cached == [False, False, False, True, False]
    assert len([*(tmp_path / "home" / "input-records").iterdir()]) == 2


def write_text(path, value):
    path.write_text(str(value))


def write_module(path, value):
    path.write_text(f"SCALE = {value}")


def write_installed_package(path, value):
    """Write the files that `pip install ./package` creates, always with version 1."""
    write_module(path, value)
    (metadata := path.with_name("installed-1.dist-info")).mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (metadata / "direct_url.json").write_text('{"url": "file:///package", "dir_info": {}}')
    (metadata / "RECORD").write_text(f"installed.py,sha256={value},9\n")


def write_marker(path, value):
    path.parent.mkdir(exist_ok=True)
    path.touch() if value else path.unlink()


READERS = {
    "open": ("scale.txt", write_text, "(HERE / 'scale.txt').read_text()"),
    "numpy": ("scale.npy", np.save, "np.load(HERE / 'scale.npy', mmap_mode='r')"),
    "native code": (
        "scale.safetensors",
        lambda path, value: save_file({"scale": torch.tensor(value)}, path),
        "safe_open(HERE / 'scale.safetensors', 'pt').get_tensor('scale')",
    ),
    "dynamic import": ("late.py", write_module, "importlib.import_module('late').SCALE"),
    "edited package": ("site-packages/edited.py", write_module, "__import__('edited').SCALE"),
    "existence": ("enabled", write_marker, "(HERE / 'enabled').exists()"),
    "listing": ("flags/enabled", write_marker, "len(os.listdir(HERE / 'flags'))"),
}


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_editing_an_optimizers_input_prevents_reuse(runner, reader):
    name, write_value, expression = READERS[reader]
    runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale=expression))
    write_value(runner.directory / name, 1)
    trained_loss, _ = runner.run_job(optimizer="mine")
    assert runner.run_job(optimizer="mine") == (trained_loss, True)
    write_value(runner.directory / name, 0)
    untrained_loss, is_cached = runner.run_job(optimizer="mine")
    assert not is_cached
    assert untrained_loss != trained_loss


def test_a_package_that_is_reinstalled_from_a_path_changes_the_key(runner):
    source = "from installed import SCALE\n" + OPTIMIZER.format(scale="SCALE")
    runner.write_file("plugin_optimizer.py", source)
    for value in (1, 0):
        write_installed_package(runner.directory / "site-packages/installed.py", value)
        runner.run_job(optimizer="mine")
    (first_key, _, first_loss), (second_key, _, second_loss) = runner.entries
    assert first_key != second_key
    assert first_loss != second_loss


def test_an_environment_variable_is_an_input(runner, monkeypatch):
    runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale="os.getenv('SCALE', 1)"))
    loss, _ = runner.run_job(optimizer="mine")
    monkeypatch.setenv("UNRELATED", "1")
    assert runner.run_job(optimizer="mine") == (loss, True)
    monkeypatch.setenv("SCALE", "0")
    assert runner.run_job(optimizer="mine")[0] != loss


@pytest.mark.parametrize(
    "expression",
    ["subprocess.check_output(['echo', '1'])", "socket.create_connection({address}).close() or 1"],
)
def test_a_trial_with_an_input_that_cannot_be_checked_is_not_reused(runner, expression):
    with socket.create_server(("127.0.0.1", 0)) as server:
        scale = expression.format(address=server.getsockname())
        runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale=scale))
        assert [runner.run_job(optimizer="mine")[1] for _ in range(2)] == [False, False]


def test_a_trials_own_output_files_do_not_prevent_reuse(runner):
    scale = "(HERE / 'log').write_text(os.urandom(8).hex()) and len((HERE / 'log').read_text())"
    runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale=f"({scale}) / 16"))
    assert [runner.run_job(optimizer="mine")[1] for _ in range(2)] == [False, True]


def test_the_baselines_key_excludes_a_candidates_code(runner):
    runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale=1))
    loss, _ = runner.run_job()
    runner.write_file("plugin_optimizer.py", OPTIMIZER.format(scale=0))
    assert runner.run_job() == (loss, True)


@pytest.mark.parametrize("workload", ["loop", "rows"])
def test_a_memory_mapped_file_is_reused_until_one_value_changes(runner, workload):
    path = runner.directory / "tokens.bin"
    with path.open("wb") as file:
        file.truncate(1 << 32)  # sparse, and too large to hash in the test's time
    source = LOOP.format(row_count=1 << 20, target="TOKENS[row]", loaders=0)
    runner.write_file(
        "plugin_loop.py", f"{source}\nTOKENS = np.memmap(HERE / 'tokens.bin', mode='r')"
    )
    assert [runner.run_job(workload)[1] for _ in range(2)] == [False, True]
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(5)
        file.write(b"\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not runner.run_job(workload)[1]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_files_that_loader_processes_read_are_inputs(runner):
    for row in range(64):
        runner.write_file(f"rows/{row}", "1")
    target = "(HERE / 'rows' / str(row)).read_text()"
    runner.write_file("plugin_loop.py", LOOP.format(row_count=64, target=target, loaders=1))
    loss, _ = runner.run_job()
    assert runner.run_job() == (loss, True)
    runner.write_file("rows/63", "5")
    assert runner.run_job()[0] != loss


@pytest.mark.parametrize("file_name", ["<cell>", __file__])
def test_an_optimizer_that_a_notebook_or_script_defines_is_never_reused(runner, file_name):
    namespace = {"register_optimizer": register_optimizer, "torch": torch, "scale": 0.1}
    cell = "register_optimizer('cell')(lambda model: torch.optim.SGD(model.parameters(), scale))"
    exec(compile(cell, Path(file_name), "exec"), namespace)
    loss, _ = runner.run_job(optimizer="cell")
    namespace["scale"] = 0.0
    assert runner.run_job(optimizer="cell")[0] != loss
