"""Pass the embeddings and the head that a workload declares to an optimizer's builder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from kenian_workers.errors import PluginError
from kenian_workers.plugins.workload import Workload


@dataclass(frozen=True)
class ParameterRoles:
    """The parameters that `Workload` names in the same fields. None means undeclared.

    `get_example_inputs()` returns the inputs of two training rows, on the model's device.
    """

    embeddings: list[nn.Parameter] | None = None
    head: list[nn.Parameter] | None = None
    no_decay: list[nn.Parameter] = field(default_factory=list)
    get_example_inputs: Callable[[], Any] | None = field(default=None, repr=False)


_DECLARED_ROLES: WeakKeyDictionary[nn.Module, ParameterRoles] = WeakKeyDictionary()


def declare_parameter_roles(
    model: nn.Module, workload: Workload, get_example_inputs: Callable[[], Any] | None = None
) -> None:
    """Resolve the name patterns of `workload` on `model`, for `get_parameter_roles`."""
    _DECLARED_ROLES[model] = ParameterRoles(
        _match_parameters(model, "embeddings", workload.embeddings),
        _match_parameters(model, "head", workload.head),
        _match_parameters(model, "no_decay", workload.no_decay) or [],
        get_example_inputs,
    )


def get_parameter_roles(model: nn.Module) -> ParameterRoles:
    """Return the embeddings and the head that the workload declared for `model`.

    Args:
        model: The model that an optimizer's builder received.

    Returns:
        Lists of parameters. `embeddings` and `head` are None if they are undeclared.

    Examples:
        >>> get_parameter_roles(nn.Linear(2, 2))
        ParameterRoles(embeddings=None, head=None, no_decay=[])
    """
    return _DECLARED_ROLES.get(model, ParameterRoles())


def _match_parameters(
    model: nn.Module, field_name: str, patterns: Sequence[str] | None
) -> list[nn.Parameter] | None:
    if patterns is None:
        return None
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matched_parameters: list[nn.Parameter] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [
            parameter
            for name, parameter in parameters.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not matches:
            raise PluginError(
                f"`{field_name}` of the workload names {pattern!r}, which matches no module or "
                f"parameter. The model's parameters start with {', '.join([*parameters][:8])}."
            )
        matched_parameters += matches
    return list(dict.fromkeys(matched_parameters))
