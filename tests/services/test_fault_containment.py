"""One bad job, plug-in or GPU does not affect other jobs.

The service has one worker, which all jobs share, and a GPU that PyTorch cannot use.
"""

import json
import subprocess

import pytest

from kenian_client import JobError
from tests.services.faults import FaultyService
from tests.services.serving import KENIAN, wait_until
from tests.services.specs import create_benchmark, create_slow_benchmark, get_losses

pytestmark = [pytest.mark.server, pytest.mark.timeout(900), pytest.mark.xdist_group("containment")]
LONG = {"name": "friedman-mlp", "steps": 100_000}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        patch.setenv("CUDA_VISIBLE_DEVICES", "99")
        service = FaultyService(tmp_path_factory.mktemp("containment"), None, cpus=1)
    with service.server:
        service.server.wait_until_ready()
        yield service


@pytest.fixture
def client(faulty):
    return faulty.server.client


def test_a_job_falls_back_to_the_cpu_if_torch_cannot_use_the_gpu(faulty, client, tmp_path):
    (spec := tmp_path / "spec.json").write_text(json.dumps(create_benchmark()))
    completed = faulty.server.run_command("submit", spec, "--wait")
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.count("runs on the CPU: PyTorch cannot use the GPU") == 1
    with pytest.raises(JobError, match=r"cannot fit.*PyTorch cannot use the GPU"):
        client.run(create_benchmark(resources={"gpus": 1}), progress=False)


def test_a_large_checkpoint_is_sent_in_chunks_and_a_write_error_only_warns(faulty, client):
    spec = create_slow_benchmark(0.8, workload={"width": 900, "batch_size": 4})
    job = client.submit(spec)
    wait_until(lambda: list(faulty.server.home.glob(f"checkpoints/{job.id}/[0-9]*")))
    client.run(create_benchmark(priority=1), progress=False)
    resumed_losses = faulty.finish_job(job.id)
    lines = faulty.server.log.read_text().splitlines()
    assert any("trial resumed" in line and job.id in line for line in lines)
    assert not any("checkpoint" in trial["output"] for trial in faulty.server.list_trials(job.id))

    with faulty.limit_file_size():
        job = client.submit(spec)
        assert faulty.finish_job(job.id) == resumed_losses
    assert any("checkpoint could not be saved" in text for text in client.job(job.id).warnings)
    assert "the scheduler ended" not in faulty.server.log.read_text()
    assert not list(faulty.server.home.glob("checkpoints/*/.part-*"))


@pytest.mark.parametrize(
    ("spec", "key", "priority"),
    [
        ({"kind": "trace", "workload": LONG, "training": {"optimizer": "sleeper"}}, "trace", 100),
        (create_benchmark("stuck", "stuck"), "", 100),
        (create_benchmark("stuck", "stuck"), "", 0),
    ],
    ids=["long trace", "hung step", "hung step of equal priority"],
)
def test_a_task_without_checkpoints_is_preempted(faulty, client, spec, key, priority):
    blocking_job = faulty.start_job(spec, key)
    job = client.submit(create_benchmark(priority=priority))
    try:
        faulty.finish_job(job.id)
        assert client.job(blocking_job.id).status == "running"
    finally:
        client.cancel(blocking_job.id)


def test_a_worker_recreates_its_directory_and_drops_deleted_uploads(faulty, client, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("x,y\n" + "".join(f"{i * 37 % 101},{i * 37 % 101 / 7}\n" for i in range(300)))
    spec = create_benchmark(workload={"name": "table-mlp", "data": table, "target": "y"}, seeds=1)
    first = client.submit(spec)
    expected = faulty.finish_job(first.id)

    def list_copies():
        return list(faulty.scratch.glob("kenian-worker-*/received/*"))

    (copy,) = list_copies()
    assert copy.read_bytes() == table.read_bytes()
    subprocess.run(["rm", "-r", copy.parents[1]], check=True)
    second = client.submit(spec)
    assert faulty.finish_job(second.id) == expected
    assert len(list_copies()) == len(list(faulty.scratch.glob("kenian-worker-*"))) == 1
    client.delete(first.id), client.delete(second.id)
    wait_until(lambda: not list_copies())


def test_a_syntax_error_in_a_plugin_fails_only_the_jobs_that_need_it(faulty, client):
    with faulty.break_plugin():
        assert "SyntaxError" in faulty.server.http.get("/readyz").json()["detail"]
        workers, job = faulty.list_workers(), client.submit(create_benchmark("adamw", "tenfold"))
        with pytest.raises(JobError, match=r"no optimizer tenfold.*plugin\.py.*SyntaxError"):
            client.wait(job.id, progress=False)
        assert client.run(create_benchmark(), progress=False).comparisons
        assert faulty.list_workers() == workers
    completed = faulty.server.run_command("resume", job.id, "--json")
    assert json.loads(completed.stdout)["comparisons"][0]["candidate"] == "tenfold"


def test_resuming_after_an_edit_repeats_only_the_edited_arms_trials(faulty, client):
    def get_outcomes():
        trials = faulty.server.list_trials(job.id)
        return {(t["arm"], t["seed"]): t["outcome"] for t in trials if t["status"] == "succeeded"}

    spec = create_benchmark("adamw", "sleeper", steps=150, seeds=3, packs=False)
    job = client.submit(spec)
    wait_until(lambda: {arm for arm, _ in get_outcomes()} == {"adamw", "sleeper"})
    client.cancel(job.id)
    old_outcomes, source = get_outcomes(), faulty.plugin.read_text()
    faulty.plugin.write_text(source.replace("lr=factor * lr", "lr=0 * lr"))
    try:
        client.resume(job.id)
        ((baseline, candidate),) = faulty.finish_job(job.id)
    finally:
        faulty.plugin.write_text(source)
    new_outcomes = get_outcomes()
    # A repeated trial would differ in its times.
    reused = {key for key in old_outcomes if new_outcomes[key] == old_outcomes[key]}
    assert reused == {key for key in old_outcomes if key[0] == "adamw"}
    assert min(candidate) > 2 * max(baseline)  # no seed has learned anything


def test_a_suspended_run_continues_without_a_retry(faulty, tmp_path):
    (spec := tmp_path / "spec.json").write_text(json.dumps(create_slow_benchmark(2)))
    command = [*KENIAN, "run", spec, "--json", "--plugin", faulty.plugin]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = faulty.server.environment | {"KENIAN_USE_RAY": "false"}
    with subprocess.Popen(command, env=variables, **pipes) as run:
        job_id = next(line for line in run.stderr if line.startswith("Job "))[4:].partition(":")[0]
        wait_until(lambda: faulty.get_job(job_id).progress.fraction > 0)
        faulty.freeze_processes(run.pid)
        _, log = run.communicate()
    assert run.returncode == 0, log
    ((baseline_losses, candidate_losses),) = get_losses(faulty.server.client.results(job_id))
    assert baseline_losses == candidate_losses
    assert {(row.attempt, row.faults) for row in faulty.list_tasks(job_id)} == {(1, 0)}
