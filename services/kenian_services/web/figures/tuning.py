"""Figures of a hyperparameter search: its progress, each setting, and the rate-by-decay map."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from kenian.plotting import style
from kenian.plotting.axes import (
    FloatArray,
    LegendEntry,
    add_legend,
    label_columns,
    to_floats,
    use_log_scale_if_wide,
)
from kenian_schemas.display.formatting import format_setting
from kenian_schemas.display.tuning import get_if_numeric
from kenian_schemas.results import ArmResult, Comparison, TuningPoint
from kenian_services.web.figures.chart import PAIR_COLORS, Chart, mark_diverged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SETTING_LABELS = {"lr": "learning rate", "weight_decay": "weight decay"}
_MAX_SETTINGS = 4
_MAX_POINTS = 600
_FAILED_LABEL = "diverged or stopped early"
_REGRET_QUANTILES = (0.2, 0.45, 0.7)
_REGRET_STYLES = ((style.GREEN, 8), (style.BLUE, 6.5), (style.ORANGE, 5), (style.MUTED, 3.5))


def build_tuning_charts(
    arms: Sequence[ArmResult], comparison: Comparison, metric: str
) -> list[Chart]:
    lower_is_better = comparison.lower_is_better
    charts = []
    if any(arm.value_by_trials for arm in arms):
        caption = (
            f"The mean {comparison.metric} of the best hyperparameters found so far. A line that "
            "is still improving at its end needs more tuning runs."
        )
        draw = partial(_draw_progress, arms, comparison.metric)
        charts.append(Chart("value-by-trials", "Result by number of tuning runs", caption, draw))
    for arm, role in zip(arms, ("baseline", "candidate"), strict=True):
        if points := _select_lr_decay_points(arm):
            title = f"Learning rate by weight decay: {arm.label} on {arm.workload}"
            caption = (
                f"Each point is one tuning run, colored by how far its validation {metric} is from "
                "the best of its search. Other tuned hyperparameters vary between the points too."
            )
            draw = partial(_draw_lr_decay_map, arm, points, lower_is_better)
            charts.append(Chart(f"rate-by-decay-{role}", title, caption, draw, is_in_paper=True))
    names = dict.fromkeys(name for arm in arms for point in arm.tuning for name in point.settings)
    for number, name in enumerate(list(names)[:_MAX_SETTINGS], 1):
        charts.append(
            Chart(
                "tuning" if number == 1 else f"tuning-{number}",
                f"Search over {SETTING_LABELS.get(name, name)}",
                "Each point is one tuning run. The other tuned hyperparameters vary too.",
                partial(_draw_setting, arms, name, metric, lower_is_better),
            )
        )
    return charts


def _list_search_points(arm: ArmResult) -> list[TuningPoint]:
    """Return the points with role "search". Neighbor points use another seed, so are left out."""
    return [point for point in arm.tuning if point.role == "search"][:_MAX_POINTS]


def _get_validation_values(points: Sequence[TuningPoint]) -> FloatArray:
    return to_floats(
        [p.validation_loss if p.validation_value is None else p.validation_value for p in points]
    )


def _draw_progress(arms: Sequence[ArmResult], metric: str, axes: Axes) -> None:
    entries: list[LegendEntry] = []
    later_values = []
    for arm, color, width in zip(arms, PAIR_COLORS, (2.8, 1.6), strict=True):
        if len(values := to_floats(arm.value_by_trials)):
            counts = np.arange(1, len(values) + 1)
            (line,) = axes.step(counts, values, where="post", color=color, linewidth=width)
            entries.append((line, arm.label))
            later_values.append(values[len(values) // 6 :])
    axes.set(xlabel="tuning runs", ylabel=metric)
    axes.locator_params(axis="x", integer=True)
    # The first few runs are often far off, and would flatten the rest of the line.
    visible = np.concatenate(later_values)
    if len(visible := visible[np.isfinite(visible)]) and (span := np.ptp(visible)):
        axes.set_ylim(visible.min() - 0.15 * span, visible.max() + 0.15 * span)
    add_legend(axes, entries)


def _compute_regrets(points: Sequence[TuningPoint], lower_is_better: bool) -> FloatArray:
    """Return each point's relative distance from the best point of the same seed's search."""
    values = _get_validation_values(points) * (1 if lower_is_better else -1)
    seeds = np.array([-1 if point.seed is None else point.seed for point in points])
    for seed in np.unique(seeds):
        best = np.fmin.reduce(values[seeds == seed])
        values[seeds == seed] = (values[seeds == seed] - best) / (abs(best) or 1)
    return values


def _draw_setting(
    arms: Sequence[ArmResult], name: str, metric: str, lower_is_better: bool, axes: Axes
) -> None:
    points_by_arm = [[p for p in _list_search_points(arm) if name in p.settings] for arm in arms]
    all_points = [point for points in points_by_arm for point in points]
    numbers = get_if_numeric([point.settings[name] for point in all_points])
    categories = list(dict.fromkeys(format_setting(point.settings[name]) for point in all_points))
    entries: list[LegendEntry] = []
    key_entries: dict[str, LegendEntry] = {}
    cross_heights = (0.98, 0.93) if lower_is_better else (0.02, 0.07)
    for arm, points, color, cross_height in zip(
        arms, points_by_arm, PAIR_COLORS, cross_heights, strict=True
    ):
        if not points:
            continue
        settings = [point.settings[name] for point in points]
        x = to_floats(
            settings if numbers else [categories.index(format_setting(s)) for s in settings]
        )
        y = _get_validation_values(points)
        (line,) = axes.plot(x, y, "o", color=color, ms=3.5, mew=0, alpha=0.6)
        entries.append((line, arm.label))
        is_best = _compute_regrets(points, lower_is_better) == 0
        (rings,) = axes.plot(x[is_best], y[is_best], "o", color=color, ms=9, mfc="none", zorder=3)
        key_entries["best"] = (rings, "best of a search")
        for crosses, _ in mark_diverged(axes, np.unique(x[np.isnan(y)]), color, cross_height):
            key_entries["failed"] = (crosses, _FAILED_LABEL)
    axes.set(xlabel=SETTING_LABELS.get(name, name), ylabel=f"validation {metric}")
    axes.margins(0.08)
    if numbers:
        use_log_scale_if_wide(axes, "x", to_floats(numbers), 8)
    else:
        label_columns(axes, categories)
    use_log_scale_if_wide(axes, "y", _get_validation_values(all_points), 4)
    add_legend(axes, [*entries, *key_entries.values()])


def _select_lr_decay_points(arm: ArmResult) -> list[TuningPoint]:
    """Return the search points if both `lr` and `weight_decay` vary, or else `[]`."""
    points = _list_search_points(arm)
    for name in ("lr", "weight_decay"):
        numbers = get_if_numeric([point.settings.get(name) for point in points])
        if not numbers or len(set(numbers)) < 2 or min(numbers) < 0:
            return []
    return points


def _draw_lr_decay_map(
    arm: ArmResult, points: Sequence[TuningPoint], lower_is_better: bool, axes: Axes
) -> None:
    settings = [point.settings for point in points]
    # A fourth-root scale, which the search uses too, has room for 0 and for small decays.
    rates = to_floats([setting["lr"] for setting in settings])
    roots = to_floats([setting["weight_decay"] for setting in settings]) ** 0.25
    regrets = _compute_regrets(points, lower_is_better)
    entries: list[LegendEntry] = []
    if len(finite_regrets := regrets[np.isfinite(regrets)]):
        limits = sorted(
            {float(f"{regret:.2g}") for regret in np.quantile(finite_regrets, _REGRET_QUANTILES)}
        )
        bins = pairwise([-np.inf, *limits, np.inf])
        for (low, high), (color, size) in zip(bins, _REGRET_STYLES, strict=False):
            if (mask := (low < regrets) & (regrets <= high)).any():
                size *= 1 if len(points) < 100 else 0.7
                (dots,) = axes.plot(rates[mask], roots[mask], "o", color=color, ms=size, mew=0)
                entries.append((dots, f"within {100 * high:g}%" if high < np.inf else "worse"))
    if (mask := np.isnan(regrets)).any():
        (line,) = axes.plot(rates[mask], roots[mask], "x", color=style.RED)
        entries.append((line, _FAILED_LABEL))
    tuned = [arm.settings | arm.tuned | run.tuned for run in arm.runs]
    tuned_rates = to_floats([setting["lr"] for setting in tuned])
    tuned_roots = to_floats([setting["weight_decay"] for setting in tuned]) ** 0.25
    (rings,) = axes.plot(tuned_rates, tuned_roots, "o", color=style.TEXT, ms=11, mfc="none")
    axes.margins(0.08)
    use_log_scale_if_wide(axes, "x", np.append(rates, tuned_rates), 2)
    max_root = max(roots.max(), tuned_roots.max())
    exponent = np.floor(4 * np.log10(max_root))
    decays = [0, *(10 ** (exponent - offset) for offset in (3, 2, 1, 0)), 3 * 10**exponent]
    decays = [decay for decay in decays if decay**0.25 <= 1.05 * max_root]
    axes.set_yticks(np.array(decays) ** 0.25, [f"{decay:g}" for decay in decays])
    axes.set(xlabel=f"learning rate of {arm.label}", ylabel="weight decay")
    add_legend(axes, [*entries, (rings, "chosen")])
