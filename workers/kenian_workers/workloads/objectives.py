"""Workloads by objective: classification, regression and next-token prediction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kenian_workers.data.pool import ExamplePool
from kenian_workers.data.scaling import Scaler
from kenian_workers.data.splits import Splits
from kenian_workers.models import MLP, ViT
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.sizes import SizedModel


def make_mlp_workload(
    pool: ExamplePool, *, width: int, depth: int, dropout: float, notes: Sequence[str] = ()
) -> Workload:
    """Return an MLP workload on vectors, scaled per feature, or on flattened images."""
    if pool.stored.inputs.ndim > 2:
        pool = replace(pool.with_inputs(pool.stored.inputs.flatten(1)), fit=_fit_global_scaler)
    splits = pool.create_splits()
    features = splits.train.take(slice(1)).inputs.numel()
    model = SizedModel(
        MLP, features, count_outputs(pool), width=width, depth=depth, dropout=dropout
    )
    return _make_supervised_workload(model, pool, splits, notes=list(notes))


def make_image_workload(
    model: SizedModel,
    pool: ExamplePool,
    *,
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None,
    notes: Sequence[str] = (),
) -> Workload:
    """Return a workload on images, which are scaled per channel."""
    embeddings = ["embedding", "positions"] if model.build.func is ViT else None
    return _make_supervised_workload(
        model, pool, pool.create_splits(), augment=augment, embeddings=embeddings, notes=list(notes)
    )


def make_language_workload(
    build_model: Callable[[], nn.Module],
    splits: Splits,
    get_splits: Callable[[int], Splits] | None = None,
    notes: Sequence[str] = (),
    pack_width: int | None = None,
) -> Workload:
    """Return a workload whose model maps tokens to the logits of each next token."""
    workload = Workload(
        build_model=build_model,
        loss_fn=compute_next_token_loss,
        **splits._asdict(),
        classification=True,
        prepare=_cast_tokens,
        pack_width=pack_width,
        notes=list(notes),
    )
    return add_seeded_splits(workload, get_splits) if get_splits else workload


def add_seeded_splits(workload: Workload, get_splits: Callable[[int], Splits]) -> Workload:
    return replace(workload, resplit=lambda seed: replace(workload, **get_splits(seed)._asdict()))


def count_outputs(pool: ExamplePool) -> int:
    return pool.classes or pool.stored.targets.shape[1]


def compute_next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _cast_tokens(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return inputs.long(), targets.long()


def _fit_global_scaler(train: Tensor) -> Scaler:
    scale = Scaler.fit(train.unsqueeze(1))
    return Scaler(scale.mean[0], scale.deviation[0])


def _make_supervised_workload(
    model: SizedModel, pool: ExamplePool, splits: Splits, **fields: Any
) -> Workload:
    """Return a workload with cross-entropy loss if `pool` has classes, and otherwise with MSE."""
    workload = Workload(
        build_model=model.build,
        loss_fn=F.cross_entropy if pool.classes else F.mse_loss,
        **splits._asdict(),
        classification=pool.classes is not None,
        pack_width=None,
        **fields,
    )
    return add_seeded_splits(workload, pool.create_splits) if pool.splits_by_seed else workload
