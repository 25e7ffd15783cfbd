"""Every kind of task on a CUDA device. `test_executors.py` has the contract of CUDA graphs."""

import itertools
import logging
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from kenian import Kenian, estimate_trace
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Calibration, Inspection
from kenian_schemas.trace_tasks import Estimator
from kenian_workers import Split
from kenian_workers.context import Context
from kenian_workers.models import CNN, GPT, ViT
from kenian_workers.runner import run_task
from kenian_workers.training.batched import packs
from kenian_workers.training.executors import CAPTURE_BY_DEVICE
from tests.workers.toys import get_losses, register_toy, run_trials, strip_timing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("registry")]
GPU = Context("cuda")
KENIAN = {"lr": 0.003, "gate": "none", "probe_interval": 3}
BFLOAT16 = "bfloat16-mixed"
MLP, TEXT_GPT = {"name": "digits-mlp"}, {"name": "text-gpt", "width": 32, "context": 32}
LLAMA = {"name": "llama-lm", "width": 64, "depth": 2, "heads": 2, "context": 32, "batch_size": 8}


@pytest.fixture(autouse=True)
def _log_reasons_for_running_singly(caplog):
    caplog.set_level(logging.INFO, "kenian_workers")


def choose_workload(name, **settings):
    return Choice(name=name, settings={"steps": 12, "evaluations": 2} | settings)


def register_architecture(name, **recipe):
    """Register a small GPT, ViT or CNN on random data, with packs of up to 8."""
    generator = torch.Generator().manual_seed(0)
    if name == "gpt":
        tokens = torch.randint(64, (256, 33), generator=generator)
        data, build_model = Split(tokens[:, :-1], tokens[:, 1:]), partial(GPT, 64, dropout=0.1)
    else:
        images = torch.randn(256, 1, 16, 16, generator=generator)
        data = Split(images, images[:, 0, 0, :10].argmax(1))
        build_model = partial({"vit": ViT, "cnn": CNN}[name], (1, 16, 16), 10)
    return register_toy(
        build_model,
        {"steps": 12, "evaluations": 2} | recipe,
        loss_fn=lambda logits, y: nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten()),
        **dict.fromkeys(("train", "validation", "test"), data),
    )


def train_on_gpu(workload, optimizer, trials, packed=False, **options):
    outcomes = run_trials(workload, optimizer, trials, packed, context=GPU, **options)
    assert not outcomes[0].diverged, outcomes[0].traceback
    return outcomes


@pytest.mark.parametrize(("model", "packed"), [(MLP, False), (MLP, True), (TEXT_GPT, False)])
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [("adamw", {}), ("kenian", KENIAN), ("kenian", {}), ("layer-adaptive", {"power": 0})],
)
def test_training_matches_the_cpu(model, packed, optimizer, settings):
    workload = choose_workload(**model, precision="float64")
    task = workload, optimizer, [(0, settings), (1, settings)], packed
    for actual, expected in zip(train_on_gpu(*task), run_trials(*task), strict=True):
        assert actual.test_loss == pytest.approx(expected.test_loss, rel=1e-7)


@pytest.mark.parametrize(
    ("model", "precision", "optimizer"),
    [
        (TEXT_GPT, "float32", "adamw"),
        (TEXT_GPT, "tf32", "sam"),
        (TEXT_GPT | {"dropout": 0.1}, BFLOAT16, "kenian"),
        (LLAMA, "auto", "muon"),
        (LLAMA | {"micro_batch_size": 3}, "auto", "kenian"),
    ],
    ids=str,
)
def test_a_transformer_runs_as_a_graph_with_the_eager_bits(
    model, precision, optimizer, monkeypatch
):
    settings = KENIAN if optimizer == "kenian" else {}
    task = choose_workload(**model, precision=precision), optimizer, [(0, settings)]
    [captured] = train_on_gpu(*task)
    monkeypatch.delitem(CAPTURE_BY_DEVICE, "cuda")
    assert get_losses(captured) == get_losses(train_on_gpu(*task)[0])
    assert captured.fallbacks == []


@pytest.mark.parametrize("precision", ["float32", BFLOAT16])
def test_equal_arms_tie_on_a_transformer_with_dropout(precision):
    workload = choose_workload("text-gpt", dropout=0.1, context=256, width=128, precision=precision)

    def train_trial(optimizer, **settings):
        return get_losses(train_on_gpu(workload, optimizer, [(0, settings | {"lr": 0.003})])[0])

    adamw, kenian = train_trial("adamw"), train_trial("kenian", **KENIAN)
    assert adamw == train_trial("adamw") == train_trial("kenian", correction_cap=0)
    assert kenian == train_trial("kenian", **KENIAN) != adamw


@pytest.mark.parametrize(
    ("name", "precision", "optimizer"),
    [
        ("mlp", "float32", "adamw"),
        ("mlp", "float32", "kenian"),
        ("mlp", "float32", "sam"),
        *itertools.product(["gpt", "vit", "cnn"], ["float32", BFLOAT16], ["adamw"]),
        ("gpt", BFLOAT16, "kenian"),
    ],
)
def test_a_packed_trial_is_independent_of_its_pack(name, precision, optimizer, monkeypatch):
    monkeypatch.setattr(packs, "REBUILD_COST_RATIO", 0)
    workload = choose_workload(**MLP, dropout=0.2)
    if name != "mlp":
        workload = register_architecture(name, precision=precision)
    assert run_task(Inspection(workload=workload, optimizers=[]), GPU).pack_width > 1
    settings = KENIAN if optimizer == "kenian" else {"lr": 0.003}
    trials = [(seed, settings) for seed in range(3)] + [(3, settings | {"lr": 1e30})]
    in_pack = train_on_gpu(workload, optimizer, trials, True)[2]
    [standalone] = train_on_gpu(workload, optimizer, trials[2:3], True, phase="tuning")
    [unpacked] = train_on_gpu(workload, optimizer, trials[2:3])
    assert strip_timing(in_pack) == strip_timing(standalone)
    tolerance = 1e-3 if precision == "float32" else 3e-2
    assert in_pack.test_loss == pytest.approx(unpacked.test_loss, rel=tolerance)
    assert in_pack.fallbacks == []


def test_tf32_changes_only_the_rounding():
    exact, coarse = (
        train_on_gpu(choose_workload(**TEXT_GPT, precision=precision), "adamw", [(0, {})])[0]
        for precision in ("float32", "tf32")
    )
    assert exact.test_loss != coarse.test_loss == pytest.approx(exact.test_loss, rel=1e-3)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_compiled_loss_runs_as_a_graph():
    eager, compiled = (
        train_on_gpu(choose_workload(**MLP, compile=is_compiled), "adamw", [(0, {})])[0]
        for is_compiled in (False, True)
    )
    assert compiled.test_loss == pytest.approx(eager.test_loss, rel=1e-4)
    assert compiled.fallbacks == []


@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_resumes_exactly(packed):
    task, paths = (choose_workload(**MLP, dropout=0.2), "kenian", [(0, KENIAN)], packed), []
    is_due = iter([step == 7 for step in range(12)]).__next__
    saving = replace(GPU, is_checkpoint_due=is_due, save_checkpoint=paths.append)
    [expected] = run_trials(*task, context=saving)
    [resumed] = run_trials(*task, context=replace(GPU, resume_path=paths[0]))
    paths[0].unlink()
    assert strip_timing(resumed) == strip_timing(expected)
    assert resumed.curve.seconds[0] == expected.curve.seconds[0]


def test_calibration_times_steps():
    arms = [Choice(name="adamw", settings={}), Choice(name="kenian", settings=KENIAN)]
    task = Calibration(workload=choose_workload(**TEXT_GPT), optimizers=arms, packed=False, width=1)
    adamw, kenian = run_task(task, GPU).seconds_per_step
    assert 0 < adamw < kenian


@pytest.mark.parametrize("model", [MLP, TEXT_GPT])
@pytest.mark.parametrize("method", ["auto", "xtrace"])
def test_curvature_matches_the_cpu(model, method):
    from tests.workers.trace_estimation.test_run_tracing import create_task as create_tracing_task

    task = create_tracing_task(
        samples=8, budget=32, eigenvalues=2, estimator=Estimator(method=method)
    )
    task = replace(task, workload=choose_workload(**model), density=True, diagonal=True)
    actual, expected = (run_task(task, context) for context in (GPU, Context()))
    noise = 4 * (actual.stderr + expected.stderr)
    assert actual.method == expected.method
    assert actual.value == pytest.approx(expected.value, rel=1e-3, abs=noise)
    assert actual.eigenvalues.values == pytest.approx(expected.eigenvalues.values, rel=5e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.lstm(inputs)[0][:, -1]


def test_a_recurrent_model_is_traced_and_probed():
    torch.manual_seed(0)
    model, loss_fn, batch = Recurrent(), nn.MSELoss(), (torch.randn(6, 4, 2), torch.randn(6, 3))
    expected = estimate_trace(model, loss_fn, [batch], method="exact").value
    model, batch = model.cuda(), tuple(tensor.cuda() for tensor in batch)
    actual = estimate_trace(model, loss_fn, [batch], method="exact").value
    assert actual == pytest.approx(expected, rel=1e-4)
    optimizer = Kenian(model.parameters(), gate="none")
    loss_fn(model(batch[0]), batch[1]).backward()
    optimizer.probe(model, loss_fn, batch)
    optimizer.step()
    assert optimizer.diagnostics().correction_ratio > 0


@pytest.mark.parametrize(("model", "packed"), [(MLP, True), (TEXT_GPT, False)])
def test_steps_do_not_synchronize_and_a_probe_does_at_most_twice(model, packed):
    def count_synchronizations(optimizer, settings, step_count):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as records:
                warnings.simplefilter("always")
                trials = [(0, settings), (1, settings)][: 1 + packed]
                train_on_gpu(choose_workload(**model, steps=step_count), optimizer, trials, packed)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(record.message) for record in records)

    for optimizer, settings, probe_count in (("adamw", {}, 0), ("kenian", KENIAN, 2)):
        # The first two runs pay for the cached dry runs.
        *_, short, long = (count_synchronizations(optimizer, settings, n) for n in (14, 20, 14, 20))
        assert 0 <= long - short <= 2 * probe_count
