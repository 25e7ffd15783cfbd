"""The service under load: request latency, dispatch time, time to start and worker memory."""

import argparse
import http.client
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import sqlalchemy as sa

from kenian_services.settings import SHARED_QUEUE, ServiceSettings
from kenian_services.store import Store
from kenian_services.store.tables import jobs, runs, tasks
from running import Server, iterate_databases, specs, start_warm_service
from tests.services.store import scripted_jobs
from timing import measure_median_seconds, print_table

STORED_JOBS, CLIENTS, REQUESTS = 100_000, 16, 100
QUEUES = ((1, 300), (1, 100_000), (200, 100_000))  # jobs, and their queued tasks in all
COPIES = 100
SPEC = json.dumps({"kind": "benchmark", "workload": {"name": "digits-mlp"}})


def copy_stored_job(home, url):
    """Copy a finished job until 100,000 are stored."""
    database = Store(ServiceSettings(home=home, database_url=url)).database
    with database.write() as connection:
        row = connection.execute(sa.select(jobs)).one()._asdict()
        del row["number"], row["idempotency_key"]
        connection.execute(
            jobs.insert(), [row | {"id": f"copy{n}"} for n in range(STORED_JOBS - 1)]
        )
    if url:
        vacuum_database(database)
    database.close()


def vacuum_database(database):
    """PostgreSQL would otherwise do this by itself, in the middle of the measurement."""
    with database.read() as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")
        connection.exec_driver_sql("CHECKPOINT")


def measure_latencies(server, method, pause):
    """Each client sends its next request `pause` seconds after the last one's answer."""

    def run_client(number):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        time.sleep(pause * number / CLIENTS)
        times = []
        for _ in range(REQUESTS):
            start = time.perf_counter()
            connection.request(method, "/v1/jobs", SPEC.encode() if method == "POST" else None)
            response = connection.getresponse()
            response.read()
            times.append(time.perf_counter() - start)
            assert response.status < 300, response.status
            time.sleep(pause)
        return times

    with ThreadPoolExecutor(CLIENTS) as pool:
        times = [t for client_times in pool.map(run_client, range(CLIENTS)) for t in client_times]
    percentiles = statistics.quantiles(times, n=100)
    return f"{1000 * percentiles[49]:.1f} / {1000 * percentiles[98]:.1f}"


def measure_requests():
    for name, home, url, _ in iterate_databases():
        with Server(home, "--no-dashboard", database_url=url) as server:
            server.client.run(specs.create_benchmark(), progress=False)
        copy_stored_job(home, url)
        # The workers of a cluster are on other machines; here they would take both cores.
        with Server(home, "--no-scheduler", database_url=url) as server:
            server.client.catalog(), server.client.jobs()
            for load, pause in (("back to back", 0), ("10 requests a second each", 0.1)):
                yield (
                    name,
                    load,
                    measure_latencies(server, "POST", pause),
                    measure_latencies(server, "GET", pause),
                )


def copy_queued_tasks(database):
    """Multiply each job's tasks by `COPIES` in SQL, which is quicker than planning them."""
    columns = [column for column in tasks.c if column.name not in ("id", "key")]
    with database.write() as connection:
        last_id = connection.scalar(sa.select(sa.func.max(tasks.c.id)))
        for index in range(1, COPIES):
            copies = sa.select(tasks.c.key + f" {index}", *columns).where(tasks.c.id <= last_id)
            connection.execute(tasks.insert().from_select(["key", *columns], copies))
        new_runs = sa.select(*tasks.c["job_id", "id", "key", "reused"]).where(tasks.c.id > last_id)
        names = ["job_id", "task_id", "key", "trial_index"]
        connection.execute(runs.insert().from_select(names, new_runs))
        connection.execute(jobs.update().values(queued_tasks=jobs.c.queued_tasks * COPIES))


def dispatch_task(store):
    """Make the scheduler's store calls for one task, from the dispatch order to its outcome."""
    store.plans.list_due(SHARED_QUEUE)
    job = store.leases.list_waiting(SHARED_QUEUE)[0]
    lease = scripted_jobs.claim_lease(store, job.id)
    assert store.leases.finish(lease, scripted_jobs.make_outcome(0), None)


def measure_dispatch():
    for name, home, _, postgres in iterate_databases():
        dispatchers = {}
        for job_count, task_count in QUEUES:
            url = postgres and postgres.create_database()
            directory = home / f"{job_count}-{task_count}"
            store = Store(ServiceSettings(home=directory, database_url=url))
            for _ in range(job_count):
                scripted_jobs.plan_job(store, task_count // job_count // COPIES, cache=True)
            copy_queued_tasks(store.database)
            if url:
                vacuum_database(store.database)
            dispatchers[job_count, task_count] = partial(dispatch_task, store)
        times = measure_median_seconds(dispatchers, rounds=100, warmup=10)
        for queue, seconds in times.items():
            yield name, *queue, f"{1000 * seconds:.1f}", f"{seconds / times[QUEUES[0]]:.2f}"


def measure_jobs():
    with start_warm_service() as server:
        delays, memory = [], {}
        for number in range(1, 201):
            # Jobs differ in length and data, so that no one cache entry serves them all.
            name = ("friedman-mlp", "digits-mlp")[number % 2]
            spec = specs.create_benchmark(steps=10 + number % 7, workload={"name": name})
            time.sleep(0.03)
            sent = time.time()
            job = server.client.submit(spec | {"packs": number % 4 < 2})
            server.client.wait(job.id, progress=False)
            delays.append(server.client.job(job.id).started_at.timestamp() - sent)
            if number in (20, 100, 200):
                memory[number] = max(
                    worker.memory_info().rss for worker in server.list_task_processes()
                )
    yield "request to first lease, median", f"{1000 * statistics.median(delays):.0f} ms"
    yield "request to first lease, slowest of 200", f"{1000 * max(delays):.0f} ms"
    for number, size in memory.items():
        yield f"largest worker after {number} jobs", f"{size / 2**20:.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("requests", "dispatch", "jobs"))
    only = parser.parse_args().only
    if only in (None, "requests"):
        header = ["database", "16 clients", "submit, p50 / p99 ms", "list, p50 / p99 ms"]
        print_table(header, measure_requests())
    if only in (None, "dispatch"):
        header = ["database", "jobs", "queued tasks", "ms for a task", "over 300 tasks"]
        print_table(header, measure_dispatch())
    if only in (None, "jobs"):
        print_table(["on a warm service", "measured"], measure_jobs())
