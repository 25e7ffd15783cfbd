"""Inject random faults into running jobs, and check every job against an undisturbed run."""

import argparse
import random
from collections import Counter
from functools import cache

from running import faults, iterate_databases
from timing import print_table

STEPS = 600
FAULTS_PER_JOB = 4


def run_with_faults(home, url, postgres, repeat_count, kinds, generator):
    service = faults.FaultyService(home, url, postgres)
    pending = [kind for kind in kinds if postgres or kind != "postgres"] * repeat_count
    generator.shuffle(pending)
    injected_counts, job_count, equal_count = Counter(), 0, 0

    def submit_job(shape):
        return service.server.client.submit(faults.create_spec(shape, STEPS)).id

    @cache
    def get_expected_losses(shape):
        return service.finish_job(submit_job(shape))

    with service.server:
        while pending:
            # Only a job on two ranks can lose one, and only a job on single workers a worker.
            shape = next((kind for kind in pending if kind in ("rank", "worker")), "worker")
            expected = get_expected_losses(shape)
            job_id = submit_job(shape)
            usable = [kind for kind in pending if kind == shape or kind not in ("rank", "worker")]
            for kind in usable[:FAULTS_PER_JOB]:
                if service.inject_fault(kind, job_id, generator.choice):
                    pending.remove(kind)
                    injected_counts[kind] += 1
            job_count += 1
            equal_count += service.finish_job(job_id) == expected
    return [*(injected_counts[kind] for kind in kinds), job_count, equal_count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=5, help="of each fault on each database")
    parser.add_argument("--kinds", nargs="+", choices=faults.FAULTS, default=faults.FAULTS)
    parser.add_argument("--database", choices=["SQLite", "PostgreSQL"], help="default: both")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    arguments = (options.times, options.kinds, random.Random(options.seed))
    selected = (entry for entry in iterate_databases() if options.database in (None, entry[0]))
    print_table(
        ["database", *options.kinds, "jobs finished", "with exactly the undisturbed losses"],
        ([name, *run_with_faults(*database, *arguments)] for name, *database in selected),
    )


if __name__ == "__main__":
    main()
