"""Each trial's record and output, and the lifetime of artifacts."""

import subprocess
import sys
import time

import pytest
import sqlalchemy as sa

from kenian_schemas.tasks import Inspection
from kenian_services.planning.job_state import RequestedTask
from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, tables, trials
from kenian_services.store.references import HOLD_SECONDS
from tests.services.store.scripted_jobs import (
    INSPECTED,
    WORKLOAD,
    apply_plan,
    claim_lease,
    make_curve,
    make_outcome,
    make_request,
    plan_job,
    run_queued_tasks,
    set_clock,
    submit_job,
)


def list_trials(store, job_id, **filters):
    return store.trials.list_page(job_id, 100, **filters).trials


def save_artifact(store, content, job_id=None):
    with store.artifacts.upload() as upload:
        upload.write(content)
        return store.references.save_output(job_id, upload) if job_id else upload.publish()


def test_a_running_pack_shows_each_trials_curve_and_output(store):
    run_queued_tasks(store, plan_job(store))  # seed 0
    job_id = submit_job(store)
    apply_plan(store, job_id, {"a": make_request(0, 1, 2, 1), "b": make_request(3, arm="other")})
    lease = claim_lease(store, job_id)
    store.trials.record(lease, "step 1\n", {0: make_curve(9), 1: make_curve(7)})
    store.trials.record(lease, "step 2\n", {0: make_curve(9, 8)})
    store.leases.renew(lease, 0.2)

    cached, first, second, _, queued = records = list_trials(store, job_id)
    assert [record.seed for record in records] == [0, 1, 2, 1, 3]
    assert (cached.status, cached.cached, cached.output) == ("succeeded", True, "")
    assert (first.status, first.progress, first.output) == ("running", 0.2, "step 1\nstep 2\n")
    assert (first.curve.train_loss, second.curve.train_loss) == ([9, 8], [7])
    assert (first.optimizer, first.settings, first.steps) == ("adamw", {"lr": 0.1}, 10)
    assert (queued.status, queued.arm, queued.curve) == ("queued", "other", None)

    store.leases.finish(lease, make_outcome(1, 2), lease.fingerprint)
    store.jobs.end_job(job_id, "cancelled")
    records = list_trials(store, job_id)
    assert [record.test_value for record in records] == [0, 1, 2, 1, None]
    assert [record.duplicate_of for record in records] == [None, None, None, first.id, None]
    assert (records[1].curve.train_loss, records[-1].status) == ([1], "cancelled")
    assert store.trials.get(job_id, first.id) == records[1]
    assert store.trials.get("another", first.id) is None


def test_trials_are_paged_and_filtered(store):
    job_id, requests = submit_job(store), {}
    outcomes = {
        "succeeded": {},
        "diverged": {"diverged": True},
        "stopped": {"diverged": True, "stopped": True},
        "failed": {"diverged": True, "error": "ZeroDivisionError", "traceback": "mine.py, line 3"},
    }
    for index, (status, fields) in enumerate(outcomes.items()):
        requests[status] = make_request(2 * index, 2 * index + 1, arm=f"{status} arm")
        apply_plan(store, job_id, requests)
        run_queued_tasks(store, job_id, **fields)
        records = list_trials(store, job_id, status=status)
        assert [record.seed for record in records] == [2 * index, 2 * index + 1]
        assert records == list_trials(store, job_id, arm=f"{status} arm", workload="w")
    assert (records[0].error, records[0].traceback) == ("ZeroDivisionError", "mine.py, line 3")
    assert list_trials(store, job_id, workload="another") == []

    pages = [store.trials.list_page(job_id, 3, details=False)]
    while pages[-1].next:
        pages.append(store.trials.list_page(job_id, 3, pages[-1].next, details=False))
    assert [page.total for page in pages] == [8, 8, 8]
    assert [(r.test_value, r.curve) for p in pages for r in p.trials] == [
        (n, None) for n in range(8)
    ]

    store.jobs.end_job(job_id, "failed", "adamw raised in all of its trials: ZeroDivisionError")
    assert store.jobs.get(job_id).traceback == "mine.py, line 3"


def test_loading_has_a_record_only_if_it_printed_or_raised(store):
    job_id, request = submit_job(store), RequestedTask(Inspection(workload=WORKLOAD, optimizers=[]))
    apply_plan(store, job_id, dict.fromkeys(("silent", "printing", "raising"), request))
    silent, printing, raising = (claim_lease(store, job_id) for _ in range(3))
    store.trials.record(printing, "downloading")
    for lease in (silent, printing):
        store.leases.finish(lease, INSPECTED, None)
    store.leases.fail(raising, "no such column", "mine.py, line 3")
    assert [(r.kind, r.status, r.output, r.traceback) for r in list_trials(store, job_id)] == [
        ("inspection", "succeeded", "downloading", None),
        ("inspection", "failed", "", "mine.py, line 3"),
    ]


def test_output_is_bounded_by_task_and_by_job_and_deleted_with_the_job(store, monkeypatch):
    monkeypatch.setattr(trials, "MAX_JOB_OUTPUT", 100_000)
    job_id = plan_job(store, 3)
    for _ in range(3):
        lease = claim_lease(store, job_id)
        for text in ("first \0\udcff\n", "x" * 2**20, "y" * 2**20, "\nlast"):
            store.trials.record(lease, text)
    outputs = [record.output for record in list_trials(store, job_id)]
    assert [len(output) for output in outputs] == [64_000, 36_000, 1000]
    for output in outputs:
        assert output.startswith("first  ?\nxxx")
        assert output.endswith("yyy\nlast")
        assert output.count("truncated") == 1

    store.references.delete_job(job_id)
    with store.database.read() as connection:
        for table in (tables.tasks, tables.runs):
            assert connection.execute(sa.select(table)).all() == []


@pytest.mark.parametrize("is_queued_together", [False, True])
def test_saved_weights_are_kept_while_any_job_has_their_trial(store, is_queued_together):
    first, second = submit_job(store), submit_job(store)
    requests = {"a": make_request(0, save_weights=True)}
    for job_id in (first, second) if is_queued_together else (first,):
        apply_plan(store, job_id, requests)
    weights = save_artifact(store, b"weights", first).id
    run_queued_tasks(store, first, weights=weights)
    apply_plan(store, second, requests)
    assert run_queued_tasks(store, second) == []
    assert store.references.list_uploads(second) == []
    for job_id, exists in ((first, True), (second, False)):
        store.references.delete_job(job_id)
        assert store.artifacts.get_path(weights).exists() == exists
    assert save_artifact(store, b"of a deleted job", first) is None
    assert list(store.artifacts.get_path(weights).parent.iterdir()) == []


def test_a_held_upload_outlives_its_job_until_the_hold_expires(store, monkeypatch):
    submitted, abandoned = (save_artifact(store, content).id for content in (b"a", b"b"))
    original = submit_job(store, artifacts=[submitted, abandoned])
    for artifact_id in (submitted, abandoned, abandoned):
        store.references.hold_artifact(artifact_id)
    store.references.delete_job(original)
    store.remove_expired()
    assert {artifact.id for artifact in store.artifacts.list_all()} == {submitted, abandoned}

    submit_job(store, artifacts=[submitted])
    set_clock(monkeypatch, time.time() + HOLD_SECONDS + 1)
    store.remove_expired()
    assert [artifact.id for artifact in store.artifacts.list_all()] == [submitted]


@pytest.mark.slow
def test_an_orphaned_upload_is_removed_and_an_open_one_is_kept(tmp_path, monkeypatch):
    artifacts = Store(ServiceSettings(home=tmp_path, database_url=None)).artifacts
    script = (
        "import os, pathlib, sys; from kenian_services.store.files import AtomicFile; "
        "file = AtomicFile(pathlib.Path(sys.argv[1])); file.write(bytes(99999)); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "artifacts"], check=True)
    with artifacts.upload() as slow_upload:
        slow_upload.write(b"abc")
        set_clock(monkeypatch, time.time() + 3600)
        assert len(list((tmp_path / "artifacts").iterdir())) == 2
        artifacts.remove_orphans()
        published = slow_upload.publish()
    assert list((tmp_path / "artifacts").iterdir()) == [artifacts.get_path(published.id)]
