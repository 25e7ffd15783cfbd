"""Real jobs on the shared service, and a real browser."""

import shutil

import pytest

from tests.services.specs import create_benchmark
from tests.web.names import BASELINE, CANDIDATE, JOB, WORKLOAD

# The first six stop Chromium from starting a renderer for each window's own toolbar. The others
# repeat Playwright's list, which a second --disable-features flag replaces.
_DISABLED_FEATURES = """
WebUIOmniboxPopup WebUIOmniboxAimPopup WebUIOmniboxFullPopup InitialWebUI WebUIReloadButton
PreloadTopChromeWebUI
AvoidUnnecessaryBeforeUnloadCheckSync DestroyProfileOnBrowserClose HttpsUpgrades
HttpsFirstBalancedModeAutoEnable LensOverlay MediaRouter PaintHolding
SuppressFullscreenFromUnfocusedView ThirdPartyStoragePartitioning
AvoidCorsURLLoaderRestartOnRedirect TcpPortRandomizationWin OptimizationHints
NetworkTimeServiceQuerying AimEnabled PreconnectToSearch
"""
_CHROMIUM_FLAGS = [
    f"--disable-features={','.join(_DISABLED_FEATURES.split())}",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _run_job(service, spec):
    job = service.client.submit(spec)
    return job.id, service.client.wait(job.id, progress=False)


@pytest.fixture(scope="session")
def markup_job(service):
    """A tuned benchmark in which every name is markup of some kind: (id, result)."""
    search = {"search": {"lr": [0.003, 0.01, 0.03]}}
    spec = create_benchmark(
        {"optimizer": "adamw", "label": BASELINE} | search,
        {"optimizer": "kenian", "label": CANDIDATE, "params": {"gate": "none"}},
        workload={"label": WORKLOAD, "evaluations": 5},
        name=JOB,
        seeds=6,
        tuning={"shared": False, "trials": 3, "widenings": 0},
    )
    return _run_job(service, spec)


@pytest.fixture(scope="session")
def diverged_job(service):
    """Two comparisons, one packed and one not, whose candidate diverges."""
    spec = create_benchmark(workload={"clip": None}, name="two candidates")
    spec["candidates"].append({"optimizer": "sgd", "params": {"lr": 1e4}})
    return _run_job(service, spec)


@pytest.fixture(scope="session")
def trace_job(service):
    spec = {
        "kind": "trace",
        "workload": {"name": "friedman-mlp", "steps": 10, "width": 8},
        "method": "hutchinson",
        "budget": 8,
        "samples": 16,
        "checkpoints": 2,
        "compare": [{"method": "hutchinson"}, {"method": "exact"}],
        "compare_seeds": 3,
        "eigenvalues": 2,
        "density": True,
        "diagonal": True,
    }
    return _run_job(service, spec)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=90_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A tab that must raise no error, violate no policy, and contact only the service."""
    violations = []

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:", "file:")):
            violations.append(request.url)

    with browser.new_page() as page:
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: violations.append(error))
        page.on("request", check_request)
        page.on("console", lambda line: "Policy" in line.text and violations.append(line.text))
        yield page
    assert not violations
