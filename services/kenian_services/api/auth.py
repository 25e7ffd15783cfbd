"""Check the token and the Host header, and reject cross-site requests."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kenian_services.api.problems import build_problem
from kenian_services.settings import LOOPBACK_NAMES

_PROTECTED_PATHS = ("/v1/", "/metrics")


class AuthMiddleware:
    """Without a token, only loopback host names are served, which prevents DNS rebinding. With a
    token, any host name is accepted, since a rebinding page lacks the token."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_request(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _check_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token is None and _parse_hostname(headers.get("host", "")) not in LOOPBACK_NAMES:
            return build_problem(
                400, "without KENIAN_TOKEN, the Host must be localhost or 127.0.0.1"
            )
        if scope["method"] not in ("GET", "HEAD") and _is_cross_site(headers):
            return build_problem(403, "requests from other sites are refused")
        if self._token is not None and scope["path"].startswith(_PROTECTED_PATHS):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_token_valid = secrets.compare_digest(token.encode("latin-1"), self._token.encode())
            if scheme.lower() != "bearer" or not is_token_valid:
                detail = "the token is missing or wrong; set KENIAN_TOKEN to the service's"
                return build_problem(401, detail, headers={"WWW-Authenticate": "Bearer"})
        return None


def _parse_hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _is_cross_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
