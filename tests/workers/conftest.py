import sys

import pytest

from kenian_workers.catalog import load_installed
from kenian_workers.plugins.registry import OPTIMIZERS, WORKLOADS
from tests.workers.rank_processes import RankProcesses


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    processes = RankProcesses(3, tmp_path_factory.mktemp("ranks"))
    yield processes
    processes.close()


@pytest.fixture
def registry(monkeypatch):
    """Remove what a test registers or loads, after the test."""
    load_installed()
    monkeypatch.setattr(OPTIMIZERS, "items", dict(OPTIMIZERS.items))
    monkeypatch.setattr(WORKLOADS, "items", dict(WORKLOADS.items))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("kenian_plugin_")]:
        del sys.modules[name]
