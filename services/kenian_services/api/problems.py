"""Convert every error to a `Problem` that names the invalid fields."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kenian_schemas import limits
from kenian_schemas.jobs import FieldError, Problem
from kenian_services.planning.checks import SpecError
from kenian_services.store import StoreUnavailableError
from kenian_services.store.jobs import QueueFullError

log = logging.getLogger(__name__)

_DESCRIPTIONS = {
    400: "The request cannot be read.",
    401: "The token is missing or wrong.",
    403: "The request comes from another site.",
    404: "The resource does not exist.",
    409: "The request conflicts with the present state.",
    413: "The body is too large.",
    422: "The request is not valid.",
    429: "The queue is full.",
    503: "The database or the workers are not available.",
}
_MAX_ERRORS = 20
_JSON_HEADER = (b"content-type", b"application/json")


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return error responses for the OpenAPI document. They are JSON on every route."""
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": _DESCRIPTIONS[status], "content": content} for status in statuses
    }


def describe_content(*media_types: str) -> dict[int | str, dict[str, Any]]:
    """Return a 200 response for the OpenAPI document, for a route of the plain `Response` class."""
    return {200: {"content": {media_type: {} for media_type in media_types}}}


def build_problem(
    status: int,
    detail: str,
    errors: Sequence[FieldError] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = Problem(detail=detail, errors=list(errors)).model_dump_json()
    return Response(body, status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return build_problem(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        return _build_validation_problem(
            [_to_field_error(item) for item in error.errors()[:_MAX_ERRORS]]
        )

    @app.exception_handler(SpecError)
    async def handle_spec_error(_: Request, error: SpecError) -> Response:
        return _build_validation_problem([FieldError(field=error.field, message=error.message)])

    @app.exception_handler(QueueFullError)
    async def handle_full_queue(_: Request, error: QueueFullError) -> Response:
        return build_problem(429, str(error), headers={"Retry-After": "10"})

    @app.exception_handler(StoreUnavailableError)
    async def handle_store_error(_: Request, error: StoreUnavailableError) -> Response:
        log.warning("%s", error)
        return build_problem(503, "the database is unavailable", headers={"Retry-After": "1"})


def add_size_limit_details(app: ASGIApp) -> ASGIApp:
    """Replace Starlette's plain-text 413 response, which no exception handler sees."""
    detail = (
        f"the body is too large: a spec may have {limits.SPEC_BYTES >> 20} MiB, and an upload "
        f"{limits.UPLOAD_BYTES >> 30} GiB"
    )

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def forward_message(message: Message) -> None:
            nonlocal is_replaced
            if message.get("status") == 413 and _JSON_HEADER not in message["headers"]:
                is_replaced = True
                await build_problem(413, detail)(scope, receive, send)
            elif not is_replaced:
                await send(message)

        await app(scope, receive, forward_message)

    return handle_request


def _build_validation_problem(errors: list[FieldError]) -> Response:
    lines = [f"{e.field}: {e.message}" if e.field else e.message for e in errors]
    return build_problem(422, "; ".join(lines), errors)


def _to_field_error(error: Mapping[str, Any]) -> FieldError:
    if error["type"] in ("union_tag_invalid", "union_tag_not_found"):
        return FieldError(field="kind", message="must be 'benchmark' or 'trace'")
    source, *path = error["loc"]
    if source == "body" and path[:1] in (["benchmark"], ["trace"]):
        del path[0]
    # Skip bracketed parts: they mark a union's branch or a mapping's key, and are not fields.
    field = ".".join(str(item)[:80] for item in path if not str(item).startswith(("<", "[")))
    return FieldError(field=field, message=error["msg"].removeprefix("Value error, "))
