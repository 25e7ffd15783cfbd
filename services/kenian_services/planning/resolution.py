"""Validate a spec and fill in its defaults from the catalog. Resolving is idempotent."""

from collections.abc import Iterator, Mapping, Sequence

from kenian.stats import describe_seed_shortage
from kenian_schemas.catalog import Catalog, Setting, Settings, SettingType, WorkloadEntry
from kenian_schemas.sections import WorkloadSpec
from kenian_schemas.specs import Arm, ArmSettings, BenchmarkSpec, JobSpec
from kenian_schemas.trace_specs import TraceSpec, TrainingSpec
from kenian_services.planning.budgets import check_limits
from kenian_services.planning.checks import (
    SpecError,
    check_search,
    check_settings,
    fill_defaults,
    get_entry,
)
from kenian_services.planning.default_search import add_default_search
from kenian_services.planning.space import BETAS, RATE
from kenian_services.planning.suite import count_samples

_DEFAULT_TRACE_BUDGET = 32


def resolve_spec(spec: JobSpec, catalog: Catalog) -> JobSpec:
    """Return the spec with every default filled in. Raise `SpecError` if it is invalid."""
    for field, workload in _list_workload_fields(spec):
        entry = get_entry(f"{field}.name", "workload", workload.name, catalog.workloads)
        if (spec.resources.gpus or 0) > 1 and not entry.is_command:
            raise SpecError(
                "resources.gpus",
                f"a worker of {workload.name} uses at most 1 GPU; set workers_per_trial to train "
                "on several, or register the training script with register_command",
            )
    if isinstance(spec, TraceSpec):
        return _resolve_trace(spec, catalog)
    return _resolve_benchmark(spec, catalog)


def list_warnings(spec: JobSpec) -> list[str]:
    """Return a warning if the resolved `spec` has too few seeds for a verdict."""
    if isinstance(spec, TraceSpec) or spec.seeds is None:
        return []
    seed_count = spec.seeds if isinstance(spec.seeds, int) else len(spec.seeds)
    shortage = describe_seed_shortage(seed_count, spec.comparison_count)
    return [shortage] if shortage else []


def list_references(
    spec: JobSpec, catalog: Catalog, kind: SettingType
) -> Iterator[tuple[str, str]]:
    """Yield (field, value) for each upload or hub model that a resolved spec names."""
    for field, workload in _list_workload_fields(spec):
        for name, setting in catalog.workloads[workload.name].settings.items():
            if setting.type == kind and isinstance(value := workload.settings[name], str):
                yield f"{field}.{name}", value
    if kind == "artifact" and isinstance(spec, TraceSpec) and spec.weights:
        yield "weights", spec.weights


def _list_workload_fields(spec: JobSpec) -> list[tuple[str, WorkloadSpec]]:
    if spec.workload:
        return [("workload", spec.workload)]
    return [(f"workloads.{index}", workload) for index, workload in enumerate(spec.suite)]


def _resolve_workload(
    field: str, workload: WorkloadSpec, label: str, catalog: Catalog
) -> WorkloadSpec:
    schema = get_entry(f"{field}.name", "workload", workload.name, catalog.workloads).settings
    settings = fill_defaults(field, check_settings(field, workload.settings, schema), schema)
    return workload.model_copy(update=settings | {"label": label})


def _resolve_trace(spec: TraceSpec, catalog: Catalog) -> TraceSpec:
    workload = _resolve_workload("workload", spec.workload, spec.workload.title, catalog)
    if spec.weights and "steps" not in spec.workload.settings:
        workload.settings["steps"] = 0
    if spec.checkpoints and not workload.settings["steps"]:
        raise SpecError("checkpoints", "requires training steps; set workload.steps above 0")
    if spec.checkpoints == 1:
        raise SpecError("checkpoints", "must be 0 or at least 2 (the first and last step), not 1")
    entry = catalog.workloads[workload.name]
    name = spec.training.optimizer
    schema = get_entry("training.optimizer", "optimizer", name, catalog.optimizers).settings
    params = {RATE: entry.rates[len(entry.rates) // 2]} | _get_workload_defaults(entry, schema)
    params |= check_settings("training.params", spec.training.params, schema)
    training = TrainingSpec(optimizer=name, params=fill_defaults("training.params", params, schema))
    budget = spec.budget or (None if spec.rtol else _DEFAULT_TRACE_BUDGET)
    return spec.model_copy(update={"workload": workload, "training": training, "budget": budget})


def _resolve_benchmark(spec: BenchmarkSpec, catalog: Catalog) -> BenchmarkSpec:
    workload_fields = _list_workload_fields(spec)
    labels = _deduplicate_labels([workload.title for _, workload in workload_fields])
    suite = [
        _resolve_workload(field, workload, label, catalog)
        for (field, workload), label in zip(workload_fields, labels, strict=True)
    ]
    _equalize_samples(spec.suite, suite)
    fields = ["baseline", *(f"candidates.{index}" for index in range(len(spec.candidates)))]
    arms = [_check_arm(f, arm, labels, catalog) for f, arm in zip(fields, spec.arms, strict=True)]
    completed: list[dict[str, ArmSettings]] = [{} for _ in arms]
    for (path, _), workload in zip(workload_fields, suite, strict=True):
        if not workload.settings["steps"]:
            raise SpecError(f"{path}.steps", "a benchmark needs at least one step")
        entry = catalog.workloads[workload.name]
        submitted = [arm.select_workload(workload.title) for arm in arms]
        for field, arm, settings, by_workload in zip(
            fields, arms, submitted, completed, strict=True
        ):
            optimizer = catalog.optimizers[arm.optimizer]
            settings = add_default_search(settings, submitted[0], optimizer, entry)
            by_workload[workload.title] = _complete_arm(field, settings, optimizer.settings, entry)
    titles = _deduplicate_labels([arm.title for arm in arms])
    baseline, *candidates = map(_merge_workloads, arms, titles, completed, strict=True)
    update = {"workload": suite[0]} if spec.workload else {"workloads": suite}
    spec = spec.model_copy(update={"baseline": baseline, "candidates": candidates} | update)
    _check_against_and_sweeps(spec, fields)
    check_limits(spec, fields)
    return spec


def _equalize_samples(submitted: Sequence[WorkloadSpec], resolved: Sequence[WorkloadSpec]) -> None:
    """If the workloads differ only in `batch_size`, set each omitted `steps` so that steps × batch
    size equals the first workload's."""
    others = [(w.name, w.settings | {"steps": None, "batch_size": None}) for w in resolved]
    sample_count = count_samples(resolved[0])
    batch_sizes = [workload.settings.get("batch_size") for workload in resolved]
    are_others_equal = others.count(others[0]) == len(others)
    if sample_count and are_others_equal and batch_sizes.count(batch_sizes[0]) == 1:
        for original, workload, batch_size in zip(submitted, resolved, batch_sizes, strict=True):
            if "steps" not in original.settings and isinstance(batch_size, int):
                workload.settings["steps"] = max(1, round(sample_count / batch_size))


def _check_against_and_sweeps(spec: BenchmarkSpec, fields: Sequence[str]) -> None:
    """Check each arm's `against`, and that `beta1` or `beta2` overrides no sweep of `betas`."""
    if spec.baseline.against:
        raise SpecError("baseline.against", "only a candidate is compared with another arm")
    for field, arm in zip(fields, spec.arms, strict=True):
        if arm.against:
            labels = dict.fromkeys(other.title for other in spec.arms if other is not arm)
            get_entry(f"{field}.against", "label", arm.against, labels)
        sections = [arm.select_workload(workload.title) for workload in spec.suite]
        if "betas" in arm.sweep and any(
            name in section.search or section.params.get(name) is not None
            for section in sections
            for name in BETAS
        ):
            raise SpecError(f"{field}.sweep.betas", "beta1 or beta2 overrides it; sweep those")


def _deduplicate_labels(names: Sequence[str]) -> list[str]:
    labels: list[str] = []
    for name in names:
        label, number = name, 1
        while label in labels or (number > 1 and label in names):
            number += 1
            label = f"{name[:190]} ({number})"
        labels.append(label)
    return labels


def _check_arm(field: str, arm: Arm, workloads: Sequence[str], catalog: Catalog) -> Arm:
    entry = get_entry(f"{field}.optimizer", "optimizer", arm.optimizer, catalog.optimizers)
    schema = entry.settings

    def check_section(path: str, section: ArmSettings) -> dict[str, object]:
        if overlap := section.params.keys() & section.search.keys():
            raise SpecError(f"{path}.search.{min(overlap)}", "is also fixed in params; keep one")
        return {
            "params": check_settings(f"{path}.params", section.params, schema),
            "search": check_search(f"{path}.search", section.search, schema),
        }

    by_workload = {}
    for label, section in arm.by_workload.items():
        path = f"{field}.by_workload.{label}"
        get_entry(path, "workload label", label, dict.fromkeys(workloads))
        by_workload[label] = section.model_copy(update=check_section(path, section))
    update = {
        "by_workload": by_workload,
        "sweep": check_search(f"{field}.sweep", arm.sweep, schema),
    }
    return arm.model_copy(update=check_section(field, arm) | update)


def _complete_arm(
    field: str, settings: ArmSettings, schema: Mapping[str, Setting], workload: WorkloadEntry
) -> ArmSettings:
    params, search = settings.params, check_search(f"{field}.search", settings.search, schema)
    fixed = {name: setting for name, setting in schema.items() if name not in search}
    params = fill_defaults(
        f"{field}.params", _get_workload_defaults(workload, schema) | params, fixed
    )
    params = check_settings(f"{field}.params", params, schema)
    return ArmSettings(params=params, search=search, steps=settings.steps)


def _get_workload_defaults(workload: WorkloadEntry, schema: Mapping[str, Setting]) -> Settings:
    """Return the `optimizer_defaults` in `schema`, except lists of a mismatched length."""
    return {
        name: value
        for name, value in workload.optimizer_defaults.items()
        if name in schema
        for default in [schema[name].default]
        if not (
            isinstance(value, list) and isinstance(default, list) and len(value) != len(default)
        )
    }


def _merge_workloads(arm: Arm, label: str, sections: Mapping[str, ArmSettings]) -> Arm:
    """Return `arm` with the settings common to all `sections`, and the rest in `by_workload`."""
    params = _find_common_items([section.params for section in sections.values()])
    search = _find_common_items([section.search for section in sections.values()])
    by_workload = {}
    for workload, section in sections.items():
        overrides = ArmSettings(
            params={name: value for name, value in section.params.items() if name not in params},
            search={name: axis for name, axis in section.search.items() if name not in search},
            steps=None if section.steps == arm.steps else section.steps,
        )
        if overrides.params or overrides.search or overrides.steps:
            by_workload[workload] = overrides
    update = {"label": label, "params": params, "search": search, "by_workload": by_workload}
    return arm.model_copy(update=update)


def _find_common_items[Item](mappings: Sequence[Mapping[str, Item]]) -> dict[str, Item]:
    return {
        name: value
        for name, value in mappings[0].items()
        if all(name in other and other[name] == value for other in mappings)
    }
