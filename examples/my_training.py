"""An existing script as a benchmark: `kenian run SPEC --plugin examples/my_training.py`.

The five marked lines are all that changed.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from kenian_workers import register_training  # 1


@register_training("my-loop", rates=[1e-3, 1e-2], steps=200)  # 2
def train(trial, width=32):  # 3: was `def train(width=32)`
    inputs, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    inputs = inputs.float() / 16
    rows, validation, test = torch.randperm(len(labels)).split([1197, 300, 300])
    model = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10))
    optimizer = trial.build_optimizer(model)  # 4: was `torch.optim.AdamW(model.parameters())`

    def compute_loss(indices):
        return nn.functional.cross_entropy(model(inputs[indices]), labels[indices])

    for _ in range(trial.steps):  # 5: was `range(200)`
        optimizer.zero_grad()
        compute_loss(rows[torch.randint(len(rows), (64,))]).backward()
        optimizer.step()
    with torch.no_grad():
        return {"validation": compute_loss(validation), "test": compute_loss(test)}
