"""Traverse the nested arguments and results of an operation."""

from collections.abc import Callable
from typing import Any

import torch

from kenian.taylor.jet import Jet, Untracked

_LEAF_TYPES = {int, float, bool, str, type(None), Jet, Untracked, torch.Size}
_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


def normalize_arguments(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Pass leading tensors by position, and replace NumPy's keywords by PyTorch's."""
    kwargs = {_KEYWORD_ALIASES.get(key, key): item for key, item in kwargs.items()}
    if not args:
        args = tuple(kwargs.pop(key) for key in ("condition", "input") if key in kwargs)
    return args, kwargs


def map_leaves(types: type | tuple[type, ...], function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of `types`. This is several times faster than a pytree."""
    if isinstance(tree, types):
        return function(tree)
    tree_type = type(tree)
    if tree_type in _LEAF_TYPES:
        return tree
    if tree_type is tuple or tree_type is list:
        return tree_type([map_leaves(types, function, item) for item in tree])
    if tree_type is dict:
        return {key: map_leaves(types, function, x) for key, x in tree.items()} if tree else {}
    if isinstance(tree, (tuple, list)):  # a named tuple
        return tuple(map_leaves(types, function, item) for item in tree)
    return tree


def find_leaves(types: type | tuple[type, ...], tree: Any) -> list[Any]:
    """Return the leaves that are instances of `types`, in the order of `map_leaves`."""
    leaves: list[Any] = []
    map_leaves(types, leaves.append, tree)
    return leaves


def find_jets(tree: Any) -> list[Jet]:
    """Return the jets among the arguments."""
    return find_leaves(Jet, tree)


def is_recorded_by_autograd(*arguments: Any) -> bool:
    """Return whether autograd records an operation on these arguments."""
    tensors = find_leaves(torch.Tensor, arguments) if torch.is_grad_enabled() else ()
    return any(x.requires_grad for x in tensors)


def get_values(tree: Any) -> Any:
    """Return the arguments at t = 0."""
    return map_leaves((Jet, Untracked), lambda perturbed: perturbed.value, tree)


def zip_results(value: Any, first: Any, second: Any) -> Any:
    """Combine an operation's results for each coefficient into jets. Integer results stay plain."""
    if isinstance(value, (tuple, list)):
        missing = [None] * len(value)
        return type(value)(list(map(zip_results, value, first or missing, second or missing)))
    return Jet(value, first, second) if is_continuous(value) else value


def is_continuous(x: Any) -> bool:
    """Return whether `x` has a floating-point or complex dtype."""
    dtype = getattr(x, "dtype", None)
    return bool(getattr(dtype, "is_floating_point", False) or getattr(dtype, "is_complex", False))
