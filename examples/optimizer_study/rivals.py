"""A plug-in of LookSAM, and of a control: Kenian with random signs on its slice."""

import torch
from torch import nn

from kenian import Kenian
from kenian.optim import AdamW
from kenian_workers import register_optimizer


class LookSAM(torch.optim.Optimizer):
    """Liu et al., arXiv:2203.02714, around AdamW.

    Every `interval` steps it takes SAM's step, and keeps the part of SAM's gradient that is
    orthogonal to the plain one. In between it adds that part, at `alpha` times the gradient's norm.
    """

    def __init__(self, params, rho, alpha, interval, **settings):
        self.base = AdamW(params, **settings)
        super().__init__(self.base.param_groups, {})
        self.rho, self.alpha, self.interval = rho, alpha, interval
        self.steps, self.orthogonal = 0, None

    @torch.no_grad()
    def step(self, closure):
        params = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        gradients = flatten_tensors(p.grad for p in params)
        if self.steps % self.interval == 0:
            weights = flatten_tensors(params)
            assign_vector(params, weights + self.rho * normalize_vector(gradients))
            with torch.enable_grad():
                closure()
            assign_vector(params, weights)
            sharp = flatten_tensors(p.grad for p in params)
            self.orthogonal = normalize_vector(
                sharp - sharp.dot(normalize_vector(gradients)) * normalize_vector(gradients)
            )
        else:
            assign_vector(
                [p.grad for p in params],
                gradients + self.alpha * gradients.norm() * self.orthogonal,
            )
        self.steps += 1
        self.base.step()


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def normalize_vector(vector):
    return nn.functional.normalize(vector, dim=0)


def assign_vector(tensors, vector):
    for tensor, component in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(component.view_as(tensor))


@register_optimizer("looksam", tune={"alpha": {"low": 0.05, "high": 0.7, "log": True}})
def build_looksam(model, lr=1e-3, weight_decay=1e-2, rho=0.1, alpha=0.5, interval=5):
    """SAM whose second gradient is taken only every few steps."""
    return LookSAM(model.parameters(), rho, alpha, interval, lr=lr, weight_decay=weight_decay)


class RandomSigns(Kenian):
    def _finish_round(self, probe_round):
        super()._finish_round(probe_round)
        for state in self.state.values():
            state["slice_avg"].mul_(torch.randint_like(state["slice_avg"], 2) * 2 - 1)


@register_optimizer("random-signs", tune={"cap": {"low": 0.05, "high": 1, "log": True}})
def build_random_signs(model, lr=1e-3, weight_decay=1e-2, cap=0.2):
    """The default rule, with the signs of κ̂ drawn anew at each probe."""
    settings = {"weight_decay": weight_decay, "correction_cap": cap, "seed": torch.initial_seed()}
    return RandomSigns(model.parameters(), lr, **settings)
