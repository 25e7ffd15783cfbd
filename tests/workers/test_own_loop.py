"""A user's own training function, through the planner and the workers' entry point."""

import hashlib
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from kenian import Kenian
from kenian_schemas.catalog import Choice
from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import Training, Trial
from kenian_services.planning.job_state import FinishedTask, JobError
from kenian_services.planning.planner import plan_tasks
from kenian_services.planning.resolution import resolve_spec
from kenian_workers import register_optimizer, register_training
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.errors import PluginError
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS
from kenian_workers.runner import run_task

EXAMPLES = Path(__file__).parents[2] / "examples"
LOSS_FN = nn.functional.mse_loss


def fit_model(model, optimizer, steps, before_step=lambda batch: None):
    for _ in range(steps):
        inputs = torch.randn(16, 3)
        optimizer.zero_grad()
        LOSS_FN(model(inputs), inputs[:, :1].sin()).backward()
        before_step((inputs, inputs[:, :1].sin()))
        optimizer.step()
    with torch.no_grad():
        inputs = torch.linspace(-1, 1, 30).view(10, 3)
        return float(LOSS_FN(model(inputs), inputs[:, :1].sin()))


def build_network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.fixture(autouse=True)
def register_loops(monkeypatch):
    load_catalog([EXAMPLES / "my_training.py"])
    for registry in (OPTIMIZERS, WORKLOADS):
        monkeypatch.setattr(registry, "items", dict(registry.items))

    @register_training("loop", steps=12, metrics={"score": "higher"})
    def train_model(trial, defect=""):
        if defect in ("one seed", "no seed"):
            torch.manual_seed(0 if defect == "one seed" else int.from_bytes(os.urandom(4)))
        model = build_network()
        optimizer = trial.build_optimizer(model)
        if defect == "own optimizer":
            optimizer = torch.optim.SGD(model.parameters())
        steps = 12 if defect == "own steps" else trial.steps
        loss = fit_model(
            model, optimizer, steps, lambda b: defect == "no probe" or trial.probe(LOSS_FN, b)
        )
        if defect == "early best":
            trial.report(3, validation={"loss": 9, "score": 5}, test={"loss": loss, "score": 6})
        scores = {"loss": loss, "score": -loss}
        return loss if defect == "bare loss" else {"validation": scores, "test": scores}


def run_job(workload=None, candidate="adamw", params=None, **fields):
    document = {
        "kind": "benchmark",
        "workload": {"name": "loop"} | (workload or {}),
        "baseline": {"params": {"lr": 0.03}},
        "candidates": [{"optimizer": candidate, "params": params or {}}],
        "seeds": 2,
    }
    spec, finished = resolve_spec(JOB_SPEC.validate_python(document | fields), load_catalog([])), {}
    while not (next_plan := plan_tasks(spec, finished)).result:
        for key, request in next_plan.requests.items():
            finished[key] = FinishedTask(
                request.task, run_task(request.task, Context()), request.fingerprint
            )
    return next_plan.result


def test_a_script_gets_the_whole_protocol_and_identical_arms_tie():
    result = run_job(
        {"name": "my-loop", "steps": 10}, baseline={}, tuning={"trials": 4, "widenings": 0}
    )
    (comparison,) = result.comparisons
    assert (comparison.ties, len(set(comparison.baseline_values))) == (2, 2)
    assert len(result.arms[0].tuning) == 8
    assert not any("repeatable" in note for note in comparison.notes)


def test_a_trial_equals_the_standalone_script_with_its_seed():
    result = run_job(candidate="kenian", params={"gate": "none", "probe_interval": 2})
    torch.manual_seed(1)
    model = build_network()
    optimizer = Kenian(model.parameters(), 0.03, gate="none", probe_interval=2)
    expected = fit_model(
        model, optimizer, 12, lambda b: optimizer.probe(model, LOSS_FN, (b[0][:4], b[1][:4]))
    )
    (comparison,) = result.comparisons
    assert comparison.candidate_values[1] == expected != comparison.baseline_values[1]


def test_schedule_free_is_evaluated_on_its_averaged_weights():
    from schedulefree import AdamWScheduleFree

    (comparison,) = run_job(candidate="schedule-free-adamw").comparisons
    torch.manual_seed(0)
    model = build_network()
    optimizer = AdamWScheduleFree(model.parameters(), 0.03, weight_decay=0.01)
    optimizer.train()
    unaveraged = fit_model(model, optimizer, 12)
    optimizer.eval()
    assert comparison.candidate_values[0] == fit_model(model, optimizer, 0) != unaveraged


def test_an_optimizers_random_numbers_do_not_affect_the_loops_generator():
    @register_optimizer("drawing")
    def build_optimizer(model, lr=1e-3):
        optimizer = OPTIMIZERS["adamw"].build(model, lr + 0 * float(torch.rand(())))
        optimizer.register_step_post_hook(lambda *_: torch.rand(5))
        return optimizer

    assert run_job(candidate="drawing").comparisons[0].ties == 2


def test_a_loop_that_is_not_repeatable_gets_a_note():
    assert any(
        "not repeatable" in note for note in run_job({"defect": "no seed"}).comparisons[0].notes
    )


def test_the_best_checkpoint_selects_the_report_with_the_best_metric():
    (comparison,) = run_job({"defect": "early best"}, metric="score", checkpoint="best").comparisons
    assert comparison.baseline_values == [6, 6]


@pytest.mark.slow
def test_equal_cost_gives_the_cheaper_arm_more_steps():
    probing = {"gate": "none", "probe_interval": 1}
    baseline, candidate = run_job(candidate="kenian", params=probing, equal="cost", seeds=1).arms
    assert baseline.runs[0].outcome.gradient_evaluations == baseline.steps > candidate.steps == 12


@pytest.mark.parametrize(
    ("workload", "fields", "message"),
    [
        ({"defect": "one seed"}, {}, "same result on every seed"),
        ({"defect": "own optimizer"}, {}, "took no step"),
        ({"defect": "own steps", "steps": 5}, {}, "ignores `trial.steps`"),
        ({"defect": "no probe"}, {"candidate": "kenian"}, "no batches to probe"),
        ({"defect": "bare loss"}, {}, "must return"),
        ({}, {"checkpoint": "best"}, "trial.report"),
        ({}, {"params": {"warmup": 0.1}}, "owns its loss and schedule"),
        ({}, {"candidate": "sam"}, "sam raised an exception in all 2 .*closure"),
    ],
)
def test_a_loop_that_violates_the_protocol_is_rejected(workload, fields, message):
    with pytest.raises((JobError, PluginError), match=message):
        run_job(workload, **fields)


@pytest.mark.slow
def test_the_hugging_face_trainer_probes_for_kenian():
    pytest.importorskip("accelerate")
    load_catalog([EXAMPLES / "my_trainer.py"])
    result = run_job({"name": "my-trainer", "steps": 4}, "kenian", {"gate": "none"}, seeds=1)
    (comparison,) = result.comparisons
    assert comparison.baseline_values[0] != comparison.candidate_values[0] < 5.5
    assert not any("repeatable" in note for note in comparison.notes)


def train_trials(name, context=None, optimizer="adamw", seeds=(0,), **fields):
    task = Training(
        workload=Choice(name=name, settings={}),
        optimizer=optimizer,
        trials=[Trial(seed=seed, settings={"lr": 0.03}) for seed in seeds],
        phase="evaluation",
        packed=False,
        **fields,
    )
    return run_task(task, context or Context()).trials


def test_a_loop_resumes_from_its_checkpoint_with_the_same_curve(tmp_path):
    executed_steps, fault_steps = [], []

    @register_optimizer("noisy")
    def build_optimizer(model, lr=1e-3):
        class NoisySGD(torch.optim.SGD):
            def step(self):
                for parameter in model.parameters():
                    parameter.data -= lr * (parameter.grad + torch.randn_like(parameter))

        return NoisySGD(model.parameters(), lr)

    @register_training("resumable", steps=8)
    def train_model(trial):
        model, first_step = build_network(), 0
        optimizer = trial.build_optimizer(model)
        if (path := trial.checkpoint_directory / "state.pt").exists():
            weights, optimizer_state, random_state, first_step = torch.load(path)
            model.load_state_dict(weights)
            optimizer.load_state_dict(optimizer_state)
            torch.set_rng_state(random_state)
        for step in range(first_step + 1, trial.steps + 1):
            if fault_steps and (trial.seed, step) == fault_steps[0]:
                raise MemoryError(fault_steps.pop())
            executed_steps.append(step)
            loss = fit_model(model, optimizer, 1)
            if step == 4:
                state = model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), step
                torch.save(state, path)
            trial.report(step, validation=loss)
        trial.finish(validation=loss, test=loss)

    expected = train_trials("resumable", optimizer="noisy", seeds=(0, 1))
    fault_steps.append((1, 7))
    context = Context(checkpoint_directory=tmp_path)
    with pytest.raises(MemoryError):
        train_trials("resumable", context, "noisy", seeds=(0, 1))
    executed_steps.clear()
    resumed = train_trials("resumable", context, "noisy", seeds=(0, 1))
    assert executed_steps == [5, 6, 7, 8]
    for outcome, reference in zip(resumed, expected, strict=True):
        assert outcome.curve.validation_loss == reference.curve.validation_loss
        assert (outcome.test_loss, outcome.gradient_evaluations) == (reference.test_loss, 8)


@pytest.mark.parametrize(("checkpoint", "expected_step"), [("best", 2), ("final", 4)])
def test_the_evaluated_weights_are_saved_and_live_curves_are_reported(
    tmp_path, checkpoint, expected_step
):
    weights_by_step, curves = {}, []

    @register_training("reporting", steps=4)
    def train_model(trial):
        model = build_network()
        optimizer = trial.build_optimizer(model)
        for step in range(1, 5):
            fit_model(model, optimizer, 1)
            weights_by_step[step] = model[0].weight.detach().clone()
            trial.report(step, validation=abs(step - 2), test=step)
        return {"validation": 2, "test": 4}

    context = Context(
        save_artifact=lambda path: path.rename(tmp_path / "weights"),
        report_curve=lambda index, curve: curves.append(curve.validation_loss),
        temporary_directory=tmp_path,
    )
    (outcome,) = train_trials("reporting", context, checkpoint=checkpoint, save_weights=True)
    digest = hashlib.sha256((tmp_path / "weights").read_bytes()).hexdigest()
    assert (outcome.weights, outcome.test_loss) == (f"sha256:{digest}", expected_step)
    assert torch.equal(load_file(tmp_path / "weights")["0.weight"], weights_by_step[expected_step])
    assert curves == [[1], [1, 0], [1, 0, 1], [1, 0, 1, 2]]


@pytest.mark.parametrize(
    ("get_rate", "optimizer_name", "is_rejected"),
    [
        (lambda group, step: group["initial_lr"] * (step + 1) / 4, "adamw", False),
        (lambda group, step: group["initial_lr"] * step / 100, "adamw", False),
        (lambda group, step: group["initial_lr"] * 2, "adamw", False),
        (lambda group, step: 6e-4 * step, "adamw", True),
        (lambda group, step: 0.5, "adamw", True),
        (lambda group, step: 0.03, "two-rates", True),
    ],
)
def test_a_schedule_must_scale_the_arms_learning_rates(get_rate, optimizer_name, is_rejected):
    @register_optimizer("two-rates")
    def build_optimizer(model, lr=1e-3):
        groups = [{"params": model[0].parameters(), "lr": 9 * lr}, {"params": model[2].weight}]
        return torch.optim.SGD(groups, lr)

    @register_training("scheduled", steps=4)
    def train_model(trial):
        model = build_network()
        optimizer = trial.build_optimizer(model)
        for step in range(4):
            for group in optimizer.param_groups:
                group["lr"] = get_rate(group, step)
            loss = fit_model(model, optimizer, 1)
        return {"validation": loss, "test": loss}

    if is_rejected:
        with pytest.raises(PluginError, match="overwrites the learning rate"):
            train_trials("scheduled", optimizer=optimizer_name)
    else:
        assert not train_trials("scheduled", optimizer=optimizer_name)[0].diverged


def test_an_error_has_the_users_file_and_line():
    @register_training("broken")
    def train_model(trial):
        return trial.seed / 0

    (outcome,) = train_trials("broken")
    assert outcome.diverged
    assert outcome.error.startswith("ZeroDivisionError")
    assert f'"{__file__}", line {train_model.__code__.co_firstlineno + 2}' in outcome.traceback


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_loader_processes_are_forked_and_do_not_outlive_the_trial():
    class Rows(list):  # a local class cannot be pickled, so only a forked worker can load it
        pass

    loaders, earlier_children = [], set(multiprocessing.active_children())

    @register_training("loading")
    def train_model(trial):
        loaders.append(DataLoader(Rows([1.0, 3.0]), 2, num_workers=2, persistent_workers=True))
        fit_model(model := build_network(), trial.build_optimizer(model), 1)
        return dict.fromkeys(("validation", "test"), next(iter(loaders[0])).mean())

    assert train_trials("loading")[0].test_loss == 2
    assert set(multiprocessing.active_children()) <= earlier_children
