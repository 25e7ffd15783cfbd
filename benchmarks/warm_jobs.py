"""Time small jobs on a warm service, with and without plug-ins, against another git revision."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

from running import Server, specs
from timing import print_table

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = ("kernels", "library", "api_schemas", "workers", "services")
PLUGIN_SOURCE = """
import torch
from kenian_workers import register_optimizer

@register_optimizer("plugin-adamw")
def build_optimizer(model, lr=1e-3):
    return torch.optim.AdamW(model.parameters(), lr=lr)
"""
WORKLOAD_SOURCE = """
import torch
from torch import nn
from kenian_workers import Split, Workload, register_workload

@register_workload("plugin-sine")
def build_workload():
    inputs = torch.linspace(-3, 3, 1500)[torch.randperm(1500), None]
    train, validation, test = (Split(rows, rows.sin()) for rows in inputs.chunk(3))
    return Workload(
        build_model=lambda: nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)),
        loss_fn=nn.functional.mse_loss, train=train, validation=validation, test=test,
    )
"""
LARGE_SPEC = {
    "kind": "benchmark",
    "workload": {"name": "friedman-mlp", "steps": 30},
    "candidates": [
        {"optimizer": "adamw", "label": f"eps-{n}", "params": {"eps": n * 1e-7}}
        for n in range(1, 16)
    ],
    "seeds": 1000,
    "tuning": {"shared": False, "trials": 5},
}


def create_specs(steps):
    return {
        "no plug-in": specs.create_benchmark(steps=steps),
        "a plug-in optimizer": specs.create_benchmark("adamw", "plugin-adamw", steps=steps),
        "a plug-in workload": specs.create_benchmark(steps=steps, workload={"name": "plugin-sine"}),
    }


def measure_job_seconds(server, spec):
    """Return the time from submission to result, by the service's own clock."""
    job = server.http.post("/v1/jobs", json=spec).raise_for_status().json()
    while not job["finished_at"]:
        time.sleep(0.1)
        job = server.http.get(f"/v1/jobs/{job['id']}").json()
    assert job["status"] == "succeeded", job["error"]
    start, end = (datetime.fromisoformat(job[name]) for name in ("created_at", "finished_at"))
    return (end - start).total_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", required=True, help="a git revision, or a directory with one")
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-cache", dest="cache", action="store_false")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not (other_root := Path(options.against)).is_dir():
            archive = subprocess.check_output(["git", "archive", options.against], cwd=ROOT)
            (other_root := directory / "other").mkdir()
            subprocess.run(["tar", "-x", "-C", other_root], input=archive, check=True)
        arguments = ["--no-dashboard"]
        for name, source in (("optimizer", PLUGIN_SOURCE), ("workload", WORKLOAD_SOURCE)):
            (path := directory / f"{name}_plugin.py").write_text(source)
            arguments += ["--plugin", path]
        servers = []
        for index, root in enumerate((other_root, ROOT)):
            python_path = os.pathsep.join(str(root / name) for name in PACKAGE_DIRECTORIES)
            with patch.dict(os.environ, PYTHONPATH=python_path):
                servers.append(stack.enter_context(Server(directory / str(index), *arguments)))

        # Every job has seeds of its own, so that no trial comes from the cache.
        seed_lists = ([seed, seed + 1, seed + 2] for seed in count(0, 3))
        spec_changes = ({"cache": options.cache, "seeds": seeds} for seeds in seed_lists)

        def measure_row(steps, name, spec):
            rounds = [
                [measure_job_seconds(server, spec | changes) for server in servers]
                for changes in islice(spec_changes, 3 + options.rounds)
            ]
            other, current = map(statistics.median, zip(*rounds[3:], strict=True))
            return [name, steps, f"{other:.3f} s", f"{current:.3f} s", f"{current / other:.2f}×"]

        print_table(
            ["job of 6 trials", "steps", "other revision", "this one", "ratio"],
            (measure_row(n, *item) for n in options.steps for item in create_specs(n).items()),
        )
        servers[1].http.post("/v1/jobs", json=LARGE_SPEC).raise_for_status()
        times = [
            measure_job_seconds(servers[1], specs.create_benchmark()) for _ in range(options.rounds)
        ]
        print(
            f"\nBeside a job of 1,000 seeds and 15 candidates: {statistics.median(times):.2f} s "
            f"in the median, and {max(times):.2f} s at most."
        )


if __name__ == "__main__":
    main()
