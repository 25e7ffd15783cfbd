"""The curvature estimates of a trace task, all on the same samples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from kenian import curvature
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.objective import Ranks
from kenian_schemas.trace_tasks import (
    Density,
    Diagonal,
    DiagonalPart,
    Eigenvalues,
    Estimator,
    Tracing,
)
from kenian_workers.curvature import SampleBatches
from kenian_workers.loading import LoadedWorkload

type ProgressCallback = Callable[[float], None]

_MIN_BATCHES = 4  # so that up to four ranks get a batch each, even with few samples


class Tracer:
    """Shards the samples over the ranks of `group`. Every rank gets the same results.

    `notes` collects the notes of the eigenvalue, density and diagonal estimates.
    """

    def __init__(
        self,
        task: Tracing,
        workload: LoadedWorkload,
        group: "distributed.ProcessGroup | None",
    ) -> None:
        self._task, self._group, self._ranks = task, group, Ranks(group)
        self.samples = SampleBatches(
            workload, task.split, task.samples, task.seed, group, _MIN_BATCHES
        )
        self._loss_and_samples = workload.definition.loss_fn, self.samples
        self._problem_options = ProblemOptions(
            parameters=task.parameters or None,
            process_group=group,
            memory=task.memory_bytes,
            per_batch_loss=True,
        )
        self._options: dict[str, Any] = {"operator": task.operator, **self._problem_options}
        self.notes: list[str] = []

    def check_options(self, model: nn.Module) -> None:
        """Raise `ValueError` before training if `parameters` or `eigenvalues` is invalid."""
        with Problem(model, *self._loss_and_samples, **self._problem_options) as problem:
            if self._task.eigenvalues > problem.size:
                raise ValueError(f"the matrix has only {problem.size} eigenvalues")

    def broadcast_weights(self, model: nn.Module) -> None:
        """Copy rank 0's weights to every rank, since different devices round differently."""
        if self._group is not None:
            for tensor in (*model.parameters(), *model.buffers()):
                distributed.broadcast(tensor.detach(), group=self._group, group_src=0)

    def estimate_trace(
        self,
        model: nn.Module,
        estimator: Estimator,
        progress: ProgressCallback,
        *,
        seed: int,
        budget: int | None,
        rtol: float | None = None,
        sampling_error: bool = False,
    ) -> curvature.TraceEstimate:
        trace = curvature.estimate_trace(
            model,
            *self._loss_and_samples,
            method=estimator.method,
            graph=estimator.graph,
            distance=estimator.distance,
            budget=budget,
            rtol=rtol,
            seed=seed,
            rank_independent=True,
            sampling_error=sampling_error,
            progress=progress,
            **self._options,
        )
        # Equal-time budgets are derived from `seconds`, so all ranks must agree on it.
        return replace(trace, seconds=max(self._ranks.gather(trace.seconds)))

    def find_eigenvalues(self, model: nn.Module, progress: ProgressCallback) -> Eigenvalues:
        task = self._task
        top = curvature.top_eigenvalues(
            model,
            *self._loss_and_samples,
            task.eigenvalues,
            vectors=False,
            seed=task.seed,
            progress=progress,
            **self._options,
        )
        self.notes += (f"Eigenvalues: {note}" for note in top.notes)
        return Eigenvalues(
            values=top.values.tolist(),
            residuals=top.residuals.tolist(),
            converged=top.converged,
            products=top.products,
            seconds=top.seconds,
        )

    def estimate_density(self, model: nn.Module, progress: ProgressCallback) -> Density:
        result = curvature.spectral_density(
            model, *self._loss_and_samples, seed=self._task.seed, progress=progress, **self._options
        )
        self.notes += (f"Density: {note}" for note in result.notes)
        # Every other point is still finer than the smoothing.
        grid, values, low, high = (array[::2].tolist() for array in result.smoothed())
        return Density(
            grid=grid,
            values=values,
            low=low,
            high=high,
            width=result.resolution,
            smallest=float(result.nodes[0]),
            largest=float(result.nodes[-1]),
            products=result.products,
            seconds=result.seconds,
        )

    def estimate_diagonal(self, model: nn.Module, progress: ProgressCallback) -> Diagonal:
        result = curvature.estimate_diagonal(
            model,
            *self._loss_and_samples,
            budget=None if self._task.rtol else self._task.budget,  # with rtol it is only a limit
            seed=self._task.seed,
            rank_independent=True,
            progress=progress,
            **self._options,
        )
        self.notes += (f"Diagonal: {note}" for note in result.notes)
        names = [name for name, values in result.values.items() if values.numel()]
        blocks = [(result.values[name].flatten(), result.stderr[name].flatten()) for name in names]
        return Diagonal(
            whole=_summarize_entries(*map(torch.cat, zip(*blocks, strict=True))),
            per_parameter={
                name: _summarize_entries(*block) for name, block in zip(names, blocks, strict=True)
            },
            exact=result.exact,
            products=result.products,
            seconds=result.seconds,
        )


def _summarize_entries(values: Tensor, stderr: Tensor) -> DiagonalPart:
    entries = values.cpu().numpy()
    minimum, low, median, high, maximum = np.percentile(entries, [0, 5, 50, 95, 100]).tolist()
    return DiagonalPart(
        size=len(entries),
        mean=float(entries.mean(dtype=np.float64)),
        percentiles=(minimum, low, median, high, maximum),
        stderr=float(stderr.square().mean().sqrt()),
    )
