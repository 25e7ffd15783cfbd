"""`plan`, `extend`, `logs`, `weights` and `export`. Each export is read with its own library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from kenian_client import KenianError

CANDIDATE_LABEL = "../sgd <b>"
SPEC = {
    "kind": "benchmark",
    "workload": {"name": "friedman-mlp", "steps": 12, "evaluations": 3},
    "seeds": 2,
    "baseline": {"params": {"lr": 0.01}},
    "candidates": [{"optimizer": "sgd", "label": CANDIDATE_LABEL, "params": {"lr": 0.03}}],
    "save_weights": True,
}


@pytest.fixture(scope="module")
def job_id(service):
    job = service.client.submit(SPEC)
    service.client.wait(job.id, progress=False)
    return job.id


@pytest.fixture(scope="module")
def runs(service, job_id):
    """The result's run for each name that an export must have."""
    prefixes = {"adamw": "adamw", CANDIDATE_LABEL: "_sgd_b_"}
    arms = service.client.results(job_id).arms
    return {f"{prefixes[arm.label]}-seed{run.seed}": run for arm in arms for run in arm.runs}


def run_command(service, *arguments, **options):
    process = service.run_command(*arguments, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_plan_counts_the_runs_and_starts_no_job(service, job_id):
    job_ids = [job.id for job in service.client.jobs()]
    plan = json.loads(run_command(service, "plan", "-", "--json", input=json.dumps(SPEC)))
    assert (plan["min_runs"], plan["max_runs"]) == (4, 4)
    assert 0 < plan["min_worker_hours"] <= plan["max_worker_hours"] < 1
    assert [job.id for job in service.client.jobs()] == job_ids


def test_extend_runs_only_the_new_seed_and_candidate(service, job_id):
    arm = json.dumps({"optimizer": "sgd", "label": "slow", "params": {"lr": 0.00123}})
    arguments = ("extend", job_id, "--seeds", 3, "--candidate", arm, "--json")
    result = json.loads(run_command(service, *arguments))
    assert {arm["label"]: [run["cached"] for run in arm["runs"]] for arm in result["arms"]} == {
        "adamw": [True, True, False],
        CANDIDATE_LABEL: [True, True, False],
        "slow": [False, False, False],
    }


def test_logs_shows_a_trials_settings_and_curve(service, job_id, runs):
    trial_id = next(
        trial.id for trial in service.client.list_trials(job_id, arm="adamw") if trial.seed == 1
    )
    assert CANDIDATE_LABEL in run_command(service, "logs", job_id)
    output = run_command(service, "logs", job_id, trial_id)
    assert "lr=0.01" in output
    last_row = output.split()[-3:]
    assert int(last_row[0]) == 12
    assert float(last_row[2]) == pytest.approx(runs["adamw-seed1"].outcome.validation_loss, 1e-2)


def test_weights_are_downloaded_under_their_run_names(service, job_id, runs, tmp_path):
    paths = list(map(Path, run_command(service, "weights", job_id, "-o", tmp_path).splitlines()))
    assert sorted(paths) == sorted(tmp_path / f"{name}.safetensors" for name in runs)
    for path in paths:
        assert service.client.upload(path).id == runs[path.stem].outcome.weights
        assert load_file(path)
    with pytest.raises(KenianError, match="exists"):
        service.client.save_weights(job_id, tmp_path)


def test_tensorboard_reads_its_export(service, job_id, runs, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    directory = service.client.export(job_id, "tensorboard", tmp_path)
    events = EventMultiplexer().AddRunsFromDirectory(directory).Reload()
    assert events.Runs().keys() == runs.keys()
    for name, run in runs.items():
        points = events.Scalars(name, "validation/loss")
        assert [point.step for point in points] == run.outcome.curve.steps
        assert [point.value for point in points] == pytest.approx(run.outcome.curve.validation_loss)
        assert events.Scalars(name, "test_loss")[0].value == pytest.approx(run.outcome.test_loss)
    with pytest.raises(KenianError, match="exists"):
        service.client.export(job_id, "tensorboard", tmp_path)


def test_mlflow_reads_its_export(service, job_id, runs, tmp_path):
    uri = service.client.export(job_id, "mlflow", tmp_path)
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (experiment,) = client.search_experiments(filter_string=f"name LIKE '%{job_id}%'")
    exported = {run.info.run_name: run for run in client.search_runs([experiment.experiment_id])}
    assert exported.keys() == runs.keys()
    for name, run in runs.items():
        points = client.get_metric_history(exported[name].info.run_id, "validation/loss")
        curve = run.outcome.curve
        assert {point.step: point.value for point in points} == dict(
            zip(curve.steps, curve.validation_loss, strict=True)
        )
        assert exported[name].data.metrics["test_loss"] == run.outcome.test_loss
        assert exported[name].data.params["seed"] == str(run.seed)
    with pytest.raises(KenianError, match="already exists"):
        service.client.export(job_id, "mlflow", tmp_path)


def test_wandb_reads_its_export(service, job_id, runs, tmp_path):
    directory = run_command(service, "export", job_id, "--to", "wandb", "-o", tmp_path).strip()

    def query_wandb(verb, *options):
        command = [sys.executable, "-m", "wandb", "leet", verb, directory, *options]
        variables = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        return json.loads(subprocess.check_output(command, env=variables, cwd=tmp_path))

    exported = {
        run["name"]: run for run in query_wandb("runs", "--summary-keys", "test_loss")["runs"]
    }
    assert {name: run["summary"]["test_loss"] for name, run in exported.items()} == {
        name: run.outcome.test_loss for name, run in runs.items()
    }
    history = query_wandb("history", "--run", "adamw-seed0", "--keys", "validation/loss")
    curve = runs["adamw-seed0"].outcome.curve
    assert [row["_step"] for row in history["rows"]] == curve.steps
    assert [row["validation/loss"] for row in history["rows"]] == curve.validation_loss
