"""The tables of a comparison's hyperparameters and their search."""

import statistics
from collections.abc import Sequence

from kenian_schemas.catalog import Settings, Value
from kenian_schemas.display.formatting import DIVERGED, MISSING, format_numbers, format_setting
from kenian_schemas.display.table import Table
from kenian_schemas.results import ArmResult

_MAX_COLUMNS = 6


def list_tuned_values(arm: ArmResult, name: str) -> list[Value]:
    """Return the value of the tuned setting `name` on each of the arm's seeds."""
    return [(arm.tuned | run.tuned)[name] for run in arm.runs]


def get_if_numeric(values: Sequence[Value]) -> list[float] | None:
    """Return `values` if all of them are numbers, and otherwise None."""
    numbers = [x for x in values if isinstance(x, int | float) and not isinstance(x, bool)]
    return numbers if len(numbers) == len(values) else None


def select_effective_settings(params: Settings, searched: set[str]) -> Settings:
    """Return `params` without the settings that are None, overridden or of a disabled feature."""
    params = {name: value for name, value in params.items() if value is not None}
    if {"beta1", "beta2"} <= searched | params.keys():
        params.pop("betas", None)
    if params.get("trace_penalty") == 0:
        return {k: v for k, v in params.items() if not k.startswith("trace_penalty")}
    return params


def summarize_setting(arm: ArmResult, name: str) -> str:
    """Return a fixed value, or the median and range of the tuned values over the seeds."""
    if name not in arm.tuned:
        return f"{format_setting(arm.settings[name])}, fixed" if name in arm.settings else MISSING
    values = list_tuned_values(arm, name)
    texts = [format_setting(value, 4) for value in values]
    if len(set(texts)) == 1:
        return texts[0]
    if not (numbers := get_if_numeric(values)):
        return ", ".join(f"{text} ({texts.count(text)}×)" for text in dict.fromkeys(texts))
    return f"{statistics.median_low(numbers):.4g} ({min(numbers):.4g} to {max(numbers):.4g})"


def build_settings_table(arms: Sequence[ArmResult]) -> Table:
    """Return the tuned settings, and every fixed setting in which `arms` differ."""
    tuned_names = dict.fromkeys(name for arm in arms for name in arm.tuned)
    settings = (select_effective_settings(arm.settings, set(arm.tuned)) for arm in arms)
    rows = [
        [name, *(summarize_setting(arm, name) for arm in arms)]
        for name in tuned_names | dict.fromkeys(name for values in settings for name in values)
        if name in tuned_names or len({repr(arm.settings.get(name)) for arm in arms}) > 1
    ]
    caption = (
        "The tuned hyperparameters (median and range over the seeds), and the fixed ones in which "
        "the optimizers differ."
    )
    return Table("Settings", ["hyperparameter", *(arm.label for arm in arms)], rows, caption)


def build_choice_table(arms: Sequence[ArmResult]) -> Table:
    names = list(dict.fromkeys(name for arm in arms for name in arm.tuned))
    runs = [(arm, run) for arm in arms if arm.tuned for run in arm.runs]
    rows = []
    for arm, run in runs:
        tuned = arm.tuned | run.tuned
        cells = (format_setting(tuned[name], 4) if name in tuned else MISSING for name in names)
        rows.append([str(run.seed), *cells])
    caption = "The hyperparameters with which each seed ran, chosen on validation data."
    groups = [arm.label for arm, _ in runs]
    return Table("Chosen settings", ["seed", *names], rows, caption, groups=groups)


def build_progress_table(arms: Sequence[ArmResult], metric: str) -> Table:
    """Return each arm's `value_by_trials` at up to `_MAX_COLUMNS` evenly spaced trial counts."""
    max_count = max(len(arm.value_by_trials) for arm in arms)
    counts = sorted({-(-max_count * step // _MAX_COLUMNS) for step in range(1, _MAX_COLUMNS + 1)})
    rows = [
        [arm.label, *format_numbers((values[:count][-1] for count in counts), 4, DIVERGED)]
        for arm in arms
        if (values := arm.value_by_trials)
    ]
    caption = f"Mean {metric} of the best hyperparameters after each number of tuning runs."
    return Table("By tuning runs", ["tuning runs", *map(str, counts)], rows, caption)
