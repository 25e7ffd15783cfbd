"""The `RULES` table, with the rules for operations on parameters, activations and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kenian.curvature.linearized.activations import SMOOTH_ACTIVATIONS, apply_activation
from kenian.curvature.linearized.attention import apply_attention
from kenian.curvature.linearized.normalization import RootMeanSquare
from kenian.curvature.structured.layer_rules import LAYER_RULES, scale_and_shift
from kenian.curvature.structured.recorder import Rearrangement, Recorder, Rule
from kenian.curvature.structured.selection import Selection
from kenian.torch_internals import strip_override_checks

type Function = Callable[..., Any]


def _record_selection(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Record a slice, view or repeat by applying the same call to the elements' indices."""
    result = func(*args, **kwargs)
    if not args or recorder.get_origin(args[0]) is None:
        return result

    def rearrange(tensor: Tensor, output_index: int | None = None) -> Tensor:
        rearranged = func(tensor.contiguous(), *args[1:], **kwargs)
        return rearranged if output_index is None else rearranged[output_index]  # type: ignore[no-any-return]

    if isinstance(result, Tensor):
        return _record_broadcast(recorder, args[0], result, rearrange)
    return tuple(
        _record_broadcast(recorder, args[0], output, partial(rearrange, output_index=index))
        for index, output in enumerate(result)
    )


def _record_copy(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Record a copy or cast, which keeps every element's index."""
    result = func(*args, **kwargs)
    if not args or not isinstance(result, Tensor) or not result.is_floating_point():
        return result
    return _record_broadcast(recorder, args[0], result, None)


def _record_broadcast(
    recorder: Recorder, source: Tensor, result: Tensor, rearrange: Rearrangement | None
) -> Tensor:
    """Record `result` again if it is larger than `source`, as it may have a sample dimension."""
    origin, has_grown = recorder.get_origin(source), result.numel() > source.numel()
    if origin is None or result is source:
        return result
    if isinstance(origin, Selection):
        selection = origin if rearrange is None else origin.compose(rearrange)
        if has_grown or source is origin.parameter:
            return recorder.mark_elements(result, selection)
        return recorder.set_origin(result, selection)

    def apply_formula(then: Rearrangement) -> Tensor:
        rearranged = origin(then if rearrange is None else lambda tensor: then(rearrange(tensor)))
        return rearranged.to(result.device, result.dtype)

    return recorder.set_origin(
        apply_formula(lambda tensor: tensor) if has_grown else result, apply_formula
    )


def _record_elementwise(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Broadcast parameter operands; record a `Formula` if the other operands are constants."""
    if all(recorder.get_origin(value) is None for value in args):
        return func(*args, **kwargs)
    shape = torch.Size(np.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor))))
    result = func(*(recorder.broadcast(value, shape) for value in args), **kwargs)
    if (
        result is args[0]
        or any(isinstance(value, Tensor) for value in kwargs.values())
        or any(_requires_grad(value) and recorder.get_origin(value) is None for value in args)
    ):
        return result
    # A 0-dimensional constant is not expanded, since that would change type promotion.
    formulas = [
        recorder.get_formula(value)
        if isinstance(value, Tensor) and (value.ndim or value.requires_grad)
        else None
        for value in args
    ]

    def apply_formula(rearrange: Rearrangement) -> Tensor:
        operands = [
            value
            if operand_formula is None
            else operand_formula(lambda tensor: rearrange(tensor.expand(shape)))
            for value, operand_formula in zip(args, formulas, strict=True)
        ]
        output: Tensor = func(*operands, **kwargs)
        return output

    return recorder.set_origin(result, apply_formula)


def _record_product(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Record a multiplication, detecting an RMS normalization written as in Hugging Face."""
    if len(args) == 2 and not kwargs and all(map(_requires_grad, args)):
        for values, factor in (args, args[::-1]):
            if RootMeanSquare.is_scale_of(values, factor):
                return RootMeanSquare(factor)(values)
            selection = recorder.get_selection(factor)
            is_gain = selection is not None and selection.is_full and factor.ndim == 1
            if (
                is_gain
                and factor.shape == values.shape[-1:]
                and recorder.get_origin(values) is None
            ):
                return scale_and_shift(recorder, values, factor, None)
    return _record_elementwise(recorder, func, *args, **kwargs)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _record_activation(
    recorder: Recorder, func: Function, input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if recorder.get_origin(input) is None:
        return apply_activation(func, input, *args, **kwargs)
    return _record_elementwise(recorder, lambda values: func(values, *args, **kwargs), input)


def _record_attention(
    recorder: Recorder,
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    mask = recorder.broadcast(attn_mask, (*query.shape[:-1], key.shape[-2]))
    return apply_attention(query, key, value, mask, *args, **kwargs)


def _record_inner_calls(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Record the operations inside a Python function that the mode would otherwise see as one."""
    with recorder:
        return strip_override_checks(func)(*args, **kwargs)


def _get_functions(names: str) -> list[Any]:
    """Return each name as a function of torch and as a method of tensors, where those exist."""
    owners = (torch, Tensor)
    return [
        getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)
    ]


_SELECTION_NAMES = (
    "__getitem__ broadcast_to chunk expand expand_as flatten flip gather index_select movedim "
    "narrow permute repeat repeat_interleave reshape reshape_as roll select split squeeze t tile "
    "transpose unbind unflatten unsqueeze view view_as"
)
_ELEMENTWISE_NAMES = (
    "__pow__ __rdiv__ __rpow__ __rsub__ abs add add_ addcmul clamp clamp_max clamp_min cos div "
    "div_ exp lerp log masked_fill maximum minimum mul_ neg pow reciprocal relu rsqrt sigmoid "
    "sin sqrt square sub sub_ tanh where"
)

RULES: dict[Any, Rule] = {
    **LAYER_RULES,
    **dict.fromkeys(_get_functions(_SELECTION_NAMES), _record_selection),
    **dict.fromkeys([getattr(Tensor, name).__get__ for name in ("T", "mT")], _record_selection),
    **dict.fromkeys(_get_functions("clone contiguous double float to type type_as"), _record_copy),
    **dict.fromkeys([*_get_functions(_ELEMENTWISE_NAMES), functional.relu], _record_elementwise),
    **dict.fromkeys(_get_functions("mul"), _record_product),
    **dict.fromkeys(SMOOTH_ACTIVATIONS, _record_activation),
    functional.scaled_dot_product_attention: _record_attention,
    functional.multi_head_attention_forward: _record_inner_calls,
}
