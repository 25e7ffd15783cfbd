"""A small problem, a training loop, and the published rule written out on one flat vector."""

from functools import partial

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.testing import assert_close

from kenian.optim import Kenian

LOSS = functional.cross_entropy
make_ungated = partial(Kenian, gate="none")
ANY_LOSS = {"fitted_ratio": 100.0}
"""The default gate then depends only on the samples, and opens within a test's few steps."""


def make_model(dropout=0.0, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 3)
    return nn.Sequential(*layers).to(dtype)


def make_batch(step, dtype=torch.float64):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(12, 4, generator=generator, dtype=torch.float64)
    return inputs.to(dtype), torch.randint(3, (12,), generator=generator)


def train_model(model, optimizer, steps, scheduler=None):
    """Take one step for each index in `steps`, which seeds the step's batch and dropout."""
    prototype = next(model.parameters())
    for step in steps:
        inputs, targets = (t.to(prototype.device) for t in make_batch(step, prototype.dtype))
        torch.manual_seed(step)
        model.zero_grad()
        LOSS(model(inputs), targets).backward()
        if hasattr(optimizer, "probe"):
            optimizer.probe(model, LOSS, (inputs[:6], targets[:6]))
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def assert_same_weights(actual, expected, tolerance=0.0):
    assert_close(actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def run_published_rule(model, rates, cap, interval, slice_beta=0.95):
    """Return the final parameters for the learning rates `rates`, by finite-difference slices."""
    shapes = {name: param.shape for name, param in model.named_parameters()}

    def compute_gradient(theta, inputs, targets):
        theta = theta.clone().requires_grad_()
        chunks = theta.split([shape.numel() for shape in shapes.values()])
        named = {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}
        return torch.autograd.grad(LOSS(functional_call(model, named, inputs), targets), theta)[0]

    theta, h = flatten_tensors(model.parameters()), 3e-4
    m = v = average = torch.zeros_like(theta)
    base = compute_gradient(theta, *make_batch(0))
    for step, lr in enumerate(rates):
        inputs, targets = make_batch(step)
        if step % interval == 0 and base.any():
            u = base / base.norm()
            up, mid, down = (
                compute_gradient(theta + t * u, inputs[:6], targets[:6]) for t in (h, 0, -h)
            )
            average = slice_beta * average + (1 - slice_beta) * (up - 2 * mid + down) / h**2
        grad = compute_gradient(theta, inputs, targets)
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        d = (v / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
        base = -lr * m / (1 - 0.9 ** (step + 1)) / d
        s = min(base @ base / 2, cap * ((base**2 @ d) / ((average / d) ** 2 @ d)).sqrt())
        theta = theta * (1 - 0.01 * lr) + base - s * average / d * (lr > 0)
    return theta
