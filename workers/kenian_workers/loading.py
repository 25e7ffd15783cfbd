"""Build a workload from its settings, and cache the most recent ones for later tasks."""

import json
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from kenian.objective import (
    Batch,
    BatchError,
    collect_tensors,
    convert_to_pair,
    map_tensors,
    run_model,
)
from kenian_schemas.catalog import Choice, Direction, SplitName, WorkloadEntry
from kenian_workers.catalog import load_installed
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.plugins.datasets import NestedRows, adapt_split
from kenian_workers.plugins.metrics import ACCURACY, Metric
from kenian_workers.plugins.parameter_roles import declare_parameter_roles
from kenian_workers.plugins.registry import WORKLOADS, Registered
from kenian_workers.plugins.signatures import find_split_keyword
from kenian_workers.plugins.workload import Examples, Recipe, Split, Workload
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally

SPLIT_NAMES: tuple[SplitName, ...] = ("train", "validation", "test")
MAX_CACHED_WORKLOADS = 4
MAX_CACHED_VALUES = 1024
MAX_CACHED_SPLIT_BYTES = 1 << 28

_plugin_generation = 0


@dataclass(frozen=True)
class LoadedWorkload:
    """A workload with its recipe, on a device. The data itself stays in main memory.

    Long operations that report no progress, such as an evaluation, call `heartbeat` so that they
    can be cancelled. The ranks of `group` share the training and the evaluation.
    """

    definition: Workload
    recipe: Recipe
    device: torch.device
    cache: dict[Hashable, object] = field(default_factory=dict)
    heartbeat: Callable[[], None] = lambda: None
    group: ProcessGroup | None = None
    split_seed: int = 0

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def world_size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def with_heartbeat(self, heartbeat: Callable[[], None]) -> "LoadedWorkload":
        return replace(self, heartbeat=heartbeat)

    def with_split(self, split: int | None) -> "LoadedWorkload":
        """Return the workload on a trial's data split, with the default split's batch size."""
        if split is None or self.definition.resplit is None:
            return self
        seed = 1 + derive_seed(split, "split") % (2**31 - 1)
        recipe = replace(self.recipe, batch_size=self.batch_size)
        resplit = self.definition.resplit(seed)
        return replace(self, recipe=recipe, split_seed=seed).with_workload(resplit)

    def with_workload(self, workload: Workload) -> "LoadedWorkload":
        if isinstance(workload.loss_fn, nn.Module):  # it may hold tensors, such as class weights
            workload = replace(workload, loss_fn=self.move_module(deepcopy(workload.loss_fn)))
        return replace(self, definition=workload)

    def without_group(self) -> "LoadedWorkload":
        """Return one rank's workload: no process group, and the batch size of one shard."""
        recipe = replace(self.recipe, batch_size=-(-self.batch_size // self.world_size))
        return replace(self, recipe=recipe, group=None)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.recipe.precision == "float64" else torch.float32

    @property
    def batch_size(self) -> int:
        size = self.recipe.batch_size
        return size if self.split_seed else min(size, self.get_split("train").size)

    @property
    def probe_size(self) -> int:
        return max(1, round(self.recipe.probe_fraction * self.batch_size))

    @property
    def step_key(self) -> Hashable:
        """The settings that affect a step's numerical result, as a key for `get_or_compute`."""
        return (
            self.batch_size,
            self.probe_size,
            self.recipe.precision,
            self.recipe.clip,
            self.recipe.micro_batch_size,
            self.recipe.compile,
            torch.get_num_threads(),
            self.device,
        )

    @property
    def metrics(self) -> dict[str, Metric]:
        accuracy = {"accuracy": ACCURACY} if self.definition.classification else {}
        return accuracy | dict(self.definition.metrics)

    @property
    def directions(self) -> dict[str, Direction]:
        return {"loss": "lower", **{name: metric.better for name, metric in self.metrics.items()}}

    def get_split(self, name: SplitName) -> Examples:
        return cast(Examples, getattr(self.definition, name))

    def prepare_batch(self, split: Examples, rows: slice | Tensor) -> Batch:
        """Return `rows` of `split` in the model's input format, still in main memory."""
        workload = self.definition
        try:
            batch = split.take(rows)
            if workload.prepare:
                batch = workload.prepare(
                    *convert_to_pair(batch, model_returns_loss=not isinstance(batch, list | tuple))
                )
            return convert_to_pair(batch, model_returns_loss=workload.loss_fn is None)
        except BatchError as error:
            raise PluginError(f"The workload's batches have an invalid format: {error}.") from error

    def move_batch(self, batch: Batch) -> Batch:
        """Move `batch` to the device, and cast floating-point tensors to the recipe's dtype."""
        inputs, targets = (
            self._move_tensor(x) if isinstance(x, Tensor) else map_tensors(self._move_tensor, x)
            for x in batch
        )
        return inputs, targets

    def _move_tensor(self, values: Tensor) -> Tensor:
        values = values.to(self.dtype) if values.is_floating_point() else values
        if self.device.type == "cuda" and values.is_cpu:  # only a pinned copy is asynchronous
            values = values.contiguous().pin_memory()
        return values.to(self.device, non_blocking=True)

    def load_batch(self, split: Examples, rows: slice | Tensor) -> Batch:
        return self.move_batch(self.prepare_batch(split, rows))

    def build_model(self, seed: int) -> nn.Module:
        """Build the model with the initial weights of `seed`, which are equal on every device."""
        seed_globally(derive_seed(seed, "weights"))
        model = self.definition.build_model()
        if not isinstance(model, nn.Module):
            raise PluginError(f"`build_model` returned {type(model).__name__}, not an nn.Module.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                inputs, _ = self.prepare_batch(self.get_split("train"), slice(0, 2))
                run_model(model.eval(), inputs)
        used_parameters: WeakIdKeyDictionary = self.get_or_compute(
            "parameters", WeakIdKeyDictionary
        )
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if any(parameter in used_parameters for parameter in trainable):
            raise PluginError(
                "`build_model` must return a new model at every call, or trials would share "
                "trained weights. Use `copy.deepcopy` for a pretrained model."
            )
        used_parameters.update(dict.fromkeys(trainable))
        model = self.move_module(model).train()
        declare_parameter_roles(
            model, self.definition, lambda: self.load_batch(self.get_split("train"), slice(0, 2))[0]
        )
        return model

    def move_module(self, module: nn.Module) -> nn.Module:
        return (module.double() if self.dtype == torch.float64 else module.float()).to(self.device)

    def autocast(self) -> torch.autocast:
        is_mixed = self.recipe.precision == "bfloat16-mixed"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed)

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Cache `compute()` with this workload. `key` must include its other dependencies."""
        if key not in self.cache:
            if len(self.cache) >= MAX_CACHED_VALUES:
                del self.cache[next(iter(self.cache))]
            self.cache[key] = compute()
        return cast(Value, self.cache[key])


def invalidate_plugin_workloads() -> None:
    """Invalidate the cached plug-in workloads, whose builders may read files that have changed."""
    global _plugin_generation
    _plugin_generation += 1


def load_workload(choice: Choice, context: Context) -> LoadedWorkload:
    """Build the workload, or return it from the cache. Missing settings take defaults."""
    load_installed()
    registered = WORKLOADS[choice.name]
    arguments = registered.bind_arguments(choice.settings, context.artifacts)
    device = torch.device(context.device)
    recipe = registered.read(Recipe, choice.settings).resolve_precision(device)
    # A plug-in's files, or a `dataset` directory, can change between jobs.
    is_immutable = registered.is_built_in and arguments.get("dataset") is None
    generation = None if is_immutable else context.job or _plugin_generation
    key = json.dumps([arguments, generation], default=_describe_upload)
    workload, cache = _build_workload(_BuilderCall(registered, key, arguments))
    return LoadedWorkload(workload, recipe, device, cache).with_workload(workload)


@dataclass(frozen=True)
class _BuilderCall:
    """A builder and its arguments, hashable by `key`."""

    registered: Registered[WorkloadEntry]
    key: str
    arguments: dict[str, Any] = field(compare=False)


def _describe_upload(upload: Path) -> list[object]:
    status = upload.stat()
    return [str(upload), status.st_size, status.st_mtime_ns]


@lru_cache(maxsize=MAX_CACHED_WORKLOADS)
def _build_workload(call: _BuilderCall) -> tuple[Workload, dict[Hashable, object]]:
    keyword = find_split_keyword(call.registered.build)

    def build_split(seed: int) -> Workload:
        seed_globally(derive_seed(seed, "data"))  # so that every worker builds the same data
        if seed and default_workload.resplit:
            return _validate_workload(default_workload.resplit(seed))
        arguments = call.arguments | ({keyword: seed} if keyword else {})
        return _validate_workload(call.registered.build(**arguments))

    default_workload = build_split(0)
    if not (keyword or default_workload.resplit):
        return default_workload, {}
    byte_count = sum(_count_split_bytes(getattr(default_workload, name)) for name in SPLIT_NAMES)
    cache_size = max(1, MAX_CACHED_SPLIT_BYTES // byte_count)
    return replace(default_workload, resplit=lru_cache(cache_size)(build_split)), {}


def _count_split_bytes(split: Examples) -> int:
    """Return the bytes of `split`. A Dataset counts as int64 row indices, as in a `Subset`."""
    tensors: Any = split if isinstance(split, Split) else ()
    if isinstance(split, NestedRows):
        tensors = split.tensors
    return sum(tensor.nbytes for tensor in collect_tensors(tensors)) or 8 * split.size


def _validate_workload(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise PluginError(f"The builder returned {type(workload).__name__}, not a Workload.")
    for key, metric in workload.metrics.items():
        if key == "loss" or not isinstance(metric, Metric):
            raise PluginError(f'The metric {key!r} must be a Metric, and not be named "loss".')
    splits: dict[str, Any] = {
        name: adapt_split(name, getattr(workload, name), workload.collate) for name in SPLIT_NAMES
    }
    return replace(workload, **splits)
