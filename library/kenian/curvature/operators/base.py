"""The matrix interface of the estimators that use only products."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.errors import UndefinedCurvatureError
from kenian.curvature.intervals import Floats


class Products(NamedTuple):
    """`rows[i]` is A vᵢ, and `by_batch[i, b]` is batch b's term of vᵢᵀA vᵢ."""

    rows: Tensor
    by_batch: Floats


class Operator(ABC):
    """A symmetric matrix over concatenated, named blocks of coordinates.

    `prototype` has the dtype and device of its vectors, and `memory` is their limit in bytes.
    `shares`, each batch's fraction of the data, and `loss` are known after the first product.
    """

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], prototype: Tensor, memory: int
    ) -> None:
        self.shapes = dict(shapes)
        self.sizes = [torch.Size(shape).numel() for shape in shapes.values()]
        self.size = sum(self.sizes)
        self.prototype = prototype
        self.epsilon = torch.finfo(prototype.dtype).eps  # the relative precision of a product
        self.memory = memory
        self.products = 0
        self.shares: Floats = np.ones(1)
        self.loss: float | None = None
        self.notes: list[str] = []
        self.on_progress: Callable[[float], None] = lambda products: None

    def multiply(self, vectors: Tensor, out: Tensor | None = None) -> Products:
        """Multiply each row of `vectors`, into `out` if it is given, and add to `products`."""
        products = self._add_products(
            vectors, torch.zeros_like(vectors) if out is None else out.zero_()
        )
        if not np.isfinite(products.by_batch).all():
            raise UndefinedCurvatureError("a product with the matrix is not finite")
        self.products += len(vectors)
        self.on_progress(self.products)
        return products

    @abstractmethod
    def _add_products(self, vectors: Tensor, rows: Tensor) -> Products:
        """Add the products to `rows`, which are zero."""

    def compute_quadratic_forms(self, vectors: Tensor) -> tuple[Floats, Floats]:
        """Return each row's vᵀAv, split by block and split by batch."""
        rows, by_batch = self.multiply(vectors)
        blocks = rows.mul_(vectors).split(self.sizes, 1)
        return to_floats(torch.stack([block.sum(1) for block in blocks], 1)), by_batch

    def split_vector(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of a flat vector in the blocks' shapes."""
        blocks = zip(self.shapes.items(), vector.split(self.sizes), strict=True)
        return {name: block.view(shape) for (name, shape), block in blocks}

    def flatten_vector(self, vector: Any, argument: str) -> Tensor:
        """Return a user's vector, flat or by block name, as a flat tensor like `prototype`."""
        return flatten_vector(vector, self.shapes, argument).to(self.prototype)

    def reserve_vectors(self, count: int) -> None:  # noqa: B027
        """Declare that the solver holds only `count` vectors, so that graphs may use the rest."""

    def count_fitting_probes(self, vectors_per_probe: int) -> int:
        """Return how many probes fit in `memory` at once; at least 1."""
        return max(
            1, self.memory // (vectors_per_probe * self.size * self.prototype.element_size())
        )


def to_floats(values: Tensor) -> Floats:
    return values.to("cpu", torch.float64).numpy()


def flatten_vector(vector: Any, shapes: Mapping[str, tuple[int, ...]], argument: str) -> Tensor:
    """Validate a vector, flat or with one tensor for each of `shapes`, and return it flat.

    Names outside `shapes`, such as those of frozen parameters, are ignored. Errors name `argument`.
    """
    if isinstance(vector, Mapping):
        for name, shape in shapes.items():
            if name not in vector or tuple(vector[name].shape) != shape:
                actual = f"shape {tuple(vector[name].shape)}" if name in vector else "no entry"
                raise ValueError(f"{argument} has {actual} for {name!r}, whose shape is {shape}")
        blocks = [torch.as_tensor(vector[name]).detach().flatten() for name in shapes]
        flat = torch.cat([block.to(blocks[0].device) for block in blocks])
    else:
        flat = torch.as_tensor(vector).detach()
    size = sum(math.prod(shape) for shape in shapes.values())
    if flat.shape != (size,) or flat.is_complex():
        raise ValueError(
            f"{argument} must be a real vector of {size:,} elements or a mapping by parameter "
            f"name, not {flat.dtype} of shape {tuple(flat.shape)}"
        )
    if not flat.isfinite().all():
        raise ValueError(f"{argument} is not finite")
    return flat
