"""Record the files, directories and environment variables that plug-in code reads.

An audit hook sees what Python opens, lists, imports or connects to. `sys.monitoring` adds the
paths that are passed to native functions, such as `safe_open` or `cv2.imread`, and the variables.
A command's processes import this module at start-up, so it uses the standard library only.
"""

import builtins
import fcntl
import json
import os
import re
import socket
import stat
import sys
import sysconfig
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PosixPath
from types import CodeType, FrameType, FunctionType
from typing import IO, Any, Literal

from kenian_workers.reproducibility.input_signatures import InputKind, compute_signature

MAX_CONTENT_BYTES = 1 << 20
MAX_CONTENT_FILES = 256
MAX_FILES_PER_DIRECTORY = 32
"""Above this many data files, the whole directory is recorded as one input."""

_MONITORING_TOOL_ID = 4
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_WORKERS_DIRECTORY = str(Path(__file__).parents[1]) + os.sep
_DATA_READERS = tuple(_WORKERS_DIRECTORY + name for name in ("data", "models", "workloads"))
_PINNED_SOURCE_READER = _WORKERS_DIRECTORY + "reproducibility/sources.py"
_INFRASTRUCTURE = {"kenian", "kenian_kernels", "kenian_services", "kenian_workers", "ray"}
_SYSTEM_DIRECTORIES = ("/dev/fd/", "/dev/stdin/", "/proc/", "/sys/")
_GENERATED_DIRECTORIES = ("/__pycache__", "/torchinductor_", "/torchelastic_", "/.triton")
_EXISTENCE_CHECKS = {"exists", "isfile", "is_file", "isdir", "is_dir", "stat", "getsize"}
_BYTECODE_PATH = re.compile(r"__pycache__/([^./]+)\.[^/]+\.pyc$")
_WRITER_NAME = re.compile("write|save|serialize", re.IGNORECASE)
_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn"}
_PATH_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", "tempfile.mkdtemp"}
_EVENTS = _PROCESS_EVENTS | _PATH_EVENTS | {"import", "ctypes.dlopen", "socket.connect"}

type Caller = Literal["user", "library", "import", "infrastructure"]


class InputRecorder:
    """The inputs that this process and its children have read, with their first signatures.

    Child processes append their inputs to `journal`, a file that all of them share.
    """

    def __init__(self, journal: IO[bytes]) -> None:
        self.inputs: dict[tuple[InputKind, str], str] = {}
        self.environment = dict(os.environ)
        self.preloaded_modules = set(sys.modules)
        self.has_declared_inputs = False
        self._journal, self._journal_offset = journal, 0
        self._known_paths: set[str] = set()
        self._output_directories: tuple[str, ...] = _SYSTEM_DIRECTORIES
        self._file_counts: Counter[str] = Counter()
        self._content_file_count = 0
        # Threads that predate the plug-in belong to the service, Ray or a notebook.
        self._ignored_threads = set(threading.enumerate()) - {threading.current_thread()}

    def ignore_directory(self, directory: Path | str) -> None:
        """Do not record the files in `directory`, which holds outputs or uploads."""
        prefix = os.path.join(directory, "")
        if prefix not in self._output_directories:
            self._output_directories += (prefix,)

    def add_input(self, kind: InputKind, name: str) -> None:
        if (kind, name) not in self.inputs:
            is_path = kind not in ("variable", "external", "untracked")
            signature = compute_signature(kind, name) if is_path else ""
            self.inputs[kind, name] = signature
            os.write(self._journal.fileno(), json.dumps([kind, name, signature]).encode() + b"\n")

    def add_file(self, path: str, may_be_missing: bool = False) -> None:
        """Record a file by content if it is small, and otherwise by its size and times."""
        directory = str(Path(path).parent)
        if path in self._known_paths or ("directory", directory) in self.inputs:
            return
        try:
            status = Path(path).stat()
        except OSError:
            if may_be_missing:
                self.add_input("status", path)
            return
        self._known_paths.add(path)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return  # a device or a pipe
        is_installed = "site-packages" in path
        if not (is_installed or path.endswith(".py")):
            self._file_counts[directory] += 1
        if self._file_counts[directory] > MAX_FILES_PER_DIRECTORY:
            self.add_input("directory", directory)
        elif (
            is_installed
            or status.st_size > MAX_CONTENT_BYTES
            or self._content_file_count >= MAX_CONTENT_FILES
            or stat.S_ISDIR(status.st_mode)
        ):
            self.add_input("status", path)
        else:
            self._content_file_count += 1
            self.add_input("content", path)

    def declare_inputs(self, paths: Iterable[Path]) -> None:
        """Record `paths`, files or directory trees, as the complete list of external inputs."""
        self.has_declared_inputs = True
        for path in paths:
            if not path.is_dir():
                self.add_file(str(path), may_be_missing=True)
            for directory, _, _ in path.walk(follow_symlinks=True):
                self.add_input("directory", str(directory))

    def merge_journal(self, journal: IO[bytes] | None = None) -> None:
        """Add the inputs of child processes, from `journal` or else from this process's own."""
        if journal is None:
            descriptor = self._journal.fileno()
            size = os.fstat(descriptor).st_size - self._journal_offset
            lines = os.pread(descriptor, size, self._journal_offset).split(b"\n")[:-1]
            self._journal_offset += sum(map(len, lines)) + len(lines)
        else:
            lines = journal.read().split(b"\n")[:-1]
        for kind, name, signature in map(json.loads, lines):
            if (kind, name) not in self.inputs and kind in ("content", "status"):
                self._known_paths.add(name)
                if not name.endswith(".py") and "site-packages" not in name:
                    self._file_counts[str(Path(name).parent)] += 1
            if self.inputs.setdefault((kind, name), signature) != signature:
                self.inputs["untracked", f"{name} changed while the job ran"] = ""

    def handle_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        """Record what an audit event, a native call or an environment look-up reads."""
        if threading.current_thread() in self._ignored_threads:
            return
        if event == "tempfile.mkdtemp":
            self.ignore_directory(arguments[0])
        elif (caller := _classify_caller(frame)) == "infrastructure":
            return
        elif event == "socket.connect":
            if arguments[0].family != socket.AF_UNIX:
                self.add_input("external", f"it connects to {arguments[1][0]}")
        elif event in _PROCESS_EVENTS or event == "variable":
            if caller == "user" and event == "variable":
                self.add_input("variable", os.fsdecode(arguments[0]))
            elif caller == "user":
                self.add_input("external", f"it runs the program {arguments[0]!r}")
        elif isinstance(path := arguments[event == "import"], str | bytes | os.PathLike):
            self._handle_path(event, os.fsdecode(path), arguments, caller)

    def _handle_path(
        self, event: str, path: str, arguments: tuple[Any, ...], caller: Caller
    ) -> None:
        path = _BYTECODE_PATH.sub(r"\1.py", path)
        path = str(Path(path).absolute())
        if (
            f"{path}/".startswith(self._output_directories)
            or any(name in path for name in _GENERATED_DIRECTORIES)
            or (path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path)
            or path.startswith(_WORKERS_DIRECTORY)
        ):
            return
        if event in ("os.listdir", "os.scandir"):
            is_module_search = caller == "import" or "site-packages" in path or path in sys.path
            if caller == "user" or (not is_module_search and Path(path).is_dir()):
                self.add_input("listing", path)
        elif event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL):
            self._known_paths.add(path)  # an output: reading it back is not recorded
        elif event != "open" or arguments[2] & os.O_ACCMODE != os.O_WRONLY:
            if event == "native call" and Path(path).is_dir():
                self.add_input("directory", path)
            else:
                self.add_file(path, may_be_missing=caller == "user")


def _classify_caller(frame: FrameType | None) -> Caller:
    """Classify the innermost frame outside the standard library."""
    while frame is not None:
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if file.startswith("<frozen importlib"):
            return "import"
        if package in _INFRASTRUCTURE:
            if file != _PINNED_SOURCE_READER:  # which reads on behalf of its caller
                return "library" if file.startswith(_DATA_READERS) else "infrastructure"
        elif "site-packages" in file:
            return "library"
        elif not file.startswith((_STANDARD_LIBRARY, "<frozen")):
            return "user"
        frame = frame.f_back
    return "library"


_recorder: InputRecorder | None = None
_are_hooks_installed = False


def get_recorder() -> InputRecorder | None:
    return _recorder


def start_recording(journal_path: Path | None = None) -> InputRecorder:
    """Start a new record. Call it on the thread that then loads the plug-ins and runs the tasks.

    Args:
        journal_path: The journal that a command's processes share. None creates a private one.
    """
    global _recorder, _are_hooks_installed
    stop_recording()
    journal = _open_journal(journal_path)
    monitoring = sys.monitoring
    if not _are_hooks_installed:
        _are_hooks_installed = True
        sys.addaudithook(_handle_audit_event)
        # A forked loader inherits what earlier loaders have read, and does not record it again.
        os.register_at_fork(before=lambda: _recorder.merge_journal() if _recorder else None)
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "kenian")
        monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.CALL, _handle_call)
        monitoring.register_callback(
            _MONITORING_TOOL_ID, monitoring.events.PY_START, _handle_variable
        )
        getitem_code = type(os.environ).__getitem__.__code__
        monitoring.set_local_events(_MONITORING_TOOL_ID, getitem_code, monitoring.events.PY_START)
    monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.CALL)
    _recorder = InputRecorder(journal)
    return _recorder


def detach_journal() -> None:
    """Give a forked task process a private journal, keeping the inputs recorded so far."""
    if _recorder is not None:
        shared_journal = _recorder._journal
        _recorder._journal, _recorder._journal_offset = _open_journal(None), 0
        shared_journal.close()


def _open_journal(path: Path | None) -> IO[bytes]:
    journal = path.open("a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
    fcntl.fcntl(journal, fcntl.F_SETFL, os.O_APPEND)
    return journal


def stop_recording() -> None:
    """Discard the record, and stop observing this process."""
    global _recorder
    if _recorder is not None:
        sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.NO_EVENTS)
        _recorder._journal.close()
        _recorder = None


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record an audit event.

    An error must not reach the observed code, and must not leave the record incomplete.
    """
    if (recorder := _recorder) is not None:
        try:
            recorder.handle_event(event, arguments, sys._getframe(1).f_back)
        except (OSError, ValueError, TypeError) as error:
            recorder.inputs["untracked", f"{event} could not be recorded: {error}"] = ""


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        is_working_directory = event in ("os.listdir", "os.scandir") and arguments[0] is None
        _dispatch_event(event, (".",) if is_working_directory else arguments)


def _handle_variable(code: CodeType, offset: int) -> None:
    _dispatch_event("variable", (sys._getframe(1).f_locals["key"],))


def _handle_call(code: CodeType, offset: int, function: object, first_argument: Any) -> object:
    """Record an existence check, or a path passed to native code.

    Any other call site is disabled after its first call, so training runs at full speed.
    """
    if type(first_argument) not in (str, bytes, PosixPath):
        return sys.monitoring.DISABLE
    with suppress(Exception):  # `function` may be any object, and the argument any text
        name = getattr(function, "__name__", "")
        module = (getattr(function, "__module__", None) or "").partition(".")[0]
        # Native extensions often leave `__module__` at "builtins".
        is_built_in = hasattr(function, "__objclass__") or getattr(builtins, name, None) is function
        if is_built_in or (module != "builtins" and module in sys.stdlib_module_names):
            if name in _EXISTENCE_CHECKS and _classify_caller(sys._getframe(1)) == "user":
                _dispatch_event("existence check", (first_argument,))
                return None
        elif type(function) is not FunctionType and not _WRITER_NAME.search(name):
            path = Path(os.fsdecode(first_argument))
            if path.is_file() or ("open" in name and path.is_dir()):
                _dispatch_event("native call", (path,))
                return None
    return sys.monitoring.DISABLE
