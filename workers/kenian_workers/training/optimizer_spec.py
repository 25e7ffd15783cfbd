"""Resolve an optimizer's capabilities: use what it declares, and detect the rest in dry runs."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from kenian.introspection import read_signature
from kenian_schemas.catalog import Choice
from kenian_workers.errors import InputError
from kenian_workers.plugins.capabilities import ClosureUse
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.hashes import hash_tensors
from kenian_workers.training.faults import is_machine_fault
from kenian_workers.training.learner import TrialSetup
from kenian_workers.training.step import ModelLearner, OptimizerSpec

DEFAULT_PERIOD, MAX_DRY_RUN_PERIOD = 10, 100
CANONICAL_VALUE = 1e-3
_SEARCHED_SETTINGS = {"lr", "weight_decay", "betas"}


def get_period(choice: Choice, step_count: int) -> int:
    """Return the declared period, or else the largest integer setting that could be one."""
    registered = OPTIMIZERS[choice.name]
    values: dict[str, Any] = {k: s.default for k, s in registered.entry.settings.items()}
    values |= choice.settings
    if (period := registered.capabilities.period) is None:
        integers = [values[k] for k in registered.keywords if type(values[k]) is int]
        period = max([DEFAULT_PERIOD, *(value for value in integers if value <= step_count)])
    return max(
        1, min(round(values[period] or 1) if isinstance(period, str) else period, step_count)
    )


def get_dry_run_result[Result](
    name: str, setup: TrialSetup, compute: Callable[[TrialSetup, int], Result], ignore_floats: bool
) -> Result:
    """Return the cached `compute(canonical_setup, step_count)`, where the steps cover a period.

    Nonzero settings that only scale the arithmetic (with `ignore_floats`, all floats) take fixed
    values, so a search shares one dry run whose result is independent of the trials' order.
    """
    workload, registered = setup.workload.without_group(), OPTIMIZERS[setup.choice.name]
    settings = dict(setup.choice.settings)
    for key, value in settings.items():
        setting = registered.entry.settings[key]
        is_ignored = (ignore_floats or registered.entry.fused) and isinstance(value, float)
        if key in ("beta1", "beta2", "warmup", "schedule") and key in registered.trainer_keywords:
            settings[key] = None
        elif value and (is_ignored or key in {*_SEARCHED_SETTINGS, "trace_penalty"}):
            settings[key] = setting.default or (CANONICAL_VALUE if type(value) is float else value)
    period = min(get_period(setup.choice, workload.recipe.steps), MAX_DRY_RUN_PERIOD)
    step_count = min(period + 1, workload.recipe.steps)

    def compute_cached(choice: Choice) -> Result:
        defaults = {key: setting.default for key, setting in registered.entry.settings.items()}
        text = json.dumps(defaults | choice.settings, sort_keys=True)
        key = name, registered, text, step_count, workload.step_key
        fixed = TrialSetup(workload, choice, 0)
        return workload.get_or_compute(key, lambda: compute(fixed, step_count))

    try:
        return compute_cached(replace(setup.choice, settings=settings))
    except InputError:  # the builder may reject the canonical values beside the other settings
        return compute_cached(setup.choice)


def get_optimizer_spec(setup: TrialSetup) -> OptimizerSpec:
    """Return how to call the optimizer. The dry run also keeps imports and compilation untimed."""
    return get_dry_run_result("optimizer spec", setup, _detect_spec, ignore_floats=True)


def _detect_spec(setup: TrialSetup, step_count: int) -> OptimizerSpec:
    registered = OPTIMIZERS[setup.choice.name]
    declared = registered.capabilities
    closure, create_graph = declared.closure, declared.create_graph
    if closure is None or create_graph is None:
        optimizer = ModelLearner(setup, setup.build_model(), OptimizerSpec()).optimizer
        if create_graph is None:
            create_graph = any(
                getattr(optimizer, n, 0) for n in ("create_graph", "is_second_order")
            )
        closure = closure or _detect_closure_use(optimizer)
        del optimizer
    spec = OptimizerSpec(closure, create_graph)
    if registered.is_built_in and registered.entry.fused and not setup.recipe.compile:
        return spec  # these never write `lr`
    try:
        return _detect_rate_writes(setup, spec, step_count)
    except Exception as error:
        if declared.create_graph is None and not is_machine_fault(error):
            with suppress(Exception):  # if the graph was not the cause, the first error stands
                return _detect_rate_writes(setup, replace(spec, create_graph=True), step_count)
        raise


def _detect_rate_writes(setup: TrialSetup, spec: OptimizerSpec, step_count: int) -> OptimizerSpec:
    """Find the first step that writes `lr`, and repeat it at another scheduled rate."""

    def run_until_write(halved_step: int | None) -> tuple[int, list[float], str] | None:
        learner = ModelLearner(setup, setup.build_model(), spec)
        for step in range(step_count):
            learner.run_step(step, rate_factor=0.125 if step == halved_step else 0.25)
            setup.workload.heartbeat()
            groups, scheduled = learner.optimizer.param_groups, learner.rates.rates.items()
            if rates := [float(groups[i]["lr"]) for i, x in scheduled if groups[i]["lr"] != x[1]]:
                return step, rates, hash_tensors(learner.model.parameters())
        return None

    if (first := run_until_write(None)) is None:
        return spec
    if (second := run_until_write(first[0])) is None or second[1] != first[1]:
        return replace(spec, rate_writes="relative")
    return replace(spec, rate_writes="current" if second == first else "next")


class _StepInterrupt(BaseException):
    """Ends an observed step, and passes through the optimizer's `except Exception`."""


class _InterruptAtGradient(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is vars(Tensor.__base__)["grad"]:
            raise _StepInterrupt
        return func(*args, **(kwargs or {}))


def _detect_closure_use(optimizer: Optimizer) -> ClosureUse:
    """Start a step, and observe whether it calls the closure before it reads a gradient."""
    first = next(iter(read_signature(optimizer.step).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return "never"
    if "closure" not in first.name and first.default is not first.empty:
        return "never"
    use: ClosureUse = "later"

    def interrupt_step() -> float:
        nonlocal use
        use = "first"
        raise _StepInterrupt

    with suppress(_StepInterrupt, Exception), _InterruptAtGradient():  # a real error will recur
        optimizer.step(interrupt_step)
    return use
