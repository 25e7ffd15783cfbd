"""Prepare each Python process of a command, before its script runs. It imports no torch."""

import json
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

from kenian_workers.reproducibility.input_recorder import start_recording
from kenian_workers.reproducibility.sources import read_source, use_pinned_sources

LAUNCH_VARIABLE = "KENIAN_TRIAL"
"""The path of the JSON file that describes the trial."""
JOURNAL_NAME = "inputs.jsonl"

_process_lifetime = ExitStack()


@cache
def read_launch() -> dict[str, Any] | None:
    """Return the worker's description of the trial, or None if the script runs stand-alone."""
    path = os.environ.get(LAUNCH_VARIABLE)
    return json.loads(Path(path).read_text()) if path else None


def prepare_process() -> None:
    """Pin the job's sources, record what the process reads, and log an uncaught exception."""
    if (launch := read_launch()) is None:
        return
    sys.path += [path for path in launch["module_directories"] if path not in sys.path]
    program = sys.orig_argv[-len(sys.argv)]  # after `-m`, the module's name
    if Path(program).name in ("torchrun", "torch.distributed.run"):
        _replace_process("-m", "kenian_workers.own_loop.torchrun", *sys.argv[1:])
    if program == "kenian_workers.own_loop.torchrun":
        return
    sources = {path: text.encode("latin-1") for path, text in launch["sources"].items()}
    script = os.path.abspath(sys.argv[0])
    if script in sources and Path(script).read_bytes() != sources[script]:
        _replace_process("-c", f"import {__name__} as m; m.run_pinned_script()", *sys.argv)
    _process_lifetime.enter_context(use_pinned_sources(sources))
    sys.excepthook = _log_exception
    sys.meta_path.insert(0, _FileRendezvousInstaller())
    recorder = start_recording(Path(os.environ[LAUNCH_VARIABLE]).with_name(JOURNAL_NAME))
    recorder.ignore_directory(launch["request"]["directory"])
    recorder.ignore_directory(Path(os.environ[LAUNCH_VARIABLE]).parent)


def run_pinned_script() -> None:
    """Run `sys.argv[1]` as the main module, with the content that it had when the job began."""
    del sys.argv[0]
    script = Path(os.path.abspath(sys.argv[0]))
    sys.path.insert(0, str(script.resolve().parent))
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = str(script)
    exec(compile(read_source(script), script, "exec", dont_inherit=True), namespace)


class _FileRendezvousInstaller:
    """Makes `init_process_group` use a `FileStore` instead of opening a TCP port.

    It is an import finder that finds no module, and patches torch once the script imports it.
    """

    def find_spec(self, *_: object) -> None:
        namespace = getattr(sys.modules.get("torch.distributed.rendezvous"), "__dict__", {})
        if "_create_c10d_store" in namespace:
            namespace["_create_c10d_store"] = _create_file_store


def _create_file_store(
    host: str, port: int, rank: int, world_size: int, timeout: timedelta, *_: object, **__: object
) -> object:
    from torch._C._distributed_c10d import FileStore

    name = f"store-{port}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store = FileStore(str(Path(os.environ[LAUNCH_VARIABLE]).with_name(name)), world_size)
    store.set_timeout(timeout)
    return store


def _replace_process(*arguments: str) -> None:
    os.execv(sys.executable, [sys.executable, "-P", *arguments])


def _log_exception(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Log the failure first, because a launcher may terminate this process at any moment."""
    from kenian_workers.own_loop.function import describe_failure
    from kenian_workers.own_loop.trial_log import TrialLog, TrialRequest

    launch = read_launch()
    assert launch is not None
    TrialLog(TrialRequest(**launch["request"]).log_path).append(failure=describe_failure(error))
    sys.__excepthook__(error_type, error, traceback)
