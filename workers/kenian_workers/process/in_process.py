"""Run tasks in the caller's own process, where a debugger and a notebook's definitions work.

Nothing isolates tasks here, so their results are cached separately from those of isolated workers.
"""

import random
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any, TextIO

from kenian_schemas.tasks import Inspection, TrainingOutcome
from kenian_workers.process.channel import TaskChannel, TaskStopped
from kenian_workers.process.messages import (
    CALLER_REGISTRY,
    LocalTask,
    Plugin,
    PluginScan,
    TaskFailure,
    TaskResult,
    WorkerInfo,
)
from kenian_workers.reproducibility.sources import is_user_source, use_pinned_sources

_PATCHABLE_PACKAGES = ("torch.nn", "torch.optim", "kenian.", "kenian_workers.")
_STREAM_NAMES = ("stdout", "stderr")
_DEFAULT_DTYPE = "float32"
_lock = threading.RLock()  # torch's settings and the registries belong to the whole process
_plugin_names: set[str] = set()


def import_built_ins() -> None:
    """Import torch and the built-ins. Call it on the caller's thread, before any task thread runs.

    Two threads that import one package at once can deadlock, and the caller may import torch next.
    """
    from kenian_workers.process import execution

    execution.describe_worker([])


def get_registry_stamp() -> str:
    """Return a value that changes when the caller registers an optimizer or a workload."""
    from kenian_workers.catalog import get_items

    items = get_items().items()
    return str(hash(tuple(id(item) for name, item in items if name not in _plugin_names)))


class InProcessExecutor:
    """Loads plug-in files again for each job, and unloads them when it is closed."""

    def __init__(self) -> None:
        self._plugins: dict[str, _LoadedPlugin] = {}
        self._job: str | None = None
        self._patches: list[str] = []

    def start(self, use_gpu: bool) -> WorkerInfo | TaskFailure:
        try:
            from kenian_workers.process import execution

            started = execution.describe_worker([])
        except Exception as error:
            return TaskFailure.from_error(error)
        return replace(started, gpu_error=(use_gpu and execution.probe_gpu()) or None)

    def scan_plugin(self, location: str) -> PluginScan:
        from kenian_workers import catalog
        from kenian_workers.process import execution

        if location == CALLER_REGISTRY:
            stamp = get_registry_stamp()
            names = catalog.list_plugin_names() - _plugin_names
            source_files = catalog.get_source_files(names)
            plugin = Plugin(location, {})
            return PluginScan(plugin, catalog.get_catalog(names), source_files, None, stamp)
        with _lock, _preserve_caller_state():
            self._unload_plugins()
            modules = set(sys.modules)
            scan = execution.scan_plugin(location)
            self._plugins[location] = _LoadedPlugin(scan.plugin, set(scan.source_files), modules)
            self._unload_plugins()
            return scan

    def open_group(self, location: Any) -> str:
        raise NotImplementedError("a trial on several ranks needs a process for each")

    def run_task(
        self, local_task: LocalTask, channel: TaskChannel
    ) -> TaskResult | TaskFailure | None:
        from kenian_workers.process.execution import execute_task
        from kenian_workers.reproducibility.input_recorder import get_recorder, start_recording

        with _lock, ExitStack() as stack:
            try:
                plugins = [Plugin.read_file(path) for path in set(local_task.plugin_files.values())]
                plugins = [plugin for plugin in plugins if plugin.location != CALLER_REGISTRY]
                sources = {k: v for plugin in plugins for k, v in plugin.encode_sources().items()}
                if local_task.plugin_files:
                    stack.enter_context(use_pinned_sources(sources))
                stack.enter_context(_capture_output(channel))
                is_new_job = local_task.job != self._job
                if is_new_job:
                    self._unload_plugins()
                    self._job = local_task.job
                if local_task.plugin_files and get_recorder() is None:
                    start_recording()
                dtypes = {self._load_plugin(plugin) for plugin in plugins}
                is_inspection = isinstance(local_task.task, Inspection)
                dtypes = set() if is_inspection else dtypes - {_DEFAULT_DTYPE}
                stack.enter_context(_preserve_caller_state(min(dtypes, default=_DEFAULT_DTYPE)))
                if is_new_job or local_task.plugin_files:
                    self._patches = _list_patches()
                namespace = f"in process {local_task.job if self._patches else ''}"
                done = execute_task(replace(local_task, cache_namespace=namespace), channel)
            except TaskStopped:
                return None
            except (Exception, SystemExit) as error:
                return TaskFailure.from_error(error)
            if local_task.plugin_files:
                self._patches = _list_patches()
        return _mark_patched_result(done, self._patches)

    def release_jobs(self, jobs: Collection[str]) -> None:
        if self._job in jobs and _lock.acquire(blocking=False):
            try:
                self._unload_plugins()
            finally:
                _lock.release()

    def close(self) -> None:
        if _lock.acquire(timeout=5):  # a task may be stuck
            try:
                if self._job or self._plugins:
                    self._unload_plugins()
            finally:
                _lock.release()

    def _load_plugin(self, plugin: Plugin) -> str:
        """Load the plug-in for the current job. Return the default dtype after its import."""
        from kenian_workers import catalog

        if (loaded_plugin := self._plugins.get(plugin.location)) is None:
            modules = set(sys.modules)
            with _preserve_caller_state():
                names = catalog.load_plugin(plugin.location, must_register=False)
                loaded_plugin = self._plugins[plugin.location] = _LoadedPlugin(
                    plugin, names, modules
                )
        return loaded_plugin.default_dtype

    def _unload_plugins(self) -> None:
        from kenian_workers import catalog
        from kenian_workers.reproducibility.input_recorder import stop_recording

        stop_recording()
        self._job = None
        while self._plugins:
            _, loaded_plugin = self._plugins.popitem()
            catalog.unregister_names(loaded_plugin.names)
            _plugin_names.difference_update(loaded_plugin.names)
            for name in sys.modules.keys() - loaded_plugin.earlier_modules:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if file in loaded_plugin.plugin.sources:
                    del sys.modules[name]


class _LoadedPlugin:
    """A plug-in that has just been loaded, and the modules that were imported before it."""

    def __init__(self, plugin: Plugin, names: set[str], earlier_modules: set[str]) -> None:
        import torch

        self.plugin, self.names, self.earlier_modules = plugin, names, earlier_modules
        self.default_dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        _plugin_names.update(names)


@contextmanager
def _preserve_caller_state(default_dtype: str = _DEFAULT_DTYPE) -> Iterator[None]:
    """Set `default_dtype`, and on exit restore the dtype, thread count and random states."""
    import numpy
    import torch

    dtype, thread_count = torch.get_default_dtype(), torch.get_num_threads()
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    torch.set_default_dtype(getattr(torch, default_dtype))
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(thread_count)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _list_patches() -> list[str]:
    """Return the functions and methods of torch and Kenian that user code has replaced."""
    patches = set()
    for module_name, module in list(sys.modules.items()):
        if module_name == "torch" or module_name.startswith(_PATCHABLE_PACKAGES):
            for name, value in list(vars(module).items()):
                is_own_class = type(value) is type and value.__module__ == module_name
                members = vars(value) if is_own_class else {"": value}
                patches |= {
                    f"{module_name}.{name}.{key}".rstrip(".")
                    for key, member in members.items()
                    if type(member) is FunctionType and is_user_source(member.__code__.co_filename)
                }
    return sorted(patches)


def _mark_patched_result(done: TaskResult, patches: list[str]) -> TaskResult:
    """Prevent cache reuse of a result from patched code, and add a fallback note to its trials."""
    if not patches or not isinstance(done.outcome, TrainingOutcome):
        return done
    note = f"In process, arms are not isolated, and user code has replaced {patches[0]}."
    trials = [replace(trial, fallbacks=[*trial.fallbacks, note]) for trial in done.outcome.trials]
    return replace(done, outcome=replace(done.outcome, trials=trials), input_record="patched")


class _OutputTee:
    """Writes the task thread's output to `channel` and `echo`, and other threads' to `stream`."""

    def __init__(self, stream: TextIO, echo: TextIO, channel: TaskChannel) -> None:
        self.stream, self._echo, self._channel = stream, echo, channel
        self.thread: threading.Thread | None = threading.current_thread()

    def write(self, text: str) -> int:
        if threading.current_thread() is not self.thread:
            return self.stream.write(text)
        self._channel.append_output(text)
        return self._echo.write(text)

    def flush(self) -> None:
        self.stream.flush()
        self._echo.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def _capture_output(channel: TaskChannel) -> Iterator[None]:
    """Echo the task's output on standard error, since standard output is for results."""
    tees = {name: _OutputTee(getattr(sys, name), sys.stderr, channel) for name in _STREAM_NAMES}
    for name, tee in tees.items():
        setattr(sys, name, tee)
    try:
        yield
    finally:
        for name, tee in tees.items():
            tee.thread = None
            if getattr(sys, name) is tee:  # another thread may have redirected it meanwhile
                setattr(sys, name, tee.stream)
