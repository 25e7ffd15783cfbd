"""The search axes of an arm whose spec omits them."""

from collections.abc import Mapping

from kenian_schemas.catalog import Interval, OptimizerEntry, Setting, WorkloadEntry
from kenian_schemas.specs import ArmSettings, Axis, Range
from kenian_services.planning.space import BETAS, DECAY, RATE

_ADAMW_RATE = 1e-3  # AdamW's default `lr`; a workload's `rates` are on AdamW's scale
_MAX_RATE_RATIO = 4.0  # a default `lr` outside the known rates by this factor has another scale
_INITIAL_BETA_RANGES = ((0.7, 0.95), (0.9, 0.999))


def add_default_search(
    arm: ArmSettings, baseline: ArmSettings, entry: OptimizerEntry, workload: WorkloadEntry
) -> ArmSettings:
    """Return `arm` with the default axes, unless its `lr` is fixed. `baseline` is unresolved."""
    params, search, schema = dict(arm.params), dict(arm.search), entry.settings
    # `beta1` and `beta2` would override the `betas` that an arm fixes or searches.
    excluded = BETAS if "betas" in params or "betas" in search else ()
    if RATE not in params and RATE not in search:
        if RATE in schema:
            inherited = baseline.search.items()
            search = {n: a for n, a in inherited if n in schema and n not in excluded} | search
        if RATE in baseline.params:
            params[RATE] = baseline.params[RATE]
        elif RATE in schema:
            rates = search.get(RATE, list(workload.rates))
            search[RATE] = _add_default_rate(rates, schema[RATE], workload)
    if RATE not in params:
        declared = {
            name: Range(**vars(axis)) if isinstance(axis, Interval) else axis
            for name, axis in entry.tune.items()
        }
        has_betas = excluded or "betas" in search or "betas" in declared
        betas = {} if has_betas else _get_beta_ranges(schema, workload)
        search = _get_decay_range(schema) | betas | declared | search
    return ArmSettings(
        params={name: value for name, value in params.items() if name in schema},
        search={name: axis for name, axis in search.items() if name not in params},
        steps=arm.steps,
    )


def _add_default_rate(rates: Axis, setting: Setting, workload: WorkloadEntry) -> Axis:
    """Return `rates`, plus `setting.default` if that is far from `rates` and `workload.rates`."""
    listed = [rates.low, rates.high] if isinstance(rates, Range) else rates
    numbers = [rate for rate in listed if isinstance(rate, int | float)]
    default, known = setting.default, [*numbers, *workload.rates, _ADAMW_RATE]
    if (
        isinstance(default, int | float)
        and default > 0
        and not min(known) / _MAX_RATE_RATIO <= default <= max(known) * _MAX_RATE_RATIO
    ):
        return [*sorted([*numbers, default])]
    return rates


def _get_beta_ranges(schema: Mapping[str, Setting], workload: WorkloadEntry) -> dict[str, Axis]:
    """Return `_INITIAL_BETA_RANGES`, extended to include the default `betas`."""
    if "betas" not in schema:
        return {}
    defaults = workload.optimizer_defaults.get("betas", schema["betas"].default)
    ranges: dict[str, Axis] = {}
    for index, (name, bounds) in enumerate(zip(BETAS, _INITIAL_BETA_RANGES, strict=True)):
        if name in schema:
            default = defaults[index : index + 1] if isinstance(defaults, list) else []
            values = [*bounds, *(v for v in default if isinstance(v, int | float) and 0 <= v < 1)]
            ranges[name] = Range(low=min(values), high=max(values), bounded=False)
    return ranges


def _get_decay_range(schema: Mapping[str, Setting]) -> dict[str, Axis]:
    """Return the range from 0 to max(1, 3 × default), clipped to the setting's bounds."""
    if (setting := schema.get(DECAY)) is None or setting.type not in ("float", "any"):
        return {}
    default = setting.default if isinstance(setting.default, int | float) else 0
    high = max(1.0, 3 * default)
    if setting.at_most is not None or setting.below is not None:
        high = min(high, setting.at_most or 0.999 * (setting.below or 0))
    low = (setting.at_least or 0.0) if setting.above is None else setting.above + high * 1e-9
    return {DECAY: Range(low=low, high=high, bounded=False)} if low < high else {}
