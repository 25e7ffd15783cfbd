"""Workloads on uploaded tables and arrays."""

from typing import Literal

from kenian_workers.data.arrays import Channels, convert_to_images, read_arrays
from kenian_workers.data.targets import Task
from kenian_workers.data.text import Encoding
from kenian_workers.models import CNN, ViT
from kenian_workers.plugins.registry import register_workload
from kenian_workers.plugins.settings import Artifact
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.objectives import (
    count_outputs,
    make_image_workload,
    make_mlp_workload,
)
from kenian_workers.workloads.sizes import Depth, Dropout, Heads, Patch, SizedModel, Stages, Width

RATES = [3e-4, 1e-3, 3e-3, 1e-2]


@register_workload("table-mlp", rates=RATES)
def build_table_mlp(
    data: Artifact,
    target: str,
    task: Task = "auto",
    ignore: list[str] | None = None,
    categorical: list[str] | None = None,
    numeric: list[str] | None = None,
    group: str | None = None,
    encoding: Encoding = "utf-8",
    decimal: Literal[".", ","] | None = None,
    width: Width = 64,
    depth: Depth = 2,
    dropout: Dropout = 0.0,
) -> Workload:
    """A GELU MLP that predicts one column of a CSV or Parquet table from the others."""
    from kenian_workers.data.tables import ColumnRoles, read_examples

    notes: list[str] = []
    roles = ColumnRoles(target, ignore or (), categorical or (), numeric or (), group)
    pool = read_examples(data, roles, notes, task=task, encoding=encoding, decimal=decimal)
    return make_mlp_workload(pool, width=width, depth=depth, dropout=dropout, notes=notes)


@register_workload("array-mlp", rates=RATES)
def build_array_mlp(
    data: Artifact,
    inputs: str | None = None,
    targets: str | None = None,
    task: Task = "auto",
    width: Width = 64,
    depth: Depth = 2,
    dropout: Dropout = 0.0,
) -> Workload:
    """A GELU MLP on vectors or images from an NPZ or safetensors file."""
    notes: list[str] = []
    pool = read_arrays(data, notes, inputs=inputs, targets=targets, task=task)
    return make_mlp_workload(pool, width=width, depth=depth, dropout=dropout, notes=notes)


@register_workload("array-cnn", rates=RATES, evaluations=10)
def build_array_cnn(
    data: Artifact,
    inputs: str | None = None,
    targets: str | None = None,
    task: Task = "auto",
    channels: Channels = "auto",
    width: Width = 16,
    depth: Stages = 2,
    dropout: Dropout = 0.0,
) -> Workload:
    """A small convolutional network on images from an NPZ or safetensors file."""
    notes: list[str] = []
    pool = read_arrays(data, notes, inputs=inputs, targets=targets, task=task)
    pool = convert_to_images(pool, channels)
    shape, outputs = pool.stored.inputs.shape[1:], count_outputs(pool)
    model = SizedModel(CNN, shape, outputs, width=width, depth=depth, dropout=dropout)
    return make_image_workload(model, pool, notes=notes)


@register_workload("array-vit", rates=RATES, steps=500, evaluations=5)
def build_array_vit(
    data: Artifact,
    inputs: str | None = None,
    targets: str | None = None,
    task: Task = "auto",
    channels: Channels = "auto",
    width: Width = 64,
    depth: Depth = 2,
    heads: Heads = 4,
    patch: Patch = 4,
    dropout: Dropout = 0.0,
) -> Workload:
    """A small vision transformer on images from an NPZ or safetensors file."""
    notes: list[str] = []
    pool = read_arrays(data, notes, inputs=inputs, targets=targets, task=task)
    pool = convert_to_images(pool, channels)
    shape, outputs = pool.stored.inputs.shape[1:], count_outputs(pool)
    model = SizedModel(
        ViT, shape, outputs, patch=patch, width=width, depth=depth, heads=heads, dropout=dropout
    )
    return make_image_workload(model, pool, notes=notes)
