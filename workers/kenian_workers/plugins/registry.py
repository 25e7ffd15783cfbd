"""This process's registered optimizers and workloads, and the decorators that add them."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from torch.optim import Optimizer

from kenian_schemas.catalog import (
    Direction,
    Interval,
    OptimizerEntry,
    Settings,
    Value,
    WorkloadEntry,
)
from kenian_schemas.spelling import describe_unknown_name
from kenian_workers.errors import InputError, PluginError
from kenian_workers.plugins.arm_settings import Betas, Penalty, Schedule
from kenian_workers.plugins.capabilities import BatchedBuilder, Capabilities, ClosureUse, ProbeUse
from kenian_workers.plugins.signatures import Keyword, bind_arguments, read_keywords
from kenian_workers.plugins.tuning_space import read_tune
from kenian_workers.plugins.workload import Recipe, Workload

DEFAULT_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
PENALTY_KEYWORDS = read_keywords(Penalty)
SCHEDULE_KEYWORDS = read_keywords(Schedule)
BETA_KEYWORDS = read_keywords(Betas)
RECIPE_KEYWORDS = read_keywords(Recipe)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}")

OptimizerBuilder = TypeVar("OptimizerBuilder", bound=Callable[..., Optimizer | Sequence[Optimizer]])
WorkloadBuilder = TypeVar("WorkloadBuilder", bound=Callable[..., Workload])


@dataclass(frozen=True, eq=False)
class Registered[Entry: (OptimizerEntry, WorkloadEntry)]:
    """A builder, its keywords, and the keywords that the trainer reads.

    `source` is the file that registered it. A training function has `custom_metrics`.
    """

    build: Callable[..., Any]
    keywords: dict[str, Keyword]
    trainer_keywords: dict[str, Keyword]
    entry: Entry
    source: Path
    schedule_free: bool = False
    custom_metrics: dict[str, Direction] | None = None
    capabilities: Capabilities = field(default_factory=Capabilities)

    @property
    def is_built_in(self) -> bool:
        return self.source.is_relative_to(Path(__file__).parents[1])

    @property
    def is_interactive(self) -> bool:
        """Whether a notebook cell or the main script registered it, and so may do so again."""
        main_file = getattr(sys.modules.get("__main__"), "__file__", None)
        return not self.source.is_file() or str(self.source) == main_file

    def bind_arguments(self, settings: Settings, artifacts: Mapping[str, Path]) -> dict[str, Any]:
        """Return the keyword arguments for `build`."""
        if unknown := sorted(settings.keys() - self.entry.settings.keys()):
            raise InputError(
                f"There is no setting {unknown[0]!r}; there are {', '.join(self.entry.settings)}."
            )
        arguments = bind_arguments(self.keywords, settings, artifacts)
        overrides = self.read(Betas, settings)
        values: list[float | None] = [overrides.beta1, overrides.beta2]
        for index, beta in enumerate(values):
            if beta is not None:
                betas = list(arguments["betas"])
                betas[index] = beta
                arguments["betas"] = type(arguments["betas"])(betas)
        return arguments

    def read[Group: (Penalty, Schedule, Betas, Recipe)](
        self, settings_class: type[Group], settings: Settings
    ) -> Group:
        """Return the trainer settings that are fields of `settings_class`."""
        names = {item.name for item in fields(settings_class)} & self.trainer_keywords.keys()
        return settings_class(
            **bind_arguments({name: self.trainer_keywords[name] for name in names}, settings, {})
        )


class Registry[Entry: (OptimizerEntry, WorkloadEntry)]:
    """Builders of one kind, by name."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.items: dict[str, Registered[Entry]] = {}

    def add(self, name: str, item: Registered[Entry]) -> None:
        """Add `item`. It may replace one of the same name only if both are `is_interactive`."""
        if name in self.items and not (self.items[name].is_interactive and item.is_interactive):
            raise PluginError(
                f"The {self.kind} name {name!r} is taken twice: by {self.items[name].source} "
                f"and by {item.source}."
            )
        if reserved := sorted(item.keywords.keys() & item.trainer_keywords.keys()):
            raise PluginError(
                f"The {self.kind} {name!r} takes {reserved[0]!r}, which is a setting of the "
                "trainer. Rename the argument."
            )
        self.items[name] = item

    def __getitem__(self, name: str) -> Registered[Entry]:
        if name not in self.items:
            raise InputError(
                f"On this worker: {describe_unknown_name(self.kind, name, self.items)}"
            )
        return self.items[name]


OPTIMIZERS: Registry[OptimizerEntry] = Registry("optimizer")
WORKLOADS: Registry[WorkloadEntry] = Registry("workload")


def register_optimizer(
    name: str,
    *,
    reduces_to: str | None = None,
    off: Settings | None = None,
    schedule_free: bool = False,
    tune: Mapping[str, Mapping[str, float] | Interval | Sequence[Value]] | None = None,
    closure: ClosureUse | None = None,
    create_graph: bool | None = None,
    period: int | str | None = None,
    probes: ProbeUse | None = None,
    batched: BatchedBuilder | None = None,
) -> Callable[[OptimizerBuilder], OptimizerBuilder]:
    """Register `build(model, lr=..., ...) -> Optimizer`, whose keywords become the settings.

    The builder may return a list of optimizers that partition the parameters. `closure`,
    `create_graph`, `period` and `probes` are detected if they are None.

    Args:
        name: The name that a spec uses.
        reduces_to: The optimizer that this one equals, bit for bit, under the settings `off`.
        off: See `reduces_to`. A result reports it when tuning selects these settings.
        schedule_free: Apply the workload's warm-up and then a constant learning rate.
        tune: Settings to add to the default search, each with a list of values or
            `{"low": ..., "high": ..., "log": True}`.
        closure: "never": call `step()`. "first": `step(closure)` computes all gradients, as in
            L-BFGS. "later": compute one gradient and then call `step(closure)`, as in SAM.
        create_graph: Whether `step` differentiates the gradients.
        period: The number of steps after which the cost of a step repeats, or the name of the
            setting that holds it. Timing and memory measurements cover whole periods.
        probes: How to call the optimizer's `probe(model, loss_fn, batch)` before a step: "never",
            "single" (one call), or "accumulated" (one call for each micro-batch).
        batched: `batched(model, stacked_parameters, member_arguments) -> PackedKenian`, one fused
            update for a whole pack. Without it each member of a pack has its own optimizer.

    Returns:
        A decorator that registers the builder and returns it unchanged.

    Raises:
        PluginError: If `name` is invalid or in use, or a keyword has an invalid value.

    Examples:
        >>> import torch
        >>> @register_optimizer("example-sgd", closure="never", period=1)
        ... def build_sgd(model, lr: float = 0.1):
        ...     return torch.optim.SGD(model.parameters(), lr)
    """
    source = get_caller_file()
    check_name(name, "optimizer")
    if (reduces_to is None) != (off is None):
        raise PluginError(f"The optimizer {name!r} needs both `reduces_to` and `off`, or neither.")

    def register_builder(build: OptimizerBuilder) -> OptimizerBuilder:
        keywords = read_keywords(build, skip=1)
        _check_setting_names(off or {}, keywords, f"`off` of the optimizer {name!r}")
        betas = keywords["betas"].setting if "betas" in keywords else None
        has_betas = betas is not None and isinstance(betas.default, list) and len(betas.default) > 1
        optional_keywords = SCHEDULE_KEYWORDS | (BETA_KEYWORDS if has_betas else {})
        trainer_keywords = {k: v for k, v in optional_keywords.items() if k not in keywords}
        trainer_keywords |= PENALTY_KEYWORDS
        all_keywords = keywords | trainer_keywords
        settings = {key: keyword.setting for key, keyword in all_keywords.items()}
        _check_setting_names(tune or {}, all_keywords, f"`tune` of the optimizer {name!r}")
        capabilities = Capabilities(
            closure=closure,
            create_graph=create_graph,
            period=period,
            probes=probes,
            batched=batched,
        )
        capabilities.validate(name, settings)
        entry = OptimizerEntry(
            description=_get_description(build),
            settings=settings,
            fused=batched is not None,
            reduces_to=reduces_to,
            off=off,
            tune={key: read_tune(key, axis, settings[key]) for key, axis in (tune or {}).items()},
        )
        registered = Registered(build, keywords, trainer_keywords, entry, source, schedule_free)
        OPTIMIZERS.add(name, replace(registered, capabilities=capabilities))
        return build

    return register_builder


def register_workload(
    name: str,
    *,
    rates: Sequence[float] = DEFAULT_RATES,
    optimizer_defaults: Settings | None = None,
    **recipe_defaults: Value,
) -> Callable[[WorkloadBuilder], WorkloadBuilder]:
    """Register `build(...) -> Workload`. Its keywords and the recipe's become the settings.

    Args:
        name: The name that a spec uses.
        rates: The learning rates at which the baseline's default search starts.
        optimizer_defaults: Defaults for every optimizer that has a setting of the same name.
        **recipe_defaults: Defaults for the recipe: `steps`, `batch_size`, `precision` and so on.

    Returns:
        A decorator that registers the builder and returns it unchanged.

    Raises:
        PluginError: If `name` is invalid or in use, or a default names an unknown setting.

    Examples:
        >>> import torch
        >>> from kenian_workers import Split
        >>> @register_workload("example-regression", steps=100)
        ... def build_regression(features: int = 4):
        ...     data = Split(torch.randn(64, features), torch.randn(64, 1))
        ...     return Workload(
        ...         build_model=lambda: torch.nn.Linear(features, 1),
        ...         loss_fn=torch.nn.MSELoss(),
        ...         train=data,
        ...         validation=data,
        ...         test=data,
        ...     )
    """
    check_name(name, "workload")
    _check_setting_names(recipe_defaults, RECIPE_KEYWORDS, f"The recipe of the workload {name!r}")
    recipe = RECIPE_KEYWORDS | override_recipe_defaults(recipe_defaults)
    return create_workload_decorator(
        name, get_caller_file(), rates, optimizer_defaults, recipe, None
    )


def override_recipe_defaults(defaults: Settings) -> dict[str, Keyword]:
    return {
        key: Keyword(replace(RECIPE_KEYWORDS[key].setting, default=default))
        for key, default in defaults.items()
    }


def create_workload_decorator(
    name: str,
    source: Path,
    rates: Sequence[float],
    optimizer_defaults: Settings | None,
    recipe: dict[str, Keyword],
    custom_metrics: dict[str, Direction] | None,
) -> Callable[[Any], Any]:
    def register_builder(build: Callable[..., object]) -> Callable[..., object]:
        keywords = read_keywords(build, skip=int(custom_metrics is not None))
        overridden = keywords.keys() & {"compile", "micro_batch_size"}  # the builder takes these
        trainer_keywords = {key: value for key, value in recipe.items() if key not in overridden}
        entry = WorkloadEntry(
            description=_get_description(build),
            settings={
                key: keyword.setting for key, keyword in (keywords | trainer_keywords).items()
            },
            rates=list(rates),
            optimizer_defaults=dict(optimizer_defaults or {}),
        )
        registered = Registered(build, keywords, trainer_keywords, entry, source)
        WORKLOADS.add(name, replace(registered, custom_metrics=custom_metrics))
        return build

    return register_builder


def check_name(name: object, kind: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise PluginError(
            f'Register the {kind} under a name, as in @register_{kind}("my-name"), of up to 64 '
            f"letters, digits and _.+- characters; got {name!r}."
        )


def get_caller_file() -> Path:
    """Return the source file of the caller's caller."""
    return Path(sys._getframe(2).f_code.co_filename)


def _get_description(build: Callable[..., object]) -> str:
    return (inspect.getdoc(build) or "").partition("\n")[0]


def _check_setting_names(
    values: Mapping[str, object], keywords: Mapping[str, Keyword], owner: str
) -> None:
    if unknown := sorted(values.keys() - keywords.keys()):
        raise PluginError(f"{owner} names {unknown[0]!r}; its settings are {', '.join(keywords)}.")
