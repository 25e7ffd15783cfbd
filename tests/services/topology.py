"""Run Compose's resolved services, given on standard input, as plain processes, and use them.

`test_deployment` starts this in network, mount and process namespaces of its own. The commands can
then keep their host names, their ports and 0.0.0.0, and nothing reaches in or out.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kenian_client import Client, RequestError
from kenian_services.scheduler.connection import NO_TELEMETRY, create_private_home
from kenian_services.scheduler.launch import kill_session
from tests.services.postgres import Postgres
from tests.services.serving import create_environment, wait_until
from tests.services.specs import create_benchmark, get_losses

ADDRESS = "192.0.2.1"  # reserved for documentation; Ray does not take loopback for a cluster


def set_up_network(names):
    subprocess.run(["mount", "-t", "tmpfs", "scratch", "/var/tmp"], check=True)
    tempfile.tempdir = "/var/tmp"
    hosts = Path(tempfile.tempdir, "hosts")
    hosts.write_text(f"127.0.0.1 localhost\n{ADDRESS} {socket.gethostname()} {' '.join(names)}\n")
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)


def wait_for_health(service, variables):
    check = service["healthcheck"]["test"][1:]
    wait_until(lambda: not subprocess.run(check, env=variables).returncode)


def start_service(service, *, wait=True, **overrides):
    """Start a Compose service as a process, with the home and variables that its image sets."""
    directory = Path(tempfile.mkdtemp())
    variables = (
        create_environment(directory)
        | NO_TELEMETRY
        | create_private_home(directory)
        | service["environment"]
        | overrides
    )
    variables |= {"TMPDIR": tempfile.tempdir, "RAY_TMPDIR": str(directory)}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    process = subprocess.Popen(service["command"], env=variables, start_new_session=True)
    if wait:
        wait_for_health(service, variables)
    return process


def main(services):
    set_up_network(services)
    database = services["postgres"]["environment"]
    postgres = Postgres(database["POSTGRES_USER"], database["POSTGRES_PASSWORD"], "*", 5432)
    postgres.create_database(database["POSTGRES_DB"])
    wait_for_health(services["postgres"], os.environ)
    start_service(services["ray-head"])
    # Its GPU is one that PyTorch cannot use, so no worker may be placed on it again.
    simulated = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
    first_worker = start_service(services["worker"], wait=False, **simulated)
    api = start_service(services["api"])

    url = f"http://127.0.0.1:{services['api']['ports'][0]['target']}"
    with pytest.raises(RequestError, match="token"):
        Client(url, "wrong").jobs()
    client = Client(url, services["api"]["environment"]["KENIAN_TOKEN"])
    reference = client.run(create_benchmark(), progress=False)
    gpu_job = client.submit(create_benchmark(resources={"gpus": 1}))
    wait_until(lambda: "cannot use the GPU" in client.job(gpu_job.id).progress.stage)

    two_rank_job = client.submit(create_benchmark(seeds=1, workers_per_trial=2))
    wait_until(lambda: "waiting for nodes" in client.job(two_rank_job.id).progress.stage)
    start_service(services["worker"], wait=False)
    across_nodes = client.wait(two_rank_job.id, progress=False).comparisons[0].candidate_values
    assert across_nodes == pytest.approx(reference.comparisons[0].candidate_values[:1], rel=1e-3)

    assert client.cancel(gpu_job.id).started_at is None
    kill_session(first_worker.pid)
    assert get_losses(client.run(create_benchmark(), progress=False)) == get_losses(reference)
    api.send_signal(signal.SIGTERM)
    assert api.wait(200) == 0


if __name__ == "__main__":
    main(json.load(sys.stdin)["services"])
