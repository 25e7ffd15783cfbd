"""Batched trace estimation: exact on a Krylov basis of each matrix, probed on its complement.

For a projection P, tr A = tr PA + E[uᵀAu] with u = (I - P)ε, and the same holds for each diagonal
entry, in any coordinates. A block Lanczos basis finds both ends of the spectrum at one product per
vector, where a sketch takes two. The probes are independent given the basis, so their spread is an
unbiased error estimate.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.structured.draws import RandomSource

_BASIS_FRACTION = 0.36
_MIN_RANK = 3
_MAX_BLOCK_SIZE = 16
_MIN_SQUARED_NORM = 1e-5  # a unit vector is dropped if projection leaves a smaller squared norm


type Pairs = Iterator[tuple[Tensor, Tensor]]
"""Blocks of vectors v, shaped (samples, vectors, size), and their images Av."""


class Deflation:
    """Uses up to `products` products per matrix, with a basis of at most `max_rank` vectors.

    `prototype` is (samples, size). Products are cheapest `min_width` at a time. Exhaust
    `iterate_basis()` before `iterate_probes()`.
    """

    def __init__(
        self,
        multiply: Callable[[Tensor], Tensor],
        prototype: Tensor,
        products: int,
        draws: RandomSource,
        memory: int,
        max_rank: float = math.inf,
        min_width: int = 1,
    ) -> None:
        self._multiply, self._products, self._draws = multiply, products, draws
        samples, size = prototype.shape
        max_vectors = memory // (prototype.numel() * prototype.element_size())
        self._block_size = max(1, min(_MAX_BLOCK_SIZE, max_vectors // 6))
        self.is_complete = size <= products
        rank_limit = min(products * _BASIS_FRACTION, max_rank, max_vectors / 2)
        rank = 0 if self.is_complete else int(rank_limit)
        width = 1 if rank < 8 else 2 if rank < 24 else 4 if rank < 96 else 8
        self._width = min(self._block_size, max(width, min_width))
        rank = rank // self._width * self._width if rank >= _MIN_RANK else 0
        self._basis = prototype.new_empty(samples, rank, size)

    def iterate_basis(self) -> Pairs:
        """Yield an orthonormal basis, which spans the whole space if `is_complete`."""
        basis, width = self._basis, self._width
        samples, rank, size = basis.shape
        if self.is_complete:
            for indices in torch.arange(size, device=basis.device).split(self._block_size):
                unit_vectors = functional.one_hot(indices, size).to(basis).repeat(samples, 1, 1)
                yield unit_vectors, self._multiply(unit_vectors)
        for start in range(0, rank, width):
            if not start:
                images = self._draws.draw_signs(samples, width, size)
            basis[:, start : start + width] = block = _extend_basis(basis[:, :start], images)
            yield block, (images := self._multiply(block))

    def iterate_probes(self) -> Pairs:
        """Yield independent random vectors that are orthogonal to the basis."""
        samples, rank, size = self._basis.shape
        for start in range(rank, self._products, self._block_size):
            probe_count = min(self._block_size, self._products - start)
            probes = self._draws.draw_signs(samples, probe_count, size)
            if rank:
                _project_out(self._basis, probes)
            yield probes, self._multiply(probes)


def iterate_single_pairs(pairs: Pairs) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield one vector and its image at a time, as (samples, size)."""
    for vectors, images in pairs:
        yield from zip(vectors.unbind(1), images.unbind(1), strict=True)


def _extend_basis(basis: Tensor, block: Tensor) -> Tensor:
    """Return orthonormal or zero rows that span what `block` adds to the basis."""
    if basis.shape[1]:  # for a symmetric matrix, nearly all the overlap is with two blocks
        _project_out(basis[:, -2 * block.shape[1] :], block)
    norms = block.norm(dim=-1, keepdim=True)
    block = _orthonormalize_rows(block.div_(norms.clamp_min(torch.finfo(block.dtype).tiny)))
    for _ in range(4):
        overlap = _project_out(basis, block)
        block = _orthonormalize_rows(block)
        if not overlap > 0.5:
            break
    return block


def _project_out(basis: Tensor, block: Tensor) -> float:
    """Project `basis` out of `block` in place, and return the maximum removed norm."""
    overlaps = block @ basis.mT
    block.baddbmm_(overlaps, basis, alpha=-1)
    return float(overlaps.flatten(1).norm(dim=1).max())


def _orthonormalize_rows(block: Tensor) -> Tensor:
    eigenvalues, eigenvectors = torch.linalg.eigh((block @ block.mT).nan_to_num_())
    scales = torch.where(eigenvalues > _MIN_SQUARED_NORM, eigenvalues.rsqrt(), 0)
    whitened: Tensor = (eigenvectors * scales[:, None]).mT @ block
    return whitened
