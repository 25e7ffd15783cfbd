"""The deployment files, as far as they can be checked without a Docker engine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.services.postgres import find_postgres_bin_directory

ROOT = Path(__file__).parents[2]
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
SECRETS = {
    "KENIAN_TOKEN": "t" * 32,
    "RAY_AUTH_TOKEN": "r" * 32,
    "POSTGRES_PASSWORD": "test-password",
}


def can_isolate(*programs):
    """Return whether namespaces can be created, and `programs` are installed."""
    is_installed = all(map(shutil.which, ("unshare", "ip", *programs)))
    return is_installed and subprocess.run([*UNSHARE, "true"]).returncode == 0


def resolve_compose(*files, **variables):
    """Return the configuration as Compose resolves it. That needs no Docker engine."""
    if shutil.which("docker-compose") is None:
        pytest.skip("needs docker-compose")
    options = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *files)]
    return subprocess.run(
        ["docker-compose", f"--env-file={os.devnull}", *options, "config", "--format=json"],
        env={"PATH": os.environ["PATH"]} | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    refused = resolve_compose(**SECRETS | {secret: ""})
    assert refused.returncode
    assert secret in refused.stderr


def test_ports_are_on_loopback_and_every_service_has_a_health_check():
    services = json.loads(resolve_compose("deploy/compose.gpu.yml", **SECRETS).stdout)["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert all(service["healthcheck"]["test"] for service in services.values())
    worker = services["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "database" not in worker["networks"]
    assert SECRETS["POSTGRES_PASSWORD"] not in json.dumps(worker)


@pytest.mark.parametrize("files", [(), ("deploy/compose.gpu.yml",)])
def test_no_two_services_build_one_tag(files):
    services = json.loads(resolve_compose(*files, **SECRETS).stdout)["services"]
    tags = [s.get("image", f"kenian-{name}") for name, s in services.items() if "build" in s]
    assert len(tags) == len(set(tags)) == 3


def test_kubernetes_uses_the_pinned_ray_version_with_autoscaling():
    cluster = next(YAML().load_all(ROOT / "deploy/kuberay.yaml"))["spec"]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert cluster["enableInTreeAutoscaling"]
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    assert cluster["autoscalerOptions"]["env"] == head["env"]  # it needs the token too


def test_kubernetes_starts_the_api_as_compose_does():
    documents = {d["kind"]: d for d in YAML().load_all(ROOT / "deploy/kuberay.yaml")}
    (api,) = documents["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert api["command"] == YAML().load(ROOT / "docker-compose.yml")["services"]["api"]["command"]
    head = f"{documents['RayCluster']['metadata']['name']}-head-svc:6379"
    assert {"name": "KENIAN_RAY_ADDRESS", "value": head} in api["env"]


@pytest.mark.server
@pytest.mark.timeout(1200)
def test_the_topology_runs_jobs_while_workers_join_and_leave():
    if not (find_postgres_bin_directory() and can_isolate("wget")):
        pytest.skip("needs PostgreSQL, ip, wget and root's right to make namespaces")
    resolved = resolve_compose(KENIAN_WORKER_CPUS="1", **SECRETS).stdout
    command = [*UNSHARE, sys.executable, "-m", "tests.services.topology"]
    assert (
        subprocess.run(command, input=resolved, text=True, cwd=ROOT, timeout=1180).returncode == 0
    )


def test_the_gpu_images_torch_version_can_be_chosen():
    variables = {
        "KENIAN_TORCH_VERSION": "2.11.0",
        "KENIAN_TORCH_INDEX": "https://example.org/cu126",
    }
    resolved = resolve_compose("deploy/compose.gpu.yml", **SECRETS, **variables).stdout
    arguments = json.loads(resolved)["services"]["worker"]["build"]["args"]
    assert arguments == {"TORCH_VERSION": "2.11.0", "TORCH_INDEX": "https://example.org/cu126"}
    assert all(f"ARG {name}=" in (ROOT / "deploy/Dockerfile").read_text() for name in arguments)


@pytest.mark.server
@pytest.mark.timeout(1200)
def test_the_slurm_script_checkpoints_requeues_and_ends_with_the_same_losses():
    if not can_isolate("munged", "slurmctld", "slurmd", "sbatch"):
        pytest.skip("needs slurm-wlm, munge, ip and root's right to make namespaces")
    command = [*UNSHARE, sys.executable, "-m", "tests.services.slurm_cluster"]
    assert subprocess.run(command, cwd=ROOT, timeout=1180).returncode == 0
