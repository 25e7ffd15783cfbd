"""The in-process mode: the same numbers without Ray, with the caller's definitions and debugger."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

from kenian.optim import AdamW
from kenian_client import Client, JobError
from kenian_services.service import start_embedded_service
from kenian_services.store.plans import History
from kenian_workers import register_optimizer
from kenian_workers.catalog import unregister_names
from tests.services.serving import PLUGIN, create_environment
from tests.services.specs import create_benchmark, get_losses
from tests.services.stateful_plugins import write_plugins

pytestmark = pytest.mark.slow

DEBUGGED_SCRIPT = """
import json, sys
from kenian_client import Client
from kenian_services.service import start_embedded_service

with start_embedded_service([], scheduler=True, dashboard=False, in_process=True) as service:
    from kenian.optim import AdamW
    from kenian_workers import register_optimizer

    @register_optimizer("debugged")
    def build(model, lr=1e-3):
        if lr == 0.01 and not hasattr(build, "has_paused"):
            build.has_paused = True
            breakpoint()
        return AdamW(model.parameters(), lr=lr)

    result = Client(service.url, service.token).run(json.loads(sys.argv[1]), progress=False)
print(result.comparisons[0].candidate, "ray" in sys.modules)
"""


@pytest.fixture
def start_client(tmp_path, monkeypatch):
    monkeypatch.setenv("KENIAN_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("KENIAN_DATABASE_URL", raising=False)

    @contextmanager
    def start_client(*plugins):
        with (
            start_embedded_service(
                plugins, scheduler=True, dashboard=False, in_process=True
            ) as service,
            Client(service.url, service.token) as client,
        ):
            yield client

    return start_client


def run_job(client, spec):
    return get_losses(client.run(spec, progress=False))


def test_the_losses_equal_those_on_ray_and_the_callers_state_is_kept(service, start_client):
    spec = create_benchmark("kenian", "tenfold", workload={"dropout": 0.1})
    expected = run_job(service.client, spec)
    torch.set_default_dtype(torch.float64)
    try:
        generator_state = torch.get_rng_state()
        with start_client(PLUGIN) as client:
            assert run_job(client, spec) == expected
        assert torch.get_default_dtype() == torch.float64
        assert torch.equal(torch.get_rng_state(), generator_state)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_breakpoint_stops_in_the_callers_optimizer_and_ray_is_not_imported(tmp_path):
    spec = json.dumps(create_benchmark("adamw", "debugged", seeds=1))
    completed = subprocess.run(
        [sys.executable, "-c", DEBUGGED_SCRIPT, spec],
        env=create_environment(tmp_path) | {"PYTHONBREAKPOINT": ""},
        input="p 'the rate is', lr\ncontinue\n",
        capture_output=True,
        text=True,
    )
    assert completed.stdout.endswith("debugged False\n"), completed.stderr
    assert "('the rate is', 0.01)" in completed.stderr


def test_a_caller_defined_optimizer_sees_closure_changes_and_is_never_cached(start_client):
    spec, factor = create_benchmark("adamw", "caller-defined", cache=True), 1
    with start_client() as client:
        client.catalog()
        register_optimizer("caller-defined")(
            lambda model, lr=1e-3: AdamW(model.parameters(), lr=factor * lr)
        )
        try:
            ((_, trained),) = run_job(client, spec)
            factor = 0
            ((_, untrained),) = run_job(client, spec)
            with pytest.raises(JobError, match="`workers_per_trial` must be 1"):
                run_job(client, spec | {"workers_per_trial": 2, "resources": {"cpus": 0.5}})
        finally:
            unregister_names(["optimizer caller-defined"])
    assert min(untrained) > 2 * max(trained)


def test_results_from_a_patched_torch_are_marked_and_not_reused(start_client, monkeypatch):
    spec, forward = create_benchmark(cache=True, packs=False), torch.nn.Linear.forward
    with start_client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Linear, "forward", lambda layer, x: forward(layer, x) / 2)
            patched = client.run(spec, progress=False)
        unpatched = client.run(spec, progress=False)
        repeated = client.run(spec, progress=False)
    assert "Linear.forward" in patched.model_dump_json()
    assert get_losses(unpatched) == get_losses(repeated) != get_losses(patched)
    assert (unpatched.provenance.cached_trials, repeated.provenance.cached_trials) == (0, 6)


def test_an_edited_plugin_is_reloaded_and_the_default_dtype_is_restored(start_client, tmp_path):
    paths = [options[1] for options in write_plugins(tmp_path).values()]
    spec = create_benchmark("adamw", "edited", cache=True)
    with start_client(*paths) as client:
        ((baseline, trained),) = run_job(client, spec)
        assert client.run(spec, progress=False).provenance.cached_trials == 6
        (tmp_path / "edited_offset.py").write_text("VALUE = 0\n")
        ((_, untrained),) = run_job(client, spec)
        assert run_job(client, create_benchmark("float64", "adamw"))[0][1] == baseline
    assert min(untrained) > 2 * max(trained)
    assert torch.get_default_dtype() == torch.float32


def test_a_long_planning_pass_blocks_no_other_job(start_client, monkeypatch):
    is_planning, may_finish = threading.Event(), threading.Event()
    compute_plan = History.compute_plan

    def compute_plan_slowly(history):
        if history.spec.name == "large":
            is_planning.set()
            may_finish.wait()
        return compute_plan(history)

    monkeypatch.setattr(History, "compute_plan", compute_plan_slowly)
    with start_client() as client:
        large = client.submit(create_benchmark(name="large"))
        try:
            assert is_planning.wait(120)
            expected = run_job(client, create_benchmark())
            assert not client.job(large.id).finished
        finally:
            may_finish.set()
        assert get_losses(client.wait(large.id, progress=False)) == expected
