"""Operations that select elements by value. The same indices apply to every coefficient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kenian.taylor.jet import Jet, propagate_linearly
from kenian.taylor.registry import Op, register_composite, register_rule
from kenian.taylor.rules.fallback import propagate_by_forward_mode


def _gather_selected(result: Any, x: Jet, dim: int) -> Any:
    value, indices = result
    index = indices if indices.ndim == x.value.ndim else indices.unsqueeze(dim)
    jet = propagate_linearly(lambda c: c.gather(dim, index).reshape(value.shape), x, value)
    return type(result)([jet, indices])


@register_rule("max min")
def _propagate_max_min(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    dim = args[0] if args else kwargs.get("dim")
    if not isinstance(dim, int):  # over all elements, or elementwise on two tensors
        return propagate_by_forward_mode(op, x, *args, **kwargs)
    return _gather_selected(op(x.value, *args, **kwargs), x, dim)


@register_composite("aminmax")
def _decompose_aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    result: Any = torch.return_types.aminmax
    return result([x.amin(dims, keepdim), x.amax(dims, keepdim)])


@register_rule("sort cummax cummin")
def _propagate_sort(op: Op, x: Jet, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    sort_options = dict(zip(["descending"], args, strict=False))
    return _gather_selected(op(x.value, dim=dim, **sort_options, **kwargs), x, dim)


@register_rule("topk kthvalue")
def _propagate_topk(op: Op, x: Jet, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    return _gather_selected(op(x.value, k, dim, *args, **kwargs), x, dim)


def _register_pooling(name: str, dimensions: int) -> None:
    pool_with_indices = getattr(functional, f"{name}_with_indices")

    def propagate_pooling(x: Jet, *args: Any, **kwargs: Any) -> tuple[Jet, Tensor]:
        value, indices = pool_with_indices(x.value, *args, **kwargs)

        def gather_elements(c: Tensor) -> Tensor:
            flat = c.flatten(-dimensions).gather(-1, indices.flatten(-dimensions))
            return flat.reshape(value.shape)

        return propagate_linearly(gather_elements, x, value), indices

    register_rule(name)(lambda op, *args, **kwargs: propagate_pooling(*args, **kwargs)[0])
    register_rule(f"{name}_with_indices")(
        lambda op, *args, **kwargs: propagate_pooling(*args, **kwargs)
    )


for _dimensions in (1, 2, 3):
    _register_pooling(f"max_pool{_dimensions}d", _dimensions)
    _register_pooling(f"adaptive_max_pool{_dimensions}d", _dimensions)
    if _dimensions > 1:
        _register_pooling(f"fractional_max_pool{_dimensions}d", _dimensions)


@register_rule("scatter_reduce")
def _propagate_scatter_reduce(
    op: Op, x: Any, dim: int, index: Tensor, src: Any, reduce: str, **kwargs: Any
) -> Any:
    if reduce == "prod":  # nested forward mode is wrong where a factor is zero
        return NotImplemented
    return propagate_by_forward_mode(op, x, dim, index, src, reduce, **kwargs)
