"""The engine over explicit parameters. Both functions work under `vmap` and `make_fx`."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kenian.taylor.direction import align_direction
from kenian.taylor.engine import compute_curvature
from kenian.taylor.precision import upcast_tensor, use_exact_float32
from kenian.torch_internals import without_autocast

Loss = Callable[[dict[str, Tensor]], Tensor]


def functional_curvature(
    loss: Loss, parameters: Mapping[str, Tensor], direction: Mapping[str, Tensor]
) -> Tensor:
    """Return uᵀHu for `loss(parameters)` along u = `direction`, as a differentiable scalar.

    The loss is not isolated: it draws from the global random generator, as in an ordinary call.
    """
    if all(parameter.requires_grad for parameter in parameters.values()):
        return _compute_curvature(loss, parameters, direction)
    # The engine needs an autograd graph to detect views and code that it cannot trace.
    result: Tensor = torch.func.vjp(
        lambda p: _compute_curvature(loss, p, direction), dict(parameters)
    )[0]
    return result


def functional_slice(
    loss: Loss, parameters: Mapping[str, Tensor], direction: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return ∇³L[u, u, ·] for `loss(parameters)` along u = `direction`, by parameter name.

    >>> functional_slice(lambda p: p["x"] ** 3, {"x": torch.tensor(5.0)}, {"x": torch.tensor(1.0)})
    {'x': tensor(6.)}
    """
    upcast = {name: upcast_tensor(parameter.detach()) for name, parameter in parameters.items()}
    with without_autocast(), use_exact_float32():
        result: dict[str, Tensor] = torch.func.grad(
            lambda p: _compute_curvature(loss, p, direction)
        )(upcast)
    return result


def _compute_curvature(
    loss: Loss, parameters: Mapping[str, Tensor], direction: Mapping[str, Tensor]
) -> Tensor:
    upcast = {name: upcast_tensor(parameter) for name, parameter in parameters.items()}
    blocks = align_direction(upcast, direction)
    return compute_curvature(
        lambda: loss(upcast), [(p, p, blocks.get(name)) for name, p in upcast.items()]
    )
