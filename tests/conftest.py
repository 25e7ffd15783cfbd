import gc
import os

import pytest
from hypothesis import settings

SERVER_FIXTURES = {"service", "postgres", "browser"}
PENDING_SERVICE_TESTS = pytest.StashKey[set]()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Some machines set this to a time that overflows a socket's timeout.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One `kenian serve` on a real Ray, with the dashboard and the tests' plug-in."""
    from tests.services.serving import PLUGIN, Server

    home = tmp_path_factory.mktemp("service")
    settings = {"retries": 1, "slice_seconds": 1, "hub_models": "distilbert/*"}
    with Server(home, "--plugin", PLUGIN, **settings) as server:
        yield server.wait_until_ready()


@pytest.fixture(autouse=True)
def _cancel_leftover_jobs(request):
    """Cancel the jobs that a test left active, which would delay the next test's jobs."""
    service = "service" in request.fixturenames and request.getfixturevalue("service")
    yield
    for status in ("queued", "running") if service else ():
        for job in service.client.jobs(status=status):
            service.http.post(f"/v1/jobs/{job.id}/cancel")  # it may just have ended


@pytest.fixture(scope="session")
def postgres():
    from tests.services.postgres import Postgres, find_postgres_bin_directory

    if find_postgres_bin_directory() is None:
        pytest.skip("needs PostgreSQL's initdb")
    server = Postgres()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.server)])
def database_url(request):
    """An empty database of each kind; None is the default SQLite file."""
    if request.param == "sqlite":
        return None
    return request.getfixturevalue("postgres").create_database()


def pytest_collection_finish(session):
    service_tests = {item for item in session.items if "service" in item.fixturenames}
    session.stash[PENDING_SERVICE_TESTS] = service_tests
    gc.freeze()  # else every full collection walks all that the tests have imported


def pytest_runtest_teardown(item):
    """Stop the shared service once all its tests have run: an idle Ray uses a fifth of a core."""
    pending_tests = item.session.stash[PENDING_SERVICE_TESTS]
    pending_tests.discard(item)
    if not pending_tests and (service := (item.funcargs or {}).get("service")):
        item.getparent(pytest.Module).addfinalizer(service.stop)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.server)
        # Two Ray clusters starve each other on two cores, so server tests run in one process. So
        # do the tests that share the ranks' processes, which then start once.
        if item.get_closest_marker("server"):
            item.add_marker(pytest.mark.xdist_group("server"))
        elif "processes" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("processes"))
    items.sort(key=lambda item: "service" not in item.fixturenames)  # so that it can stop early
