"""Run one attempt of a command, as a process tree that cannot outlive the attempt."""

import codecs
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from kenian_workers.errors import PluginError
from kenian_workers.own_loop.registration import OwnLoop
from kenian_workers.own_loop.startup import JOURNAL_NAME, LAUNCH_VARIABLE
from kenian_workers.own_loop.trial_log import Failure, TrialLog, TrialRequest
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.hashes import list_plugin_sources
from kenian_workers.reproducibility.input_recorder import get_recorder
from kenian_workers.reproducibility.sources import is_user_source, read_source

POLL_SECONDS = 0.1
INACTIVITY_TIMEOUT_SECONDS = 1800
"""A command that neither prints nor takes a step for this long is killed and restarted."""
OUTPUT_TAIL_LENGTH = 4000

_BOOTSTRAP_DIRECTORY = Path(__file__).with_name("bootstrap")
_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def run_command(
    loop: OwnLoop,
    request: TrialRequest,
    log: TrialLog,
    thread_count: int,
    on_update: Callable[[], None],
) -> None:
    """Run the command until it exits. If `on_update` raises, its processes are killed first."""
    _check_configuration_files(loop)
    with tempfile.TemporaryDirectory(prefix="kenian-command-") as launch_directory:
        launch_path = Path(launch_directory, "launch.json")
        launch_path.write_text(json.dumps(_describe_launch(loop, request)))
        environment = _create_environment(request, launch_path, thread_count)
        arguments = _resolve_arguments(loop, request, environment["PATH"])
        try:
            with subprocess.Popen(
                [sys.executable, "-E", "-P", _SUPERVISOR, *arguments],
                cwd=loop.directory,
                env=environment,
                stdin=subprocess.PIPE,  # closing it makes the supervisor kill the tree
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as supervisor:
                output_tail = _forward_output(supervisor, log, on_update)
        finally:
            _record_inputs(arguments[0], launch_path.with_name(JOURNAL_NAME))
    log.read_updates()
    if supervisor.returncode and not log.failure:
        log.append(failure=describe_exit(supervisor.returncode, output_tail))
    elif log.failure and log.failure.traceback is None and log.failure.cause == "settings":
        log.failure = Failure("settings", log.failure.message, output_tail)


def describe_exit(status: int, output_tail: str | None = None) -> Failure:
    """Describe an exit without a Python exception. A shell reports signal n as 128 + n."""
    signal_number = -status if status < 0 else status - 128
    if signal_number not in signal.valid_signals():
        return Failure("settings", f"The command exited with status {status}.", output_tail)
    name = signal.strsignal(signal_number)
    message = f"The command was killed by signal {signal_number} ({name})."
    return Failure("machine", message, output_tail)


def _forward_output(
    supervisor: subprocess.Popen[bytes], log: TrialLog, on_update: Callable[[], None]
) -> str:
    """Copy the command's output to `sys.stdout` until it exits, and return its tail."""
    assert supervisor.stdout is not None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    output_tail, last_activity_at, progress = "", time.monotonic(), log.progress
    while True:
        if select.select([supervisor.stdout], [], [], POLL_SECONDS)[0]:
            if not (chunk := os.read(supervisor.stdout.fileno(), 1 << 16)):
                supervisor.wait()
                return output_tail
            text = decoder.decode(chunk)
            print(text, end="", flush=True)
            output_tail = (output_tail + text)[-OUTPUT_TAIL_LENGTH:]
            last_activity_at = time.monotonic()
        on_update()
        if log.progress is not progress:
            last_activity_at, progress = time.monotonic(), log.progress
        elif time.monotonic() - last_activity_at > INACTIVITY_TIMEOUT_SECONDS:
            message = (
                f"The command took no step and printed nothing for {INACTIVITY_TIMEOUT_SECONDS} s."
            )
            log.append(failure=Failure("machine", message, output_tail))
            return output_tail


def _check_configuration_files(loop: OwnLoop) -> None:
    """Raise if a configuration file has changed since the job began.

    The script and its modules run from the job's pinned sources; other files are read from disk.
    """
    script = next((file for file in loop.files if file.suffix == ".py"), None)
    for file in loop.files:
        if not file.is_file() or (file != script and file.read_bytes() != read_source(file)):
            raise PluginError(
                f"The command's file {file} changed while the job ran. Restore it and resume the "
                "job, or submit a new one."
            )


def _describe_launch(loop: OwnLoop, request: TrialRequest) -> dict[str, object]:
    """Return the JSON document that `startup` and `get_trial` read in the command's processes."""
    optimizer, module_name = OPTIMIZERS[request.optimizer], None
    files = list_plugin_sources(loop.source)
    if not optimizer.is_built_in:
        files += list_plugin_sources(optimizer.source)
        modules = list(sys.modules.items())
        source = str(optimizer.source)
        names = [name for name, module in modules if _get_module_file(module) == source]
        if not names or "__main__" in names:
            raise PluginError(
                f"A command runs in separate processes, which cannot load {request.optimizer!r} "
                "from a notebook or a script. Move the optimizer to a plug-in file."
            )
        module_name = names[0]
    return {
        "request": asdict(request),
        "optimizer_module": module_name,
        "optimizer_file": str(optimizer.source),
        "module_directories": [path for path in sys.path if path and is_user_source(f"{path}/_")],
        "sources": {str(file): read_source(file).decode("latin-1") for file in files},
    }


def _get_module_file(module: object) -> object:
    """Read `__file__` without triggering a lazy module's `__getattr__`."""
    return getattr(module, "__dict__", {}).get("__file__")


def _create_environment(
    request: TrialRequest, launch_path: Path, thread_count: int
) -> dict[str, str]:
    def prepend_directory(directory: Path, variable: str) -> str:
        return os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))

    defaults = {
        "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "PYTHONHASHSEED": "0",
    }
    overrides = {
        LAUNCH_VARIABLE: str(launch_path),
        "PATH": prepend_directory(Path(sys.executable).parent, "PATH"),
        "PYTHONPATH": prepend_directory(_BOOTSTRAP_DIRECTORY, "PYTHONPATH"),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(thread_count),
    }
    if request.device == "cpu":
        overrides["CUDA_VISIBLE_DEVICES"] = ""
    # If a launcher started the service, its rank must not become the script's.
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    }
    return defaults | inherited | overrides


def _resolve_arguments(loop: OwnLoop, request: TrialRequest, search_path: str) -> list[str]:
    name, *arguments = loop.command
    program = shutil.which(loop.directory / name if os.sep in name else name, path=search_path)
    if program is None:
        raise PluginError(f"The command's program {name!r} was not found, or is not executable.")
    for placeholder in ("seed", "steps", "checkpoint_directory"):
        value = str(getattr(request, placeholder))
        arguments = [argument.replace(f"{{{placeholder}}}", value) for argument in arguments]
    return [str(program), *arguments]


def _record_inputs(program: str, journal_path: Path) -> None:
    """Record the inputs of the command's Python processes. Mark other programs as external."""
    if (recorder := get_recorder()) is None:
        return
    if journal_path.exists():
        with journal_path.open("rb") as journal:
            recorder.merge_journal(journal)
    else:
        recorder.add_input("external", "its Python processes ignore PYTHONPATH")
    with Path(program).open("rb") as file:
        first_line = file.readline(200)
    is_python_script = first_line.startswith(b"#!") and b"python" in first_line
    if not (is_python_script or Path(program).name.startswith(("python", "torchrun"))):
        recorder.add_input("external", f"it runs the program {program!r}")
