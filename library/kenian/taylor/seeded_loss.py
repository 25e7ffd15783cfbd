"""The loss that a probe differentiates, and its ordinary gradient."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from kenian.objective import (
    Evaluation,
    Objective,
    collect_tensors,
    get_trainable_parameters,
    isolate_model,
    map_tensors,
    take_rows,
)
from kenian.taylor.overrides import GradientOverrides
from kenian.taylor.precision import is_coarser
from kenian.taylor.upcasting import Upcasting


class SeededLoss:
    """An objective on one batch, with the same buffers and random draws on every call.

    `parameters` defaults to all trainable ones. With `keep_evaluation`, the first call sets
    `evaluation`, which gives the batch's weight. If `batch` is a copy, `originals` must be the
    source tensors, because a loss may capture an input and differentiate with respect to it.
    """

    def __init__(
        self,
        objective: Objective,
        batch: Any,
        generator: torch.Generator | None = None,
        parameters: Sequence[Tensor] | None = None,
        *,
        keep_evaluation: bool = False,
        originals: Sequence[Tensor] | None = None,
    ) -> None:
        self.objective, self.model = objective, objective.model
        self.pair = objective.convert_batch(batch)
        self.parameters = parameters or [*get_trainable_parameters(self.model).values()]
        self.evaluation: Evaluation | None = None
        self.is_subset = False
        self._generator, self._keep_evaluation = generator, keep_evaluation
        self._originals = collect_tensors(self.pair) if originals is None else originals
        self._generator_state = None if generator is None else generator.get_state()

    def __call__(self, batch: Any) -> Tensor:
        """Return the loss on `batch`, a result of `copy_batch`."""
        if self._generator is not None and self._generator_state is not None:
            self._generator.set_state(self._generator_state)
        pairs = zip(self._originals, collect_tensors(batch), strict=False)
        copies = {id(original): copy for original, copy in pairs if original.requires_grad}
        with (
            isolate_model(self.model, self._generator),
            Upcasting(torch.float32, copies) if copies else nullcontext(),
            GradientOverrides(),
        ):
            if self._keep_evaluation and self.evaluation is None:
                self.evaluation = self.objective.evaluate(batch)
                self.evaluation.batch = self.pair  # computing the weight may rerun the original
                return self.evaluation.loss
            return self.objective(batch)

    def copy_batch(self, dtype: torch.dtype = torch.float32) -> Any:
        """Return a copy of the batch for one call, in `dtype` at least."""

        def copy_tensor(x: Tensor) -> Tensor:
            upcast = x.detach().to(dtype if is_coarser(x.dtype, dtype) else x.dtype, copy=True)
            return upcast.requires_grad_(x.requires_grad)

        return map_tensors(copy_tensor, self.pair)

    def take_rows(self, count: int | None) -> "SeededLoss":
        """Return the loss on the first `count` samples, or on all, with a new generator."""
        loss = SeededLoss(
            self.objective,
            self.pair if count is None else take_rows(self.pair, slice(count)),
            torch.Generator(),
            self.parameters,
            originals=self._originals if count is None else None,
        )
        loss.is_subset = count is not None
        return loss


def compute_gradients(value: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Return dense gradients, with zeros for leaves that `value` does not depend on."""
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    # A custom checkpoint runs a nested backward pass, which writes to `.grad`.
    return [
        gradient.to_dense() if leaf.grad is None else gradient.to_dense() + leaf.grad
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]
