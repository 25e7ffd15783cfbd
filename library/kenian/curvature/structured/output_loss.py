"""The loss as a function of the model's outputs: its gradient and each sample's Hessian.

Both come from differentiating the loss itself, so ignored targets, class weights, smoothing,
shifted labels and custom losses need no special case.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kenian.curvature.derivatives import compute_vjp, require_second_derivative
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.model_loss_split import ModelLossSplit
from kenian.curvature.structured.draws import RandomSource
from kenian.curvature.structured.summaries import require_samples_first


class OutputLoss:
    """Vectors are (samples, outputs), concatenating the tensors that the loss reads."""

    def __init__(self, split: ModelLossSplit, samples: int, empirical: bool) -> None:
        """With `empirical`, each sample's outer product of gradients replaces its Hessian."""
        self.samples, self._empirical, total = samples, empirical, split.evaluation.total
        gradients = compute_vjp([total], split.leaves, [torch.ones_like(total)], keep=True)
        require_second_derivative(gradients)
        used_indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        self.outputs = [split.sources[index] for index in used_indices]
        self._leaves = [split.leaves[index] for index in used_indices]
        for output in self.outputs:
            require_samples_first(output, samples)
            if empirical and len(output) != samples:
                raise UnsupportedModelError("the outputs do not have one row for each sample")
        blocks = [gradient for gradient in gradients if gradient is not None]
        self._attached_gradient = self.join(blocks) if blocks else total.new_zeros(samples, 0)
        self.gradient = self._attached_gradient.detach()
        self.width = self.gradient.shape[1]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        flat = [block.reshape(self.samples, -1) for block in blocks]
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)

    def split(self, vector: Tensor) -> list[Tensor]:
        blocks = vector.split([output.numel() // self.samples for output in self.outputs], 1)
        return [block.reshape(out.shape) for block, out in zip(blocks, self.outputs, strict=True)]

    def multiply_hessian(self, vector: Tensor) -> Tensor:
        """Multiply by the loss's Hessian."""
        if not self._attached_gradient.requires_grad:
            return torch.zeros_like(vector)
        blocks = compute_vjp([self._attached_gradient], self._leaves, [vector])
        pairs = zip(blocks, self._leaves, strict=True)
        return self.join(
            [torch.zeros_like(leaf) if block is None else block for block, leaf in pairs]
        )

    def multiply_metric(self, vector: Tensor) -> Tensor:
        """Multiply by the matrix M in the operator's term JᵀMJ."""
        if self._empirical:
            return self.gradient * (self.gradient * vector).sum(1, keepdim=True)
        return self.multiply_hessian(vector)

    def attach_curvature(self, cotangent: Tensor) -> Tensor:
        """Return `cotangent` with the derivative M with respect to the outputs."""
        apply: Callable[..., Tensor] = _AttachCurvature.apply
        return apply(self, cotangent, self.join(self.outputs))

    def require_separable(self, draws: RandomSource) -> None:
        """Raise `UnsupportedModelError` if the loss's Hessian couples two samples."""
        probe = draws.draw_uniform(self.samples, self.width)
        scales = draws.draw_scales(self.samples)[:, None]
        expected = self.multiply_hessian(probe) * scales
        error = (self.multiply_hessian(probe * scales) - expected).norm()
        if error > 100 * torch.finfo(probe.dtype).eps * expected.norm():
            raise UnsupportedModelError("the loss couples the samples of a batch")

    def compute_hessians(self) -> Tensor:
        """Return each sample's M, as (samples, outputs, outputs)."""
        unit_vectors = torch.eye(self.width).to(self.gradient)
        columns = [self.multiply_hessian(unit.expand_as(self.gradient)) for unit in unit_vectors]
        return torch.stack(columns, 1)

    def iterate_factors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs (λ, v) with M = Σ λ vvᵀ for each sample, without softmax's null direction."""
        if self._empirical:
            yield self.gradient.new_ones(self.samples), self.gradient
            return
        hessians = self.compute_hessians()
        if not hessians.isfinite().all():
            raise UnsupportedModelError("the loss's second derivative is not finite")
        eigenvalues, eigenvectors = torch.linalg.eigh(hessians)
        tolerance = 8 * torch.finfo(eigenvalues.dtype).eps * eigenvalues.abs().max()
        for value, vector in zip(eigenvalues.unbind(-1), eigenvectors.unbind(-1), strict=True):
            if (value.abs() > tolerance).any():
                yield value, vector


class _AttachCurvature(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: OutputLoss, cotangent: Tensor, _: Tensor) -> Tensor:
        ctx.loss = loss
        return cotangent.detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.loss.multiply_metric(tangent)
