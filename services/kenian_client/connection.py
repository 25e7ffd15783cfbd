"""The client's HTTP transport: authentication, retries, and conversion of errors."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2 as httpx
from pydantic import ValidationError

from kenian_client.errors import KenianError, RequestError, UnreachableError
from kenian_schemas.jobs import Problem

DEFAULT_URL = "http://127.0.0.1:8000"
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_RETRY_DELAYS = (0.25, 1, 4)


class Connection:
    """A connection pool to one service. Routes are relative to `/v1/`."""

    def __init__(self, url: str | None, token: str | None) -> None:
        self.url = (url or os.environ.get("KENIAN_URL") or DEFAULT_URL).rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise KenianError(f"the service's URL must begin with http:// or https://: {self.url}")
        token = token or os.environ.get("KENIAN_TOKEN")
        is_local = self.url.startswith("http:") and urlsplit(self.url).hostname in _LOOPBACK_HOSTS
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(180, connect=10),
            trust_env=not is_local,  # an HTTP proxy must not receive a local service's token
        )

    def close(self) -> None:
        self._http.close()

    def is_up(self) -> bool:
        try:
            return self._http.get("/healthz", timeout=5).content == b'{"status":"ok"}'
        except httpx.TransportError:
            return False

    def request(self, method: str, route: str, **options: Any) -> bytes:
        """Send a request and return the response body."""
        with self._translate_transport_errors():
            return _check_status(self._http.request(method, f"/v1/{route}", **options)).content

    def post_idempotently(self, route: str, document: object, idempotency_key: str) -> bytes:
        """POST `document`, and retry under the same key if the response may have been lost."""
        options = {"json": document, "headers": {"Idempotency-Key": idempotency_key}}
        for attempt, delay in enumerate(_RETRY_DELAYS):
            try:
                return self.request("POST", route, **options)
            except KenianError as error:
                if attempt == 0 and not _may_have_reached_service(error):
                    raise
            time.sleep(delay)
        return self.request("POST", route, **options)

    def stream_events(self, route: str) -> Iterator[str]:
        """Yield the data of each server-sent event."""
        with self._translate_transport_errors(), self._http.sse(f"/v1/{route}") as events:
            _check_status(events.response)
            yield from (event.data for event in events)

    def stream_bytes(self, route: str) -> Iterator[bytes]:
        """Yield the response body in chunks."""
        with self._translate_transport_errors(), self._http.stream("GET", f"/v1/{route}") as reply:
            yield from _check_status(reply).iter_bytes()

    @contextmanager
    def _translate_transport_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            raise UnreachableError(
                f"no Kenian service answers at {self.url} ({error}). Start one with "
                "`kenian serve`, or set KENIAN_URL."
            ) from error


def _may_have_reached_service(error: KenianError) -> bool:
    """Return whether `error` may mean that only the response was lost."""
    if isinstance(error, RequestError):
        return error.status in (502, 504)
    return not isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)


def _check_status(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        problem = Problem.model_validate_json(response.read())
    except ValidationError:
        problem = Problem(
            detail=f"the service answered {response.status_code} {response.reason_phrase}"
        )
    fields = {error.field: error.message for error in problem.errors}
    raise RequestError(problem.detail, response.status_code, fields)
