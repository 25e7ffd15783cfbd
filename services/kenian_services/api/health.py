"""Health, readiness and Prometheus metrics."""

import time
from typing import get_args

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kenian_schemas.jobs import Problem, Status
from kenian_services.api.backend import UsesBackend
from kenian_services.api.problems import describe_errors

router = APIRouter(tags=["operations"], responses=describe_errors(400))


class Metrics:
    """Request latencies are per process; the gauges are read from the database at each scrape."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.requests = Histogram(
            "kenian_request_seconds", "Time to a response", ["route", "status"], registry=registry
        )
        self.jobs = Gauge("kenian_jobs", "Stored jobs", ["status"], registry=registry)
        self.trials = Gauge("kenian_trials", "Open trials and packs", ["status"], registry=registry)
        self.workers = Gauge("kenian_workers", "Warm actors", ["state"], registry=registry)
        self.schedulers = Gauge("kenian_schedulers", "Live schedulers", registry=registry)


class TimingMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def send_and_time(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")
                seconds = time.perf_counter() - start
                self._metrics.requests.labels(route, message["status"]).observe(seconds)
            await send(message)

        await self._app(scope, receive, send_and_time)


@router.get("/healthz", name="health")
async def get_health() -> dict[str, str]:
    """Check that the process is up."""
    return {"status": "ok"}


@router.get(
    "/readyz", name="readiness", responses={503: {"model": Problem, "description": "Not ready."}}
)
def get_readiness(backend: UsesBackend) -> dict[str, str]:
    """Check the database, and that a live scheduler's workers start with all their plug-ins."""
    states = backend.store.schedulers.list_states(backend.queue)
    is_restarting = backend.supervisor and not backend.supervisor.is_serving
    if is_restarting or not backend.load_catalog() or not states:
        raise HTTPException(503, "no scheduler with workers is running")
    if all(state.problem for state in states):
        public_detail = "workers do not start, or lack a plug-in; the log says why"
        raise HTTPException(503, public_detail if backend.settings.token else states[0].problem)
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse, responses=describe_errors(401, 503))
def read_metrics(request: Request, backend: UsesBackend) -> bytes:
    metrics: Metrics = request.app.state.metrics
    job_counts, task_counts = backend.store.jobs.count_by_status()
    for status in get_args(Status):
        metrics.jobs.labels(status).set(job_counts.get(status, 0))
    for status in ("queued", "running"):
        metrics.trials.labels(status).set(task_counts.get(status, 0))
    schedulers = backend.store.schedulers.list_states(backend.queue)
    metrics.schedulers.set(len(schedulers))
    metrics.workers.labels("busy").set(sum(state.busy_workers for state in schedulers))
    metrics.workers.labels("idle").set(
        sum(state.workers - state.busy_workers for state in schedulers)
    )
    return generate_latest(metrics.registry)
