"""The workload and optimizers that the rank tests register in every process."""

import os

import torch
from torch import nn

from kenian_workers import Split, Workload, register_optimizer, register_workload
from tests.workers.toys import build_mlp, build_noisy_mlp, create_split


class ConditionalModel(nn.Module):
    """Has a layer that few rows use, and an unused layer."""

    def __init__(self):
        super().__init__()
        self.layers, self.rare, self.unused = build_mlp(), nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, inputs):
        outputs, mask = self.layers(inputs), inputs[:, 3:] > 1
        return outputs + mask * self.rare(inputs) if mask.any() else outputs


@register_workload("ranks", steps=50, batch_size=7, evaluations=2, precision="float64", clip=0.5)
def build_workload(
    noisy: bool = False, has_ignored_targets: bool = False, rejects_non_finite: bool = False
):
    inputs, targets = create_split(49, 0)
    if has_ignored_targets:
        targets[:6] = -100  # fewer than a batch, so that only a shard can lack targets

    def loss_fn(outputs, targets):
        if rejects_non_finite and not outputs.isfinite().all():
            raise RuntimeError("not a probability")
        weights = torch.tensor([1.0, 2.0, 4.0], dtype=outputs.dtype)
        return nn.functional.cross_entropy(outputs, targets, weights)

    return Workload(
        build_model=build_noisy_mlp if noisy else ConditionalModel,
        loss_fn=loss_fn,
        train=Split(inputs, targets),
        validation=create_split(30, 1),
        test=create_split(9000, 2),
        classification=True,
        augment=lambda rows, generator: rows + 0.1 * torch.randn(rows.shape, generator=generator),
    )


@register_optimizer("lbfgs")
def build_lbfgs(model, lr=0.01):
    return torch.optim.LBFGS(model.parameters(), lr, max_iter=2)


@register_optimizer("second-order")
def build_second_order(model, lr=0.01):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    optimizer.create_graph = True
    return optimizer


@register_optimizer("drifting")
def build_drifting(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr * (1 + os.getpid() / 1e7))
