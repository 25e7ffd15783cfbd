"""The `ProbeSource` of one model's optimizer, with a replica dimension of size 1."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from kenian.optim.gate_samples import Samples
from kenian.optim.probes import ByParameter, ProbeRound
from kenian.optim.settings import get_kernel_settings
from kenian.optim.slices import Moments
from kenian_kernels import Setting


class SingleSource:
    """With `uses_next_step`, the direction also covers parameters that have taken no step."""

    def __init__(
        self, optimizer: Optimizer, probe_round: ProbeRound, *, uses_next_step: bool
    ) -> None:
        self._round = probe_round
        self.averages: dict[Tensor, Tensor] = {}
        """κ̂ of each parameter that is being trained."""
        self._active: dict[Tensor, tuple[dict[str, Tensor], tuple[float, ...]]] = {}
        is_first_step = not optimizer.param_groups[0]["steps"]
        for group in optimizer.param_groups:
            lr, *betas_and_eps = get_kernel_settings(group)[: Setting.WEIGHT_DECAY]
            for param in group["params"]:
                if param.requires_grad and (state := optimizer.state.get(param)):
                    self.averages[param] = state["slice_avg"]
                    if state["step"] or uses_next_step or is_first_step:
                        last_lr = state["last_lr"] if state["step"] else lr
                        self._active[param] = state, (state["step"], last_lr, *betas_and_eps)
        self.size = sum(param.numel() for param in self.averages)

    def get_moments(self) -> list[Moments]:
        return [
            Moments(state["exp_avg"][None], state["exp_avg_sq"][None], *settings)  # type: ignore[arg-type]
            for state, settings in self._active.values()
        ]

    def get_training_gradients(self) -> list[Tensor]:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._active)
        return [g.to(self.averages[p])[None] for p, g in zip(self._active, grads, strict=True)]

    def get_samples(self) -> list[Samples]:
        return [self._round.gather_samples()]

    def compute_losses_and_gradients(self) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = self._round.compute_loss_and_gradient(self.averages)
        return loss[None], [gradients[param][None] for param in self._active]

    def key_by_parameter(self, direction: Sequence[Tensor]) -> ByParameter:
        """Return `direction` keyed by parameter, without the replica dimension."""
        return {param: tensor[0] for param, tensor in zip(self._active, direction, strict=True)}
