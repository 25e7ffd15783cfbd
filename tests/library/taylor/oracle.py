"""Reference values for slice tests: second differences of ordinary gradients, in float64."""

import math
from functools import partial

import torch

from kenian import third_order_slice
from kenian.objective import isolate_model, run_model

compute_taylor_slice = partial(third_order_slice, method="taylor")


def compute_differences(loss, parameters, direction, step=1e-4):
    """Return the slice and uᵀHu of `loss()`. `parameters` and `direction` are lists."""
    start = [p.detach().clone() for p in parameters]

    def evaluate_at(t):
        for p, origin, u in zip(parameters, start, direction, strict=True):
            p.data = origin + t * u
        value = loss()
        value.backward()  # a reentrant checkpoint allows nothing else
        gradient = [
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters
        ]
        for p in parameters:
            p.grad = None
        return [value.detach(), *gradient]

    points = zip(evaluate_at(step), evaluate_at(-step), evaluate_at(0), strict=True)
    curvature, *slices = [(a + b - 2 * c) / step**2 for a, b, c in points]
    return slices, curvature


def compute_relative_error(actual, expected):
    actual, expected = (xs.values() if isinstance(xs, dict) else xs for xs in (actual, expected))
    expected_norm = math.hypot(*(x.detach().norm() for x in expected))
    assert expected_norm > 1e-6, "the expected third derivative is zero, so the case tests nothing"
    errors = ((x - y).detach().norm() for x, y in zip(actual, expected, strict=True))
    return math.hypot(*errors) / expected_norm


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def draw_direction(model, scale=0.3):
    generator = create_generator(1)
    return {
        name: scale * torch.randn(p.shape, generator=generator, dtype=p.dtype)
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def compute_reference_slice(model, loss_fn, batch, direction, step=1e-4):
    """Return a float64 model's slice, with the random draws of `create_generator()`."""

    def compute_loss():
        with isolate_model(model, create_generator()):
            return loss_fn(run_model(model, batch[0]), batch[1])

    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    blocks = [direction.get(name, torch.zeros_like(p)).double() for name, p in parameters.items()]
    slices, _ = compute_differences(compute_loss, list(parameters.values()), blocks, step)
    return dict(zip(parameters, slices, strict=True))


def compute_nested_slice(model, loss_fn, batch, direction):
    """Return the slice by nested autograd, which treats detached values as constants.

    It is correct only for simple operations.
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with isolate_model(model, create_generator()):
        value = loss_fn(run_model(model, batch[0]), batch[1])
    for _ in range(3):
        gradients = torch.autograd.grad(value, [*parameters.values()], create_graph=True)
        value = sum(
            (x * direction[name]).sum() for name, x in zip(parameters, gradients, strict=True)
        )
    return {name: x.detach() for name, x in zip(parameters, gradients, strict=True)}


def compute_slice_error(
    model, loss_fn, batch, scale=0.3, method="taylor", oracle=compute_reference_slice
):
    """Return the relative error of `third_order_slice` from `oracle`, along a random direction."""
    direction = draw_direction(model.double(), scale)
    actual = third_order_slice(
        model, loss_fn, batch, direction, generator=create_generator(), method=method
    )
    return compute_relative_error(actual, oracle(model, loss_fn, batch, direction))


class TwoLayerModel(torch.nn.Module):
    """Two linear layers around any function from (batch, 4) to (batch, 4)."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.middle = torch.nn.Linear(3, 4), middle
        self.after = torch.nn.Linear(4, 2)
        self.double()

    def forward(self, x):
        return self.after(self.middle(self.before(x).tanh() * 2))


def create_small_batch():
    inputs = torch.randn(5, 3, generator=create_generator(), dtype=torch.float64)
    return inputs, torch.tensor([0, 1, 1, 0, 1])
