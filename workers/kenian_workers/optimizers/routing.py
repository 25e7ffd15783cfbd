"""Find the hidden weights, which Muon orthogonalizes: not embeddings, the head or vectors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from kenian.objective import collect_tensors, isolate_model, run_model
from kenian_workers.plugins.parameter_roles import get_parameter_roles

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_NON_HIDDEN_MODULES = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm
_EMBEDDING_NAME = re.compile(r"(^|[_.])(pos|position\w*|emb\w*|tokens?|latents?|bias)(_[^.]*)?$")
_HEAD_NAME = re.compile(r"(\w+_)?head|classifier")
_PRODUCT_NODE = re.compile(r"(mm|Mm|Matmul|Linear|Convolution|Rnn\w*|Trilinear)Backward")
_SUM_NODE = re.compile(r"(Add|Sub|Cat)Backward")


def find_hidden_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of `model` that Muon updates.

    The embeddings and the head are those that the workload declares. Undeclared ones are inferred
    from the autograd graph of an example batch, or, if there is none, from names and module order.
    """
    roles = get_parameter_roles(model)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim >= 2]
    embeddings, head = roles.embeddings, roles.head
    if embeddings is None or head is None:
        detected_embeddings, detected_head = _detect_roles(model, matrices)
        embeddings = detected_embeddings if embeddings is None else embeddings
        head = detected_head if head is None else head
    return set(matrices) - {*embeddings, *head}


def find_convolution_weights(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of the convolution modules of `model`."""
    return _find_parameters(model, _CONVOLUTIONS)


def _find_parameters(model: nn.Module, types: tuple[type[nn.Module], ...]) -> set[nn.Parameter]:
    return {
        p for module in model.modules() if isinstance(module, types) for p in module.parameters()
    }


def _detect_roles(
    model: nn.Module, matrices: list[nn.Parameter]
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return the embeddings, which include a first convolution, and the head."""
    other_matrices = set(matrices) - _find_parameters(model, (nn.Linear, *_CONVOLUTIONS))
    embeddings = _find_parameters(model, _NON_HIDDEN_MODULES) | {
        weight
        for name, weight in model.named_parameters()
        if weight in other_matrices and (weight.squeeze().ndim < 2 or _EMBEDDING_NAME.search(name))
    }
    head = _guess_head(model)
    first_weights = [weight for weight in matrices if weight not in {*embeddings, *head}][:1]
    if (get_inputs := get_parameter_roles(model).get_example_inputs) is not None:
        graph = _LayerGraph(model, get_inputs(), set(matrices))
        embeddings |= other_matrices & graph.added_weights
        first_weights, head = graph.find_first_weights(), graph.find_last_weights() or head
    return [*embeddings, *find_convolution_weights(model).intersection(first_weights)], head


def _guess_head(model: nn.Module) -> list[nn.Parameter]:
    """Return the last matrix of the last child that matches `_HEAD_NAME`, or else of `model`."""
    heads = [module for name, module in model.named_children() if _HEAD_NAME.fullmatch(name)]
    parameters = (heads[-1] if heads else model).named_parameters(remove_duplicate=False)
    return [parameter for _, parameter in parameters if parameter.ndim >= 2][-1:]


class _LayerGraph:
    """The autograd graph of one forward pass, with the product nodes that consume each weight.

    `added_weights` feed only sums and concatenations, as a position embedding does. A weight that
    the batch does not use, such as an idle expert's, is omitted.
    """

    def __init__(self, model: nn.Module, inputs: Any, weights: set[nn.Parameter]) -> None:
        modes = {module: module.training for module in model.modules()}
        try:
            with isolate_model(model), torch.enable_grad():
                outputs = collect_tensors(run_model(model.eval(), inputs))
        finally:
            for module, mode in modes.items():
                module.training = mode
        roots = {output.grad_fn for output in outputs if output.grad_fn}
        nodes: set[Any] = set(roots) | _find_reachable(roots, _get_producers)
        self._consumers: dict[Any, list[Any]] = defaultdict(list)
        for node in nodes:
            for producer in _get_producers(node):
                self._consumers[producer].append(node)
        self._weight_products: dict[nn.Parameter, set[Any]] = {}
        self.added_weights: set[nn.Parameter] = set()
        for node in (node for node in nodes if getattr(node, "variable", None) in weights):
            uses = _find_reachable([node], self._get_view_consumers)
            if products := {use for use in uses if _PRODUCT_NODE.search(use.name())}:
                self._weight_products[node.variable] = products
            elif any(_SUM_NODE.match(use.name()) for use in uses):
                self.added_weights.add(node.variable)
        self._products = set().union(*self._weight_products.values())

    def find_first_weights(self) -> list[nn.Parameter]:
        """Return the weights that have a product with no weight's product upstream of it."""
        downstream = _find_reachable(self._products, self._consumers.__getitem__)
        return [
            weight for weight, products in self._weight_products.items() if products - downstream
        ]

    def find_last_weights(self) -> list[nn.Parameter]:
        """Return the weights with no weight's product downstream. This excludes shared layers."""
        upstream = _find_reachable(self._products, _get_producers)
        return [
            weight for weight, products in self._weight_products.items() if not products & upstream
        ]

    def _get_view_consumers(self, node: Any) -> list[Any]:
        is_final = _PRODUCT_NODE.search(node.name()) or _SUM_NODE.match(node.name())
        return [] if is_final else self._consumers[node]


def _get_producers(node: Any) -> list[Any]:
    return [producer for producer, _ in node.next_functions if producer is not None]


def _find_reachable(starts: Iterable[Any], get_next: Callable[[Any], list[Any]]) -> set[Any]:
    """Return the nodes that are at least one edge away from `starts`."""
    reached, stack = set(), [node for start in starts for node in get_next(start)]
    while stack:
        if (node := stack.pop()) not in reached:
            reached.add(node)
            stack += get_next(node)
    return reached
