"""Full-batch training rises to the edge of stability and stays there.

    python examples/edge_of_stability.py [FIGURE.png]

Under gradient descent the sharpness settles near 2 / lr (Cohen et al., arXiv:2103.00065). Under
Adam with β₁ = 0.9 the preconditioned sharpness settles near 38 / lr (arXiv:2207.14484).
"""

import statistics
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from kenian import CurvatureMonitor

RUNS = {"gradient descent": (torch.optim.SGD, 0.2), "Adam": (torch.optim.Adam, 0.003)}
STEPS, INTERVAL, SAMPLE_COUNT = 2000, 50, 256


def train_with_monitor(name: str, seed: int = 0) -> CurvatureMonitor:
    """Train a tanh network on handwritten digits, and return the monitor that followed it."""
    images, labels = (torch.tensor(array[:SAMPLE_COUNT]) for array in load_digits(return_X_y=True))
    inputs = ((images - images.mean(0)) / images.std()).float()
    targets = nn.functional.one_hot(labels).float()
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10)
    )
    optimizer_type, lr = RUNS[name]
    optimizer = optimizer_type(model.parameters(), lr=lr)

    def compute_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs - targets).square().sum(1).mean()

    monitor = CurvatureMonitor(model, compute_loss, (inputs, targets), optimizer=optimizer)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        compute_loss(model(inputs), targets).backward()
        optimizer.step()
        if step == 1 or step % INTERVAL == 0:
            monitor.measure(step)
    return monitor


def compute_plateau(monitor: CurvatureMonitor) -> float:
    """Return the median preconditioned sharpness over the second half of the run."""
    records = monitor.records[len(monitor.records) // 2 :]
    return statistics.median(record.preconditioned_sharpness for record in records)


def main() -> None:
    monitors = {name: train_with_monitor(name) for name in RUNS}
    for name, monitor in monitors.items():
        threshold = monitor.records[-1].stability_threshold
        print(f"{name}: settles at {compute_plateau(monitor):,.2f}, threshold {threshold:,.2f}")
    if len(sys.argv) > 1:
        from matplotlib import pyplot

        figure, columns = pyplot.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
        for axes, (name, monitor) in zip(columns, monitors.items(), strict=True):
            monitor.plot(axes).set_xlabel(f"step of {name}")
        figure.savefig(sys.argv[1])


if __name__ == "__main__":
    main()
