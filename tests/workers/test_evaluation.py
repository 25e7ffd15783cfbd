"""The splits, metrics, curves and weights of a trial's evaluation."""

import hashlib

import pytest
import safetensors.torch
import torch
from sklearn.metrics import f1_score
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers import InputError, Metric, Split, SplitSeed, Workload, register_workload
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.training import evaluation
from tests.workers.toys import (
    build_mlp,
    create_split,
    get_losses,
    inspect_workload,
    register_toy,
    run_trials,
)

pytestmark = pytest.mark.usefixtures("registry")


def test_a_plug_in_gets_the_seed_of_each_split_and_fixed_splits_ignore_it():
    split_seeds = []

    @register_workload("by-seed", steps=5, evaluations=1)
    def build_workload(seed: SplitSeed = 0, weighted=False):
        split_seeds.append(seed)
        weights = 1 + 1e-4 * torch.rand(3) if weighted else None
        splits = {
            name: create_split(30, seed + i)
            for i, name in enumerate(("train", "validation", "test"))
        }
        return Workload(
            build_model=build_mlp, loss_fn=nn.CrossEntropyLoss(weights), pack_width=4, **splits
        )

    workload, trials = Choice(name="by-seed", settings={}), [(0, {}, x) for x in (None, 0, -7, 0)]
    inspection = inspect_workload(workload)
    assert (inspection.splits_by_seed, inspection.pack_width) == (True, 4)
    values = [outcome.test_loss for outcome in run_trials(workload, "adamw", trials, packed=True)]
    assert len(set(values)) == 3
    assert values[1] == values[3]
    assert split_seeds[0] == 0
    assert len(split_seeds) == len(set(split_seeds))
    assert inspect_workload(Choice(name="by-seed", settings={"weighted": True})).pack_width == 1
    assert not inspect_workload(register_toy()).splits_by_seed
    assert len({outcome.test_loss for outcome in run_trials(register_toy(), "adamw", trials)}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_the_best_checkpoint_is_the_best_of_the_runs_that_end_there(metric, packed):
    recipe = {"schedule": "constant", "warmup": 0, "evaluations": 8}
    trials = [(0, {"lr": 0.7}), (2, {"lr": 1.0})]
    options = {"metric": metric, "packed": packed, "phase": "tuning"}
    best = run_trials(register_toy(settings=recipe), "adamw", trials, checkpoint="best", **options)
    shorter_runs = [
        run_trials(register_toy(settings=recipe | {"steps": n}), "adamw", trials, **options)
        for n in range(3, 25, 3)
    ]
    sign = 1 if metric == "loss" else -1
    for actual, candidates in zip(best, zip(*shorter_runs, strict=True), strict=True):
        expected = min(candidates, key=lambda x: (sign * x.validation_value, x.validation_loss))
        for name in (
            "judged_step",
            "validation_value",
            "validation_loss",
            "test_value",
            "test_loss",
        ):
            assert getattr(actual, name) == getattr(expected, name)
        assert actual.test_value == (actual.test_loss if metric == "loss" else actual.test_accuracy)
    assert min(outcome.judged_step for outcome in best) < 24


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_flatness_is_that_of_the_selected_weights(packed):
    recipe = {"schedule": "constant", "warmup": 0, "evaluations": 8, "precision": "float64"}
    task = "adamw", [(0, {"lr": 0.7})], packed
    [best] = run_trials(register_toy(settings=recipe), *task, checkpoint="best", flatness=True)
    [shorter_run] = run_trials(
        register_toy(settings=recipe | {"steps": best.judged_step}), *task, flatness=True
    )
    assert best.judged_step < 24
    assert best.flatness == shorter_run.flatness
    assert best.flatness.keys() == {"trace", "top_eigenvalue"}


def test_a_custom_metric_is_computed_over_the_whole_split():
    f1 = Metric(
        lambda outputs, targets: torch.stack([targets, outputs.argmax(1)], dim=1),
        "higher",
        lambda pairs: f1_score(*pairs.T, average="macro"),
    )
    workload = register_toy(
        settings={"steps": 0}, test=(test := create_split(10_000, 5)), metrics={"f1": f1}
    )
    predicted = load_workload(workload, Context()).build_model(0)(test.inputs).argmax(1)
    [outcome] = run_trials(workload, "adamw", [(0, {})], metric="f1")
    assert outcome.test_value == pytest.approx(f1_score(test.targets, predicted, average="macro"))
    assert inspect_workload(workload).metrics == {
        "loss": "lower",
        "accuracy": "higher",
        "f1": "higher",
    }
    with pytest.raises(InputError, match="no metric 'accuracy'; it has loss"):
        run_trials(register_toy(classification=False), "adamw", [(0, {})], metric="accuracy")


def test_intermediate_points_use_evenly_spaced_rows_of_a_large_split(monkeypatch):
    monkeypatch.setattr(evaluation, "CPU_CHUNK_ELEMENTS", 1)  # a chunk is then a batch of 16 rows
    inputs, targets = validation = create_split(640, 4)
    workload = register_toy(validation=validation)
    outputs = load_workload(workload, Context()).build_model(0)(inputs)
    losses = nn.functional.cross_entropy(outputs, targets, reduction="none").detach()
    subset_loss, full_loss = losses[::10].mean().item(), losses.mean().item()
    [final], [best] = (
        run_trials(workload, "adamw", [(0, {"lr": 0.0})], checkpoint=x) for x in ("final", "best")
    )
    assert final.curve.validation_loss == pytest.approx([subset_loss, subset_loss, full_loss])
    assert best.curve.validation_loss == pytest.approx([full_loss] * 3)


@pytest.mark.parametrize("packed", [False, True])
def test_each_trial_reports_its_curve_at_every_evaluation(packed):
    curves = {0: [], 1: []}
    context = Context(report_curve=lambda index, curve: curves[index].append(curve))
    outcomes = run_trials(register_toy(), "adamw", [(0, {}), (1, {})], packed, context=context)
    for index, outcome in enumerate(outcomes):
        assert [curve.steps for curve in curves[index]] == [[8], [8, 16], [8, 16, 24]]
        assert curves[index][-1] == outcome.curve


@pytest.mark.parametrize("packed", [False, True])
def test_saved_weights_reproduce_the_test_loss_of_the_best_checkpoint(packed):
    artifacts = {}

    def save_artifact(path):
        artifacts[f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"] = path.read_bytes()
        path.unlink()

    workload = register_toy(settings={"evaluations": 12})
    trials, context = [(0, {"lr": 1e30}), (0, {"lr": 1.0})], Context(save_artifact=save_artifact)
    diverged, outcome = run_trials(
        workload, "adamw", trials, packed, checkpoint="best", save_weights=True, context=context
    )
    assert (diverged.weights, [*artifacts]) == (None, [outcome.weights])
    assert outcome.judged_step < 24
    model, (inputs, targets) = build_mlp(), create_split(40, 2)
    model.load_state_dict(safetensors.torch.load(artifacts[outcome.weights]))
    assert outcome.test_loss == pytest.approx(nn.CrossEntropyLoss()(model(inputs), targets).item())


@pytest.mark.parametrize("packed", [False, True])
def test_tracked_sharpness_is_the_top_eigenvalue_and_does_not_change_training(packed):
    train = Split(create_split(50, 0).inputs * torch.tensor([3, 1, 1, 1]), torch.ones(50, 1))
    fields = dict.fromkeys(("train", "validation", "test"), train) | {"classification": False}
    recipe = {"schedule": "constant", "warmup": 0}
    workload = register_toy(
        lambda: nn.Linear(4, 1, bias=False), recipe, loss_fn=nn.MSELoss(), **fields
    )
    [baseline], [tracked] = (
        run_trials(workload, "adamw", [(0, {"lr": 0.01})], packed, track_curvature=is_tracked)
        for is_tracked in (False, True)
    )
    expected = torch.linalg.eigvalsh(2 * train.inputs.T @ train.inputs / 50)[-1].item()
    assert tracked.curve.curvature["sharpness"] == pytest.approx([expected] * 3, rel=1e-3)
    assert tracked.curve.curvature["stability_threshold"] == pytest.approx([3800] * 3, rel=1e-3)
    assert min(tracked.curve.curvature["preconditioned_sharpness"]) > 0
    assert (get_losses(tracked), baseline.curve.curvature) == (get_losses(baseline), {})
