"""A model's curvature matrix over all of its data, one chunk of a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kenian.curvature.additivity import can_split
from kenian.curvature.derivatives import Product, Vector
from kenian.curvature.errors import UnsupportedModelError, create_no_targets_error
from kenian.curvature.intervals import Floats
from kenian.curvature.linearized.mode import Linearizing
from kenian.curvature.operators.base import Operator, Products, to_floats
from kenian.curvature.operators.graph import BatchChunk, Graph, create_differences
from kenian.curvature.operators.graph_meter import GraphMeter, GraphTooLargeError
from kenian.curvature.operators.routes import Route, find_route, require_finite
from kenian.curvature.options import OperatorName
from kenian.curvature.problem import Problem
from kenian.curvature.survey import split_batch
from kenian.objective import Batch, count_rows
from kenian.objective.errors import is_out_of_memory

_FINITE_DIFFERENCE_EPSILON = 1e-7


@dataclass(frozen=True)
class _Chunk:
    """`scale` times `product` is the chunk's matrix, and `total` its loss, summed over targets."""

    product: Product
    scale: float
    total: float
    count: float
    is_sum: bool
    graph_bytes: int


class ModelOperator(Operator):
    """The matrix `name` of `problem`. Every rank must make the same calls.

    Half of `problem.memory` is for vectors, and a quarter for the graph in use. The last quarter,
    and any vector memory that the solver does not reserve, caches graphs between products. A batch
    whose graph does not fit is split, unless that would change the matrix.
    """

    def __init__(self, problem: Problem, name: OperatorName, route: Route | None = None) -> None:
        shapes = {name: tuple(p.shape) for name, p in problem.parameters.items()}
        super().__init__(shapes, problem.prototype.to(problem.result_dtype), problem.memory // 2)
        self.problem, self.name = problem, name
        self.weight = 0.0  # the loss's divisor, known after the first product
        self._parameters = list(problem.parameters.values())
        self._max_graph_bytes = self._cache_capacity = problem.memory // 4
        self._cached_bytes = 0
        # By batch and start fraction, a chunk and its fraction. Only a batch's prefix is cached.
        self._cache: dict[tuple[int, float], tuple[float, _Chunk]] = {}
        self._max_fractions: dict[int, float] = {}  # by batch: the largest fraction that fits
        self._is_splittable: bool | None = None
        if route is None or (route.is_linearized is None and not route.fault):
            route = find_route(problem, name, try_linearized=True)
        self.route = route
        self.notes = list(problem.notes)
        if route.fault:
            self.epsilon = max(self.epsilon, _FINITE_DIFFERENCE_EPSILON)
            self.notes.append(f"Products are finite differences in float64, because {route.fault}.")

    def reserve_vectors(self, count: int) -> None:
        unused_bytes = max(0, self.memory - count * self.size * self.prototype.element_size())
        self._cache_capacity = self._max_graph_bytes + unused_bytes

    def _add_products(self, vectors: Tensor, rows: Tensor) -> Products:
        ranks = self.problem.ranks
        with self.problem.activate():
            rank_results = ranks.gather_or_raise(lambda: self._multiply_shard(vectors, rows))
        forms, counts, totals, is_sum = zip(*rank_results, strict=True)
        count = float(np.concatenate(counts).sum())
        if not count:
            raise create_no_targets_error(self.problem.batch_count)
        self.weight = 1.0 if any(is_sum) else count
        self.shares = np.concatenate(counts) / count
        previous, self.loss = self.loss, sum(totals) / self.weight
        if previous is not None and not math.isclose(
            previous, self.loss, rel_tol=1e-3, abs_tol=1e-6
        ):
            raise UnsupportedModelError(
                f"the loss changed from {previous:.6g} to {self.loss:.6g} between two products, so "
                "they are of different matrices. The model keeps state outside its buffers, or "
                "draws from a generator of its own"
            )
        by_batch = np.concatenate(forms).T / self.weight
        return Products(ranks.sum_over_ranks(rows).div_(self.weight), by_batch)

    def _multiply_shard(self, vectors: Tensor, rows: Tensor) -> tuple[Floats, Floats, float, bool]:
        """Add this rank's products to `rows`. Return vᵀAv and counts by batch, and the loss."""
        batch_count = len(self.problem.batches)
        cumulative_forms = vectors.new_zeros(batch_count + 1, len(vectors))
        counts, total, is_sum = np.zeros(batch_count), 0.0, False
        for index in range(batch_count):
            for start, chunk_fraction, chunk in self._iterate_chunks(index):
                counts[index] += chunk.count
                total, is_sum = total + chunk.total, is_sum or chunk.is_sum
                for row, vector in enumerate(vectors):
                    self._add_product(chunk, vector, rows[row])
                    fraction = (index + start + chunk_fraction * row / len(vectors)) / batch_count
                    self.on_progress(self.products + fraction * len(vectors))
                del chunk  # or its graph would live while the next one is built
            for row, vector in enumerate(vectors):
                cumulative_forms[index + 1, row] = rows[row] @ vector
        return np.diff(to_floats(cumulative_forms), axis=0), counts, total, is_sum

    def _add_product(self, chunk: _Chunk, vector: Tensor, row: Tensor) -> None:
        blocks = zip(vector.split(self.sizes), self._parameters, strict=True)
        images = chunk.product([block.view(p.shape).to(p) for block, p in blocks])
        for block, image in zip(row.split(self.sizes), images, strict=True):
            if image is not None:
                block.view(image.shape).add_(image.to(block), alpha=chunk.scale)

    def _iterate_chunks(self, index: int) -> Iterator[tuple[float, float, _Chunk]]:
        """Yield a batch's chunks, each with the fraction of the batch before it and its own."""
        start = 0.0
        while (cached := self._cache.get((index, start))) is not None:
            yield start, cached[0], cached[1]
            start += cached[0]
        cached_end, start = start, 0.0
        pending = [(1.0, self.problem.batches[index])] if cached_end < 1 else []
        while pending:
            chunk_fraction, rows = pending.pop()
            if start + chunk_fraction <= cached_end:
                start += chunk_fraction
                continue
            halves = split_batch(rows) if self._is_splittable is not False else []
            if halves and (
                start < cached_end or chunk_fraction > self._max_fractions.get(index, 1)
            ):
                pending += [(chunk_fraction / 2, half) for half in reversed(halves)]
                continue
            try:
                chunk = self._linearize_chunk(
                    index, rows, self._max_graph_bytes if halves else math.inf
                )
            except (GraphTooLargeError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and not (halves and is_out_of_memory(error)):
                    raise
            else:
                if chunk is not None:
                    fits = self._cached_bytes + chunk.graph_bytes <= self._cache_capacity
                    if fits and start == cached_end:
                        self._cache[index, start] = chunk_fraction, chunk
                        self._cached_bytes += chunk.graph_bytes
                        cached_end += chunk_fraction
                    yield start, chunk_fraction, chunk
                    del chunk
                start += chunk_fraction
                continue
            if self._is_splittable is None:
                self._is_splittable = can_split(self.problem, index)
            if self._is_splittable:
                self._max_fractions[index] = chunk_fraction / 2
            pending.append((chunk_fraction, rows))

    def _linearize_chunk(self, index: int, batch: Batch, max_bytes: float) -> _Chunk | None:
        if count_rows(batch) == 0:
            return None
        meter = GraphMeter(self._parameters, max_bytes)
        batch_chunk, differences = BatchChunk(self.problem, self.name, index, batch), None
        with meter:
            if self.route.fault:
                differences, graph = create_differences(batch_chunk, torch.float64)
            else:
                linearizing = Linearizing(meter.add) if self.route.is_linearized else None
                graph = Graph(batch_chunk, self._parameters, True, linearizing)
        evaluation = graph.evaluation
        if not (count := float(evaluation.count)):
            return None
        weight = 1.0 if evaluation.is_sum else count
        total = weight * require_finite(evaluation.loss, index)
        with meter:
            jvp = graph.jvp if differences is None else differences.compute_first

        def multiply_vector(vector: Vector) -> Vector:
            return graph.complete_product(jvp(vector))

        product = jvp if self.name == "hessian" else multiply_vector
        scale = weight**2 if self.name == "empirical_fisher" else weight
        graph_bytes = meter.size + self.size * self.prototype.element_size()
        return _Chunk(product, scale, total, count, evaluation.is_sum, graph_bytes)
