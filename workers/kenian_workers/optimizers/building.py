"""Build an arm's optimizer, which may consist of several that partition the parameters."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import not_
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from kenian_schemas.catalog import Choice
from kenian_workers.errors import InputError, PluginError
from kenian_workers.plugins.parameter_roles import get_parameter_roles
from kenian_workers.plugins.registry import OPTIMIZERS


def build_optimizer(model: nn.Module, choice: Choice) -> Optimizer:
    """Call the builder of `choice`, and exempt the workload's `no_decay` parameters from decay.

    Raises:
        InputError: If the builder raises `ValueError` for the settings.
        PluginError: If it returns no optimizer, or two that share a parameter.
    """
    registered = OPTIMIZERS[choice.name]
    try:
        built = registered.build(model, **registered.bind_arguments(choice.settings, {}))
    except ValueError as error:
        raise InputError(f"The optimizer {choice.name!r} refuses its settings: {error}") from error
    optimizers = list(built) if isinstance(built, list | tuple) and built else [built]
    for optimizer in optimizers:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "param_groups")):
            raise PluginError(
                f"The builder of {choice.name!r} returned {type(optimizer).__name__}, "
                "not an Optimizer."
            )
        _exempt_from_decay(optimizer, set(get_parameter_roles(model).no_decay))
    if len(optimizers) == 1:
        return cast(Optimizer, optimizers[0])
    counts = Counter(
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    )
    if shared := [name for name, parameter in model.named_parameters() if counts[parameter] > 1]:
        raise PluginError(f"Two optimizers of {choice.name!r} would both update {shared[0]!r}.")
    return Combined(optimizers)


def _exempt_from_decay(optimizer: Optimizer, exempt: set[nn.Parameter]) -> None:
    """Move `exempt` to groups with `weight_decay=0`.

    This applies to plug-ins too, because arms that decay different parameters are not comparable.
    """
    for group in list(optimizer.param_groups):
        is_exempt = [parameter in exempt for parameter in group["params"]]
        if not (group.get("weight_decay") and any(is_exempt)):
            continue
        if all(is_exempt):
            group["weight_decay"] = 0.0
            continue
        new_group = group | {"weight_decay": 0.0}
        for key in {"params", "param_names"} & group.keys():
            new_group[key] = list(compress(group[key], is_exempt))
            group[key] = list(compress(group[key], map(not_, is_exempt)))
        optimizer.param_groups.append(new_group)


class Combined(Optimizer):
    """Wraps optimizers of disjoint parameters. They step in order, on the same gradients."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.parts = optimizers
        super().__init__(
            [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]], {}
        )
        self._collect_param_groups()

    def step(self) -> None:  # type: ignore[override]
        for optimizer in self.parts:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [optimizer.state_dict() for optimizer in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.parts, state_dict["parts"], strict=True):
            optimizer.load_state_dict(state)
        self._collect_param_groups()

    def __getattr__(self, name: str) -> Any:
        """Forward the optional methods that a trial calls to the optimizers that have them."""
        owners = self.parts if name in ("train", "eval", "probe", "diagnostics") else []
        if not (methods := [getattr(owner, name) for owner in owners if hasattr(owner, name)]):
            raise AttributeError(name)

        def call_all(*args: Any, **kwargs: Any) -> Any:
            results = [method(*args, **kwargs) for method in methods]
            return results[0]

        return call_all

    def _collect_param_groups(self) -> None:
        self.param_groups = [group for optimizer in self.parts for group in optimizer.param_groups]
