"""Run tasks in child processes, so that plug-in code cannot affect another job or another arm.

    template                 torch and the built-ins; never initializes CUDA or loads a plug-in
    ├── built-in process     every task without plug-in code, of any job
    └── workload process     has only inspected one workload; one for each job if it is a plug-in
        └── plug-in process  has only dry-run one plug-in optimizer, at its default settings
            └── arm process  one arm of one job, with only the plug-ins that the arm needs

A plug-in process exists only under a built-in workload. It serves later jobs that use the cache,
for as long as all its recorded inputs are unchanged. A parent that is unsafe to fork, as on a GPU,
becomes the arm's process instead.
"""

import json
import statistics
import threading
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from kenian_schemas.fingerprints import get_inspection_task
from kenian_schemas.tasks import Calibration, Inspection
from kenian_workers.process.channel import TaskChannel
from kenian_workers.process.messages import (
    LocalTask,
    Plugin,
    PluginScan,
    TaskFailure,
    TaskResult,
    WorkerInfo,
)
from kenian_workers.process.task_process import TaskProcess

MAX_PROCESS_COUNTS = {"cpu": 10, "cuda": 3}  # on a GPU, each holds a CUDA context
MEMORY_GROWTH_BYTES = 512 << 20
SCAN_TIMEOUT_SECONDS = 600


class _ProcessKey(NamedTuple):
    """Identifies the tasks that a process may run. The built-in process has the default values.

    `arm` is None for an inspection, and empty for a plug-in process.
    """

    job: str | None = None
    workload: str | None = None
    optimizers: tuple[str, ...] | None = None
    arm: str | None = None


class IsolatedExecutor:
    """`run_task` is called on one thread, and the other methods may be called on another."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._template: TaskProcess | None = None
        self._rendezvous: TaskProcess | None = None
        self._is_ready_for_plugins = False
        self._processes: dict[_ProcessKey, TaskProcess] = {}  # the least recently used first
        self._busy_process: TaskProcess | None = None
        self._lock = threading.RLock()

    def start(self, use_gpu: bool) -> WorkerInfo | TaskFailure:
        # The usual check for a GPU initializes the driver, which a fork cannot use.
        environment = self._environment | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if not use_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self._template = TaskProcess(environment=environment)
        started: WorkerInfo | TaskFailure = self._template.call_function("prepare_template")
        if isinstance(started, TaskFailure) or not use_gpu:
            return started
        error = self._get_root_process(_ProcessKey()).call_function("probe_gpu")
        error = error.message if isinstance(error, TaskFailure) else error
        self._busy_process = None
        return replace(started, gpu_error=error or None)

    def scan_plugin(self, location: str) -> PluginScan:
        process = TaskProcess(self._get_template())
        try:
            scan = process.call_function("scan_plugin", location, timeout=SCAN_TIMEOUT_SECONDS)
        finally:
            process.kill()
        if isinstance(scan, PluginScan):
            return scan
        error = f"The plug-in {location} cannot be loaded: {scan.message}"
        return PluginScan(Plugin(location, {}), error=error)

    def open_group(self, location: Any) -> str:
        # The server of a TCP rendezvous must outlive the eviction of any task process.
        self._rendezvous = self._rendezvous or TaskProcess(self._get_template())
        address = self._rendezvous.call_function("open_group", location)
        if isinstance(address, TaskFailure):
            raise RuntimeError(address.message)
        return str(address)

    def run_task(
        self, local_task: LocalTask, channel: TaskChannel
    ) -> TaskResult | TaskFailure | None:
        """Return None if the task was stopped. A task with several arms is split by arm."""
        if local_task.plugin_files and isinstance(local_task.task, Inspection):
            return self._inspect_separately(local_task, local_task.task, channel)
        if local_task.plugin_files and isinstance(local_task.task, Calibration):
            return self._calibrate_separately(local_task, local_task.task, channel)
        result = self._run_in_own_process(local_task, channel)
        is_out_of_memory = isinstance(result, TaskFailure) and result.is_gpu_out_of_memory
        if is_out_of_memory and self._processes and not local_task.address:
            self._evict_processes(0)  # idle processes hold GPU memory too
            return self._run_in_own_process(local_task, channel)
        return result

    def release_jobs(self, jobs: Collection[str]) -> None:
        """Kill the processes of `jobs`. Raise `RuntimeError` if the template has exited."""
        self._get_template()
        with self._lock:
            for key, process in list(self._processes.items()):
                if key.job in jobs:
                    self._kill_process(process)

    def close(self) -> None:
        for process in filter(None, [self._template, self._rendezvous, *self._processes.values()]):
            process.kill()

    def _inspect_separately(
        self, local_task: LocalTask, task: Inspection, channel: TaskChannel
    ) -> TaskResult | TaskFailure | None:
        plugin_names = [
            name for name in task.optimizers if f"optimizer {name}" in local_task.plugin_files
        ]
        built_in_names = [name for name in task.optimizers if name not in plugin_names]
        merged: Any = None
        for names in [built_in_names, *([name] for name in plugin_names)]:
            subtask = replace(local_task, task=replace(task, optimizers=names), arm=None)
            if not isinstance(result := self._run_in_own_process(subtask, channel), TaskResult):
                return result
            merged = result.outcome if merged is None else _merge_outcomes(merged, result.outcome)
        return TaskResult(merged)

    def _calibrate_separately(
        self, local_task: LocalTask, task: Calibration, channel: TaskChannel
    ) -> TaskResult | TaskFailure | None:
        """Time the optimizers in order and then in reverse, which cancels a linear drift."""
        indices = range(len(task.optimizers))
        outcomes: list[list[Any]] = [[] for _ in indices]
        for position, index in enumerate([*indices, *reversed(indices)]):
            subtask = replace(
                local_task,
                task=replace(task, optimizers=[task.optimizers[index]]),
                arm=f"calibration of {task.optimizers[index]}",
                address=local_task.address and f"{local_task.address}#{position}",
            )
            if not isinstance(result := self._run_in_own_process(subtask, channel), TaskResult):
                return result
            outcomes[index].append(result.outcome)
        seconds = [statistics.fmean(run.seconds_per_step[0] for run in runs) for runs in outcomes]
        return TaskResult(replace(outcomes[0][0], seconds_per_step=seconds))

    def _run_in_own_process(
        self, local_task: LocalTask, channel: TaskChannel
    ) -> TaskResult | TaskFailure | None:
        task = local_task.task
        inspection = task if isinstance(task, Inspection) else get_inspection_task(task)
        optimizers = inspection.optimizers
        names = {f"workload {task.workload.name}", *(f"optimizer {name}" for name in optimizers)}
        files = {name: path for name, path in local_task.plugin_files.items() if name in names}
        local_task = replace(local_task, plugin_files=files)
        try:
            process = self._get_arm_process(local_task, optimizers, channel)
            if not isinstance(process, TaskProcess):
                return process
            return self._call_task(process, local_task, channel)
        finally:
            self._busy_process = None

    def _call_task(
        self,
        process: TaskProcess,
        local_task: LocalTask,
        channel: TaskChannel,
        function: str = "run_isolated_task",
    ) -> TaskResult | TaskFailure | None:
        with self._lock:
            self._busy_process = process
            self._evict_processes(MAX_PROCESS_COUNTS[local_task.device])
        result: TaskResult | TaskFailure | None = process.call_function(
            function, local_task, channel=channel
        )
        memory_bytes = process.get_anonymous_bytes()
        if process.baseline_bytes is None and not isinstance(local_task.task, Inspection):
            process.baseline_bytes = memory_bytes
        baseline_bytes = process.baseline_bytes or memory_bytes
        has_grown = memory_bytes > baseline_bytes + max(MEMORY_GROWTH_BYTES, baseline_bytes // 2)
        # A failed rank is kept: its exit would fail its peers, whose errors would hide the cause.
        has_raised = isinstance(result, TaskFailure) and result.traceback and not local_task.address
        # A stopped rank is killed: its peers block while its connections are open.
        has_left_group = result is None and local_task.address
        self._busy_process = None
        if has_grown or has_raised or has_left_group or not process.is_alive():
            self._kill_process(process)
        return result

    def _get_arm_process(
        self, local_task: LocalTask, optimizers: list[str], channel: TaskChannel
    ) -> TaskProcess | TaskFailure | None:
        """Return the task's process, or the result of an ancestor's unsuccessful preparation."""
        if not local_task.plugin_files:
            return self._get_root_process(_ProcessKey())
        workload, thread_count = local_task.task.workload, local_task.task.threads
        settings = {name: value for name, value in workload.settings.items() if name != "steps"}
        workload_key = json.dumps([workload.name, settings, thread_count], sort_keys=True)
        files = local_task.plugin_files
        workload_files = {name: path for name, path in files.items() if "workload " in name}
        # A resumed job may have other code, so its plug-ins are part of the keys.
        workload_key += "".join(path.name for path in workload_files.values())
        versions = [path.name for name, path in files.items() if name not in workload_files]
        key = _ProcessKey(local_task.job, workload_key, (*optimizers, *versions), local_task.arm)
        # An arm's process begins with the same inspection that a process without an arm has run.
        if process := self._claim_process(key, key) or self._claim_process(
            key._replace(arm=None), key
        ):
            return process
        if not self._is_ready_for_plugins:
            if failure := self._get_template().call_function("prepare_plugin_forks"):
                raise RuntimeError(failure.message)
            self._is_ready_for_plugins = True
        inspection = Inspection(workload=workload, optimizers=[], threads=thread_count)
        subtask = replace(local_task, task=inspection, plugin_files=workload_files)
        ancestors = {_ProcessKey(local_task.job if workload_files else None, workload_key): subtask}
        if not workload_files:
            subtask = replace(local_task, task=replace(inspection, optimizers=optimizers))
            owner_job = None if local_task.uses_cache else local_task.job
            ancestors[key._replace(job=owner_job, arm="")] = subtask
        parent = self._get_template()
        for ancestor_key, subtask in ancestors.items():
            process = self._claim_process(ancestor_key, ancestor_key)
            has_plugin = ancestor_key.optimizers is not None
            if process and has_plugin and process.call_function("are_plugins_current") is not True:
                self._busy_process = parent
                self._kill_process(process)
                process = None
            if not process:
                process = self._fork_process(parent, ancestor_key)
                result = self._call_task(process, subtask, channel, "prepare_arm_forks")
                if not isinstance(result, TaskResult):
                    self._kill_process(process)
                    return result
            if not process.is_forkable():
                return self._claim_process(ancestor_key, key) or self._get_root_process(key)
            parent = process
        return self._fork_process(parent, key)

    def _fork_process(self, parent: TaskProcess, key: _ProcessKey) -> TaskProcess:
        with self._lock:
            process = self._busy_process = self._processes[key] = TaskProcess(parent)
            return process

    def _claim_process(self, key: _ProcessKey, new_key: _ProcessKey) -> TaskProcess | None:
        """Return the live process of `key` or None. Mark it busy, and move it to `new_key`."""
        with self._lock:
            process = self._processes.get(key)
            if process is None or not process.is_alive():
                if process:
                    self._kill_process(process)
                return None
            self._busy_process = self._processes[new_key] = self._processes.pop(key)
            return process

    def _get_root_process(self, key: _ProcessKey) -> TaskProcess:
        with self._lock:
            return self._claim_process(key, key) or self._fork_process(self._get_template(), key)

    def _get_template(self) -> TaskProcess:
        if self._template is None or not self._template.is_alive():
            raise RuntimeError("the worker's template process has ended")
        return self._template

    def _evict_processes(self, max_count: int) -> None:
        """Kill the least recently used processes. A parent is kept to reap its children."""
        with self._lock:
            while len(self._processes) > max_count:
                parents = {process.parent for process in self._processes.values()}
                excluded = parents | {self._busy_process}
                leaves = [
                    process for process in self._processes.values() if process not in excluded
                ]
                if not leaves:
                    return
                self._kill_process(leaves[0])

    def _kill_process(self, process: TaskProcess) -> None:
        with self._lock:
            ancestor = self._busy_process
            while ancestor not in (None, process):
                ancestor = ancestor and ancestor.parent
            if ancestor:
                return
            for child in [other for other in self._processes.values() if other.parent is process]:
                self._kill_process(child)
            self._processes = {k: other for k, other in self._processes.items() if other != process}
            process.kill()


def _merge_outcomes(first: Any, second: Any) -> Any:
    """Return `first` with the entries that only the lists and dictionaries of `second` have."""
    changes: dict[str, Any] = {}
    for name in (field.name for field in fields(first)):
        value, other = getattr(first, name), getattr(second, name)
        if isinstance(value, dict):
            changes[name] = dict(sorted((other | value).items())) if other.keys() - value else value
        elif isinstance(value, list):
            changes[name] = value + [item for item in other if item not in value]
    return replace(first, **changes)
