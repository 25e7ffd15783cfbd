"""Settings of every arm that the trainer reads and does not pass to the optimizer."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

import kenian
from kenian.objective import Batch, LossFn
from kenian_workers.plugins.settings import Bounds
from kenian_workers.plugins.workload import Decay, Fraction


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """An arm's schedule overrides. None selects the workload's value."""

    warmup: Fraction | None = None
    schedule: Decay | None = None


@dataclass(frozen=True, kw_only=True)
class Betas:
    """Overrides of `betas[0]` and `betas[1]`, so that a search can vary each separately."""

    beta1: Annotated[float, Bounds(at_least=0, below=1)] | None = None
    beta2: Annotated[float, Bounds(at_least=0, below=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """`trace_penalty` is the weight of the Hessian's trace in the loss; 0 turns it off."""

    trace_penalty: Annotated[float, Bounds(at_least=0)] = 0.0
    trace_penalty_method: Literal["hutchinson", "coloring"] = "hutchinson"
    trace_penalty_probes: Annotated[int, Bounds(at_least=1, at_most=1024)] = 1
    trace_penalty_distance: Annotated[int, Bounds(at_least=0, at_most=64)] = 1

    def compute_term(self, model: nn.Module, loss_fn: LossFn, batch: Batch, seed: int) -> Tensor:
        """Return the weighted estimate of the Hessian's trace, differentiable in the weights."""
        estimate = kenian.trace_penalty(
            model,
            loss_fn,
            batch,
            method=self.trace_penalty_method,
            probes=self.trace_penalty_probes,
            distance=self.trace_penalty_distance,
            generator=torch.Generator().manual_seed(seed),
        )
        return self.trace_penalty * estimate
