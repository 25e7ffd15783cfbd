"""Diagonals and traces from dense derivatives, and wrappers of the structured estimator."""

from unittest import mock

import torch
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian import estimate_diagonal, estimate_trace
from kenian.objective import isolate_model, run_model

EXACT_BUDGET = 10**6
"""A budget at which a small model's diagonal is computed exactly."""


def estimate_structured_trace(
    model, loss_fn, batches, operator="hessian", budget=EXACT_BUDGET, **options
):
    options |= {"operator": operator, "budget": budget}
    return estimate_trace(model, loss_fn, batches, method="structured", **options)


def estimate_structured_diagonal(model, loss_fn, batches, operator="hessian"):
    """Force the structured method, although this budget allows one product per parameter."""
    with mock.patch("kenian.curvature.diagonal._fits_first_round", return_value=False):
        diagonal = estimate_diagonal(
            model, loss_fn, batches, operator=operator, budget=EXACT_BUDGET
        )
    assert (diagonal.method, diagonal.exact) == ("structured", True)
    return diagonal


def compute_jacobian(outputs, inputs):
    """Return the Jacobian, shaped (outputs.numel(), inputs.numel())."""
    if not outputs.requires_grad:
        return outputs.new_zeros(outputs.numel(), inputs.numel())
    rows = [
        grad(y, inputs, retain_graph=True, materialize_grads=True)[0] for y in outputs.flatten()
    ]
    return torch.stack(rows).reshape(outputs.numel(), -1)


def compute_dense_traces(*args, **options):
    return {
        name: float(block.sum())
        for name, block in compute_dense_diagonals(*args, **options).items()
    }


def compute_dense_diagonals(model, loss_fn, batch, operator="hessian", index=0):
    """Return each parameter's diagonal for one batch, with the dropout seed `index`."""
    inputs, targets = batch
    with isolate_model(model, torch.Generator().manual_seed(index)), sdpa_kernel(SDPBackend.MATH):
        outputs = run_model(model, inputs)
    loss = loss_fn(outputs, targets)
    if operator != "hessian":
        (output_gradient,) = grad(loss, outputs, create_graph=True)
        metric = compute_jacobian(output_gradient, outputs)
        if operator == "empirical_fisher":
            metric = torch.block_diag(
                *(torch.outer(g, g) for g in output_gradient.detach().flatten(1))
            )
            metric *= (targets != -100).sum()
    diagonals = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if operator == "hessian":
            (gradient,) = grad(loss, parameter, create_graph=True, materialize_grads=True)
            diagonal = compute_jacobian(gradient, parameter).diagonal()
        else:
            columns = compute_jacobian(outputs, parameter)
            diagonal = (columns * (metric @ columns)).sum(0)
        diagonals[name] = diagonal.view(parameter.shape)
    return diagonals
