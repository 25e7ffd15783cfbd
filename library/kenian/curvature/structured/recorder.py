"""Record, during a forward pass, the Jacobian of every layer that uses a parameter.

It intercepts functions, not modules, so every use of a weight is recorded. A parameter that reaches
an operation without a rule stays attached to the graph, where `Chunk` detects it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from kenian.curvature.structured.jacobians import ElementJacobian, Jacobian
from kenian.curvature.structured.layer_outputs import LayerOutput
from kenian.curvature.structured.selection import Selection
from kenian.torch_internals import create_untracked_view, get_write_count

type Rule = Callable[..., Any]
"""Replaces a torch function, and is called as `rule(recorder, func, *args, **kwargs)`."""

type Rearrangement = Callable[[Tensor], Tensor]
"""Rearranges or repeats a tensor's elements."""

type Formula = Callable[[Rearrangement], Tensor]
"""An elementwise function of parameters and constants, such as 1 + weight. It recomputes the
result from rearranged operands, so that each sample can get a separate copy of the parameters."""


class Recorder(TorchFunctionMode):
    def __init__(self, parameters: Mapping[str, Tensor], rules: Mapping[Any, Rule]) -> None:
        super().__init__()
        self.jacobians: list[Jacobian] = []
        self._rules = rules
        # Holding each tensor keeps its id from being reused; the version shows in-place changes.
        self._origins: dict[int, tuple[Tensor, int, Selection | Formula]] = {}
        for name, parameter in parameters.items():
            self.set_origin(parameter, Selection(name, parameter))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule = self._rules.get(func) if torch.is_grad_enabled() else None
        return (func if rule is None else partial(rule, self, func))(*args, **(kwargs or {}))

    def set_origin(self, tensor: Tensor, origin: Selection | Formula) -> Tensor:
        self._origins[id(tensor)] = (tensor, get_write_count(tensor), origin)
        return tensor

    def get_origin(self, value: object) -> Selection | Formula | None:
        """Return the `Selection` or `Formula` that derives `value` from the parameters, or None."""
        tensor, version, origin = self._origins.get(id(value), (None, 0, None))
        return origin if tensor is not None and get_write_count(tensor) == version else None

    def get_selection(self, value: object) -> Selection | None:
        """Return which parameter's elements `value` holds, or None if it holds anything else."""
        origin = self.get_origin(value)
        return origin if isinstance(origin, Selection) else None

    def get_formula(self, value: Tensor) -> Formula:
        """Return the formula of a tensor that has an origin, or is a constant."""
        origin = self.get_origin(value)
        if callable(origin):
            return origin
        snapshot = value.detach()
        if origin is None or value is not origin.parameter:
            snapshot = snapshot.clone()  # the model may later modify it in place
        if origin is None:
            return lambda rearrange: rearrange(snapshot)
        return lambda rearrange: self.mark_elements(rearrange(snapshot), origin.compose(rearrange))

    def broadcast(self, value: Any, shape: Sequence[int]) -> Any:
        """Return `value` with a separate copy of its parameters for each broadcast element."""
        origin = self.get_origin(value)
        is_parameter = isinstance(origin, Selection) and value is origin.parameter
        if origin is None or (value.shape == shape and not is_parameter):
            return value
        return self.get_formula(value)(lambda tensor: tensor.expand(shape))

    def detach_parameter(self, value: Any) -> tuple[Any, Selection | None]:
        """Return `value`, detached if it is a `Selection` of a parameter, and that selection."""
        selection = self.get_selection(value)
        return (value if selection is None else value.detach()), selection

    def mark_output(self, output: Tensor) -> tuple[Tensor, LayerOutput]:
        """Mark a layer's output, so that gradients can be read there."""
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        # An in-place change to a leaf fails, and one to a view reroutes the graph past its node.
        output = create_untracked_view(output)
        return output, LayerOutput(get_gradient_edge(output), output.shape)

    def mark_elements(self, tensor: Tensor, selection: Selection) -> Tensor:
        """Mark a tensor of a parameter's elements as a layer of that parameter."""
        tensor, layer_output = self.mark_output(tensor.detach())
        self.jacobians.append(ElementJacobian(selection, layer_output))
        return self.set_origin(tensor, selection)
