"""The Hessian's trace as a term of the loss."""

from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kenian.curvature.coloring import build_named_coloring, build_user_coloring
from kenian.curvature.options import MAX_DISTANCE, check_choice, check_integer
from kenian.curvature.probes import draw_signs
from kenian.objective import LossFn, draw_seed, get_trainable_parameters, unwrap_model
from kenian.taylor import Route
from kenian.taylor.engine_check import get_loss_key

# A route remembers that a model needs finite differences, so that the engine is not tried again.
_ROUTES: WeakKeyDictionary[nn.Module, dict[object, Route]] = WeakKeyDictionary()


def trace_penalty(
    model: nn.Module,
    loss_fn: LossFn | None,
    batch: Any,
    *,
    method: Literal["hutchinson", "coloring"] = "coloring",
    probes: int = 1,
    graph: Any = "chain",
    distance: int = 1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Estimate the Hessian's trace on one batch, with an unbiased value and gradient.

    Args:
        method: A sweep evaluates zᵀHz once for `hutchinson`, and once for each color for
            `coloring`: `distance + 1` times on a chain.
        probes: The number of sweeps to average.
        graph: As in `estimate_trace`, without `pilot`.
        generator: One draw of it, or of the global generator, seeds the signs and the dropout mask.

    Returns:
        A scalar to add to the loss, which can be differentiated once in the parameters.

    Raises:
        UnsupportedModelError: If neither the Taylor engine nor finite differences pass the check.

    Examples:
        >>> model, batch = nn.Linear(1, 1), (torch.ones(4, 1), torch.zeros(4, 1))
        >>> penalty = trace_penalty(model, nn.MSELoss(), batch)
        >>> (nn.MSELoss()(model(batch[0]), batch[1]) + 0.01 * penalty).backward()
        >>> penalty.item()
        4.0
    """
    check_choice("method", method, ("hutchinson", "coloring"))
    check_integer("probes", probes, 1)
    check_integer("distance", distance, 0, MAX_DISTANCE)
    model, _ = unwrap_model(model)
    parameters = get_trainable_parameters(model)
    loss_key = get_loss_key(loss_fn)
    route = _ROUTES.setdefault(model, {}).setdefault(loss_key, Route())
    shapes = [p.shape for p in parameters.values()]
    sizes = [p.numel() for p in parameters.values()]
    prototype = next(iter(parameters.values()))
    coloring = None
    if method == "coloring" and isinstance(graph, str):
        coloring = build_named_coloring(graph, shapes, model, distance)
    elif method == "coloring":
        coloring = build_user_coloring(graph, sum(sizes), distance)
    seed = draw_seed(generator)

    def compute_curvature(vector: Tensor) -> Tensor:
        blocks = zip(parameters.items(), vector.split(sizes), strict=True)
        direction = {name: block.view(p.shape).to(p) for (name, p), block in blocks}
        dropout_generator = torch.Generator().manual_seed(seed)
        return route.curvature(
            model, loss_fn, batch, direction, generator=dropout_generator, detect_saturation=False
        )

    terms = []
    for signs in draw_signs(seed, range(probes), sum(sizes), prototype):
        if coloring is None:
            terms.append(compute_curvature(signs))
        else:
            colors = coloring.colors.to(prototype.device)
            terms += [
                compute_curvature(signs * (colors == color)) for color in range(coloring.count)
            ]
    return torch.stack(terms).sum() / probes
