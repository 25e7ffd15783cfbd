"""`KENIAN_HOME` archives written by released versions. Never regenerate one with later code.

`home-0001.tar.gz` is from commit 364ba0a, and `home-0002.tar.gz` from cb4c40a. In each, `kenian
serve` finished a benchmark on an upload and a trace, had the job `cancelled` cancelled, and was
killed during the job `interrupted`, with the job `queued` waiting. The second home also has a job
with shared tuning, a failed one, and the job `partial`, which was cancelled after one comparison;
`partial.json` is what that version returned for it.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from alembic import command, config

from kenian_client import RequestError
from kenian_schemas.results import RESULT
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, tables
from tests.services.serving import Server

BENCHMARK_NAME = "Übung on an upload"


@pytest.fixture(params=["0001", "0002"])
def old_home(request, tmp_path):
    """Unpack a home, and return its revision, its rows by table and its job ids by name."""
    with tarfile.open(Path(__file__).with_name(f"home-{request.param}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "kenian.db")) as database:
        database.row_factory = sqlite3.Row
        names = ("jobs", "trials", "results", "job_artifacts", "schedulers")
        rows = {n: [dict(row) for row in database.execute(f"SELECT * FROM {n}")] for n in names}
    job_ids = {row["name"]: row["id"] for row in rows["jobs"]}
    return SimpleNamespace(revision=request.param, rows=rows, job_ids=job_ids)


@pytest.fixture
def store(old_home, tmp_path, database_url):
    if database_url:
        copy_to_postgres(old_home, database_url)
    store = Store(ServiceSettings(home=tmp_path, database_url=database_url))
    yield store
    store.database.close()


def flatten_document(document, path=()):
    if not isinstance(document, dict | list):
        return {path: document}
    items = document.items() if isinstance(document, dict) else enumerate(document)
    return {k: v for key, item in items for k, v in flatten_document(item, (*path, key)).items()}


def find_lost_values(stored, model):
    """Return the values of the `stored` JSON that are missing or different in `model`."""
    current = flatten_document(json.loads(model.model_dump_json()))
    return {
        k: v for k, v in flatten_document(json.loads(stored)).items() if current.get(k, ...) != v
    }


def copy_to_postgres(old_home, url):
    engine = sa.create_engine(sa.make_url(url).set(drivername="postgresql+psycopg"))
    with engine.begin() as connection:
        alembic = config.Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", "kenian_services.store:migrations")
        command.upgrade(alembic, old_home.revision)
        for name, rows in old_home.rows.items():
            connection.execute(
                sa.Table(name, sa.MetaData(), autoload_with=connection).insert(), rows
            )
    engine.dispose()


@pytest.mark.slow
def test_the_migration_keeps_every_job_and_plans_the_active_ones_again(old_home, store, tmp_path):
    job_ids = old_home.job_ids
    for row in old_home.rows["jobs"]:
        job = store.jobs.get(row["id"])
        assert (job.name, job.error) == (row["name"], row["error"])
        assert job.headline == row["headline"] or job.name == "partial"
        assert job.submitted_spec == json.loads(row.get("submitted") or "null")
        assert job.status == row["status"].replace("running", "queued")
        assert find_lost_values(row["spec"], job.spec) == {}
        if job.status == "succeeded":
            assert job.duration_seconds == row["finished_at"] - row["started_at"]
    for row in old_home.rows["results"]:
        assert store.jobs.get_result(row["job_id"]) == row["document"]
    (upload,) = store.references.list_uploads(job_ids[BENCHMARK_NAME])
    assert store.artifacts.find(upload)
    for text in ("upload übung", job_ids[BENCHMARK_NAME]):
        assert [job.name for job in store.jobs.list_page(9, name=text).jobs] == [BENCHMARK_NAME]
    submitted = store.jobs.get(job_ids[BENCHMARK_NAME]).submitted_spec
    spec = type(job.spec).model_validate(submitted) if submitted else job.spec
    assert store.jobs.find_by_key("nightly", spec).name == BENCHMARK_NAME
    assert store.plans.list_due("shared") == [job_ids["interrupted"], job_ids["queued"]]
    assert store.plans.load_history(job_ids["interrupted"]).finished == {}
    assert store.leases.list_waiting("shared") == []

    assert_trials_are_listed_and_never_reused(old_home, store)
    if "partial" in job_ids:
        assert_partial_result_is_kept(store, job_ids["partial"], tmp_path / "partial.json")


def assert_trials_are_listed_and_never_reused(old_home, store):
    job_id = old_home.job_ids[BENCHMARK_NAME]
    expected = [
        (row["key"].split(" | ")[:2], trial, outcome)
        for row in old_home.rows["trials"]
        if row["job_id"] == job_id and row["size"]
        for trial, outcome in zip(
            json.loads(row["task"])["trials"], json.loads(row["outcome"])["trials"], strict=True
        )
    ]
    records = store.trials.list_page(job_id, 100).trials
    assert len(records) == len(expected) >= 8
    for record, (labels, trial, outcome) in zip(records, expected, strict=True):
        assert [record.workload, record.arm] == labels
        assert (record.seed, record.settings) == (trial["seed"], trial["settings"])
        assert find_lost_values(json.dumps({"outcome": outcome}), record) == {}
    assert any(row["fingerprint"] for row in old_home.rows["trials"])
    with store.database.read() as connection:
        for key_column in (tables.tasks.c.fingerprint, tables.runs.c.key):
            assert connection.scalar(sa.select(sa.func.count(key_column))) == 0


def assert_partial_result_is_kept(store, job_id, expected_path):
    expected = RESULT.validate_json(expected_path.read_text())
    result = RESULT.validate_json(store.jobs.get_result(job_id))
    assert store.jobs.get(job_id).headline == expected.summary
    assert result.spec == expected.spec
    fields = ("candidate", "verdict", "baseline_values", "candidate_values", "adjusted_p_value")
    for name in fields:
        assert getattr(result.comparisons[0], name) == getattr(expected.comparisons[0], name)
    assert [arm.runs for arm in result.arms] == [arm.runs for arm in expected.arms]
    records = store.trials.list_page(job_id, 100).trials
    assert {(record.workload, record.arm, record.status) for record in records} == {
        ("a | b", "adamw", "succeeded"),
        ("a | b", "sgd", "succeeded"),
        ("a | b", "long", "cancelled"),
    }


@pytest.mark.server
def test_an_old_home_shows_its_results_and_runs_its_jobs(old_home, tmp_path):
    job_ids = old_home.job_ids
    with Server(tmp_path, "--no-dashboard", cpus=1) as server:
        client = server.client
        with pytest.raises(RequestError, match="no results"):
            client.results(job_ids["cancelled"], partial=True)
        client.resume(job_ids["cancelled"])
        if "partial" in job_ids:
            assert "sgd" in server.http.get(f"/v1/jobs/{job_ids['partial']}/page").text
        for row in old_home.rows["results"]:
            result = client.results(row["job_id"])
            assert find_lost_values(row["document"], result) == {}
            page = client.save_report(row["job_id"], tmp_path / row["job_id"])
            assert "<svg" in page.read_text()
            assert server.http.get(f"/v1/jobs/{row['job_id']}/page").is_success
            assert server.run_command("results", row["job_id"]).returncode == 0

            (saved := tmp_path / "result.json").write_text(row["document"])
            repeated = client.run(saved, progress=False)
            if result.kind == "trace":
                assert repeated.value == pytest.approx(result.value, rel=0.5)
            else:
                assert repeated.comparisons[0].seeds == result.comparisons[0].seeds
        for name in ("interrupted", "queued", "cancelled"):
            (comparison,) = client.wait(job_ids[name], progress=False).comparisons
            assert None not in comparison.baseline_values + comparison.candidate_values
        extended = server.http.post(f"/v1/jobs/{job_ids[BENCHMARK_NAME]}/extend", json={"seeds": 3})
        assert client.wait(extended.json()["id"], progress=False).comparisons[0].seeds == [0, 1, 2]
