"""Sample a split for curvature estimates, and measure flatness and sharpness in a trial."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

import kenian
from kenian.objective import Batch, Ranks, isolate_model
from kenian_schemas.catalog import SplitName
from kenian_workers.loading import LoadedWorkload
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally

FLATNESS_SAMPLES = 256
# This keeps the trace's error far below the variation between seeds.
_FLATNESS_BUDGET = 12
_SHARPNESS_FIELDS = ("sharpness", "preconditioned_sharpness", "stability_threshold")

logger = logging.getLogger(__name__)


class SampleBatches:
    """A seeded random subset of a split, in batches that are sharded over the ranks of `group`.

    There are at least `min_batch_count` batches. Every iteration yields the same ones, even if the
    data set has random augmentation.
    """

    def __init__(
        self,
        workload: LoadedWorkload,
        split: SplitName,
        size: int,
        seed: int,
        group: "distributed.ProcessGroup | None",
        min_batch_count: int = 1,
    ) -> None:
        self._workload, self._split = workload, workload.get_split(split)
        self._seed, self.size = derive_seed(seed, "evaluation"), min(size, self._split.size)
        rows = np.random.default_rng(self._seed).choice(self._split.size, self.size, replace=False)
        max_rows = min(workload.batch_size, workload.recipe.micro_batch_size or workload.batch_size)
        batch_size, ranks = min(max_rows, math.ceil(self.size / min_batch_count)), Ranks(group)
        self._rows = torch.from_numpy(rows).split(batch_size)[ranks.rank :: ranks.size]

    def __iter__(self) -> Iterator[Batch]:
        for rows in self._rows:
            seed_globally(self._seed + int(rows[0]))
            yield self._workload.load_batch(self._split, rows)


def measure_flatness(
    workload: LoadedWorkload,
    model: nn.Module,
    seed: int,
    record_fallback: Callable[[str], object] = logger.warning,
) -> dict[str, float]:
    """Return the `trace` and `top_eigenvalue` of the training loss's Hessian, in evaluation mode.

    Arms of one seed share the samples and probes. Every rank must call this. If the curvature is
    not finite or the model is unsupported, it returns `{}` and `record_fallback` gets the cause.
    """
    modes = [(module, module.training) for module in model.modules()]
    arguments, options = _get_problem(workload, model.eval(), seed)
    try:
        with isolate_model(model):
            trace = kenian.estimate_trace(*arguments, budget=_FLATNESS_BUDGET, **options)
            top = kenian.top_eigenvalues(*arguments, vectors=False, **options)
    except ValueError as error:
        record_fallback(f"Flatness was not measured: {error}")
        return {}
    finally:
        for module, is_training in modes:
            module.training = is_training
    return {"trace": trace.value, "top_eigenvalue": float(top.values[0])}


def measure_sharpness(
    workload: LoadedWorkload,
    model: nn.Module,
    optimizer: Any,
    seed: int,
    monitor_state: dict[str, Any],
    record_fallback: Callable[[str], object],
) -> dict[str, float | None]:
    """Return one point of `Curve.curvature`, and update the warm start in `monitor_state`."""
    arguments, options = _get_problem(workload, model, seed)
    optimizers = getattr(optimizer, "parts", optimizer)
    try:
        with kenian.CurvatureMonitor(*arguments, optimizer=optimizers, **options) as monitor:
            if monitor_state:
                monitor.load_state_dict(monitor_state)
            record = monitor.measure()
            monitor_state.update(monitor.state_dict())
    except ValueError as error:
        record_fallback(f"Sharpness was not measured at every evaluation: {error}")
        return {}
    return {name: getattr(record, name) for name in _SHARPNESS_FIELDS}


def _get_problem(
    workload: LoadedWorkload, model: nn.Module, seed: int
) -> tuple[tuple[nn.Module, Any, SampleBatches], dict[str, Any]]:
    samples = SampleBatches(workload, "train", FLATNESS_SAMPLES, seed, workload.group)
    options = {"seed": seed, "process_group": workload.group, "per_batch_loss": True}
    heartbeat = {"progress": lambda _: workload.heartbeat()}
    return (model, workload.definition.loss_fn, samples), options | heartbeat
