"""The routes' dependencies: the settings, the store, and this process's scheduler, if any."""

import asyncio
import time
from dataclasses import dataclass
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from kenian_schemas.catalog import Catalog
from kenian_services.scheduler.supervisor import Supervisor
from kenian_services.settings import SHARED_QUEUE, ServiceSettings
from kenian_services.store import Store

_CATALOG_TIMEOUT_SECONDS = 120
_CATALOG_TTL_SECONDS = 1


@dataclass
class Backend:
    settings: ServiceSettings
    store: Store
    supervisor: Supervisor | None = None
    is_closing: bool = False
    _cached_catalog: tuple[Catalog, float, str] | None = None  # with its expiry time and version

    def __post_init__(self) -> None:
        # More threads in the busiest routes would only contend for the GIL.
        self.list_limiter = CapacityLimiter(1)
        self.submit_limiter = CapacityLimiter(self.store.database.max_writers)

    @property
    def queue(self) -> str:
        return self.supervisor.launch.queue if self.supervisor else SHARED_QUEUE

    def wake_scheduler(self) -> None:
        if self.supervisor:
            self.supervisor.wake()

    def load_catalog(self) -> Catalog | None:
        # With an embedded Ray, accept only this scheduler's catalog: it arrives within seconds, and
        # the previous scheduler's plug-ins may differ.
        embedded = self.supervisor if self.settings.ray_address is None else None
        scheduler_id = embedded.launch.scheduler_id if embedded else None
        return self.store.schedulers.get_catalog(self.queue, scheduler_id)

    async def wait_for_catalog(self) -> Catalog:
        """Return the workers' catalog, once a worker has started and scanned all plug-in edits."""
        deadline = time.monotonic() + _CATALOG_TIMEOUT_SECONDS
        while True:
            version = self.supervisor.get_catalog_version() if self.supervisor else ""
            if self._cached_catalog:
                cached, expires_at, cached_version = self._cached_catalog
                if cached_version == version and time.monotonic() < expires_at:
                    return cached
            if version is not None and (catalog := await run_in_threadpool(self.load_catalog)):
                self._cached_catalog = (catalog, time.monotonic() + _CATALOG_TTL_SECONDS, version)
                return catalog
            failure = self.supervisor.failure if self.supervisor else None
            if failure or self.is_closing or time.monotonic() > deadline:
                raise HTTPException(503, failure or "no worker has started yet; try again later")
            await asyncio.sleep(0.05)


async def _get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


UsesBackend = Annotated[Backend, Depends(_get_backend)]
