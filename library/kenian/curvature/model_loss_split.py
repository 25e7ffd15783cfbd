"""Split a forward pass into the model and the loss, for the matrices of the form JᵀMJ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kenian.curvature.derivatives import walk_graph
from kenian.objective import (
    Batch,
    Evaluation,
    Objective,
    UnsupportedModelError,
    collect_tensors,
    get_output_loss,
    map_tensors,
)
from kenian.objective.reductions import LOSSES
from kenian.torch_internals import create_untracked_view

# For each likelihood: its loss in natural parameters, and the conversion of its input to those.
_LIKELIHOODS: dict[Any, tuple[Callable[..., Tensor], Callable[[Tensor], Tensor] | None]] = {
    functional.cross_entropy: (functional.cross_entropy, None),
    functional.nll_loss: (functional.cross_entropy, None),
    functional.mse_loss: (functional.mse_loss, None),
    functional.binary_cross_entropy_with_logits: (
        functional.binary_cross_entropy_with_logits,
        None,
    ),
    functional.binary_cross_entropy: (
        functional.binary_cross_entropy_with_logits,
        lambda probabilities: torch.logit(probabilities, torch.finfo(probabilities.dtype).eps),
    ),
}


@dataclass(frozen=True)
class ModelLossSplit:
    """The loss reads the model's `sources`, and is differentiated by the matching `leaves`.

    A leaf is an alias of its source that only the loss reads or, inside a model that computes its
    own loss, the source itself. `bypass` holds the nodes that the loss reaches on other paths.
    """

    evaluation: Evaluation
    sources: list[Tensor]
    leaves: list[Tensor]
    bypass: set[Node]


def split_model_and_loss(objective: Objective, batch: Batch, operator: str) -> ModelLossSplit:
    """Run a batch, and split it at the predictions, or for `fisher` at each likelihood's input.

    In natural parameters the loss's Hessian is the expected outer product of the score, so the
    Gauss-Newton matrix of that split is the Fisher matrix, with no labels to sample. A loss term
    that bypasses the split raises, except for `hessian`, whose caller handles `bypass`.
    """
    mode = SplittingMode(operator == "fisher", objective.loss_fn is get_output_loss)
    with mode:
        evaluation = objective.evaluate(batch, mode.split_outputs)
    if operator == "fisher" and not mode.has_likelihood:
        raise UnsupportedModelError(
            "operator='fisher' needs a loss that is a known likelihood: PyTorch's cross-entropy, "
            "negative log-likelihood, binary cross-entropy or squared error. For another loss "
            "use 'ggn' or 'empirical_fisher'"
        )
    parameters = {id(p) for p in objective.model.parameters()}
    for inner in mode.list_inner_splits():
        pairs = {id(tensor): (tensor, tensor) for tensor in inner}
        aliases = zip(mode.sources, mode.leaves, strict=True)
        pairs |= {id(leaf): (source, leaf) for source, leaf in aliases if id(source) not in pairs}
        bypass, reached_leaves = walk_graph([evaluation.loss], [leaf for _, leaf in pairs.values()])
        sources = [pairs[id(leaf)][0] for leaf in reached_leaves]
        split = ModelLossSplit(evaluation, sources, reached_leaves, bypass)
        if _is_complete(split, parameters, ignores_penalty=operator == "fisher"):
            return split
    if operator == "hessian":
        return ModelLossSplit(evaluation, [], [], walk_graph([evaluation.loss])[0])
    raise UnsupportedModelError(
        f"operator={operator!r} needs a loss of the model's predictions alone, but a part of this "
        "one reaches the parameters in another way, as an auxiliary loss, a weight penalty or a "
        "derivative of the outputs does. Leave that part out, return what it reads from the model, "
        "or use operator='hessian'"
    )


def _is_complete(split: ModelLossSplit, parameters: set[int], ignores_penalty: bool) -> bool:
    """Return whether every path from the loss to a parameter crosses `split` exactly once."""
    if not split.sources:
        return not split.bypass
    upstream_nodes = walk_graph(split.sources)[0]
    if any(node.next_functions for node in split.bypass & upstream_nodes):
        return False
    leaves = {id(getattr(node, "variable", None)) for node in split.bypass}
    if leaves & parameters and not ignores_penalty:
        return False
    inner = [
        leaf for leaf, source in zip(split.leaves, split.sources, strict=True) if leaf is source
    ]
    return not inner or not any(
        walk_graph([leaf_tensor], [t for t in inner if t is not leaf_tensor])[1]
        for leaf_tensor in split.leaves
    )


class SplittingMode(TorchFunctionMode):
    """Splits at the model's predictions or, with `at_likelihoods`, the likelihoods' inputs."""

    def __init__(self, at_likelihoods: bool = True, has_builtin_loss: bool = False) -> None:
        super().__init__()
        self.sources: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.is_in_model, self.has_likelihood = True, False
        self._at_likelihoods, self._has_builtin_loss = at_likelihoods, has_builtin_loss
        self._predictions: list[Tensor] = []
        self._loss_inputs: list[Tensor] = []

    def _detach_output(self, source: Tensor) -> Tensor:
        if not source.requires_grad:
            return source
        self.sources.append(source)
        self.leaves.append(create_untracked_view(source))
        return self.leaves[-1].clone()  # the loss may write to its input

    def split_outputs(self, outputs: Any) -> Any:
        """Split at the outputs, except losses that the model computed from its predictions."""
        self.is_in_model = False
        if self._at_likelihoods:
            return outputs
        differentiable_outputs = [
            tensor for tensor in collect_tensors(outputs) if tensor.requires_grad
        ]
        model_loss = get_output_loss(outputs) if self._has_builtin_loss else None
        self._predictions = [t for t in differentiable_outputs if t.ndim and t is not model_loss]
        inner = [*self._predictions, *self._loss_inputs]
        losses = {
            id(t)
            for t in differentiable_outputs
            if (t is model_loss or not t.ndim) and walk_graph([t], inner)[1]
        }
        return map_tensors(lambda t: t if id(t) in losses else self._detach_output(t), outputs)

    def list_inner_splits(self) -> list[list[Tensor]]:
        """List the points at which a model's built-in loss can be split off, best first."""
        return [[], self._predictions, self._loss_inputs]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._at_likelihoods and func in _LIKELIHOODS:
            self.has_likelihood = True
            func, to_natural = _LIKELIHOODS[func]
            first, second, *remaining_args = args
            first = self._detach_output(to_natural(first) if to_natural else first)
            args = (
                first,
                self._detach_output(second) if func is functional.mse_loss else second,
                *remaining_args,
            )
        elif self.is_in_model and func in LOSSES and func is not functional.nll_loss:
            # `nll_loss` is linear, so a split at its input would leave no curvature.
            self._loss_inputs += [t for t in collect_tensors(args) if t.requires_grad]
        return func(*args, **(kwargs or {}))
