"""The entry point for every kind of task."""

from dataclasses import replace
from functools import partial
from typing import assert_never

import torch

from kenian_schemas.fingerprints import compute_fingerprint, get_inspection_task
from kenian_schemas.tasks import Calibration, Inspection, Outcome, Task, Training
from kenian_schemas.trace_tasks import Tracing
from kenian_workers.catalog import load_installed
from kenian_workers.context import Context
from kenian_workers.inspection.run import run_inspection
from kenian_workers.loading import invalidate_plugin_workloads
from kenian_workers.own_loop.run import run_own_loop
from kenian_workers.plugins.registry import WORKLOADS
from kenian_workers.reproducibility.determinism import run_on_device
from kenian_workers.training import run_training
from kenian_workers.training.calibration import run_calibration


def run_task(task: Task, context: Context) -> Outcome:
    """Run a task in this process. It sets PyTorch's threads and seeds the global generators."""
    torch.set_num_threads(task.threads)
    if isinstance(task, Inspection) and context.job is None:
        invalidate_plugin_workloads()
    return run_on_device(context.device, partial(_dispatch_task, task, context))


def _dispatch_task(task: Task, context: Context) -> Outcome:
    load_installed()
    if metrics := WORKLOADS[task.workload.name].custom_metrics:
        return run_own_loop(task, context, metrics)
    match task:
        case Inspection():
            return run_inspection(task, context)
        case Calibration():
            return run_calibration(task, context)
        case Training():
            inspect = partial(
                run_inspection,
                get_inspection_task(task),
                replace(context, report_progress=Context.report_progress),
            )
            return run_training(task, context, lambda: compute_fingerprint(task, inspect()))
        case Tracing():
            # Imported late, because a benchmark does not need it.
            from kenian_workers.trace_estimation import run_trace_estimation

            return run_trace_estimation(task, context)
        case _:
            assert_never(task)
