"""The estimator's random vectors, from one seed."""

import itertools
import math

import torch
from torch import Tensor

from kenian.curvature.probes import draw_signs


class RandomSource:
    """Successive independent draws, with the dtype and device of `prototype`."""

    def __init__(self, seed: int, prototype: Tensor) -> None:
        self._seed, self._prototype = seed, prototype
        self._indices = itertools.count()
        self._generator = torch.Generator(prototype.device).manual_seed(seed)

    def draw_signs(self, *shape: int) -> Tensor:
        index = [next(self._indices)]
        return draw_signs(self._seed, index, math.prod(shape), self._prototype).view(shape)

    def draw_scales(self, sample_count: int) -> Tensor:
        """Return a power of two for each sample. It scales exactly, so checks can be strict."""
        signs = self.draw_signs(sample_count)
        return signs * 2 ** (torch.arange(sample_count).to(signs) % 5 - 2)

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return values of unit variance that, unlike signs, never cancel exactly by chance."""
        return self._prototype.new_empty(shape).uniform_(
            -(3**0.5), 3**0.5, generator=self._generator
        )
