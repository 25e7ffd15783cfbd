"""Inject faults into a running service, and check that they lose nothing.

Each fault kills only processes that descend from the server that the caller started.
"""

import shutil
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kenian_client import KenianError
from kenian_services.scheduler.launch import LaunchConfig
from tests.services.serving import PLUGIN, Server, filter_alive, list_descendants, wait_until
from tests.services.specs import create_benchmark, create_slow_benchmark, get_losses

FAULTS = (
    "api",
    "worker",
    "template",
    "segfault",
    "rank",
    "node",
    "head",
    "scheduler",
    "postgres",
    "disk",
    "hang",
    "freeze",
    "plug-in",
)
LEASE_SECONDS = 4
_PROCESS_MARKERS = {
    "node": "raylet/raylet",
    "head": "gcs_server",
    "scheduler": "kenian_services.scheduler",
}


def create_spec(fault, steps):
    """Return a spec with slow trials and dropout, so that a fault must restore the RNG state."""
    return create_benchmark(
        "slow-kenian",
        "sleeper",
        steps=steps,
        seeds=1,
        workload={"dropout": 0.1},
        workers_per_trial=2 if fault == "rank" else 1,
    )


class FaultyService:
    def __init__(self, home, database_url, postgres=None, **settings):
        settings |= {"lease_seconds": LEASE_SECONDS, "checkpoint_seconds": 0.3, "slice_seconds": 1}
        (home / "plugins").mkdir(exist_ok=True)
        self.plugin = Path(shutil.copy(PLUGIN, home / "plugins"))
        options = ("--plugin", self.plugin, "--no-dashboard")
        self.server = Server(
            home, *options, database_url=database_url, log_level="debug", **settings
        )
        self._postgres = postgres
        self.list_tasks = self.server.list_tasks

    def get_job(self, job_id):
        """Return the job, once the service answers again."""

        def read_job():
            with suppress(KenianError):
                return self.server.client.job(job_id)

        return wait_until(read_job)

    def inject_fault(self, fault, job_id, choose_process=lambda processes: processes[-1]):
        """Inject the fault once the job has made new progress. Return False if it ended first."""
        fraction = self.get_job(job_id).progress.fraction
        wait_until(
            lambda: (job := self.get_job(job_id)).finished or job.progress.fraction > fraction
        )
        if self.get_job(job_id).finished:
            return False
        client = self.server.client
        if fault == "postgres":
            self._postgres.crash()
            self._postgres.start()
        elif fault == "disk":
            with self.limit_file_size():
                other_job = client.submit(
                    create_slow_benchmark(1, workload={"width": 900, "batch_size": 4}, priority=1)
                )
                self.finish_job(other_job.id)
            assert any("checkpoint" in text for text in client.job(other_job.id).warnings)
        elif fault == "hang":  # the job is cancelled, so that hung trials can take its workers
            with suppress(KenianError):
                client.cancel(job_id)
            if self.get_job(job_id).status != "cancelled":
                return False
            hung_jobs = [
                self.start_job(create_benchmark("stuck", "stuck", priority=-1)) for _ in range(2)
            ]
            client.resume(job_id)
            wait_until(lambda: self.get_job(job_id).progress.fraction > 0)
            for other_job in hung_jobs:
                client.cancel(other_job.id)
        elif fault == "freeze":
            self.freeze_processes(self.server.process.pid)
        elif fault == "plug-in":  # the job must continue with its pinned plug-in version
            with self.break_plugin():
                self.kill_workers()
                wait_until(lambda: self.get_job(job_id).finished)
        elif fault == "api":
            self.server.process.kill()
            self.server.process.wait()
            self.server.start()
        elif not (processes := self._list_targets(fault)):
            return self.inject_fault(fault, job_id, choose_process)
        else:
            schedulers = self._list_targets("scheduler")
            with suppress(psutil.NoSuchProcess):
                signal_number = signal.SIGSEGV if fault == "segfault" else signal.SIGKILL
                choose_process(processes).send_signal(signal_number)
            if fault == "head":  # trials run briefly after the head dies; wait for the exit
                wait_until(lambda: not filter_alive(schedulers))
            if fault == "node":
                wait_until(lambda: self.server.http.get("/readyz").status_code == 503)
                self.server.wait_until_ready()
        return True

    @property
    def scheduler(self):
        return wait_until(lambda: self._list_targets("scheduler"))[0]

    @property
    def scratch(self):
        return LaunchConfig.model_validate_json(self.scheduler.cmdline()[-1]).scratch

    def list_workers(self):
        """Return the workers. Ray titles an actor's process by its class or its current task."""
        pid = self.server.process.pid
        workers = {*list_descendants(pid, "ray::Worker"), *list_descendants(pid, " | ")}
        return sorted(workers, key=lambda process: process.pid)

    def kill_workers(self):
        for worker in wait_until(self.list_workers):
            worker.kill()

    def start_job(self, spec, key=""):
        """Submit a job, and wait until a task whose key contains `key` is running."""
        job = self.server.client.submit(spec)
        wait_until(
            lambda: any(key in t.key and t.status == "running" for t in self.list_tasks(job.id))
        )
        return job

    @contextmanager
    def limit_file_size(self):
        """Limit the scheduler's files to 8 MiB, which is enough for the database."""
        scheduler = self.scheduler
        limits = scheduler.rlimit(psutil.RLIMIT_FSIZE)
        scheduler.rlimit(psutil.RLIMIT_FSIZE, (8 << 20, limits[1]))
        try:
            yield
        finally:
            scheduler.rlimit(psutil.RLIMIT_FSIZE, limits)

    @contextmanager
    def break_plugin(self):
        """Save a syntax error in the plug-in, and remove it afterwards."""
        source = self.plugin.read_text()
        self.plugin.write_text(f"{source}\ndef broken(:\n")
        try:
            wait_until(lambda: "SyntaxError" in self.server.http.get("/readyz").text)
            yield
        finally:
            self.plugin.write_text(source)
        self.server.wait_until_ready()

    def freeze_processes(self, pid):
        """Suspend a process tree for longer than the heartbeat timeout of a scheduler."""
        processes = [psutil.Process(pid), *list_descendants(pid)]
        for method, seconds in (("suspend", 4.3 * LEASE_SECONDS), ("resume", 0)):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, method)()
            time.sleep(seconds)

    def finish_job(self, job_id):
        """Return the job's losses, after checking that each trial is recorded exactly once."""
        wait_until(lambda: self.get_job(job_id).finished)
        result = self.server.client.wait(job_id, progress=False)
        rows = self.list_tasks(job_id)
        assert {row.status for row in rows} == {"done"}
        assert len({row.key for row in rows}) == len(rows)
        assert sum(row.size for row in rows) == result.provenance.trials
        assert result.provenance.cached_trials == 0
        return get_losses(result)

    def _list_targets(self, fault):
        if fault in _PROCESS_MARKERS:
            return list_descendants(self.server.process.pid, _PROCESS_MARKERS[fault])
        if fault in ("worker", "rank"):
            return self.list_workers()
        processes = sorted(self.server.list_task_processes(), key=lambda process: process.pid)
        with suppress(psutil.NoSuchProcess):
            if fault == "template":
                return [process for process in processes if process.parent() not in processes]
            return [process for process in processes if not process.children()]
        return []
