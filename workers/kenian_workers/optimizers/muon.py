"""pytorch-optimizer's Muon, with stacked matrices and a device-dependent precision."""

import math
from typing import Any

import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5
from torch import Tensor, nn

from kenian_workers.optimizers.routing import find_convolution_weights, find_hidden_weights


def group_parameters(model: nn.Module) -> list[dict[str, Any]]:
    """Return the non-empty groups of `Muon`: matrices, stacks of matrices, and AdamW's."""
    hidden = find_hidden_weights(model)
    stacks = {weight for weight in hidden if weight.ndim == 3} - find_convolution_weights(model)
    groups = [
        (hidden - stacks, {"use_muon": True}),
        (stacks, {"use_muon": True, "stacked": True, "foreach": False}),
        (set(model.parameters()) - hidden, {"use_muon": False}),
    ]
    return [
        {"params": [p for p in model.parameters() if p in members], **options}
        for members, options in groups
        if members
    ]


class Muon(pytorch_optimizer.Muon):  # type: ignore[misc]
    """In a `stacked` group, each matrix of an `(experts, out, in)` weight is updated separately.

    The CPU orthogonalizes in float32: most CPUs emulate bfloat16, which would inflate Muon's cost.
    """

    @staticmethod
    def _orthogonalize(group: dict[str, Any], updates: list[Tensor]) -> list[Tensor]:
        def orthogonalize_matrices(matrices: Tensor) -> Tensor:
            dtype = torch.float32 if matrices.is_cpu else torch.bfloat16
            result: Tensor = zero_power_via_newton_schulz_5(
                matrices, group["ns_steps"], weights=group["ns_coeffs"], dtype=dtype
            )
            return result

        if group.get("stacked"):
            # The base class scales the step for the flattened shape, (experts, out · in).
            experts, rows, columns = updates[0].shape
            scale = math.sqrt(max(rows, columns) / max(experts, rows * columns))
            return [orthogonalize_matrices(update) * scale for update in updates]
        if updates[0].is_cpu:
            return [orthogonalize_matrices(update.flatten(1)) for update in updates]
        return list(pytorch_optimizer.Muon._orthogonalize(group, updates))
