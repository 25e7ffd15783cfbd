"""Run benchmark jobs with the planner and `run_task` alone, for studies of many thousand trials.

It needs no service and no Ray. Each job's record goes to a JSON Lines file, so a study resumes.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import Training, TrainingOutcome, Trial
from kenian_services.planning.job_state import FinishedTask
from kenian_services.planning.planner import plan_tasks
from kenian_services.planning.resolution import resolve_spec
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.runner import run_task

PACK_SIZE = 48
PLUGINS = [Path(__file__).with_name("study_workloads.py")]


@cache
def get_catalog():
    return load_catalog(PLUGINS)


@dataclass
class LocalJob:
    """`convert_units(settings, steps)` changes what the first candidate really trains with, which
    the planner does not see."""

    document: dict
    convert_units: Callable[[dict, int], dict] | None = None
    finished: dict = field(default_factory=dict)

    @cached_property
    def spec(self):
        return resolve_spec(
            JOB_SPEC.validate_python({"kind": "benchmark"} | self.document), get_catalog()
        )

    def get_task(self, request):
        task = request.task
        if not self.convert_units or request.label.arm != self.spec.candidates[0].title:
            return task
        steps = task.workload.settings["steps"]
        trials = [replace(t, settings=self.convert_units(t.settings, steps)) for t in task.trials]
        return replace(task, trials=trials)


def run_jobs(jobs: Sequence[LocalJob], device: str = "cpu") -> list:
    """Return the jobs' results. They advance together, sharing packs and equal trials."""
    context, results, outcomes = Context(device=device), {}, {}
    while len(results) < len(jobs):
        requests, missing = [], defaultdict(dict)
        for index, job in enumerate(jobs):
            if index not in results:
                decided = plan_tasks(job.spec, job.finished)
                requests += [(job, key, r, job.get_task(r)) for key, r in decided.requests.items()]
                results |= {index: decided.result} if decided.result else {}
        for *_, task in requests:
            for key, trial in _list_trials(task):
                if key not in outcomes:
                    missing[repr(replace(task, trials=[]))][key] = task, trial
        for members in missing.values():
            while members:
                task, _ = next(iter(members.values()))
                keys = list(members)[: PACK_SIZE if task.packed else 1]
                pack = replace(task, trials=[members.pop(key)[1] for key in keys])
                outcomes.update(zip(keys, run_task(pack, context).trials, strict=True))
        for job, key, request, task in requests:
            trials = [outcomes[trial_key] for trial_key, _ in _list_trials(task)]
            outcome = TrainingOutcome(trials=trials) if trials else run_task(task, context)
            job.finished[key] = FinishedTask(request.task, outcome, request.fingerprint)
    return [results[index] for index in range(len(jobs))]


def _list_trials(task) -> list[tuple[str, Trial]]:
    trials = task.trials if isinstance(task, Training) else []
    return [(repr((task.workload, task.optimizer, task.packed, trial)), trial) for trial in trials]


def build_parser(description: str, first_seed: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path, help="a JSON Lines file, from which a study resumes")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument(
        "--seconds", type=float, help="stop after this long; 0 only prints the table"
    )
    parser.add_argument("--first-seed", type=int, default=first_seed)
    parser.add_argument("--device", default="cpu")
    return parser


def run_groups(function: Callable, groups: Sequence[tuple], options) -> Iterator[dict]:
    """Yield the records of `function(*group)` for each group, stored ones first."""
    lines = options.output.read_text().splitlines() if options.output.exists() else []
    stored = dict(map(json.loads, lines))
    yield from (record for group in groups for record in stored.get(repr(group), ()))
    if options.seconds == 0:
        return
    deadline = options.seconds and time.monotonic() + options.seconds
    missing = [(function, group) for group in groups if repr(group) not in stored]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = pool.imap_unordered(_run_group, missing)
        for _ in missing:
            try:
                key, records = results.next(deadline and max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                return
            with options.output.open("a") as file:
                print(json.dumps([key, records]), file=file)
            yield from records


def _run_group(call: tuple[Callable, tuple]) -> tuple[str, list[dict]]:
    function, group = call
    return repr(group), function(*group)
