"""Validate a direction against a model's parameters."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

import torch
from torch import Tensor, nn

from kenian.objective import get_trainable_parameters


def align_direction(
    parameters: Mapping[str, Tensor], direction: Mapping[str, Tensor], ignored: Collection[str] = ()
) -> dict[str, Tensor]:
    """Return the direction in the parameters' dtype and device. Absent names mean zero."""
    if not isinstance(direction, Mapping):
        raise TypeError(
            f"direction must map parameter names to tensors, not be a {type(direction).__name__}"
        )
    aligned = {}
    for name, block in direction.items():
        if name not in parameters:
            if name in ignored:
                continue
            matches = get_close_matches(str(name), parameters, n=1)
            hint = f"; did you mean {matches[0]!r}?" if matches else ""
            raise ValueError(f"direction names {name!r}, which is not a parameter{hint}")
        parameter = parameters[name]
        if not isinstance(block, Tensor):
            raise TypeError(f"direction[{name!r}] must be a tensor, not {type(block).__name__}")
        if block.shape != parameter.shape:
            raise ValueError(
                f"direction[{name!r}] has shape {tuple(block.shape)}, "
                f"but the parameter has {tuple(parameter.shape)}"
            )
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        aligned[name] = block.detach().to(parameter.device, dtype)
    return aligned


def align_with_model(model: nn.Module, direction: Mapping[str, Tensor]) -> list[Tensor | None]:
    """Return one block for each trainable parameter. A tied parameter uses its first name."""
    parameters = get_trainable_parameters(model)
    all_parameters = dict(model.named_parameters(remove_duplicate=False))
    aligned = align_direction(parameters, direction, ignored=all_parameters)
    first_names = {id(parameter): name for name, parameter in parameters.items()}
    for name, parameter in all_parameters.items():
        first_name = first_names.get(id(parameter), name)
        if first_name == name or name not in direction:
            continue
        if first_name not in direction or not torch.equal(direction[first_name], direction[name]):
            raise ValueError(f"{name!r} is tied to {first_name!r}: use that key in direction")
    return [aligned.get(name) for name in parameters]
