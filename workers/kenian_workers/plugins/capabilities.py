"""An optimizer's declared calling convention."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor, nn

from kenian_schemas.catalog import Setting
from kenian_workers.errors import PluginError

if TYPE_CHECKING:
    from kenian.optim import PackedKenian

ClosureUse = Literal["never", "first", "later"]
ProbeUse = Literal["never", "single", "accumulated"]
type BatchedBuilder = Callable[
    [nn.Module, Mapping[str, Tensor], Sequence[dict[str, Any]]], "PackedKenian"
]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The keywords of `register_optimizer` of the same names. None means "detect it"."""

    closure: ClosureUse | None = None
    create_graph: bool | None = None
    period: int | str | None = None
    probes: ProbeUse | None = None
    batched: BatchedBuilder | None = None

    def validate(self, optimizer_name: str, settings: Mapping[str, Setting]) -> None:
        """Raise `PluginError` if a value is invalid for an optimizer with these `settings`."""
        period = self.period
        is_period_valid = (
            period in settings and settings[period].type in ("int", "float")
            if isinstance(period, str)
            else type(period) is int and period >= 1
        )
        checks = {
            "closure": (self.closure in get_args(ClosureUse), '"never", "first" or "later"'),
            "create_graph": (isinstance(self.create_graph, bool), "True or False"),
            "period": (is_period_valid, "a positive integer or the name of a numeric setting"),
            "probes": (self.probes in get_args(ProbeUse), '"never", "single" or "accumulated"'),
            "batched": (callable(self.batched), "a function"),
        }
        for keyword, (is_valid, expected) in checks.items():
            if (value := getattr(self, keyword)) is not None and not is_valid:
                raise PluginError(
                    f"`{keyword}` of the optimizer {optimizer_name!r} must be {expected}; "
                    f"got {value!r}."
                )
