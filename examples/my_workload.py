"""A workload plug-in: `kenian run SPEC --plugin examples/my_workload.py`."""

import torch
from torch import nn

from kenian_workers import Split, Workload, register_workload


@register_workload("my-workload", rates=[3e-3, 1e-2, 3e-2], steps=500)
def build_spirals(width: int = 32, noise: float = 0.1) -> Workload:
    """Classify the points of three noisy spirals."""
    generator = torch.Generator().manual_seed(0)

    def sample_spirals(count: int) -> Split:
        labels = torch.randint(3, (count,), generator=generator)
        radius = 2 * torch.rand(count, generator=generator)
        angle = 3 * radius + 2 * torch.pi * labels / 3
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return Split(points + noise * torch.randn(count, 2, generator=generator), labels)

    return Workload(
        build_model=lambda: nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
        ),
        loss_fn=nn.CrossEntropyLoss(),
        train=sample_spirals(1000),
        validation=sample_spirals(500),
        test=sample_spirals(2000),
        classification=True,
        pack_width=32,
    )
