"""Start a service: an API on a socket, and a scheduler beside it.

The scheduler is started before FastAPI and SQLAlchemy are imported, because Ray takes longest.
"""

import gc
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError

from kenian_services.logs import configure_logs
from kenian_services.scheduler.launch import LaunchConfig
from kenian_services.scheduler.supervisor import ProcessSupervisor, Supervisor, ThreadSupervisor
from kenian_services.settings import LOOPBACK_NAMES, SHARED_QUEUE, ServiceSettings

log = logging.getLogger(__name__)


class StartError(Exception):
    """The service cannot start. The message names the setting to change."""


@dataclass(frozen=True)
class Service:
    url: str
    token: str | None
    supervisor: Supervisor | None
    thread: threading.Thread

    def wait(self) -> None:
        """Block until interrupted. Raise `StartError` if the API or the scheduler stops."""
        while self.thread.is_alive():
            if self.supervisor and self.supervisor.failure:
                raise StartError(self.supervisor.failure)
            # Poll: an interrupted `join` marks the thread as ended, so nothing would wait for it.
            time.sleep(0.2)
        raise StartError("the API has stopped")


@contextmanager
def start_shared_service(
    host: str, port: int, plugins: Sequence[Path], *, scheduler: bool, dashboard: bool
) -> Iterator[Service]:
    """Start a service on the database's shared queue, whose jobs persist after it stops."""
    settings = _read_settings({})
    name = secrets.token_hex(3)
    launch = LaunchConfig(
        scheduler_id=name, queue=SHARED_QUEUE, plugins=list(plugins), dashboard=dashboard
    )
    listener = _open_listener(host, port, settings)
    with _start_service(settings, {}, listener, launch if scheduler else None) as service:
        gc.freeze()  # otherwise each full collection scans all imports and stalls requests
        log.info("Kenian is at %s", service.url)
        yield service


@contextmanager
def start_embedded_service(
    plugins: Sequence[Path], *, scheduler: bool, dashboard: bool, in_process: bool = False
) -> Iterator[Service]:
    """Start a service for one caller, with a queue, a port and a token of its own.

    Args:
        plugins: The plug-in files.
        scheduler: Whether to run jobs, or only to serve the stored ones.
        dashboard: Whether to start Ray's dashboard.
        in_process: Whether trials run on a thread of this process, one at a time and without Ray.

    Raises:
        StartError: A setting is invalid, or the home directory or the database cannot be used.
    """
    # The caller is the operator, so any hub model may be named unless a variable says otherwise.
    defaults = {"KENIAN_LOG_LEVEL": "info" if dashboard else "error", "KENIAN_HUB_MODELS": "*"}
    variables = {name: os.environ.get(name) or value for name, value in defaults.items()}
    settings = _read_settings(
        {
            "log_level": variables["KENIAN_LOG_LEVEL"],
            "hub_models": variables["KENIAN_HUB_MODELS"],
            "token": SecretStr(secrets.token_hex(32)),
        }
    )
    # On one machine Ray adds only its start-up time, unless it must find AMD GPUs.
    needs_ray = dashboard or settings.ray_address or Path("/dev/kfd").exists()
    if not needs_ray and "use_ray" not in settings.model_fields_set:
        variables["KENIAN_USE_RAY"] = "false"
    name = secrets.token_hex(3)
    launch = LaunchConfig(scheduler_id=name, queue=name, plugins=list(plugins), dashboard=dashboard)
    variables["KENIAN_TOKEN"] = ""
    listener = _open_listener("127.0.0.1", 0, settings)
    launch_config = launch if scheduler else None
    with _start_service(settings, variables, listener, launch_config, in_process) as service:
        yield service


def _read_settings(overrides: dict[str, Any]) -> ServiceSettings:
    try:
        return ServiceSettings(**overrides)
    except ValidationError as error:
        lines = [f"KENIAN_{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors()]
        raise StartError("; ".join(lines)) from None


def _open_listener(host: str, port: int, settings: ServiceSettings) -> socket.socket:
    if host not in LOOPBACK_NAMES and settings.token is None:
        raise StartError(f"listening on {host} needs a token: set KENIAN_TOKEN")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise StartError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


@contextmanager
def _start_service(
    settings: ServiceSettings,
    variables: dict[str, str],
    listener: socket.socket,
    launch: LaunchConfig | None,
    in_process: bool = False,
) -> Iterator[Service]:
    configure_logs(settings.log_level)
    with listener, ExitStack() as stack:
        try:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(f"KENIAN_HOME: cannot use {settings.home}: {error.strerror}") from None
        supervisor: Supervisor | None = None
        if launch and not in_process:
            if settings.ray_address and not settings.use_ray:
                raise StartError("KENIAN_RAY_ADDRESS is set, but Ray is disabled or not installed")
            supervisor = ProcessSupervisor(launch, settings, dict(os.environ) | variables)
            stack.callback(supervisor.stop, gracefully=launch.queue == SHARED_QUEUE)

        from kenian_services.api.server import serve_api
        from kenian_services.store import StoreUnavailableError

        if launch and in_process:  # after the imports, which two threads must not run at once
            settings = settings.model_copy(update={"ray_address": None})
            supervisor = ThreadSupervisor(launch, settings)
            stack.callback(supervisor.stop, gracefully=False)
        try:
            thread = stack.enter_context(serve_api(settings, supervisor, listener))
        except StoreUnavailableError as error:
            raise StartError(str(error)) from None
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        yield Service(url, settings.token_text, supervisor, thread)
