"""Random augmentation of training images."""

import torch
from torch import Tensor

PADDING = 4


def crop_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image by up to `PADDING` pixels with reflection padding, and flip it at random.

    `images` has the shape (..., channels, rows, columns). Each is flipped with probability 0.5.
    """

    def draw_integers(low: int, high: int) -> Tensor:
        shape = (*images.shape[:-3], 1, 1, 1)
        values = torch.randint(low, high + 1, shape, generator=generator, device=generator.device)
        return values.to(images.device)

    def make_shifted_indices(size: int) -> Tensor:
        indices = torch.arange(size, device=images.device) + draw_integers(-PADDING, PADDING)
        return size - 1 - (size - 1 - indices.abs()).abs()

    rows = make_shifted_indices(images.shape[-2]).mT
    columns = make_shifted_indices(images.shape[-1])
    columns = torch.where(draw_integers(0, 1).bool(), columns.flip(-1), columns)
    return images.gather(-2, rows.expand_as(images)).gather(-1, columns.expand_as(images))
