"""Run the API on uvicorn in a thread, so that the caller's signal handlers stay installed."""

import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress

import uvicorn

from kenian_services.api.app import create_app
from kenian_services.api.backend import Backend
from kenian_services.api.problems import add_size_limit_details
from kenian_services.scheduler.supervisor import Supervisor
from kenian_services.settings import SHARED_QUEUE, ServiceSettings
from kenian_services.store import Store, StoreUnavailableError


@contextmanager
def serve_api(
    settings: ServiceSettings, supervisor: Supervisor | None, listener: socket.socket
) -> Iterator[threading.Thread]:
    store = Store(settings)
    backend = Backend(settings, store, supervisor)
    # Without this a reply's second packet waits 40 ms for the client's delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        add_size_limit_details(create_app(backend)),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    embedded = supervisor if backend.queue != SHARED_QUEUE else None
    queue_lock = store.schedulers.lock_queue(backend.queue) if embedded else nullcontext()
    with closing(store.database):
        store.schedulers.cancel_abandoned()
        thread.start()
        try:
            with queue_lock:
                yield thread
        finally:
            backend.is_closing = server.should_exit = True
            if embedded:
                embedded.stop(gracefully=False)
                with suppress(StoreUnavailableError):
                    store.schedulers.mark_stopped(embedded.launch.scheduler_id)
            thread.join()
