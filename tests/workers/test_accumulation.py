"""Micro-batches and a compiled loss give the same result as an eager pass over the batch."""

import threading

import pytest
import torch
from torch import nn

from kenian.optim.slices import SLICE_COST
from kenian_workers import Split
from kenian_workers.context import Context
from tests.workers.toys import (
    build_mlp,
    create_split,
    get_active_settings,
    get_losses,
    inspect_workload,
    register_plugin,
    register_toy,
    run_trial,
    run_trials,
)

pytestmark = pytest.mark.usefixtures("registry")
RECIPE = {"precision": "float64", "steps": 8, "clip": 0.5, "probe_fraction": 0.5}


def compute_masked_mean(outputs, targets):
    """A loss whose value and gradient are NaN for a micro-batch without targets."""
    mask = targets >= 0
    losses = nn.functional.cross_entropy(outputs, targets.clamp(min=0), reduction="none")
    return (losses * mask).sum() / mask.sum()


def assert_equals_whole_batches(optimizer, settings, recipe, tolerance=1e-9, **fields):
    inputs, targets = create_split(48, 0)
    targets[::3] = -100
    fields["train"] = Split(inputs, targets)
    expected, actual = (
        run_trial(register_toy(settings=RECIPE | changes, **fields), optimizer, **settings)
        for changes in ({}, recipe)
    )
    assert not expected.diverged
    for values, expected_values in zip(get_losses(actual), get_losses(expected), strict=True):
        assert values == pytest.approx(expected_values, rel=tolerance)
    # The penalty checks its derivatives once, in four passes over the first micro-batch only.
    check_cost = 4 * SLICE_COST * RECIPE["probe_fraction"] * ("trace_penalty" in settings)
    assert -1e-9 < expected.gradient_evaluations - actual.gradient_evaluations < check_cost + 1e-9
    return actual


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("adamw", {}),
        ("adamw", {"trace_penalty": 0.05}),
        ("kenian", {"gate": "none", "probe_interval": 2}),
        ("kenian", get_active_settings("kenian")),
        ("sam", {}),
        ("lbfgs", {}),
    ],
    ids=str,
)
def test_uneven_micro_batches_with_ignored_targets_equal_the_whole_batch(optimizer, settings):
    if optimizer == "lbfgs":
        optimizer = register_plugin(lambda m, lr: torch.optim.LBFGS(m.parameters(), lr, max_iter=2))
    outcome = assert_equals_whole_batches(
        optimizer,
        settings | {"lr": 0.03},
        {"micro_batch_size": 5},
        augment=lambda inputs, generator: inputs + torch.rand(inputs.shape, generator=generator),
    )
    if optimizer == "kenian":
        assert outcome.curve.diagnostics["correction_ratio"][-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"loss_fn": compute_masked_mean},
        {"loss_fn": compute_masked_mean, "count_targets": lambda targets: (targets >= 0).sum()},
        {"loss_fn": nn.CrossEntropyLoss(reduction="sum")},
        {"loss_fn": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]))},
    ],
    ids=["detected count", "declared count", "sum", "class weights"],
)
def test_each_row_is_weighted_as_the_loss_weights_it(fields):
    assert_equals_whole_batches("sgd", {}, {"micro_batch_size": 1}, **fields)


@pytest.mark.slow
def test_no_training_pass_or_probe_exceeds_the_micro_batch_size():
    row_counts = set()

    def build_model():
        model = build_mlp()
        model.register_forward_pre_hook(
            lambda m, inputs: row_counts.add(m.training * len(inputs[0]))
        )
        return model

    workload = register_toy(build_model, RECIPE | {"micro_batch_size": 4})
    run_trial(workload, "kenian", gate="none", trace_penalty=0.01)
    assert max(row_counts) == 4
    assert inspect_workload(workload).pack_width == 1


def test_create_graph_disables_micro_batches_and_records_a_fallback():
    name = register_plugin(lambda m: torch.optim.SGD(m.parameters(), 0.1), create_graph=True)
    outcome = assert_equals_whole_batches(name, {}, {"micro_batch_size": 5})
    assert outcome.fallbacks == [
        "`micro_batch_size` was ignored, because the optimizer differentiates its gradients."
    ]


@pytest.mark.slow
def test_a_compiled_loss_with_micro_batches_and_probes_equals_the_eager_one():
    def compute_loss(outputs, targets):
        # The offset shows in the training loss only if this function was compiled.
        return nn.functional.cross_entropy(outputs, targets) + torch.compiler.is_compiling()

    eager, compiled = (
        run_trial(
            register_toy(settings=RECIPE | recipe, loss_fn=compute_loss), "kenian", gate="none"
        )
        for recipe in ({}, {"compile": True, "micro_batch_size": 8})
    )
    assert compiled.test_loss == pytest.approx(eager.test_loss, rel=1e-9)
    assert compiled.curve.train_loss == pytest.approx([x + 1 for x in eager.curve.train_loss])


def test_a_task_sends_heartbeats_while_it_compiles(monkeypatch):
    heartbeat, wait_results = threading.Event(), []

    def compile_slowly(function, **options):
        def call_function(*arguments):
            if not wait_results:
                heartbeat.clear()
                wait_results.append(heartbeat.wait(timeout=60))
            return function(*arguments)

        return call_function

    monkeypatch.setattr(torch, "compile", compile_slowly)
    monkeypatch.setattr("kenian_workers.training.gradients.HEARTBEAT_SECONDS", 0.01)
    thread_count, context = (
        threading.active_count(),
        Context(report_progress=lambda _: heartbeat.set()),
    )
    [outcome] = run_trials(
        register_toy(settings={"compile": True}), "adamw", [(0, {})], context=context
    )
    assert (wait_results, outcome.diverged) == ([True], False)
    assert threading.active_count() <= thread_count
