from dataclasses import replace

import pytest
from pydantic import ValidationError

from kenian_schemas.catalog import OptimizerEntry, Setting
from kenian_services.planning.checks import SpecError
from tests.services.planning.simulation import (
    get_catalog,
    resolve_document,
)

AXIS = list(range(40))
SUITE = [{"name": "friedman-mlp"}, {"name": "fashion-vit"}, {"name": "friedman-mlp", "steps": 5}]


def test_default_arms_search_lr_decay_betas_and_their_declared_settings():
    spec = resolve_document(candidates=[{"optimizer": "kenian"}, {"optimizer": "sam"}])
    assert [set(arm.search) - {"lr", "weight_decay", "beta1", "beta2"} for arm in spec.arms] == [
        set(),
        {"correction_cap"},
        {"rho"},
    ]
    for arm in spec.arms:
        assert arm.search["lr"] == get_catalog().workloads["friedman-mlp"].rates
        assert {"weight_decay", "beta1", "beta2"} <= arm.search.keys()
    assert "gate" in spec.candidates[0].params
    assert spec.workload.settings["steps"] == 1000


@pytest.mark.parametrize(
    ("default", "baseline", "expected"),
    [
        (1.0, {}, [0.003, 0.01, 0.03, 0.1, 1.0]),
        (1e-4, {}, [1e-4, 0.003, 0.01, 0.03, 0.1]),
        (1e-3, {}, [0.003, 0.01, 0.03, 0.1]),
        (1.0, {"search": {"lr": {"low": 1e-4, "high": 1e-2, "log": True}}}, [1e-4, 1e-2, 1.0]),
    ],
)
def test_a_distant_default_lr_is_added_to_the_initial_range(default, baseline, expected):
    plugin = OptimizerEntry(description="", settings={"lr": Setting(type="float", default=default)})
    extended = replace(get_catalog(), optimizers=get_catalog().optimizers | {"plugin": plugin})
    spec = resolve_document(
        baseline=baseline, candidates=[{"optimizer": "plugin"}], catalog=extended
    )
    assert spec.candidates[0].search == {"lr": expected}


def test_a_candidate_inherits_only_what_it_does_not_set():
    baseline = {"search": {"lr": [0.1, 0.2], "weight_decay": [0, 0.1]}}
    candidates = [
        {"optimizer": "kenian"},
        {"optimizer": "kenian", "params": {"weight_decay": 0.5}},
        {"optimizer": "kenian", "params": {"lr": 0.5}},
    ]
    spec = resolve_document(baseline=baseline, candidates=candidates)
    assert [sorted(arm.search) for arm in spec.candidates] == [
        ["beta1", "beta2", "correction_cap", "lr", "weight_decay"],
        ["beta1", "beta2", "correction_cap", "lr"],
        [],
    ]
    assert [arm.label for arm in spec.candidates] == ["kenian", "kenian (2)", "kenian (3)"]


def test_a_candidate_inherits_a_fixed_rate():
    (candidate,) = resolve_document(baseline={"params": {"lr": 0.02}}).candidates
    assert (candidate.params["lr"], candidate.search) == (0.02, {})


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"workloads": SUITE, "candidates": [{"optimizer": "sam"}, {"optimizer": "sam"}]},
        {"baseline": {"search": {"lr": {"low": 1e-4, "high": 1}}}, "seeds": [5, 3]},
        {"kind": "trace", "weights": "sha256:" + "0" * 64},
    ],
)
def test_a_resolved_spec_resolves_to_itself(fields):
    spec = resolve_document(**fields)
    assert resolve_document(**spec.model_dump()) == spec


def test_fixed_betas_are_not_searched_even_if_the_baseline_searches_one():
    candidates = [{"params": {"betas": [0.7, 0.95]}}, {"params": {"beta2": 0.9}}, "sgd"]
    spec = resolve_document(baseline={"search": {"beta1": [0.8, 0.9]}}, candidates=candidates)
    assert [arm.search.keys() & {"beta1", "beta2"} for arm in spec.candidates] == [
        set(),
        {"beta1"},
        set(),
    ]


def test_a_string_is_shorthand_for_a_workload_or_an_arm():
    short = resolve_document(workload="digits-mlp", baseline="sgd", candidates=["muon"])
    arms = {"baseline": {"optimizer": "sgd"}, "candidates": [{"optimizer": "muon"}]}
    assert short == resolve_document(workload={"name": "digits-mlp"}, **arms)


@pytest.mark.parametrize("kind", ["benchmark", "trace"])
def test_top_level_steps_are_reported_as_a_workload_setting(kind):
    with pytest.raises(ValidationError, match="'steps' is a setting of the workload"):
        resolve_document(kind=kind, steps=10)


def test_a_suite_of_batch_sizes_runs_at_equal_samples_unless_it_gives_steps():
    settings = [{"batch_size": 32, "steps": 100}, {"batch_size": 8}, {"batch_size": 4, "steps": 7}]
    spec = resolve_document(workloads=[{"name": "digits-mlp"} | fields for fields in settings])
    assert [workload.settings["steps"] for workload in spec.suite] == [100, 400, 7]


def test_each_workload_of_a_suite_keeps_its_own_rates():
    spec = resolve_document(workloads=SUITE)
    for workload in spec.suite:
        for arm in spec.arms:
            expected = get_catalog().workloads[workload.name].rates
            assert arm.select_workload(workload.title).search["lr"] == expected
    assert len({workload.title for workload in spec.suite}) == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"workload": {"name": "digit-mlp"}}, "workload.name: .* did you mean 'digits-mlp'"),
        ({"workload": {"name": "digits-mlp", "step": 5}}, "workload.step: .* did you mean 'steps'"),
        ({"workload": {"name": "digits-mlp", "steps": 0}}, "workload.steps: a benchmark needs"),
        ({"workload": {"name": "digits-mlp", "steps": 1.5}}, "workload.steps: expected a whole"),
        ({"workload": {"name": "digits-mlp", "steps": True}}, "workload.steps: expected a whole"),
        ({"workload": {"name": "table-mlp"}}, r"workload\.\w+: is required"),
        ({"workload": {"name": "text-gpt", "data": "/etc/hosts"}}, "data: expected the id of"),
        ({"workload": {"name": "hub-lm", "model": "../x"}}, "model: expected a Hugging Face"),
        ({"baseline": {"params": {"lr": -1}}}, "baseline.params.lr: must be"),
        ({"baseline": {"params": {"lr": 10**400}}}, "baseline.params.lr: "),
        ({"baseline": {"params": {"betas": [0.9]}}}, "betas: expected 2 numbers"),
        ({"baseline": {"params": {"lr": 1}, "search": {"lr": [1]}}}, "also fixed in params"),
        ({"baseline": {"search": {"lr": [0.1, "x"]}}}, "baseline.search.lr.1: expected a number"),
        ({"baseline": {"by_workload": {"other": {}}}}, "unknown workload label"),
        ({"tuning": {"trials": 1000, "shared": False}, "seeds": 100}, "the limit is 100000"),
        ({"baseline": {"search": {"eps": AXIS, "weight_decay": AXIS}}}, "has 1600 settings"),
        ({"candidates": [{"against": "adam"}]}, "candidates.0.against: unknown label 'adam'"),
        ({"candidates": [{"label": "x", "against": "x"}]}, "against: .* choose from adamw"),
        ({"baseline": {"against": "kenian"}}, "baseline.against: only a candidate"),
        ({"baseline": {"sweep": {"rh": [1]}}}, "baseline.sweep.rh: unknown setting"),
        ({"baseline": {"sweep": {"lr": [1, -1]}}}, "baseline.sweep.lr.1: must be"),
        ({"baseline": {"sweep": {"betas": [[0.5, 0.5]]}}}, "sweep.betas: beta1 or beta2 overrides"),
        ({"resources": {"gpus": 2}}, "resources.gpus: .* at most 1 GPU"),
        ({"kind": "trace", "training": {"params": {"rl": 1}}}, "training.params.rl: unknown"),
    ],
)
def test_a_spec_error_names_the_invalid_field(fields, message):
    with pytest.raises(SpecError, match=message):
        resolve_document(**fields)
