"""The FastAPI application."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Security
from fastapi.security import HTTPBearer

from kenian_schemas import limits
from kenian_services.api import artifacts, compare, health, jobs, plans, reports, trials
from kenian_services.api.auth import AuthMiddleware
from kenian_services.api.backend import Backend
from kenian_services.api.problems import add_error_handlers, describe_errors
from kenian_services.web.site import SecurityHeadersMiddleware, add_site


def create_app(backend: Backend) -> FastAPI:
    app = create_routes()
    app.state.backend = backend
    app.state.metrics = health.Metrics()
    app.state.reports = reports.ReportCache()
    add_site(app)
    app.add_middleware(AuthMiddleware, token=backend.settings.token_text)
    app.add_middleware(SecurityHeadersMiddleware)
    app.add_middleware(health.TimingMiddleware, metrics=app.state.metrics)
    return app


def create_routes() -> FastAPI:
    """Return an application with only the routes, as the OpenAPI document needs."""
    app = FastAPI(
        title="Kenian",
        summary="Paired-seed optimizer benchmarks and curvature traces.",
        version=version("kenian"),
        max_body_size=limits.SPEC_BYTES,
        docs_url=None,  # FastAPI's own page loads from another host
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    # `AuthMiddleware` checks the token before the body is read; `bearer` is only for OpenAPI.
    bearer = Security(HTTPBearer(auto_error=False, description="Needed if KENIAN_TOKEN is set."))
    v1 = APIRouter(
        prefix="/v1", dependencies=[bearer], responses=describe_errors(400, 401, 403, 422, 503)
    )
    v1.include_router(jobs.router)
    v1.include_router(plans.router)
    v1.include_router(trials.router)
    v1.include_router(reports.router)
    v1.include_router(compare.router)
    v1.include_router(artifacts.router)
    app.include_router(v1)
    app.include_router(health.router)
    add_error_handlers(app)
    return app
