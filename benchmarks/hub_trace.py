"""distilgpt2's Hessian trace and top eigenvalue, through the REST API, with the peak memory."""

import argparse
import time
from contextlib import suppress

import psutil

from running import list_descendants, start_warm_service
from timing import print_table


def measure_memory(processes):
    """Return the proportional set size: shared pages count once, and mapped Lanczos vectors too."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a plain text file")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--budget", type=int, default=32)
    parser.add_argument("--eigenvalues", type=int, default=1)
    options = parser.parse_args()
    workload = {"name": "hub-lm", "model": "distilbert/distilgpt2", "data": options.text}
    spec = {
        "kind": "trace",
        "workload": workload,
        "samples": options.samples,
        "budget": options.budget,
        "eigenvalues": options.eigenvalues,
        "resources": {"cpus": 2},
    }
    with start_warm_service(hub_models="distilbert/distilgpt2") as server:
        job, pid = server.client.submit(spec), server.process.pid
        worker_peak = peak = 0
        while not server.client.job(job.id).finished:
            workers = list_descendants(pid, "kenian_workers.process.server")
            worker_peak = max(worker_peak, measure_memory(workers))
            peak = max(peak, measure_memory([psutil.Process(pid), *list_descendants(pid)]))
            time.sleep(0.5)
        result = server.client.wait(job.id, progress=False)
    top = result.eigenvalues
    row = {
        "trace": f"{result.value:.4g} ± {result.stderr:.2g}",
        "method": result.method,
        "layers": len(result.per_layer),
        "tokens": f"{result.samples} × {result.spec.workload.settings['context']}",
        "time": f"{result.seconds:.0f} s",
        "top eigenvalues": ", ".join(f"{value:.5g}" for value in top.values),
        "largest residual": f"{max(top.residuals):.2g}",
        "its time": f"{top.seconds:.0f} s for {top.products:.0f} products",
        "workers' peak": f"{worker_peak / 1e9:.1f} GB",
        "whole service, sampled twice a second": f"{peak / 1e9:.1f} GB",
    }
    print_table(list(row), [list(row.values())])


if __name__ == "__main__":
    main()
