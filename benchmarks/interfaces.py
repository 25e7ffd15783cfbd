"""Each feature through each interface, on a small input and on one ten times as large.

The library runs warm in this process on one thread. REST and the command line use a warm service
with two workers and no cache. `kenian run` also starts and stops a service of its own.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from kenian import estimate_trace
from kenian.stats import compare_table
from kenian_schemas.catalog import Choice
from kenian_workers.context import Context
from kenian_workers.data.tables import ColumnRoles, read_examples
from kenian_workers.loading import load_workload
from packs import ARMS, EVALUATION_SEEDS, run_arm, run_trainer
from running import Server, specs, start_warm_service
from timing import measure_median_seconds, print_table

INTERFACES = ("library", "REST", "command, with a service", "`kenian run`", "`--in-process`")
Calls = list[Callable[[], object] | None]
random, numbers = np.random.default_rng(0), count()


def run_command(server: Server, *arguments: object) -> None:
    server.run_command(*arguments).check_returncode()


def build_job_calls(server: Server, build_spec: Callable[[], dict]) -> Calls:
    def write_spec() -> Path:
        path = server.home / "spec.json"
        path.write_text(json.dumps(build_spec() | {"cache": False}))
        return path

    return [
        lambda: server.client.run(write_spec(), progress=False),
        lambda: run_command(server, "submit", write_spec(), "--wait"),
        lambda: run_command(server, "run", write_spec()),
        lambda: run_command(server, "run", write_spec(), "--in-process"),
    ]


def prepare_benchmark(server: Server, steps: int) -> Calls:
    """AdamW against Kenian at a fixed rate, on eight seeds."""
    workload = Choice(name="friedman-mlp", settings={"steps": steps})
    spec = {
        "kind": "benchmark",
        "workload": {"name": workload.name, "steps": steps},
        "baseline": {"params": {"lr": 0.01}},
        "seeds": 8,
    }
    train = partial(run_arm, run_trainer, workload, seeds=EVALUATION_SEEDS)
    return [
        lambda: [train(arm, [{"lr": 0.01}]) for arm in ARMS],
        *build_job_calls(server, lambda: spec),
    ]


def prepare_trace(server: Server, samples: int) -> Calls:
    workload = load_workload(Choice(name="text-gpt", settings={}), Context())
    batches = [workload.load_batch(workload.get_split("train"), slice(samples))]
    spec = {"kind": "trace", "workload": {"name": "text-gpt", "steps": 0}, "samples": samples}
    estimate = partial(
        estimate_trace, workload.build_model(0).eval(), workload.definition.loss_fn, batches
    )
    return [estimate, *build_job_calls(server, lambda: spec)]


def prepare_table(server: Server, rows: int) -> Calls:
    """The job uploads and reads a new file each time, and traces an untrained model on it."""
    path = server.home / "table.csv"
    header = ",".join(["y", *(f"x{column}" for column in range(20))])
    np.savetxt(path, random.normal(size=(rows, 21)), "%.4f", ",", header=header, comments="")

    def build_spec() -> dict:
        with path.open("a") as file:
            np.savetxt(file, random.normal(size=(1, 21)), "%.4f", ",")
        workload = {"name": "table-mlp", "data": path.name, "target": "y", "steps": 0}
        return {"kind": "trace", "workload": workload}

    return [lambda: read_examples(path, ColumnRoles("y"), []), *build_job_calls(server, build_spec)]


def prepare_compare(server: Server, seeds: int) -> Calls:
    path = server.home / "runs.csv"
    values = np.column_stack([np.arange(seeds), random.normal(3, 0.1, (seeds, 4))])
    np.savetxt(path, values, "%g", ",", header="seed,adamw,a,b,c", comments="")
    return [
        lambda: compare_table(path.read_bytes()),
        lambda: server.client.compare(path),
        lambda: run_command(server, "compare", path),
        None,
    ]


def prepare_report(server: Server, seeds: int) -> Calls:
    """Every call draws the figures of a job that the service has not drawn before."""
    spec = specs.create_benchmark(seeds=seeds, workload={"evaluations": 20})
    jobs = [server.client.submit(spec).id for _ in range(8)]
    for job in jobs:
        server.client.wait(job, progress=False)

    def get_output_directory() -> Path:
        return server.home / f"report-{next(numbers)}"

    return [
        None,
        lambda: server.client.save_report(jobs.pop(), get_output_directory()),
        lambda: run_command(server, "report", jobs.pop(), "-o", get_output_directory()),
        None,
    ]


FEATURES = [
    (prepare_benchmark, 200, "steps"),
    (prepare_trace, 8, "samples"),
    (prepare_table, 20_000, "rows"),
    (prepare_compare, 100, "seeds"),
    (prepare_report, 8, "seeds"),
]


def measure_features(server: Server) -> Iterator[list[str]]:
    for feature, small, unit in FEATURES:
        for size in (small, 10 * small):
            calls = dict(zip(INTERFACES, feature(server, size), strict=False))
            cold = {name: calls.pop(name) for name in INTERFACES[-2:] if calls.get(name)}
            seconds = measure_median_seconds(
                {k: call for k, call in calls.items() if call}, rounds=3
            )
            seconds |= measure_median_seconds(cold, rounds=1, warmup=0)
            times = (f"{seconds[name]:.2f} s" if name in seconds else "" for name in INTERFACES)
            yield [feature.__name__.removeprefix("prepare_"), f"{size:,} {unit}", *times]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with start_warm_service() as service:
        print_table(["feature", "input", *INTERFACES], measure_features(service))
