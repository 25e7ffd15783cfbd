import torch

import kenian_workers.workloads  # noqa: F401
from kenian_workers.plugins.registry import WORKLOADS


def build_workload(name, **settings):
    return WORKLOADS[name].build(**settings)


def read_splits(workload):
    return [x.take(slice(None)) for x in (workload.train, workload.validation, workload.test)]


def prepare_batch(workload, split):
    return workload.prepare(*split) if workload.prepare else split


def assert_same_data(first, second):
    torch.testing.assert_close(read_splits(first), read_splits(second), rtol=0, atol=1e-6)


def assert_trains(workload, steps=30):
    """Assert that sign descent lowers the loss on the first 16 training examples."""
    torch.manual_seed(0)
    model = workload.build_model()
    inputs, targets = prepare_batch(workload, workload.train.take(slice(16)))
    losses = []
    for _ in range(steps):
        loss = workload.loss_fn(model(inputs), targets)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 1e-3 * gradient.sign()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
