"""Every accepted job finishes with the losses of a fault-free run, whichever process dies."""

import pytest

from tests.services.faults import FaultyService, create_spec
from tests.services.serving import PLUGIN, Server, wait_until
from tests.services.specs import create_slow_benchmark, get_losses

pytestmark = [pytest.mark.server, pytest.mark.timeout(1200)]


def test_faults_in_mid_job_change_no_loss(tmp_path, database_url, request):
    postgres = request.getfixturevalue("postgres") if database_url else None
    service = FaultyService(tmp_path, database_url, postgres)
    # Each fault costs a PyTorch import, so the faults are split between the two databases.
    faults = ["worker", "head", "postgres", "api"] if postgres else ["rank", "node"]
    with service.server as server:
        server.wait_until_ready()
        spec = create_spec(faults[0], steps=150 * len(faults))
        job = server.client.submit(spec)
        for fault in faults:
            assert service.inject_fault(fault, job.id), f"the job ended before the fault {fault}"
        losses = service.finish_job(job.id)
        assert max(row.attempt for row in service.list_tasks(job.id)) > 1
        assert losses == get_losses(server.client.run(spec, progress=False))
    log = server.log.read_text()
    assert "trial resumed" in log
    assert postgres is None or postgres.password not in log


def test_two_services_share_a_database_and_one_takes_over(tmp_path, postgres):
    options = ("--plugin", PLUGIN, "--no-dashboard")
    settings = {"database_url": postgres.create_database(), "cpus": 1, "log_level": "debug"}
    settings["use_ray"] = False
    with (
        Server(tmp_path, *options, **settings) as stopped,
        Server(tmp_path, *options, **settings) as surviving,
    ):
        stopped.wait_until_ready(), surviving.wait_until_ready()
        job = stopped.client.submit(create_slow_benchmark(4))
        wait_until(
            lambda: all("| seeds 1 to" in server.log.read_text() for server in (stopped, surviving))
        )
        assert stopped.stop() == 0
        ((baseline_losses, candidate_losses),) = get_losses(
            surviving.client.wait(job.id, progress=False)
        )
    assert baseline_losses == candidate_losses
    assert "checkpointed and released" in stopped.log.read_text()
    assert "trial resumed" in surviving.log.read_text()


def test_a_job_that_arrives_during_a_restart_runs_beside_a_waiting_job_on_two_ranks(tmp_path):
    """The new job waits for the plug-in scan, which runs on a CPU that the older job needs."""
    service = FaultyService(tmp_path, None, use_ray=False)
    with service.server as server:
        older_job = service.start_job(create_spec("rank", steps=100_000), "seeds")
        service.scheduler.kill()
        wait_until(lambda: "starting another" in server.log.read_text())
        newer_job = server.client.submit(create_slow_benchmark(0.1, priority=1))
        assert service.finish_job(newer_job.id)
        server.client.cancel(older_job.id)
