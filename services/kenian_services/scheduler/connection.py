"""Start an embedded Ray on loopback with no outbound traffic, or join a running cluster.

Ray reads its environment variables on import, so `ray` is imported after they are set.
"""

import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from kenian_services.scheduler.launch import LaunchConfig, StartupError
from kenian_services.settings import SHARED_QUEUE, ServiceSettings

log = logging.getLogger(__name__)

TOKEN_FILE = "ray-token"
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_GRAFANA_HOST": "DISABLED",
}
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray swaps 127.0.0.1 for the node's address
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_OBJECT_STORE_BYTES = 200 << 20  # larger uploads and checkpoints spill to disk


@dataclass(frozen=True)
class RayConnection:
    is_embedded: bool
    dashboard_url: str | None  # the dashboard's page for this scheduler's actors and tasks


def connect_ray(
    settings: ServiceSettings, launch: LaunchConfig, stop: threading.Event
) -> RayConnection:
    os.environ.update(NO_TELEMETRY)
    # A Ray driver exits if the head is unreachable for this long; the supervisor then restarts it.
    os.environ.setdefault("RAY_gcs_rpc_server_reconnect_timeout_s", "5")
    if settings.ray_address:
        options = _join_cluster(settings.ray_address, launch, stop)
    else:
        options = _configure_embedded(settings, launch)

    import ray

    if not (settings.ray_address or launch.dashboard):
        _disable_monitoring()
    context = ray.init(**options, _temp_dir=str(launch.scratch), logging_level=logging.ERROR)
    url = settings.dashboard_url or (context.dashboard_url and f"http://{context.dashboard_url}")
    if not url:
        return RayConnection(not settings.ray_address, None)
    log.info("the Ray dashboard is at %s", url)
    page = f"{url.rstrip('/')}/#/jobs/{ray.get_runtime_context().get_job_id()}"
    return RayConnection(not settings.ray_address, page)


def create_private_home(directory: Path) -> dict[str, str]:
    """Return variables that give Ray a home directory with an empty cluster configuration.

    Without one Ray queries the clouds' metadata addresses, even with usage statistics off.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(directory),
        "KENIAN_USER_HOME": str(Path.home()),  # restored as HOME in trials, for their caches
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _configure_embedded(settings: ServiceSettings, launch: LaunchConfig) -> dict[str, Any]:
    os.environ.update(LOOPBACK_ONLY | create_private_home(launch.scratch), RAY_AUTH_MODE="token")
    # At Ray's default niceness of 15, other programs starve the trials and distort their timings.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if not os.environ.get("RAY_AUTH_TOKEN"):
        token = secrets.token_hex(32)
        if launch.dashboard:
            token = _load_token(settings.home / TOKEN_FILE, token)
        os.environ["RAY_AUTH_TOKEN"] = token
    return {
        "address": "local",
        "num_cpus": settings.cpus,
        "resources": {"TPU": 0},  # TPU detection would query a cloud metadata address
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": launch.dashboard,
        "dashboard_host": "127.0.0.1",
    }


def _disable_monitoring() -> None:
    """Patch Ray so that it starts no dashboard server, autoscaler monitor or metrics agent.

    Ray starts and waits for these even with `include_dashboard=False`. It works without them, as
    after `ray start --no-monitor` in a minimal install, but `ray.init` has no option for that.
    """
    from ray._private import node, services, utils

    services.start_api_server = lambda *_, **__: (None, None)
    node.Node.start_monitor = lambda _: None  # type: ignore[method-assign]
    utils.get_dashboard_dependency_error = lambda: ImportError("the dashboard is disabled")


def _load_token(path: Path, new_token: str) -> str:
    """Return the stored token, or store `new_token`, so that a browser stays signed in."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            path.touch(mode=0o600)
            path.write_text(new_token)
        log.info("the Ray dashboard's token is in %s", path)
        return path.read_text().strip()


def _join_cluster(address: str, launch: LaunchConfig, stop: threading.Event) -> dict[str, Any]:
    """Start a local Ray node without resources, which a driver needs, and join the cluster."""
    head = urlsplit(f"//{address}")
    while not stop.is_set():
        try:
            socket.create_connection((head.hostname, head.port or 0), timeout=5).close()
            break
        except OSError as error:
            message = f"no Ray head answers at KENIAN_RAY_ADDRESS, {address}: {error}"
            if launch.queue != SHARED_QUEUE:
                raise StartupError(message) from None
            log.warning("%s", message)
            stop.wait(2)
    else:
        raise SystemExit
    options = {
        "address": address,
        "num-cpus": 0,
        "num-gpus": 0,
        "resources": '{"TPU": 0}',
        "object-store-memory": _OBJECT_STORE_BYTES,
        "dashboard-agent-listen-port": 0,
        "temp-dir": launch.scratch,
        "min-worker-port": 0,  # any free port, since other Ray nodes may share the machine
        "max-worker-port": 0,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    ray_start = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *flags]
    subprocess.run(ray_start, check=True, stdout=subprocess.DEVNULL)
    return {"address": address}
