"""The optimizers and workloads that workers report, against which the API validates specs."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

ARTIFACT_ID = r"^sha256:[0-9a-f]{64}$"

Value: TypeAlias = bool | int | float | str | list[int | float] | list[str] | None
Settings: TypeAlias = dict[str, Value]
SplitName: TypeAlias = Literal["train", "validation", "test"]
Direction: TypeAlias = Literal["lower", "higher"]
SettingType: TypeAlias = Literal[
    "bool", "int", "float", "str", "numbers", "strings", "artifact", "hub_model", "any"
]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A keyword argument of an optimizer or workload. For `numbers`, bounds apply per element."""

    type: SettingType
    default: Value = None
    required: bool = False
    nullable: bool = False
    choices: list[str] | None = None
    length: int | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


@dataclass(frozen=True, kw_only=True)
class Interval:
    """A range to search, on a linear scale or, with `log`, a logarithmic one."""

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True, kw_only=True)
class OptimizerEntry:
    """An optimizer that an arm can name.

    With the settings in `off`, it is bitwise equal to the optimizer `reduces_to`. `tune` holds the
    axes that a default search adds to the learning rate and the weight decay.
    """

    description: str
    settings: dict[str, Setting]
    fused: bool = False  # whether one batched update steps all trials of a pack
    reduces_to: str | None = None
    off: Settings | None = None
    tune: dict[str, Interval | list[Value]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkloadEntry:
    """A workload that a job can name.

    `rates` holds the learning rates of the baseline's default search. `optimizer_defaults`
    overrides the default of every optimizer setting with the same name.
    """

    description: str
    settings: dict[str, Setting]
    rates: list[float]
    optimizer_defaults: Settings
    is_command: bool = False  # whether it runs a user's script, which may use several GPUs


@dataclass(frozen=True, kw_only=True)
class Catalog:
    optimizers: dict[str, OptimizerEntry]
    workloads: dict[str, WorkloadEntry]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A workload or an optimizer from the catalog, with its settings."""

    name: str
    settings: Settings
