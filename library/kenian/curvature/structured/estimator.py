"""The structured estimator over all batches and ranks: an exact part, plus rounds of probes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import nn

from kenian.curvature.driver import Round, refine_estimate
from kenian.curvature.errors import UnsupportedModelError, create_no_targets_error
from kenian.curvature.options import EstimatorOptions
from kenian.curvature.problem import Problem
from kenian.curvature.structured import plan
from kenian.curvature.structured.shard import Shard
from kenian.curvature.structured.summaries import BatchSummary, summarize_batches
from kenian.curvature.structured.sums import Sums
from kenian.torch_internals import BatchNorm

_MAX_LISTED_NAMES = 3


class Estimator[T: Sums]:
    """Raises `UnsupportedModelError`, on every rank, if an assumption fails on any.

    With `rank_independent` each batch is planned separately, so the result does not depend on the
    assignment of batches to ranks.
    """

    def __init__(
        self,
        problem: Problem,
        operator: str,
        new_sums: Callable[[], T],
        options: EstimatorOptions,
        rank_independent: bool,
    ) -> None:
        self._ranks, self._new_sums, self._options = problem.ranks, new_sums, options
        self._exact_part, self._probed_part = new_sums(), new_sums()
        self._total_weight = self._budget = 0.0
        self._shards: list[Shard[T]] = []
        self.batches: list[BatchSummary] = []
        _check_no_batch_statistics(problem.model)
        batches_by_rank = self._ranks.gather_or_raise(
            lambda: self._add_exact(problem, operator, rank_independent)
        )
        batches = [batch for rank_results in batches_by_rank for batch in rank_results]
        if not batches:
            raise create_no_targets_error(problem.batch_count)
        self.count = sum(batch.count for batch in batches)
        self._divisor = 1.0 if batches[0].is_sum else self.count
        self.loss = sum(batch.loss for batch in batches) / self._divisor
        self._gather_shards()
        if not self.exact and options.first_round_products < self._min_budget:
            min_budget = math.ceil(self._min_budget)
            raise UnsupportedModelError(f"this model needs a budget of at least {min_budget}")

    def run_rounds(self, error_ratio: Callable[[T], float]) -> bool:
        """Run probe rounds as `EstimatorOptions` specifies, and return whether `rtol` was met.

        After each round, `error_ratio(get_total())` must return the error divided by its tolerance.
        """

        def run_round(budget: float) -> Round:
            if not self.exact:
                self._run_probes(budget)
            error, min_cost = error_ratio(self.get_total()), 2 * (self._min_budget - self.products)
            return Round(self.products, 0 if self.exact else error, min_cost)

        return refine_estimate(run_round, self._options, order=1.5, max_growth=8)

    def get_total(self) -> T:
        """Return this rank's contribution to the estimate."""
        total = self._new_sums()
        total.add(self._exact_part, 1 / self._divisor)
        if self._total_weight:
            total.add(self._probed_part, 1 / (self._total_weight * self._divisor))
        return total

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if methods := ", ".join(self._methods):
            notes.append(f"The structured estimator used: {methods}.")
        if self.leftover:
            names = ", ".join(self.leftover[:_MAX_LISTED_NAMES])
            unnamed_count = len(self.leftover) - _MAX_LISTED_NAMES
            names += f" and {unnamed_count} more" if unnamed_count > 0 else ""
            notes.append(f"Probed in parameter space, for lack of a rule by sample: {names}.")
        return tuple(notes)

    def _add_exact(
        self, problem: Problem, operator: str, rank_independent: bool
    ) -> list[BatchSummary]:
        progress, spent = self._options.progress, plan.SUMMARY_COST
        for batch in summarize_batches(problem):
            self.batches.append(batch)
            progress.report_products(plan.SUMMARY_COST * batch.index / len(problem.batches))
        count = sum(batch.count for batch in self.batches)

        def on_cost(cost: float) -> None:  # a bound method would create a reference cycle
            nonlocal spent
            spent += cost / count
            progress.report_products(spent)

        batch_groups = [[batch] for batch in self.batches] if rank_independent else [self.batches]
        for batch_group in filter(None, batch_groups):
            global_index = batch_group[0].index * self._ranks.size + self._ranks.rank
            [seed] = np.random.SeedSequence(
                [self._options.seed % 2**64, global_index]
            ).generate_state(1)
            shard = Shard[T](
                problem,
                operator,
                batch_group,
                int(seed),
                self._options.first_round_products,
                on_cost,
            )
            self._exact_part.add(shard.add_exact(self._new_sums))
            self._shards.append(shard)
        return [replace(batch, norms=None) for batch in self.batches]

    def _run_probes(self, budget: float) -> None:
        """Run a round of probes that raises the total product count to at most `budget`."""
        sums = self._new_sums()

        def probe_shards() -> None:
            for shard in self._shards:
                shard.probe(budget, sums)

        self._ranks.gather_or_raise(probe_shards)
        self._gather_shards()
        # A round's weight is fixed before its values are known; an exact round replaces all others.
        weight, self._budget = budget - self._budget, budget
        if self.exact:
            self._probed_part, self._total_weight = self._new_sums(), 0.0
        self._probed_part.add(sums, weight)
        self._total_weight += weight

    def _gather_shards(self) -> None:
        """Set `products`, `exact`, `leftover` and the minimum budget from all ranks' shards."""
        rank_results = [
            (
                s.spent * s.count,
                s.spent + plan.compute_min_cost(s.groups),
                s.exact,
                s.leftover,
                s.methods,
            )
            for s in self._shards
        ]
        shards = (shard for rank in self._ranks.gather(rank_results) for shard in rank)
        weighted_products, min_cost, exact, leftover, methods = zip(*shards, strict=True)
        self.products: float = sum(weighted_products) / self.count
        self.exact, self._min_budget = all(exact), max(min_cost)
        self.leftover: list[str] = sorted(set().union(*leftover))
        self._methods: list[str] = sorted(set().union(*methods))


def _check_no_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
            raise UnsupportedModelError(
                f"the samples are not independent: {type(module).__name__} '{name}' normalizes "
                "by the batch's own statistics (in eval mode it would use its running ones)"
            )
