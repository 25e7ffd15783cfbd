import json
import subprocess
import sys
from pathlib import Path

import pytest

from kenian_services.api.app import create_routes
from tests.services.serving import PLUGIN, Server
from tests.services.specs import create_benchmark, create_delayed_arm

DOCUMENT = Path(__file__).parents[2] / "api_schemas" / "openapi.json"
TOKEN = "a-token-for-the-tests"
CHECKS = (
    "not_a_server_error,ignored_auth,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance,negative_data_rejection"
)


def test_the_published_document_is_current():
    assert json.loads(DOCUMENT.read_text()) == create_routes().openapi(), "run `make openapi`"


@pytest.mark.server
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_fault_and_no_mismatch(tmp_path):
    with Server(tmp_path, "--no-dashboard", "--plugin", PLUGIN, token=TOKEN, cpus=1) as server:
        trace = {"kind": "trace", "workload": {"name": "friedman-mlp", "steps": 10}}
        job_ids = [server.client.submit(spec).id for spec in (create_benchmark(), trace)]
        for job_id in job_ids:
            server.client.wait(job_id, progress=False)

        def run_schemathesis(*options):
            command = [Path(sys.executable).with_name("schemathesis"), "run", DOCUMENT, *options]
            command += [f"--url={server.url}", f"--header=Authorization: Bearer {TOKEN}"]
            command += [f"--checks={CHECKS}", "--seed=0", "--max-examples=15"]
            process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert process.returncode == 0, process.stdout

        # Random ids never match a job, so real ones are read first.
        for job_id in job_ids:
            (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{job_id}"')
            reads = r"--include-path-regex=^/v1/jobs/.id.(/results|/events|/trials)?$"
            run_schemathesis(
                reads, "--exclude-method=DELETE", "--phases=fuzzing", "--mode=positive"
            )
        # A queued job's stream sends only one event, and each read would wait ten seconds.
        # A plan's timing would wait for the worker that the slow job holds.
        configuration = 'max-stream-events = 1\n[parameters]\n"query.timeout" = 0'
        (tmp_path / "schemathesis.toml").write_text(configuration)
        # This job occupies the worker, so that no generated example trains.
        slow_arm = create_delayed_arm(tmp_path / "delay")
        server.client.submit(
            create_benchmark(slow_arm, slow_arm, steps=6000, seeds=1, priority=100)
        )
        run_schemathesis()
