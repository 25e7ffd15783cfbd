"""Train a classifier of scikit-learn's digits with Kenian, in an ordinary PyTorch loop."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from kenian import Kenian

STEPS, BATCH, PROBE_BATCH, TRAIN_ROWS = 500, 128, 32, 1400

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.data))
images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
labels = torch.tensor(digits.target)[order]

model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))
loss_fn = nn.CrossEntropyLoss()
optimizer = Kenian(model.parameters(), lr=1e-2, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(1, STEPS + 1):
    rows = torch.randint(TRAIN_ROWS, (BATCH,))
    inputs, targets = images[rows], labels[rows]
    optimizer.zero_grad()
    loss_fn(model(inputs), targets).backward()
    # The one line that AdamW's loop lacks. It does nothing unless a probe is due.
    optimizer.probe(model, loss_fn, (inputs[:PROBE_BATCH], targets[:PROBE_BATCH]))
    optimizer.step()
    scheduler.step()

    if step % 100 == 0:
        with torch.no_grad():
            scores, held_out = model(images[TRAIN_ROWS:]), labels[TRAIN_ROWS:]
        accuracy = (scores.argmax(dim=1) == held_out).float().mean()
        print(
            f"step {step}: held-out loss {loss_fn(scores, held_out):.4f}, accuracy {accuracy:.1%}, "
            f"correction {optimizer.diagnostics().correction_ratio:.2%} of the step"
        )
