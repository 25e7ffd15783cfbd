"""The order in which jobs run, on a real Ray with two CPUs."""

import os
from pathlib import Path

import httpx2 as httpx
import pytest

from kenian_client import JobError
from kenian_services.scheduler.cluster import Cluster, Node, ResourceShape
from tests.services.serving import PLUGIN, Server, wait_until
from tests.services.specs import (
    create_benchmark,
    create_delayed_arm,
    create_slow_benchmark,
    get_losses,
)


def start_job(client, spec):
    job = client.submit(spec)
    wait_until(lambda: client.job(job.id).progress.fraction > 0)
    return job


def test_cancelling_frees_the_workers(service):
    client = service.client
    job = start_job(client, create_slow_benchmark(600, priority=100))
    client.cancel(job.id)
    assert client.run(create_benchmark(), progress=False).comparisons
    with pytest.raises(JobError, match="was cancelled"):
        client.wait(job.id, progress=False)


def test_a_worker_stuck_in_one_step_is_freed_at_the_time_limit(service):
    with pytest.raises(JobError, match="time limit of 1 s"):
        service.client.run(
            create_benchmark("stuck", "stuck", seeds=1, time_limit=1), progress=False
        )
    assert service.client.run(create_benchmark(), progress=False).comparisons


def test_a_higher_priority_job_preempts_and_the_other_resumes_unchanged(service, tmp_path):
    arm = create_delayed_arm(delay_file := tmp_path / "delay")
    client, spec = service.client, create_benchmark(arm, arm, steps=1200, seeds=1)
    slow = client.submit(spec)
    # Both workers must be this job's. One that is busy may still be ending an earlier job's trial,
    # and the urgent job would then take its replacement.
    wait_until(
        lambda: sum(row.progress > 0 for row in service.list_tasks(slow.id) if row.size) == 2
    )
    client.run(create_benchmark(priority=1), progress=False)
    assert client.job(slow.id).status == "running"
    lines = service.log.read_text().splitlines()
    assert any("checkpointed and released" in line and slow.id in line for line in lines)
    delay_file.unlink()
    assert get_losses(client.wait(slow.id, progress=False)) == get_losses(
        client.run(spec, progress=False)
    )


def test_a_small_job_is_not_starved_by_a_large_one(service):
    client = service.client
    large = start_job(client, create_slow_benchmark(0.5) | {"seeds": 500})
    client.run(create_benchmark(), progress=False)
    assert client.cancel(large.id).progress.fraction < 0.5


@pytest.mark.parametrize("fields", [{"resources": {"cpus": 3}}, {"workers_per_trial": 3}])
def test_a_job_that_exceeds_the_cluster_fails_with_the_reason(service, fields):
    with pytest.raises(JobError, match=r"cannot fit.* nodes with 2 CPU"):
        service.client.run(create_benchmark(**fields), progress=False)


def test_a_trial_that_always_crashes_fails_after_the_retry_limit(service):
    with pytest.raises(JobError, match="gave up after 2 attempts"):
        service.client.run(create_benchmark("adamw", "crasher", seeds=1), progress=False)


def test_the_dashboard_names_actors_and_tasks(service):
    job = service.client.submit(create_benchmark())
    service.client.wait(job.id, progress=False)
    base, _, page = service.client.job(job.id).dashboard_url.partition("/#")
    token = (service.home / "ray-token").read_text()

    def list_entities(kind):
        headers = {"Authorization": f"Bearer {token}"}
        url = f"{base}/api/v0/{kind}?limit=10000"
        response = httpx.get(url, headers=headers, timeout=60, trust_env=False)
        return response.json()["data"]["result"]["result"]

    name = f"{job.id} | friedman-mlp | kenian | seeds 1 to 3 | pack 1 of 1"
    (task,) = wait_until(lambda: [task for task in list_entities("tasks") if task["name"] == name])
    assert page == f"/jobs/{task['job_id']}"
    assert all(actor["name"].startswith("kenian-") for actor in list_entities("actors"))
    assert httpx.get(f"{base}/api/v0/tasks", timeout=60, trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("shape", "capacity"),
    [
        (ResourceShape(1, 0, 1), 11),
        (ResourceShape(2, 0, 2), 2),
        (ResourceShape(9, 0, 1), 0),
        (ResourceShape(1, 0.4, 1), 4),  # a share never spans two GPUs
        (ResourceShape(0.1, 1, 3), 0),
        (ResourceShape(1, 2, 1), 1),  # a command takes several GPUs of one node
        (ResourceShape(1, 3, 1), 0),
    ],
)
def test_capacity_counts_whole_workers_on_each_node(shape, capacity):
    assert Cluster((Node(8, 2), Node(3, 0))).compute_capacity(shape) == capacity


@pytest.mark.parametrize(
    ("cpus", "gibibytes", "workers"), [(2, 24, 8), (64, 140, 128), (64, 100, 64), (2, 1, 2)]
)
def test_tiny_shares_of_a_cpu_start_no_more_workers_than_memory_holds(cpus, gibibytes, workers):
    cluster = Cluster((Node(cpus, 0, gibibytes << 30), Node(0, 0, 0)))
    assert cluster.compute_capacity(ResourceShape(cluster.min_cpus, 0, 1)) == workers


@pytest.mark.parametrize(
    ("cpus", "gpu_count", "share"), [(16, 1, 0.25), (3, 1, 0.3333), (16, 8, 0.5), (2, 4, 1)]
)
def test_small_models_share_a_gpu_but_leave_none_idle(cpus, gpu_count, share):
    assert Cluster((Node(cpus, gpu_count), Node(1, 0))).compute_gpu_share(1, max_workers=4) == share


@pytest.mark.server
def test_a_job_takes_a_whole_gpu_when_a_share_is_too_small(tmp_path, monkeypatch):
    def run_job(workload=None, **settings):
        """Return whether the job ran out of memory, and whether its result notes a shared GPU."""
        arm = {"optimizer": "gpu-user", "params": {"lr": 0.01} | settings}
        job = server.client.submit(
            create_benchmark("adamw", arm, steps=2, seeds=1, workload=workload)
        )
        result = server.client.wait(job.id, progress=False)
        assert None not in get_losses(result)[0][1]
        lines = server.log.read_text().splitlines()
        had_oom = any("using whole GPUs" in line and job.id in line for line in lines)
        candidate = [trial for trial in server.list_trials(job.id) if trial["arm"] == "gpu-user"]
        return had_oom, "up to 2 workers shared" in str(candidate)

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("simulated_gpu")), os.pathsep)
    with Server(tmp_path, "--no-dashboard", "--plugin", PLUGIN) as server:
        wait_until(lambda: 'kenian_workers{state="idle"} 2.0' in server.http.get("/metrics").text)
        assert run_job() == (False, True)
        assert run_job(min_share=1.0) == (True, False)
        assert run_job({"width": 1024}, min_share=1.0) == (False, False)
