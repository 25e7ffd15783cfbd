"""The loss on a line or a plane through the current weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor, nn

from kenian import plotting
from kenian.curvature.additivity import require_additive_loss
from kenian.curvature.errors import create_no_targets_error
from kenian.curvature.operators.base import flatten_vector
from kenian.curvature.options import check_integer
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.objective import LossFn, copy_batch, count_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 1001


@dataclass(frozen=True, kw_only=True)
class LossLandscape:
    """`losses[i, j]` is the loss at θ + `coordinates[0][i]`·d₀ + `coordinates[1][j]`·d₁.

    With one direction `losses` is a vector. The rows of `directions` are the flat vectors d, in
    the order of `shapes`. A loss that overflows is kept as infinity or NaN.
    """

    coordinates: tuple[Tensor, ...] = field(repr=False)
    losses: Tensor = field(repr=False)
    directions: Tensor = field(repr=False)
    shapes: dict[str, tuple[int, ...]] = field(repr=False)

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the curve or the contours on `axes` or a new figure, and return the axes."""
        coordinates, losses = [axis.numpy() for axis in self.coordinates], self.losses.numpy()
        return plotting.plot(lambda axes: plotting.draw_landscape(axes, coordinates, losses), axes)


def compute_loss_landscape(
    model: nn.Module,
    loss_fn: LossFn | None,
    batches: Iterable[Any],
    *,
    directions: Any = 2,
    radius: float | Sequence[float] = 1.0,
    points: int = 21,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[ProblemOptions],
) -> LossLandscape:
    """Evaluate the loss over all batches on a grid around the current weights.

    The model runs in its current mode, with one dropout mask, on copies of its weights.

    Args:
        directions: One or two vectors, flat or `{name: tensor}`, such as `top.vectors[:2]`; they
            are not rescaled. Or 1 or 2, for that many filter-normalized random directions (Li et
            al., 2018): each filter (row) has the norm of the weights' own, and biases and other
            vectors do not move.
        radius: The grid runs from `-radius` to `radius`; one number, or one for each direction.
        points: Grid points along each direction. An odd number includes the current weights.
        seed: Seeds the random directions.
        **options: These and the other arguments are those of `estimate_trace`.

    Returns:
        The grid, the losses and the directions.

    Raises:
        ValueError: If there are not one or two directions, or one does not match the parameters.

    Examples:
        >>> model, batch = nn.Linear(1, 1, bias=False), (torch.ones(1, 1), torch.zeros(1, 1))
        >>> _ = nn.init.ones_(model.weight)
        >>> compute_loss_landscape(
        ...     model, nn.MSELoss(), batch, directions=torch.ones(1), points=3
        ... ).losses.tolist()
        [0.0, 1.0, 4.0]
    """
    check_integer("points", points, 2, _MAX_POINTS)
    with Problem(model, loss_fn, batches, copy_parameters=True, **options) as problem:
        parameters = list(problem.parameters.values())
        shapes = {name: tuple(parameter.shape) for name, parameter in problem.parameters.items()}
        rows = _read_directions(directions, shapes, parameters, seed).to(problem.prototype)
        radii = list(radius) if isinstance(radius, Iterable) else [radius] * len(rows)
        if len(radii) != len(rows) or not all(0 < value < math.inf for value in radii):
            raise ValueError(f"radius must be 1 or {len(rows)} positive numbers, not {radius!r}")
        axes = [torch.linspace(-value, value, points, dtype=torch.float64) for value in radii]
        grid = torch.tensor(
            list(itertools.product(*(axis.tolist() for axis in axes))), dtype=torch.float64
        )
        with problem.activate():
            shards = problem.ranks.gather_or_raise(
                lambda: _sum_losses(problem, rows, grid.to(rows), progress)
            )
    totals, counts, is_summed = zip(*shards, strict=True)
    if not sum(counts):
        raise create_no_targets_error(problem.batch_count)
    losses = torch.stack(totals).sum(0) / (1.0 if any(is_summed) else sum(counts))
    return LossLandscape(
        coordinates=tuple(axes),
        losses=losses.view([points] * len(rows)),
        directions=rows.to(problem.result_dtype),
        shapes=shapes,
    )


def _sum_losses(
    problem: Problem, directions: Tensor, grid: Tensor, progress: Callable[[float], None] | None
) -> tuple[Tensor, float, bool]:
    """Return this rank's loss total at each grid point, its target count, and `is_sum`."""
    require_additive_loss(problem)
    parameters = list(problem.parameters.values())
    center = torch.cat([parameter.detach().flatten().to(directions) for parameter in parameters])
    sizes = [parameter.numel() for parameter in parameters]
    totals = torch.zeros(len(grid), dtype=torch.float64, device="cpu")
    count, is_summed = 0.0, False

    def set_weights(offsets: Tensor) -> None:
        blocks = torch.addmv(center, directions.T, offsets).split(sizes)
        for parameter, block in zip(parameters, blocks, strict=True):
            parameter.data = block.view(parameter.shape).to(parameter)

    for index, batch in enumerate(problem.batches):
        if count_rows(batch) == 0:
            continue
        set_weights(torch.zeros_like(grid[0]))
        with problem.seed_batch(index), torch.set_grad_enabled(problem.survey.needs_autograd):
            evaluation = problem.evaluate(copy_batch(batch))
        if not (batch_count := float(evaluation.count)):
            continue
        count, is_summed = count + batch_count, is_summed or evaluation.is_sum
        losses = []
        for point, offsets in enumerate(grid):
            set_weights(offsets)
            with problem.seed_batch(index), torch.set_grad_enabled(problem.survey.needs_autograd):
                losses.append(problem(copy_batch(batch)).detach())
            if progress is not None:
                progress((index + (point + 1) / len(grid)) / len(problem.batches))
        totals += torch.stack(losses).cpu().double() * (1.0 if evaluation.is_sum else batch_count)
    return totals, count, is_summed


def _read_directions(
    directions: Any, shapes: Mapping[str, tuple[int, ...]], parameters: list[Tensor], seed: int
) -> Tensor:
    if isinstance(directions, int):
        check_integer("directions", directions, 1, 2)
        generator = torch.Generator().manual_seed(int(seed) % 2**64)
        return torch.stack([_draw_direction(parameters, generator) for _ in range(directions)])
    if isinstance(directions, Mapping) or getattr(directions, "ndim", 2) < 2:
        directions = [directions]
    if not 1 <= len(directions) <= 2:
        raise ValueError(f"directions must hold 1 or 2 vectors, not {len(directions)}")
    return torch.stack(
        [
            flatten_vector(direction, shapes, f"directions[{index}]").cpu()
            for index, direction in enumerate(directions)
        ]
    )


def _draw_direction(parameters: list[Tensor], generator: torch.Generator) -> Tensor:
    """Draw a filter-normalized direction. Vectors move only if the model has no matrix."""
    has_matrix = any(parameter.ndim > 1 for parameter in parameters)
    blocks = []
    for parameter in filter(Tensor.numel, parameters):
        filters = parameter.detach().reshape(len(parameter) if parameter.ndim > 1 else 1, -1)
        block = torch.randn(filters.shape, generator=generator, device="cpu").to(filters)
        block *= filters.norm(dim=1, keepdim=True) / block.norm(dim=1, keepdim=True)
        blocks.append((block * (parameter.ndim > 1 or not has_matrix)).flatten().cpu())
    return torch.cat(blocks)
