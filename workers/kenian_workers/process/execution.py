"""The functions that a worker calls in the process that has torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from kenian_schemas.catalog import Choice
from kenian_schemas.fingerprints import compute_fingerprint, get_inspection_task
from kenian_schemas.tasks import Inspection, InspectionOutcome, Training, Trial
from kenian_workers import catalog
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.inspection.input_records import are_recorded_inputs_current, save_input_record
from kenian_workers.loading import load_workload
from kenian_workers.process.channel import Channel
from kenian_workers.process.group import join_group, open_group
from kenian_workers.process.messages import LocalTask, Plugin, PluginScan, TaskResult, WorkerInfo
from kenian_workers.reproducibility.determinism import run_on_device
from kenian_workers.reproducibility.hashes import (
    are_loaded_hashes_current,
    hash_kenian_code,
    hash_text,
    list_plugin_sources,
)
from kenian_workers.reproducibility.input_recorder import detach_journal, start_recording
from kenian_workers.reproducibility.sources import (
    get_pinned_sources,
    pin_source,
    use_pinned_sources,
)
from kenian_workers.runner import run_task
from kenian_workers.training.batched.equivalence import cache_dry_runs

__all__ = ["open_group"]

_loaded_files: set[Path] = set()
_process_lifetime = ExitStack()
_last_task_pid = 0


def prepare_template() -> WorkerInfo:
    """Load the built-ins but no plug-in, and warm them up so that forks start quickly."""
    catalog.disable_entry_points()
    started = describe_worker(catalog.list_entry_points())
    _warm_up_optimizer("adamw", "tuning", is_packed=True)
    _warm_up_optimizer("adamw", "tuning", is_packed=False)
    return started


def prepare_plugin_forks() -> None:
    """Import and warm up code in the template, which saves each arm's process seconds."""
    import torch._dynamo  # noqa: F401 (the first `torch.optim` optimizer imports it)

    _warm_up_optimizer("kenian", "evaluation", is_packed=False)


def describe_worker(entry_points: list[str]) -> WorkerInfo:
    catalog.load_installed()
    return WorkerInfo(catalog.get_built_in_catalog(), hash_kenian_code(), entry_points)


def probe_gpu() -> str:
    """Return why PyTorch cannot compute on the worker's GPU, or "" if it can.

    It launches a kernel, since a GPU that is too old for this build is still reported as available.
    """
    try:
        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:
        if "out of memory" not in str(error):  # that is transient, and a task reports it
            return str(error).strip().partition("\n")[0]
    return ""


def reap_child(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def scan_plugin(location: str) -> PluginScan:
    """Load the plug-in as it is on disk, and return its sources and its catalog."""
    with use_pinned_sources({}):
        scan = PluginScan(Plugin(location, {}))
        if os.path.isfile(location):
            pin_source(location)
        try:
            names = catalog.load_plugin(location)
            source_files = catalog.get_source_files(names)
            for source_file in set(source_files.values()):
                for path in list_plugin_sources(Path(source_file)):
                    pin_source(str(path))
            scan = PluginScan(scan.plugin, catalog.get_catalog(names), source_files)
        except PluginError as error:
            scan = replace(scan, error=str(error))
        sources = {path: code.decode("latin-1") for path, code in get_pinned_sources().items()}
    return replace(scan, plugin=Plugin(location, sources))


def run_isolated_task(local_task: LocalTask, channel: Channel) -> TaskResult:
    """Load the task's plug-ins for the rest of this process's life, and run it.

    The workload is inspected before an optimizer's plug-in loads. The process is then in the same
    state whether or not it was forked from one that had inspected the workload.
    """
    global _last_task_pid
    if _last_task_pid != os.getpid():  # a fork must not record its inputs for its siblings too
        _last_task_pid = os.getpid()
        detach_journal()
    workload = local_task.task.workload
    if workload_file := local_task.plugin_files.get(f"workload {workload.name}"):
        _load_plugin_file(workload_file)
    if pending_files := sorted(set(local_task.plugin_files.values()) - _loaded_files):
        inspection = Inspection(workload=workload, optimizers=[], threads=local_task.task.threads)
        execute_task(replace(local_task, task=inspection), channel)
        for path in pending_files:
            _load_plugin_file(path)
    return execute_task(local_task, channel)


def prepare_arm_forks(local_task: LocalTask, channel: Channel) -> TaskResult:
    """Run the inspection `local_task`, and the dry runs that each fork would otherwise repeat."""
    done = run_isolated_task(local_task, channel)
    assert isinstance(done.outcome, InspectionOutcome)
    context = Context(
        local_task.device, local_task.artifacts, channel.report_progress, job=local_task.job
    )
    for optimizer in done.outcome.packable:  # these have already run at their default settings
        workload = load_workload(local_task.task.workload, context)
        run_on_device(local_task.device, partial(cache_dry_runs, workload, optimizer))
    return done


def are_plugins_current() -> bool:
    """Return whether a new process would load the same code and read the same inputs."""
    return are_loaded_hashes_current() and are_recorded_inputs_current()


def execute_task(local_task: LocalTask, channel: Channel) -> TaskResult:
    """Run a task whose plug-ins are loaded, and compute its cache key."""
    task, device, job = local_task.task, local_task.device, local_task.job
    context = Context(
        device,
        local_task.artifacts,
        channel.report_progress,
        job=job,
        gpu_count=local_task.gpu_count,
    )
    with _release_gpu_memory() if device == "cuda" else nullcontext():
        inspection_task = task if isinstance(task, Inspection) else get_inspection_task(task)
        inspection = run_task(inspection_task, context)
        assert isinstance(inspection, InspectionOutcome)
        if local_task.cache_namespace:
            code_hash = hash_text(inspection.workload_code_hash, local_task.cache_namespace)
            inspection = replace(inspection, workload_code_hash=code_hash)
        if isinstance(task, Inspection):
            return TaskResult(inspection)
        cache_key = compute_fingerprint(task, inspection)
        address, rank = local_task.address, local_task.rank
        with join_group(address, rank, task.ranks, device) if address else nullcontext() as group:
            context = replace(
                context,
                group=group,
                resume_path=local_task.resume,
                is_checkpoint_due=channel.is_checkpoint_due,
                save_checkpoint=channel.save_checkpoint,
                temporary_directory=local_task.temporary_directory,
                checkpoint_directory=local_task.checkpoint_directory / cache_key[:16],
                save_artifact=channel.save_artifact if rank == 0 else Path.unlink,
                report_curve=channel.report_curve,
            )
            return TaskResult(run_task(task, context), cache_key, save_input_record(task, context))


def _warm_up_optimizer(name: str, phase: Literal["tuning", "evaluation"], is_packed: bool) -> None:
    # A backward pass starts a thread for each visible GPU, after which a fork cannot run one.
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return
    workload = Choice(name="friedman-mlp", settings={"steps": 2, "evaluations": 1})
    run_task(Inspection(workload=workload, optimizers=[name]), Context())
    trials = [Trial(seed=0, settings={})]
    task = Training(workload=workload, optimizer=name, trials=trials, phase=phase, packed=is_packed)
    run_task(task, Context())


def _load_plugin_file(path: Path) -> None:
    if path in _loaded_files:
        return
    plugin = Plugin.read_file(path)
    if not _loaded_files:
        _process_lifetime.enter_context(use_pinned_sources({}))
        start_recording()
    for source_path, source in plugin.encode_sources().items():
        pin_source(source_path, source)
    catalog.load_plugin(plugin.location, must_register=False)
    _loaded_files.add(path)


@contextmanager
def _release_gpu_memory() -> Iterator[None]:
    """Return cached blocks to the GPU afterwards, since other processes share it."""
    try:
        yield
    finally:
        gc.collect()
        torch.cuda.empty_cache()
