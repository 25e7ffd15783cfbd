"""A model at points near its parameters, for finite differences of its ordinary gradients."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from kenian.taylor.contexts import use_probe_context
from kenian.taylor.frozen_operations import FrozenOperations
from kenian.taylor.precision import upcast_tensor
from kenian.taylor.upcasting import Upcasting
from kenian.torch_internals import get_parameter_table, replace_custom_forwards


class PerturbedModel:
    """Runs a model at θ, and then at points θ + hu as the same smooth function.

        perturbed = PerturbedModel(model, parameters)
        for step in (0, h, -h):
            with perturbed.use_offset(direction, step) as leaves:
                gradient = torch.autograd.grad(loss(), leaves)

    The first pass must be at θ. Later passes reuse its detached values, masks, indices and the
    active pieces of piecewise operations. The caller must repeat random draws. The parameters,
    their `.grad` and their hooks are never modified. θ is the parameters times `scale`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        dtype: torch.dtype = torch.float64,
        scale: float = 1.0,
    ) -> None:
        self._model, self._parameters, self.dtype = model, parameters, dtype
        self._scale, self._frozen_operations = scale, FrozenOperations()

    @contextmanager
    def use_offset(
        self, direction: Sequence[Tensor | None] | None = None, step: float = 0.0
    ) -> Iterator[list[Tensor]]:
        """Replace the parameters by new leaves θ + `step`·`direction`, and yield those leaves."""
        with (
            substitute_parameters(self._model, self._parameters, self.dtype, self._scale) as leaves,
            replace_custom_forwards(self._frozen_operations.select_forward),
        ):
            blocks = [None] * len(leaves) if direction is None or not step else direction
            for leaf, parameter, block in zip(leaves, self._parameters, blocks, strict=True):
                if block is not None:
                    data = leaf.data.clone() if leaf.dtype == parameter.dtype else leaf.data
                    leaf.data = data.add_(block, alpha=step)
            self._frozen_operations.leaf_ids = {*map(id, leaves), *map(id, self._parameters)}
            try:
                with self._frozen_operations:
                    yield leaves
            finally:
                self._frozen_operations.end_pass()


@contextmanager
def substitute_parameters(
    model: nn.Module, parameters: Sequence[Tensor], dtype: torch.dtype, scale: float = 1.0
) -> Iterator[list[Tensor]]:
    """Enter `use_probe_context`, and replace `parameters` by new leaves in at least `dtype`."""
    with use_probe_context(model), ExitStack() as stack:
        values = (upcast_tensor(p.detach(), dtype) for p in parameters)
        leaves: list[Tensor] = [nn.Parameter(x if scale == 1 else x * scale) for x in values]
        substitutes = dict(zip(map(id, parameters), leaves, strict=True))
        # `Upcasting` covers a loss that captures parameters; the tables cover compiled code.
        for table in map(get_parameter_table, model.modules()):
            for name, parameter in list(table.items()):
                if id(parameter) in substitutes:
                    stack.callback(table.__setitem__, name, parameter)
                    table[name] = substitutes[id(parameter)]
        with Upcasting(dtype, substitutes):
            yield leaves
