"""Describe a workload and this worker's environment, for the planner and the trial cache."""

import platform
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kenian_schemas.tasks import Environment, Inspection, InspectionOutcome
from kenian_workers.context import Context
from kenian_workers.inspection.data_hash import hash_model_inputs, hash_stored_data
from kenian_workers.inspection.input_records import find_valid_records
from kenian_workers.loading import SPLIT_NAMES, LoadedWorkload, load_workload
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS, Registered
from kenian_workers.reproducibility.hashes import (
    hash_kenian_code,
    hash_plugin,
    hash_text,
    hash_user_code,
    hash_weights,
)
from kenian_workers.training.batched.equivalence import can_pack, get_pack_width

_PACKAGES = ("kenian", "numpy", "numba", "triton", "transformers")


def run_inspection(task: Inspection, context: Context) -> InspectionOutcome:
    """Describe the workload. Expensive values are cached with it, so a repeated call is fast."""
    workload = load_workload(task.workload, context).with_heartbeat(
        lambda: context.report_progress(0.0)
    )
    workload.heartbeat()  # any download has finished, so the stall timeout can start
    registered = WORKLOADS[task.workload.name]
    # The weights behind a hub model's name or a plug-in's file can change.
    has_external_weights = not registered.is_built_in or any(
        keyword.setting.type == "hub_model" for keyword in registered.keywords.values()
    )
    hash_data = hash_stored_data if registered.is_built_in else hash_model_inputs
    parameter_count, weights_hash = workload.get_or_compute(
        ("model", workload.dtype), lambda: _inspect_model(workload, has_external_weights)
    )
    return InspectionOutcome(
        **inspect_code(task, context, weights_hash),
        data_hash=workload.get_or_compute(
            ("data", workload.step_key), partial(hash_data, workload)
        ),
        parameter_count=parameter_count,
        split_sizes={name: workload.get_split(name).size for name in SPLIT_NAMES},
        pack_width=get_pack_width(workload),
        packable=[name for name in task.optimizers if can_pack(workload, name)],
        metrics=workload.directions,
        splits_by_seed=workload.definition.resplit is not None,
        notes=list(workload.definition.notes),
    )


def inspect_code(task: Inspection, context: Context, weights_hash: str = "") -> dict[str, Any]:
    """Return the fields of `InspectionOutcome` that need neither the model nor the data."""
    registered = WORKLOADS[task.workload.name]
    workload_hash = _hash_code(registered, context.job)
    return {
        "description": registered.entry.description,
        "environment": describe_environment(context.device),
        "workload_code_hash": hash_text(workload_hash, weights_hash),
        "optimizer_code_hashes": {
            name: _hash_code(OPTIMIZERS[name], context.job) for name in task.optimizers
        },
        "optimizers": {name: OPTIMIZERS[name].entry for name in task.optimizers},
        "valid_input_records": find_valid_records(task, context.job),
    }


def _hash_code(registered: Registered[Any], job: str | None) -> str:
    source = registered.source
    source_hash = hash_plugin(source) if registered.is_built_in else hash_user_code(source, job)
    return hash_text(hash_kenian_code(), source_hash)


def _inspect_model(workload: LoadedWorkload, should_hash_weights: bool) -> tuple[int, str]:
    model = workload.build_model(0)
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return count, hash_weights(model) if should_hash_weights else ""


@cache
def describe_environment(device: str) -> Environment:
    # Builds of torch round differently, and only its own version string names the build.
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Environment(
        device=torch.cuda.get_device_name(device)
        if device.startswith("cuda")
        else _describe_processor(),
        platform=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def _describe_processor() -> str:
    """Return the CPU's model name and its vector instruction set, which affects rounding."""
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2] for line in lines if "model name" in line), name)
    return f"{name.strip()} ({torch.backends.cpu.get_cpu_capability()})"
