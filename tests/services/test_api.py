import hashlib
import json
import re
import signal
import subprocess
import sys
import threading

import httpx2 as httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kenian_client import Client
from kenian_services.service import Service
from tests.services.serving import KENIAN, PLUGIN, Server, create_environment, wait_until
from tests.services.specs import (
    create_benchmark,
    create_delayed_arm,
    create_slow_benchmark,
    get_losses,
)

TOKEN = "a-token-for-the-tests"
MISSING_ID = "sha256:" + "0" * 64


def list_newest_job(service):
    return service.http.get("/v1/jobs", params={"limit": 1}).json()["jobs"][:1]


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"kind": "bench"}, "kind", "'benchmark' or 'trace'"),
        ({"sedes": 3}, "sedes", "did you mean 'seeds'"),
        ({"seeds": 0}, "seeds", "greater than or equal to 1"),
        ({"seeds": "8"}, "seeds", "valid integer"),
        ({"seeds": [1, 1]}, "seeds", "listed twice"),
        ({"name": "a\0b"}, "name", "pattern"),
        ({"workers_per_trial": 2, "resources": {"gpus": 0.5}}, "resources.gpus", "share a GPU"),
        ({"budget": {"runs": 5}}, "budget.runs", "6"),
        ({"workload": {}}, "workload.name", "required"),
        ({"workload": None}, "", "either 'workload' or"),
        ({"candidates": [{"optimiser": "sgd"}]}, "candidates.0.optimiser", "'optimizer'"),
        ({"candidates": [{"optimizer": "kenain"}]}, "candidates.0.optimizer", "'kenian'"),
        ({"baseline": {"params": {"lr": {}}}}, "baseline.params.lr", "a finite number"),
        (
            {"baseline": {"search": {"lr": {"low": 2, "high": 1}}}},
            "baseline.search.lr",
            "less than",
        ),
        ({"workload": {"name": "text-gpt", "data": MISSING_ID}}, "workload.data", "no upload"),
        (
            {"workload": {"name": "hub-lm", "model": "a/b", "steps": 1}},
            "workload.model",
            "HUB_MODELS",
        ),
    ],
)
def test_a_bad_spec_is_refused_by_field_and_not_stored(service, change, field, message):
    before = [job["id"] for job in list_newest_job(service)]
    for route in ("/v1/jobs", "/v1/plans"):
        response = service.http.post(route, json=create_benchmark() | change)
        assert response.status_code == 422
        (error,) = response.json()["errors"]
        assert error["field"] == field
        assert message in error["message"]
    assert [job["id"] for job in list_newest_job(service)] == before


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ('{"kind": "trace", "kind": "benchmark"}', 422, "given twice"),
        ('{"kind": "trace",', 422, "line 1"),
        ('{"margin": NaN}', 422, "not valid JSON"),
        ('{"name": "\\ud800"}', 422, "not valid JSON"),
        ("[" * 100_000, 422, "recursion"),
        (" " * (2 << 20), 413, "a spec may have 1 MiB"),
    ],
    ids=range(6),
)
def test_a_body_that_is_not_plain_json_is_refused(service, body, status, message):
    response = service.http.post("/v1/jobs", content=body)
    assert response.status_code == status
    assert message in response.json()["detail"]


def test_a_job_can_be_followed_and_read(service):
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl -d sends it
    accepted = service.http.post("/v1/jobs", content=json.dumps(create_benchmark()), headers=form)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")
    assert "3 seeds are too few" in accepted.json()["warnings"][0]
    route = accepted.headers["location"]

    with service.http.sse(f"{route}/events") as events:
        states = [event.json() for event in events]
    fractions = [state["progress"]["fraction"] for state in states]
    assert fractions == sorted(fractions)
    assert (states[-1]["status"], fractions[-1]) == ("succeeded", 1)
    (comparison,) = service.http.get(f"{route}/results").json()["comparisons"]
    pairs = zip(comparison["baseline_values"], comparison["candidate_values"], strict=True)
    assert comparison["mean_difference"] == pytest.approx(sum(c - b for b, c in pairs) / 3)
    assert service.http.post(f"{route}/cancel").status_code == 409
    logged = [json.loads(line) for line in service.log.read_text().splitlines() if line[:1] == "{"]
    assert {"job accepted", "job succeeded"} <= {
        line["message"] for line in logged if line.get("job") == accepted.json()["id"]
    }


def test_an_active_job_has_no_results_and_cannot_be_deleted(service):
    route = f"/v1/jobs/{service.client.submit(create_slow_benchmark(60)).id}"
    assert service.http.get(f"{route}/results").status_code == 409
    assert service.http.delete(route).status_code == 409
    assert service.http.post(f"{route}/extend", json={"seeds": 2}).status_code == 409
    for _ in range(2):
        assert service.http.post(f"{route}/cancel").json()["status"] == "cancelled"
    assert service.http.delete(route).status_code == 204
    for suffix in ("", "/results", "/events", "/trials"):
        assert service.http.get(route + suffix).status_code == 404


def test_a_cancelled_job_shows_what_it_finished_and_resumes_from_there(service, tmp_path):
    client, spec = service.client, create_benchmark("torch-adamw", "tenfold", seeds=1)
    spec["candidates"] += [create_delayed_arm(delay_file := tmp_path / "delay") | {"steps": 600}]
    job_id = client.submit(spec).id
    wait_until(lambda: client.job(job_id).progress.trials_done == 2)
    cancelled = client.cancel(job_id)
    assert service.http.get(f"/v1/jobs/{job_id}/results").status_code == 409
    partial = client.results(job_id, partial=True)
    assert [comparison.candidate for comparison in partial.comparisons] == ["tenfold"]
    assert cancelled.headline == client.jobs(status="cancelled")[0].headline == partial.summary
    assert "tenfold" in service.http.get(f"/v1/jobs/{job_id}/page").text
    process = service.run_command("results", job_id)
    assert (process.returncode, "tenfold" in process.stdout) == (1, True)
    assert f"kenian resume {job_id}" in process.stderr

    client.resume(job_id), client.cancel(job_id)
    assert get_losses(client.results(job_id, partial=True)) == get_losses(partial)
    delay_file.unlink()
    assert client.resume(job_id).id == client.resume(job_id).id == job_id
    complete = client.wait(job_id, progress=False)
    assert [comparison.candidate for comparison in complete.comparisons] == ["tenfold", "waiter"]
    # The runs are reused, so even their times are equal.
    assert [arm.runs for arm in complete.arms[:2]] == [arm.runs for arm in partial.arms]
    assert service.http.post(f"/v1/jobs/{job_id}/resume").status_code == 409


def test_a_key_makes_submission_idempotent(service):
    def post_job(spec):
        return service.http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "once"})

    assert post_job(create_benchmark()).json()["id"] == post_job(create_benchmark()).json()["id"]
    assert post_job(create_benchmark(seeds=4)).status_code == 409


def test_a_lost_response_makes_no_second_job(service, monkeypatch):
    send, job_ids = httpx.Client.send, []

    def drop_first_response(self, request, **options):
        response = send(self, request, **options)
        if request.method == "POST":
            job_ids.append(response.json()["id"])
            if len(job_ids) == 1:
                raise httpx.ReadError("the connection was reset")
        return response

    monkeypatch.setattr(httpx.Client, "send", drop_first_response)
    with Client(service.url) as client:
        job = client.submit(create_benchmark(name="lost once"))
        assert job_ids == [job.id, job.id]
        assert len(client.jobs(name="lost once")) == 1


def test_the_documented_examples_are_accepted_and_kept_as_submitted(service):
    route = service.http.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]
    examples = route["requestBody"]["content"]["application/json"]["examples"]
    assert examples.keys() == {"benchmark", "trace"}
    for example in examples.values():
        accepted = service.client.submit(example["value"] | {"resources": {"cpus": 99}})
        job = service.client.job(accepted.id)
        assert job.submitted_spec == example["value"] | {"resources": {"cpus": 99}}
        assert accepted.submitted_spec == job.submitted_spec
        assert job.spec.workload.settings["steps"] > 0


def test_a_job_records_the_file_names_of_its_uploads(service, tmp_path):
    for name in ("Erzählung.txt", "the same bytes.txt"):
        (tmp_path / name).write_text("other words to learn from. " * 4000)
        workload = {"name": "text-gpt", "data": tmp_path / name}
        spec = {"kind": "trace", "workload": workload, "file_names": {MISSING_ID: "replaced.txt"}}
        job = service.client.cancel(service.client.submit(spec).id)
        assert job.spec.file_names == {job.spec.workload.settings["data"]: name}
        assert name in job.name


def test_an_upload_is_deleted_with_the_last_job_that_references_it(service):
    text = b"some words to learn from. " * 4000
    upload = service.http.post("/v1/artifacts", content=text).json()["id"]
    assert upload == f"sha256:{hashlib.sha256(text).hexdigest()}"
    spec = {"kind": "trace", "workload": {"name": "text-gpt", "data": upload}}
    jobs = [service.client.cancel(service.client.submit(spec).id).id for _ in range(2)]
    assert service.http.delete(f"/v1/artifacts/{upload}").status_code == 409
    for job, status in zip(jobs, (200, 404), strict=True):
        service.client.delete(job)
        assert service.http.get(f"/v1/artifacts/{upload}").status_code == status
    assert not list((service.home / "artifacts").glob(".part-*"))


def test_a_copy_of_a_job_can_be_submitted_after_the_original_is_deleted(service):
    text = b"the words of a copied job. " * 4000
    upload = service.http.post("/v1/artifacts", content=text).json()["id"]
    spec = {"kind": "trace", "workload": {"name": "text-gpt", "data": upload}}
    original = service.client.cancel(service.client.submit(spec).id)
    assert service.http.post(f"/v1/artifacts/{upload}/hold").status_code == 204
    service.client.delete(original.id)
    assert service.http.post("/v1/jobs", json=original.submitted_spec).status_code == 202
    assert service.http.get(f"/v1/artifacts/{upload}/content").content == text


def test_a_plan_resolves_the_spec_gives_its_cost_and_leaves_no_job(service):
    def count_jobs():
        lines = service.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("kenian_jobs{"))

    def post_plan(spec, **parameters):
        return service.http.post("/v1/plans", json=spec, params=parameters)

    job_count, spec = count_jobs(), create_benchmark("sleeper", "sleeper", steps=36_000)
    untimed, timed = post_plan(spec, timing=False).json(), post_plan(spec, timeout=240).json()
    assert untimed["min_runs"] == timed["min_runs"] == timed["max_runs"] == 6 <= untimed["max_runs"]
    assert untimed["max_worker_hours"] is None
    assert timed["max_worker_hours"] >= 6 * 0.1  # each step sleeps for 0.01 s
    timed_out = post_plan(spec, timeout=0).json()
    assert timed_out["max_worker_hours"] is None
    assert "did not finish within 0 s" in timed_out["warnings"][-1]
    over_budget = post_plan(spec | {"budget": {"worker_hours": 0.01}}, timeout=240)
    assert over_budget.status_code == 422
    assert "budget.worker_hours" in over_budget.json()["detail"]
    trace_plan = post_plan({"kind": "trace", "workload": "digits-mlp"}).json()
    assert trace_plan["spec"]["workload"]["steps"] > 0
    assert count_jobs() == job_count

    job = service.http.post("/v1/jobs", json=spec).json()
    assert (job["spec"], job["name"]) == (untimed["spec"], untimed["name"])
    assert job["cost"].items() <= untimed.items()


def test_an_extension_runs_only_what_is_new(service):
    def extend_job(job_id, **extension):
        return service.http.post(f"/v1/jobs/{job_id}/extend", json=extension)

    first_id = service.client.submit(create_benchmark(steps=32, name="first")).id
    first = service.client.wait(first_id, progress=False)
    for extension, field, message in (
        ({}, "", "give 'seeds'"),
        ({"seeds": 2}, "seeds", "new total"),
        ({"seeds": [0, 2, 5, 6]}, "seeds", "seed 1 is missing"),
        ({"seed": 4}, "seed", "did you mean 'seeds'"),
        ({"candidates": ["sdg"]}, "candidates.1.optimizer", "'sgd'"),
        ({"candidates": ["sgd"] * 50}, "candidates", "at most 50"),
        ({"budget": {"runs": 2}}, "budget.runs", "6"),
    ):
        (error,) = extend_job(first_id, **extension).json()["errors"]
        assert error["field"] == field
        assert message in error["message"]

    candidate = {"optimizer": "adamw", "label": "slow", "params": {"lr": 0.001}}
    job = extend_job(first_id, seeds=5, candidates=[candidate]).json()
    second = service.client.wait(job["id"], progress=False)
    assert (job["name"], job["submitted_spec"]["seeds"]) == ("first", 5)
    assert [comparison.candidate for comparison in second.comparisons] == ["kenian", "slow"]
    assert [values[:3] for values in get_losses(second)[0]] == list(get_losses(first)[0])
    trials = service.http.get(f"/v1/jobs/{job['id']}/trials").json()["trials"]
    assert {(trial["arm"], trial["seed"]) for trial in trials if trial["cached"]} == {
        (arm, seed) for arm in ("adamw", "kenian") for seed in range(3)
    }


def test_a_running_trial_shows_its_curve_and_a_failed_one_its_traceback(service, tmp_path):
    def list_trials(**parameters):
        return service.http.get(f"/v1/jobs/{job_id}/trials", params=parameters).json()["trials"]

    spec = create_benchmark("adamw", create_delayed_arm(tmp_path / "delay"), steps=3000, seeds=1)
    spec["workload"]["evaluations"] = 300
    job_id = service.client.submit(spec).id
    wait_until(lambda: any(trial["curve"] for trial in list_trials(arm="waiter")))
    (trial,) = list_trials(arm="waiter", status="running")
    assert (trial["curve"]["steps"][0], trial["settings"]["lr"]) == (10, 0.01)
    assert service.http.get(f"/v1/jobs/{job_id}/trials/{trial['id']}").json()["arm"] == "waiter"
    assert service.http.get(f"/v1/jobs/{job_id}/trials/0").status_code == 404
    assert wait_until(lambda: service.client.job(job_id).progress.seconds_left) > 0
    service.client.cancel(job_id)

    job_id = service.client.submit(create_benchmark("adamw", "broken", seeds=1)).id
    wait_until(lambda: service.client.job(job_id).finished)
    lines = PLUGIN.read_text().splitlines()
    line_number = next(number for number, line in enumerate(lines, 1) if "1 / 0" in line)
    job, (trial,) = service.client.job(job_id), list_trials(status="failed")
    assert re.search(rf"plugin\.py\D+{line_number}\b", job.error)
    assert f'plugin.py", line {line_number}' in job.traceback
    assert trial["traceback"] == job.traceback


def test_saved_weights_can_be_downloaded_and_traced(service):
    job_id = service.client.submit(create_benchmark(seeds=1, save_weights=True)).id
    weights = service.client.wait(job_id, progress=False).arms[0].runs[0].outcome.weights
    content = service.http.get(f"/v1/artifacts/{weights}/content").content
    assert weights == f"sha256:{hashlib.sha256(content).hexdigest()}"
    spec = {"kind": "trace", "workload": {"name": "friedman-mlp"}, "weights": weights}
    trace_id = service.client.submit(spec).id
    service.client.delete(job_id)
    retrained = {"workload": {"name": "friedman-mlp", "steps": 30}, "weights": None}
    expected = service.client.run(
        spec | retrained | {"training": {"params": {"lr": 0.01}}}, progress=False
    )
    traced = service.client.wait(trace_id, progress=False)
    assert traced.value == pytest.approx(expected.value, rel=0.05)
    service.client.delete(trace_id)
    assert service.http.get(f"/v1/artifacts/{weights}").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 400),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 404),
    ],
)
def test_other_sites_and_host_names_are_refused(service, headers, status):
    assert service.http.post("/v1/jobs/none/cancel", headers=headers).status_code == status


def test_metrics_count_jobs_and_workers(service):
    def read_metrics():
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = read_metrics()
    service.client.cancel(service.client.submit(create_slow_benchmark(60)).id)
    after = read_metrics()
    assert after["kenian_jobs", "cancelled"] == before["kenian_jobs", "cancelled"] + 1
    assert after["kenian_schedulers",] == 1


def test_a_token_is_required_and_storage_and_job_limits_are_enforced(service, tmp_path):
    database = f"sqlite:///{service.home / 'kenian.db'}"
    settings = {"token": TOKEN, "database_url": database, "max_storage_bytes": 10}
    with Server(tmp_path, "--no-scheduler", max_active_jobs=1, **settings) as server:
        for route in ("/v1/jobs", "/v1/catalog", "/metrics"):
            for header in ("", "Bearer wrong", TOKEN):
                assert server.http.get(route, headers={"Authorization": header}).status_code == 401
            assert server.http.get(route, headers={"Host": "kenian.example"}).status_code == 200
        assert server.http.post("/v1/artifacts", content=b"x" * 11).status_code == 413

        # This process has no scheduler: the other one runs what it stores.
        assert server.client.run(create_benchmark(), progress=False).comparisons
        job = server.client.submit(create_slow_benchmark(60))
        assert server.http.post("/v1/jobs", json=create_benchmark()).status_code == 429
        server.client.cancel(job.id)
    assert TOKEN not in server.log.read_text()


@pytest.mark.server
@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["--host", "0.0.0.0"], {}, "needs a token"),
        ([], {"token": "secret"}, "KENIAN_TOKEN: "),
        ([], {"database_url": "mysql://user:secret@127.0.0.1/x"}, "SQLite file or PostgreSQL"),
    ],
)
def test_an_unsafe_or_invalid_setting_prevents_startup(tmp_path, options, settings, message):
    command = [*KENIAN, "serve", "--port", "0", "--no-scheduler", *options]
    env = create_environment(tmp_path, **settings)
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert process.returncode == 3
    assert message in process.stderr
    assert "secret" not in process.stderr


@pytest.mark.slow
def test_the_service_and_the_client_never_import_torch():
    code = (
        "import sys, kenian_client.cli, kenian_client.client, kenian_services.api.server, "
        "kenian_services.scheduler.loop; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_interrupt_does_not_mark_the_api_thread_as_ended():
    """Otherwise the process exits while that thread still runs, which can abort it."""
    stop_event = threading.Event()
    thread = threading.Thread(target=stop_event.wait)
    thread.start()
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            Service("", None, None, thread).wait()
        assert thread.is_alive()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
        stop_event.set()
