"""`kenian serve` as a user starts it, and functions that observe it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx2 as httpx
import psutil
import sqlalchemy as sa

from kenian_client import Client
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, tables
from tests.services.postgres import find_free_port

KENIAN = [sys.executable, "-m", "kenian_client"]
PLUGIN = Path(__file__).with_name("plugin.py")


def create_environment(home, **settings):
    """Return this process's variables with `settings` in place of the user's Kenian settings.

    KENIAN_USE_RAY is kept, so that tests can run on a machine without Ray.
    """
    settings = {"use_ray": os.environ.get("KENIAN_USE_RAY")} | settings
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("KENIAN_")}
    overrides = {f"KENIAN_{name.upper()}": str(v) for name, v in settings.items() if v is not None}
    return inherited | {"KENIAN_HOME": str(home), "KENIAN_CPUS": "2"} | overrides


def wait_until(condition, timeout=400):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.15)
    return value


def filter_alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def list_descendants(pid, marker=""):
    """Return the live descendants whose command line contains `marker`."""
    matches = []
    for process in filter_alive(psutil.Process(pid).children(recursive=True)):
        with suppress(psutil.Error):
            if marker in " ".join(process.cmdline()):
                matches.append(process)
    return matches


class Server:
    def __init__(self, home, *options, **settings):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = self.home / f"serve-{port}.log"
        self.environment = create_environment(home, url=self.url, **settings)
        self._command = [*KENIAN, "serve", "--port", str(port), *map(str, options)]
        self._settings = ServiceSettings(home=home, database_url=settings.get("database_url"))
        token = settings.get("token")
        self.client = Client(self.url, token)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=400, trust_env=False)
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self.environment, stderr=log)
        try:
            wait_until(lambda: self.process.poll() is not None or self.client.is_up())
        except BaseException:
            self.process.kill()
            raise
        assert self.process.poll() is None, self.log.read_text()

    def wait_until_ready(self):
        wait_until(lambda: self.http.get("/readyz").is_success)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(200)

    def run_command(self, *arguments, **options):
        command = [*KENIAN, *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, **options
        )

    def list_task_processes(self):
        """Return the workers' template processes and their forks."""
        return list_descendants(self.process.pid, "kenian_workers.process.server")

    def list_trials(self, job_id):
        """Return the job's trials as the API describes them, with their output."""
        return self.http.get(f"/v1/jobs/{job_id}/trials?details=true").json()["trials"]

    @cached_property
    def _database(self):
        return Store(self._settings).database

    def list_tasks(self, job_id):
        """Return the job's rows in the table of tasks."""
        query = sa.select(tables.tasks).where(tables.tasks.c.job_id == job_id)
        with self._database.read() as connection:
            return connection.execute(query).all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.http.close()
        if database := vars(self).get("_database"):
            database.close()
