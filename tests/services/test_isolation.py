"""A result depends on its own spec and code alone, whatever other plug-ins do.

The service runs without Ray, whose actors use the same `Worker`, and has one worker, which all
jobs share.
"""

import hashlib
import itertools
import random

import psutil
import pytest

from kenian_client import JobError
from kenian_workers.actor import CHUNK_BYTES
from tests.services.serving import Server, filter_alive, wait_until
from tests.services.specs import create_benchmark, get_losses
from tests.services.stateful_plugins import write_plugins

pytestmark = [pytest.mark.server, pytest.mark.timeout(900), pytest.mark.xdist_group("isolation")]
SETTINGS = {"use_ray": False, "cpus": 1, "retries": 1}


@pytest.fixture(scope="module")
def plugin_options(tmp_path_factory):
    return write_plugins(tmp_path_factory.mktemp("plugins"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, plugin_options):
    options = itertools.chain(*plugin_options.values())
    with Server(tmp_path_factory.mktemp("isolation"), *options, **SETTINGS) as server:
        yield server.wait_until_ready()


def create_arm(optimizer, label=None, **settings):
    return {"optimizer": optimizer, "label": label, "params": {"lr": 0.01} | settings}


def create_own_loop_spec(name, **settings):
    arms = create_arm("adamw", "first"), create_arm("adamw", "second", lr=0.02)
    return create_benchmark(*arms, seeds=1) | {"workload": {"name": name} | settings}


def run_job(server, spec):
    return get_losses(server.client.run(spec, progress=False))


def test_jobs_in_random_order_equal_those_on_fresh_services(server, plugin_options, tmp_path):
    specs = {
        "float64": create_benchmark("adamw", "float64"),
        "patching": create_benchmark("adamw", create_arm("patching", factor=0.5), packs=False),
        "counting": create_own_loop_spec("counting"),
        "built-in": create_benchmark(),
    }
    expected = {}
    for name, spec in specs.items():
        with Server(tmp_path / name, *plugin_options.get(name, ()), **SETTINGS) as fresh:
            expected[name] = run_job(fresh, spec)
    assert expected["patching"][0][0] != expected["patching"][0][1]
    assert expected["float64"][0][0] != expected["float64"][0][1]
    order = list(specs) * 2
    random.Random(0).shuffle(order)
    for index, name in enumerate(order):
        # With the cache on, a job forks the plug-in process of an earlier one on other seeds.
        if uses_cache := name in {"float64", "patching"} - set(order[:index]):
            run_job(server, specs[name] | {"cache": True, "seeds": [10]})
        assert run_job(server, specs[name] | {"cache": uses_cache}) == expected[name], name
    jobs = [(name, server.client.submit(specs[name])) for name in order[:4]]  # interleaved
    for name, job in jobs:
        assert get_losses(server.client.wait(job.id, progress=False)) == expected[name], name


def test_an_arm_cannot_patch_another_arm_of_the_same_optimizer(server):
    patched, unpatched = (
        create_arm("patching", "patched", factor=0.5),
        create_arm("patching", "unpatched"),
    )
    ((patched_losses, unpatched_losses),) = run_job(
        server, create_benchmark(patched, unpatched, packs=False)
    )
    ((expected, _),) = run_job(server, create_benchmark(unpatched, "adamw", packs=False))
    assert unpatched_losses == expected != patched_losses


def test_each_arm_starts_from_the_workloads_initial_state(server):
    ((_, second_arm_call_counts),) = run_job(server, create_own_loop_spec("counting"))
    assert second_arm_call_counts == [1]


def test_equal_cost_times_plugin_arms_in_their_own_processes(server):
    spec = create_benchmark("adamw", "float64", equal="cost", seeds=1, packs=False)
    job = server.client.submit(spec)
    ((baseline, _),) = get_losses(server.client.wait(job.id, progress=False))
    # The timing may have given the baseline more steps.
    (steps,) = {trial["steps"] for trial in server.list_trials(job.id) if trial["arm"] == "adamw"}
    assert baseline == run_job(server, create_benchmark(steps=steps, seeds=1, packs=False))[0][0]


@pytest.mark.parametrize("name", ["edited.py", "edited_factor.py", "edited_offset.py"])
def test_the_next_job_runs_an_edited_file(server, plugin_options, name):
    path, spec = plugin_options["edited"][1].with_name(name), create_benchmark("adamw", "edited")
    spec["cache"], source = True, path.read_text()
    ((_, trained),) = run_job(server, spec)
    path.write_text(source.replace("VALUE = 1", "VALUE = 0").replace("lr=lr *", "lr=0. *"))
    try:
        ((_, untrained),) = run_job(server, spec)
    finally:
        path.write_text(source)
    assert min(untrained) > 2 * max(trained)
    assert run_job(server, spec)[0][1] == trained


def test_a_plugin_is_imported_again_only_after_a_file_that_it_read_changes(server, plugin_options):
    path, spec = plugin_options["importing"][1], create_benchmark("adamw", "importing")
    import_log = path.with_name("importing.py.imports")
    run_job(server, spec | {"cache": True, "seeds": [10]})
    imports = import_log.read_text()
    ((_, trained),) = run_job(server, spec | {"cache": True})
    assert import_log.read_text() == imports
    assert run_job(server, spec | {"cache": False})[0][1] == trained
    assert import_log.read_text() != imports
    path.with_name("factor.txt").write_text("0")
    ((_, untrained),) = run_job(server, spec | {"cache": True})
    assert min(untrained) > 2 * max(trained)


def test_shared_memory_does_not_carry_a_value_to_the_next_job(server):
    ((expected, written),) = run_job(
        server, create_benchmark("adamw", create_arm("sharing", should_write=True), cache=True)
    )
    assert written != pytest.approx(expected, rel=1e-2)
    ((_, losses),) = run_job(server, create_benchmark("adamw", "sharing", cache=True))
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_new_optimizer_can_be_submitted_at_once(server, plugin_options):
    path = plugin_options["edited"][1]
    source = path.read_text()
    path.write_text(source + 'register_optimizer("added")(build)\n')
    try:
        assert "added" in server.client.catalog().optimizers
    finally:
        path.write_text(source)
    assert "added" not in server.client.catalog().optimizers


def test_a_running_job_keeps_its_code_in_a_new_process(server, plugin_options, tmp_path):
    (delay_file := tmp_path / "delay").touch()
    spec = create_benchmark(
        "adamw", create_arm("edited", delay_file=str(delay_file)), steps=30, seeds=1
    )
    paths = [plugin_options["edited"][1].with_name(f"edited_{n}.py") for n in ("factor", "offset")]
    job = server.client.submit(spec)
    pid_file = tmp_path / "delay.pids"
    wait_until(lambda: pid_file.exists() and len(pid_file.read_text().split()) > 1)
    try:
        for path in paths:
            path.write_text("VALUE = 0\n")
        server.client.catalog()
        psutil.Process(int(pid_file.read_text().split()[0])).kill()
        delay_file.unlink()
        losses = get_losses(server.client.wait(job.id, progress=False))
    finally:
        for path in paths:
            path.write_text("VALUE = 1\n")
    assert max(row.attempt for row in server.list_tasks(job.id)) == 2
    assert losses == run_job(server, spec)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (
            "segfault",
            r"killed by SIGSEGV \(.*faulty\.py, line \d+, in read_null_pointer; .*train\)",
        ),
        ("exit", r"exited with status 7 \(.*faulty\.py, line \d+, in train\)"),
    ],
)
def test_a_crash_names_its_cause_and_the_users_stack(server, action, expected):
    with pytest.raises(JobError, match=f"gave up after 2 attempts.*{expected}"):
        run_job(server, create_own_loop_spec("faulty", action=action))


def test_the_checkpoint_directory_outlives_a_crash_and_ends_with_the_job(server):
    job = server.client.submit(create_own_loop_spec("faulty", action="crash once"))
    server.client.wait(job.id, progress=False)
    assert {row.attempt for row in server.list_tasks(job.id) if row.size} == {2}
    wait_until(lambda: not (server.home / "checkpoints" / job.id).exists())


def test_saved_weights_larger_than_a_chunk_are_transferred_intact(server):
    spec = create_benchmark(steps=2, seeds=1, workload={"width": 1100}, save_weights=True)
    job = server.client.submit(spec)
    server.client.wait(job.id, progress=False)
    for artifact_id in [trial["outcome"]["weights"] for trial in server.list_trials(job.id)]:
        content = server.http.get(f"/v1/artifacts/{artifact_id}/content").content
        assert len(content) > CHUNK_BYTES
        assert artifact_id == f"sha256:{hashlib.sha256(content).hexdigest()}"


def test_output_is_bounded_and_keeps_its_first_and_last_lines(server):
    job = server.client.submit(create_own_loop_spec("faulty", action="print"))
    server.client.wait(job.id, progress=False)
    outputs = [trial["output"] for trial in server.list_trials(job.id) if trial["seed"] == 0]
    assert len(outputs) == 2
    for output in outputs:
        assert output.startswith("first line\nxxx")
        assert output.endswith("xxxlast line\n")
        assert len(output) < 70_000
    assert "xxx" not in server.log.read_text()


@pytest.mark.parametrize("action", ["leak", "load"])
def test_a_jobs_processes_end_with_it(server, action):
    initial_processes = set(server.list_task_processes())
    (pids,) = run_job(server, create_own_loop_spec("faulty", action=action))
    assert pids[0] != pids[1]
    wait_until(lambda: not filter_alive(set(server.list_task_processes()) - initial_processes))
    assert not any(psutil.pid_exists(int(pid)) for (pid,) in pids)


def test_a_process_whose_memory_grows_is_replaced_during_its_job(server):
    spec = create_own_loop_spec("faulty", action="leak") | {"seeds": 4}
    pids = [int(loss) for loss in run_job(server, spec)[0][1]]
    assert pids[0] == pids[1] != pids[3]
