"""How long a large job's page takes to load in Chromium, and the command to start.

The jobs go through the real planner, store and server. Only their losses are synthetic, because
500 trials of 40,000 steps would train for hours, and a page reads nothing but their curves.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from playwright.sync_api import Browser, sync_playwright

from kenian_client import Client
from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import Curve, Training, TrainingOutcome, TrialOutcome
from kenian_services.planning.job_state import FinishedTask, Plan
from kenian_services.planning.planner import plan_tasks
from kenian_services.planning.resolution import resolve_spec
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store
from kenian_services.store.jobs import Submission
from kenian_services.store.plans import History
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.runner import run_task
from timing import measure_median_seconds, print_table

STEPS = 40_000
ROUNDS = 3
KENIAN = str(Path(sys.executable).with_name("kenian"))
CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
)
# Seeds, each arm's search trials, and evaluations: about 500 trials in each job.
JOB_SHAPES = [(10, 110, 100), (250, 0, 100), (250, 0, 1000)]
# Resolves to the milliseconds since navigation began, once the verdict and then all figures show.
LOAD_OBSERVER = """window.loaded = new Promise((resolve) => {
  let verdict;
  new MutationObserver(() => {
    if (!document.querySelector(".finding")) return;
    verdict ??= performance.now();
    if (document.querySelector(".pending")) return;
    requestAnimationFrame(() => setTimeout(() => resolve([verdict, performance.now()])));
  }).observe(document, { childList: true, subtree: true });
});"""


def synthesize_outcome(
    task: Training, evaluations: int, random: np.random.Generator
) -> TrainingOutcome:
    steps = np.linspace(STEPS / evaluations, STEPS, evaluations)

    def synthesize_curve(level: float) -> list[Any]:
        return list(level + 30 / np.sqrt(steps) + 0.01 * random.standard_normal(evaluations))

    trials = []
    for trial in task.trials:
        losses = synthesize_curve(1 + 0.1 * np.log10(np.float64(trial.settings["lr"]) / 3e-3) ** 2)
        names = ("slice_norm", "correction_ratio", "cap_binds", "probes", "dropped_probes")
        curve = Curve(
            steps=[int(step) for step in steps],
            seconds=list(steps * random.uniform(0.010, 0.011)),
            train_loss=synthesize_curve(0.5),
            validation_loss=losses,
            diagnostics={
                name: synthesize_curve(0.1) for name in names if task.optimizer == "kenian"
            },
        )
        trials.append(
            TrialOutcome(
                diverged=False,
                validation_loss=losses[-1],
                test_loss=losses[-1],
                validation_value=losses[-1],
                test_value=losses[-1],
                test_accuracy=None,
                curve=curve,
                train_seconds=curve.seconds[-1],
                gradient_evaluations=STEPS,
                peak_memory_bytes=None,
                initial_weights_hash="",
                batch_order_hash="",
            )
        )
    return TrainingOutcome(trials=trials)


def plan_to_completion(seeds: int, search_trials: int, evaluations: int) -> Plan:
    search = {"search": {"lr": {"low": 1e-5, "high": 1.0, "log": True}}}
    document = {
        "kind": "benchmark",
        "workload": {"name": "friedman-mlp", "steps": STEPS, "evaluations": evaluations},
        "seeds": seeds,
        "baseline": search if search_trials else {"params": {"lr": 3e-3}},
        "tuning": {"shared": True, "seeds": 2, "trials": search_trials or None, "widenings": 0},
    }
    spec = resolve_spec(JOB_SPEC.validate_python(document), load_catalog([]))
    random = np.random.default_rng(0)
    finished: dict[str, FinishedTask] = {}
    while not (job_plan := plan_tasks(spec, finished)).result:
        for key, request in job_plan.requests.items():
            task = request.task
            is_training = isinstance(task, Training)
            outcome = (
                synthesize_outcome(task, evaluations, random)
                if is_training
                else run_task(task, Context())
            )
            finished[key] = FinishedTask(task, outcome, request.fingerprint)
    return job_plan


def store_job(store: Store, job_plan: Plan) -> str:
    assert job_plan.result
    spec = job_plan.result.spec
    submission = Submission(spec=spec, submitted=spec, name="large", queue="", warnings=[])
    job = store.jobs.submit(submission, 10)
    store.plans.apply(History(job.id, spec, {}, changes=0, resumes=0), job_plan)
    return job.id


@contextmanager
def start_server(home: str) -> Iterator[str]:
    variables = {k: v for k, v in os.environ.items() if not k.startswith("KENIAN_")}
    command = [KENIAN, "serve", "--port", "0", "--no-scheduler"]
    with subprocess.Popen(
        command, env=variables | {"KENIAN_HOME": home}, stderr=subprocess.PIPE
    ) as server:
        assert server.stderr
        try:
            yield json.loads(server.stderr.readline())["message"].split()[-1]
        finally:
            server.terminate()


def get_cpu_seconds() -> dict[int, float]:
    """Return the CPU time so far of the server and each browser process, by process id."""
    cpu_seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if not process.name().startswith("node"):  # Playwright's driver
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
    return cpu_seconds


def time_page_load(browser: Browser, url: str, job: str) -> list[float]:
    """Return the seconds to the verdict, to the last figure, and of CPU, with an empty cache."""
    with browser.new_page() as page:
        page.add_init_script(LOAD_OBSERVER)
        time.sleep(1)  # Chromium keeps initializing a new tab for about half a second
        before = get_cpu_seconds()
        page.goto(f"{url}/#/jobs/{job}", wait_until="commit")
        verdict, figures = page.evaluate("window.loaded")
        cpu_seconds = sum(now - before.get(pid, 0) for pid, now in get_cpu_seconds().items())
        return [verdict / 1000, figures / 1000, cpu_seconds]


def measure_pages(home: str, browser: Browser) -> Iterator[list[object]]:
    store = Store(ServiceSettings(home=Path(home), database_url=None))
    for seeds, search_trials, evaluations in JOB_SHAPES:
        job_plan = plan_to_completion(seeds, search_trials, evaluations)
        first, *jobs = (store_job(store, job_plan) for _ in range(ROUNDS + 1))
        with start_server(home) as url, Client(url) as client:
            cold = time_page_load(browser, url, first)[1]
            loads = [time_page_load(browser, url, job) for job in jobs]
            repeated = time_page_load(browser, url, jobs[-1])[1]
            start = time.perf_counter()
            client.request("GET", f"jobs/{first}/report.zip")
            report = time.perf_counter() - start
        medians = map(statistics.median, zip(*loads, strict=True))
        times = (f"{seconds:.2f}" for seconds in (*medians, repeated, cold, report))
        yield [f"{2 * seeds} + {job_plan.trials_total - 2 * seeds}", evaluations, *times]


def main() -> None:
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "kenian --help": [KENIAN, "--help"],
        "kenian compare examples/runs.csv": [KENIAN, "compare", "examples/runs.csv"],
    }
    run = partial(subprocess.run, check=True, capture_output=True, cwd=Path(__file__).parents[1])
    seconds = measure_median_seconds({name: partial(run, line) for name, line in commands.items()})
    print_table(("command", "seconds"), ((f"`{name}`", f"{s:.2f}") for name, s in seconds.items()))
    print()
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        chromium = shutil.which("chromium") or sys.exit("this benchmark needs chromium on PATH")
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split())
        header = ["trials: verdict + tuning", "points in a curve", "verdict", "all figures"]
        header += ["processor time", "seen before", "server's first page", "whole report"]
        print_table(header, measure_pages(home, browser))


if __name__ == "__main__":
    main()
