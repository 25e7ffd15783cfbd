"""Standardization to zero mean and unit variance, fitted on the training split only."""

from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class Scaler:
    """The mean and standard deviation of each feature or channel (dimension 1 of a batch)."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def fit(cls, examples: Tensor) -> "Scaler":
        """Fit in float64, a chunk at a time. A constant feature is centred and not scaled."""
        reduced_dims = [0, *range(2, examples.ndim)]
        offset = examples[:1].double().mean(reduced_dims, keepdim=True)
        total, square_sum = torch.zeros_like(offset), torch.zeros_like(offset)
        for chunk in examples.split(max(1, CHUNK_VALUES // examples[0].numel())):
            shifted = chunk.double() - offset
            total += shifted.sum(reduced_dims, keepdim=True)
            square_sum += shifted.square_().sum(reduced_dims, keepdim=True)
        count = examples.numel() // examples.shape[1]
        deviation = (square_sum / count - (total / count).square()).clamp_(min=0).sqrt_()
        return cls((offset + total / count)[0], torch.where(deviation > 0, deviation, 1.0)[0])

    def __call__(self, examples: Tensor) -> Tensor:
        """Scale to float32. Float64 is scaled first, so a large offset loses no precision."""
        is_float64 = examples.dtype == torch.float64
        values = examples.to(torch.float64 if is_float64 else torch.float32, copy=True)
        return values.sub_(self.mean.to(values)).div_(self.deviation.to(values)).float()
