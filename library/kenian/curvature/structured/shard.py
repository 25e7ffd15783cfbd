"""The passes over a set of batches: one for the exact terms, then rounds of probes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.problem import Problem
from kenian.curvature.structured import plan
from kenian.curvature.structured.chunk import Chunk, Layouts, NoRuleError
from kenian.curvature.structured.deflation import Deflation
from kenian.curvature.structured.draws import RandomSource
from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.parameter_strata import Pilot
from kenian.curvature.structured.perceptron import Perceptron
from kenian.curvature.structured.plan import Group
from kenian.curvature.structured.summaries import BatchSummary
from kenian.curvature.structured.sums import Sums

MAX_FACTORED_OUTPUTS = 128
_BUDGET_PER_COPY = 6  # below this, recording a copy costs more than it saves
_BASIS_PER_ACTIVATION = 24  # projecting out a larger basis takes longer than a product


class Shard[T: Sums]:
    """Batches that share one budget, which is allocated by the norm of each sample's curvature.

    `budget` selects the terms that are computed exactly. `spent` is in products over these batches,
    and `on_cost` receives each cost times `count`. `leftover` names the parameters that have no
    rule, and `groups` holds the samples that need probes after `add_exact`.
    """

    def __init__(
        self,
        problem: Problem,
        operator: str,
        batches: Sequence[BatchSummary],
        seed: int,
        budget: float,
        on_cost: Callable[[float], None],
    ) -> None:
        self.problem, self.operator, self.batches = problem, operator, batches
        self.draws = RandomSource(seed, problem.prototype)
        self.budget, self.memory, self.on_cost = budget, problem.memory // 3, on_cost
        self.count = sum(batch.count for batch in batches)
        self.spent = plan.SUMMARY_COST
        self.leftover: set[str] = set()
        self.methods: set[str] = set()
        self.groups: list[Group] = []
        self.exact, self._may_copy = True, True

    def add_exact(self, new_sums: Callable[[], T]) -> T:
        """Return the sum of the closed-form terms, and group the samples that have a remainder."""
        while True:
            self.methods, self.groups = set(), []
            self._layouts: Layouts = {}
            self._pilots = {False: Pilot(), True: Pilot()}
            try:
                self._add_batches(sums := new_sums())
            except NoRuleError as error:  # nearly always on the first chunk
                self.leftover |= error.names
                if len(self.leftover) == len(self.problem.parameters):
                    raise UnsupportedModelError(
                        "no parameter has a per-sample gradient: the samples are not independent, "
                        f"or operations without a rule use them all, such as {min(error.names)!r}"
                    ) from None
            else:
                self.exact = not self.groups
                return sums

    def probe(self, total_budget: float, sums: T) -> None:
        """Add an estimate of the remainder to `sums`, raising `spent` to at most `total_budget`."""
        self.exact = True
        joint = [group for group in self.groups if group.joint]
        others = [group for group in self.groups if not group.joint]
        # Joint groups run first: they are often exact early, and their unused budget carries over.
        for current, pending in [(joint, others), (others, [])]:
            budgets = plan.allocate_budget([*current, *pending], total_budget - self.spent)
            for group, budget in zip(current, budgets, strict=False):
                self._probe_group(group, budget, sums)

    def _add_batches(self, sums: T) -> None:
        planner = plan.Planner(self.batches, self.problem.prototype, self.memory)
        for batch in self.batches:
            norms = torch.zeros(batch.samples, dtype=torch.float64)
            for group in planner.group_in_order(batch):
                with self._record_chunk(group) as chunk:
                    if self._add_chunk(group, chunk, sums):
                        norms[group.rows] = self._run_pilot(chunk, joint=False)
                    if chunk.leftover and (norm := float(self._run_pilot(chunk, joint=True))):
                        self.groups.append(group.as_joint(norm))
            if not sums.is_finite():
                raise UnsupportedModelError(f"the curvature on batch {batch.index} is not finite")
            self.groups += planner.group_by_norm(batch, norms)

    def _add_chunk(self, group: Group, chunk: Chunk, sums: T) -> bool:
        """Add the closed-form terms, and return whether there is a remainder."""
        if not chunk.jacobians or self._add_perceptron(group, chunk, sums):
            return False
        chunk.find_sample_layouts(self._layouts, self.draws)
        self._may_copy &= not chunk.is_routed  # routing may order two copies differently
        if self.operator == "empirical_fisher":
            self.methods.add("per-sample gradients")
        elif self._is_factored(chunk):
            self.methods.add("exact Gauss-Newton part")
        else:
            return True
        for weights, vector in chunk.loss.iterate_factors():
            with torch.no_grad():
                blocks = chunk.coordinates.gather(chunk.backpropagate(vector))
                sums.add_outer(group, chunk.coordinates, blocks, weights)
            self._cost += plan.BACKWARD_COST
        return self.operator == "hessian"

    def _add_perceptron(self, group: Group, chunk: Chunk, sums: T) -> bool:
        if self.operator == "empirical_fisher" or chunk.loss.width > MAX_FACTORED_OUTPUTS:
            return False
        perceptron = Perceptron.from_chunk(chunk)
        if perceptron is None:
            return False
        cost = perceptron.estimate_cost(self.operator == "hessian")
        if plan.SUMMARY_COST + plan.RECORD_COST + cost > self.budget:
            return False
        diagonals = perceptron.compute_diagonals(self.operator == "hessian", self.draws)
        if diagonals is not None:
            self.methods.add("closed form for perceptrons")
            sums.add_layers(group, chunk.jacobians, diagonals)
            self._cost += cost
        return diagonals is not None

    def _run_pilot(self, chunk: Chunk, joint: bool) -> Tensor:
        """Estimate the norm of each remainder matrix from one product."""
        matrices = self._build_remainder(chunk, joint)
        samples, size = matrices.shape
        image = matrices.multiply(self.draws.draw_uniform(samples, 1, size))
        self._cost += plan.PRODUCT_COST
        # Scaled first, so that the squares of tiny or huge entries stay in range.
        max_magnitude = image.abs().amax(2, keepdim=True).clamp_min(torch.finfo(image.dtype).tiny)
        squares = matrices.dot(image.div_(max_magnitude), image)[:, 0]
        norms = max_magnitude.flatten().cpu().double() * squares.sum(1).sqrt()
        if not norms.isfinite().all():
            raise UnsupportedModelError("the curvature is not finite")
        self._pilots[joint].add(norms, squares, matrices)
        return norms

    def _probe_group(self, group: Group, budget: float, sums: T) -> None:
        """Probe each sample of `group` at a cost of about `budget` products."""
        matrices = self._record_for_probes(group, budget, sums.max_copies)
        if matrices is None:
            return
        copies = matrices.copies
        activations = group.batch.floats * (len(group.rows) if group.joint else 1)
        remaining = 0.0  # a stratum's unused budget carries over to the next
        for stratum in self._pilots[group.joint].select_strata(budget, sums.min_stratum_products):
            remaining += stratum.budget
            submatrices = matrices.select_block(stratum.parameter_mask)
            if size := sum(submatrices.sizes):
                products = max(plan.MIN_PROBES, int(remaining / stratum.cost))
                if products > copies:
                    products -= products % copies
                products = size if size * stratum.cost <= remaining else min(products, size)
                remaining -= products * stratum.cost
                max_rank = _BASIS_PER_ACTIVATION * activations / size
                self._deflate_group(group, submatrices, products, stratum.cost, max_rank, sums)

    def _record_for_probes(
        self, group: Group, budget: float, max_copies: int
    ) -> SampleMatrices | None:
        copy_limit = min(group.max_copies, budget / _BUDGET_PER_COPY, max_copies)
        if self._may_copy and copy_limit >= 2:
            copies = 2 ** int(math.log2(copy_limit))
            repeated = replace(group, rows=group.rows.repeat_interleave(copies))
            with suppress(UnsupportedModelError), self._record_chunk(repeated) as chunk:
                chunk.find_sample_layouts(self._layouts, self.draws)
                if chunk.jacobians and not chunk.is_routed:
                    return replace(self._build_remainder(chunk, joint=False), copies=copies)
            self._may_copy = False  # the model or its loss may require the batch's size
        with self._record_chunk(group) as chunk:
            if not group.joint:
                chunk.find_sample_layouts(self._layouts, self.draws)
            has_remainder = group.joint or chunk.jacobians
            return self._build_remainder(chunk, group.joint) if has_remainder else None

    def _deflate_group(
        self,
        group: Group,
        matrices: SampleMatrices,
        products: int,
        cost: float,
        max_rank: float,
        sums: T,
    ) -> None:
        def multiply_vectors(vectors: Tensor) -> Tensor:
            images = matrices.multiply(vectors)
            self._report_cost(group, cost * vectors.shape[1])
            return images

        prototype = self.problem.prototype.new_empty(()).expand(matrices.shape)
        deflation = Deflation(
            multiply_vectors,
            prototype,
            products,
            self.draws,
            self.memory,
            max_rank,
            matrices.copies,
        )
        sums.add_basis(group, matrices, deflation.iterate_basis())
        if not deflation.is_complete:
            sums.add_probes(group, matrices, deflation.iterate_probes())
            self.exact = False
        if not group.joint:
            self.methods.add("per-sample diagonals" if deflation.is_complete else "deflated probes")

    def _is_factored(self, chunk: Chunk) -> bool:
        """Return whether the budget allows one backward pass for each output."""
        remaining_budget = self.budget - plan.SUMMARY_COST - plan.RECORD_COST
        if self.operator == "hessian" or self.leftover:
            remaining_budget = (remaining_budget - 2 - 4 * bool(self.leftover)) / 3
        return chunk.loss.width <= min(MAX_FACTORED_OUTPUTS, remaining_budget / plan.BACKWARD_COST)

    def _build_remainder(self, chunk: Chunk, joint: bool) -> SampleMatrices:
        self._cost += plan.DOUBLE_BACKWARD_COST
        coordinates = chunk.joint_coordinates if joint else chunk.coordinates
        return chunk.build_matrices(coordinates, gauss_newton=joint or not self._is_factored(chunk))

    def _report_cost(self, group: Group, cost: float) -> None:
        self.spent += group.share * cost
        self.on_cost(self.count * group.share * cost)

    @contextmanager
    def _record_chunk(self, group: Group) -> Iterator[Chunk]:
        """Record a chunk's forward pass.

        The whole batch has already run, so an error here means that the model is unsupported.
        """
        self._cost = plan.RECORD_COST
        try:
            yield Chunk(self.problem, self.operator, group.batch, group.rows, self.leftover)
        except UnsupportedModelError:
            raise
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise UnsupportedModelError(
                f"the model cannot be differentiated twice, a few samples at a time: {error}"
            ) from error
        self._report_cost(group, self._cost)  # outside `try`, so that a cancellation propagates
