"""Start a service in this process. This is the client's only import of the service."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kenian_client.errors import KenianError, UnreachableError
from kenian_services.service import (
    Service,
    StartError,
    start_embedded_service,
    start_shared_service,
)


@contextmanager
def start_embedded(
    plugins: Sequence[str | Path] = (),
    *,
    dashboard: bool = False,
    scheduler: bool = True,
    in_process: bool = False,
) -> Iterator[Service]:
    """Run a private service for the duration of a `with` block."""
    if dashboard and in_process:
        raise KenianError("the dashboard is Ray's, and in-process trials run without Ray")
    paths = _resolve_plugin_paths(plugins)
    with (
        _translate_start_errors(),
        start_embedded_service(
            paths, scheduler=scheduler, dashboard=dashboard, in_process=in_process
        ) as service,
    ):
        yield service


def serve_forever(
    host: str, port: int, plugins: Sequence[Path], scheduler: bool, dashboard: bool
) -> None:
    """Run the shared service until it is interrupted."""
    paths = _resolve_plugin_paths(plugins)
    with (
        _translate_start_errors(),
        start_shared_service(
            host, port, paths, scheduler=scheduler, dashboard=dashboard
        ) as service,
    ):
        service.wait()


def _resolve_plugin_paths(plugins: Sequence[str | Path]) -> list[Path]:
    for plugin in plugins:
        if not Path(plugin).is_file():
            raise KenianError(f"there is no plug-in file {plugin}")
    return [Path(plugin).absolute() for plugin in plugins]


@contextmanager
def _translate_start_errors() -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise UnreachableError(str(error)) from None
