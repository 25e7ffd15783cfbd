"""A command as the trial, with real processes."""

import json
import re
import runpy
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Inspection, Training, Trial
from kenian_workers import register_command, register_optimizer
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.inspection.input_records import (
    save_input_record,
    start_recording,
    stop_recording,
)
from kenian_workers.own_loop import supervisor
from kenian_workers.reproducibility.hashes import list_plugin_sources
from kenian_workers.reproducibility.sources import use_pinned_sources
from kenian_workers.runner import run_task

pytestmark = pytest.mark.usefixtures("registry")
NANOGPT = Path(__file__).parents[2] / "examples" / "nanogpt"

ADAMW_COPY = """
from kenian_workers import register_optimizer
from kenian_workers.plugins.registry import OPTIMIZERS

@register_optimizer("adamw-copy")
def build(model, lr=1e-3):
    return OPTIMIZERS["adamw"].build(model, lr=lr)
"""
DAEMONS = """
import os, sys, time
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
with open("pids", "a") as file:
    print(os.getpid(), file=file)
time.sleep(600)
"""


class Cancelled(BaseException):
    pass


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    monkeypatch.setenv("KENIAN_HOME", str(tmp_path / "home"))
    yield start_recording()
    stop_recording()


def is_record_valid(task, record_id):
    inspected = run_task(Inspection(workload=task.workload, optimizers=[]), Context())
    return record_id in inspected.valid_input_records


def create_task(name, optimizer="adamw", **settings):
    return Training(
        workload=Choice(name=name, settings=settings),
        optimizer=optimizer,
        trials=[Trial(seed=3, settings={"lr": 0.01})],
        phase="evaluation",
        packed=False,
        threads=2,
    )


def read_pids(directory):
    with suppress(FileNotFoundError):
        return [int(pid) for pid in (directory / "pids").read_text().split()]
    return []


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.timeout(900)  # nine processes import torch
def test_under_torchrun_an_equal_arm_that_is_killed_midway_has_the_same_losses(
    tmp_path, capsys, recorder
):
    (tmp_path / "copy.py").write_text(ADAMW_COPY)
    load_catalog([NANOGPT / "plugin.py", tmp_path / "copy.py"])
    earlier_processes = set(psutil.Process().children(recursive=True))
    task = create_task("nanogpt", steps=40)
    (expected,) = run_task(task, Context()).trials
    assert is_record_valid(task, save_input_record(task, Context()))
    assert expected.curve.steps == [0, 8, 16, 24, 32, 40]
    assert expected.curve.validation_loss[-1] < expected.curve.validation_loss[0] - 1
    assert "rank 1, final" in capsys.readouterr().out
    listening_addresses = []

    def kill_one_rank(index, curve):
        if curve.steps[-1] >= 16 and not listening_addresses:
            processes = set(psutil.Process().children(recursive=True)) - earlier_processes
            for process in processes:
                sockets = process.net_connections()
                listening_addresses.extend(s.laddr.ip for s in sockets if s.status == "LISTEN")
            next(process for process in processes if process.environ().get("RANK") == "1").kill()

    task = create_task("nanogpt", "adamw-copy", steps=40)
    (resumed,) = run_task(task, Context(report_curve=kill_one_rank)).trials
    output = capsys.readouterr().out
    assert (output.count("step 0:"), "exitcode: -9" in output) == (1, True)
    assert resumed.curve.validation_loss == expected.curve.validation_loss
    assert (resumed.test_loss, resumed.gradient_evaluations) == (expected.test_loss, 40)
    assert set(listening_addresses) == {"127.0.0.1"}


@pytest.mark.slow
def test_the_example_changes_six_lines_and_still_runs_standalone(tmp_path, monkeypatch):
    script = NANOGPT / "train.py"
    lines = script.read_text().splitlines()
    changed_lines = [line for line in lines if re.search(r"trial\b|initial_lr", line)]
    assert [re.search(r"# (\d)", line)[1] for line in changed_lines] == list("123456")
    monkeypatch.setattr(sys, "argv", ["train.py", "--max_iters=10", f"--out_dir={tmp_path}"])
    assert runpy.run_path(str(script))["losses"]["test"] < 4.6  # untrained: log(128) = 4.85


@pytest.mark.slow
def test_a_script_gets_settings_as_data_and_runs_the_pinned_sources(tmp_path, recorder):
    sources = {
        "plugin.py": "from kenian_workers import register_command\n"
        "register_command('script', ['python', 'train.py'], settings={'text': ''})",
        "train.py": """
import json, pathlib
OFFSET = float(pathlib.Path("offset.txt").read_text())
import torch, constants
from kenian_workers import get_trial
trial = get_trial()
trial.build_optimizer(torch.nn.Linear(1, 1)).step()
values = [trial.settings, trial.seed, torch.initial_seed(), torch.get_num_threads()]
pathlib.Path("received.json").write_text(json.dumps(values))
trial.finish(validation=constants.LOSS, test=OFFSET)
""",
        "constants.py": "LOSS = 2",
        "offset.txt": "7",
    }
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    load_catalog([tmp_path / "plugin.py"])
    pinned = {str(file): file.read_bytes() for file in list_plugin_sources(tmp_path / "plugin.py")}
    assert {Path(path).name for path in pinned} == {"plugin.py", "train.py", "constants.py"}
    (tmp_path / "train.py").write_text("raise SystemExit('edited')")
    (tmp_path / "constants.py").write_text("LOSS = 5")
    text = "two words; $HOME {seed} 'é'"
    task = create_task("script", text=text)
    with use_pinned_sources(pinned):
        (outcome,) = run_task(task, Context()).trials
        record_id = save_input_record(task, Context())
    assert (outcome.validation_loss, outcome.test_loss) == (2, 7)
    assert json.loads((tmp_path / "received.json").read_text()) == [{"text": text}, 3, 3, 2]
    assert ("content", str(tmp_path / "offset.txt")) in recorder.inputs
    assert not is_record_valid(task, record_id)  # the code on disk is not what ran


@pytest.mark.slow
def test_an_exception_in_a_script_has_its_file_and_line(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint('starting')\nsys.argv[9]")
    register_command("broken", ["python", "train.py"], directory=tmp_path)
    (outcome,) = run_task(create_task("broken"), Context()).trials
    assert outcome.error.startswith("IndexError")
    assert outcome.error.endswith(f"(at {tmp_path / 'train.py'}:3)")
    assert f'{tmp_path / "train.py"}", line 3' in outcome.traceback


@pytest.mark.parametrize(
    ("command", "inputs", "is_reusable"),
    [
        (["python", "-c", "open('data/rows').read(); exit(1)"], None, True),
        (["sh", "-c", "cat data/rows; exit 1"], None, False),
        (["sh", "-c", "cat data/rows; exit 1"], ["data"], True),
    ],
)
def test_a_command_is_reusable_only_while_its_known_inputs_are_unchanged(
    tmp_path, request, command, inputs, is_reusable
):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("1")
    request.getfixturevalue("recorder")
    register_command("reading", command, directory=tmp_path, inputs=inputs)
    run_task(task := create_task("reading"), Context())
    record_id = save_input_record(task, Context())
    assert is_record_valid(task, record_id) == is_reusable
    (tmp_path / "data/rows").write_text("22")
    assert not is_record_valid(task, record_id)


def test_an_exit_status_is_reported_with_the_end_of_the_output():
    register_command("exiting", ["python", "-c", "print('no data'); raise SystemExit(4)"])
    (outcome,) = run_task(create_task("exiting"), Context()).trials
    assert (outcome.error, outcome.traceback) == ("The command exited with status 4.", "no data\n")


@pytest.mark.parametrize(
    ("command", "error_type", "message"),
    [
        (["python", "-c", "pass"], PluginError, "trial.finish"),
        (["absent-program"], PluginError, "'absent-program' was not found"),
        (["python", "-c", "import os; os.kill(os.getpid(), 9)"], RuntimeError, "signal 9"),
    ],
)
def test_a_command_that_gives_no_result_fails_its_task(command, error_type, message):
    register_command("failing", command)
    with pytest.raises(error_type, match=message):
        run_task(create_task("failing"), Context())


def test_a_command_rejects_an_optimizer_from_a_notebook():
    register_command("script", ["python", "-c", "pass"])
    cell = compile("register_optimizer('cell')(lambda model, lr=0.1: None)", "<cell>", "exec")
    exec(cell, {"register_optimizer": register_optimizer})
    with pytest.raises(PluginError, match="Move the optimizer to a plug-in file"):
        run_task(create_task("script", "cell"), Context())


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("python train.py", {}, "must be a list of strings"),
        (["python", 3], {}, "must be a list of strings"),
        (["python"], {"directory": "absent"}, "absent of 'mine' does not exist"),
        (["python"], {"settings": {"shape": {"width": 1}}}, "default of the setting 'shape'"),
        (["python"], {"settings": {"batch-size": 1}}, "'batch-size' is not a valid"),
    ],
)
def test_an_invalid_command_is_rejected_at_registration(command, options, message):
    with pytest.raises(PluginError, match=message):
        register_command("mine", command, **options)


def test_cancelling_kills_the_command_and_its_daemons(tmp_path):
    register_command("daemons", ["python", "-c", DAEMONS], directory=tmp_path)

    def cancel_once_started(fraction):
        if len(read_pids(tmp_path)) == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        run_task(create_task("daemons"), Context(report_progress=cancel_once_started))
    assert [is_alive(pid) for pid in read_pids(tmp_path)] == [False, False]


def test_killing_the_worker_kills_its_command(tmp_path):
    worker = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
    arguments = [sys.executable, "-P", supervisor.__file__, sys.executable, "-c", DAEMONS]
    with worker, subprocess.Popen(arguments, stdin=worker.stdout, cwd=tmp_path) as process:
        while len(read_pids(tmp_path)) < 2 and process.poll() is None:
            time.sleep(0.05)
        worker.kill()
    assert [is_alive(pid) for pid in read_pids(tmp_path)] == [False, False]
