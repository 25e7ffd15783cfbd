"""The database, and submitting, listing and ending jobs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from kenian_services.settings import SHARED_QUEUE, ServiceSettings
from kenian_services.store import Store, StoreUnavailableError, tables
from kenian_services.store.jobs import MAX_ESTIMATE_SECONDS, KeyReusedError, QueueFullError
from tests.services.store.scripted_jobs import set_clock, submit_job


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_stores_can_open_a_new_database_concurrently(tmp_path, database_url):
    settings = ServiceSettings(home=tmp_path, database_url=database_url)
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(Store, [settings] * 4))
    job_ids = {submit_job(store) for store in stores}
    assert len(job_ids) == len(stores[0].jobs.list_page(10).jobs) == 4
    for store in stores:
        store.database.close()


def test_a_database_from_a_newer_version_is_rejected(tmp_path, database_url):
    settings = ServiceSettings(home=tmp_path, database_url=database_url)
    with closing(Store(settings).database) as database, database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StoreUnavailableError, match="newer Kenian"):
        Store(settings)


def test_concurrent_submissions_with_one_idempotency_key_create_one_job(store, open_store):
    stores = [open_store() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda store: submit_job(store, key="k"), stores))) == 1
    with pytest.raises(KeyReusedError):
        submit_job(store, key="k", seed=1)


def test_a_full_queue_rejects_submissions_until_a_job_ends(store):
    first = submit_job(store, max_active=1)
    with pytest.raises(QueueFullError):
        submit_job(store, max_active=1)
    store.jobs.end_job(first, "cancelled")
    assert submit_job(store, max_active=1)


def test_pages_list_every_job_once_and_wildcards_are_escaped(store):
    names = [f"job {index}" for index in range(6)] + ["100% Sure'; --"]
    for name in names:
        submit_job(store, name)
    pages = [store.jobs.list_page(3)]
    while pages[-1].next:
        pages.append(store.jobs.list_page(3, pages[-1].next))
    assert [job.name for page in pages for job in page.jobs] == names[::-1]
    assert [job.name for job in store.jobs.list_page(9, name="% sure'").jobs] == names[-1:]
    assert store.jobs.list_page(9, name="j_b").jobs == []


def test_search_ignores_case_accents_and_word_order_and_finds_ids_and_files(store):
    composed, decomposed = submit_job(store, "Übung"), submit_job(store, "U\u0308BUNG zwei")
    other = submit_job(store, "Straße ΣΟΦΌΣ", file_names={"an upload": "Données.CSV"})

    def find_jobs(text):
        return {job.id for job in store.jobs.list_page(9, name=text).jobs}

    for text in ("übung", "u\u0308bung", "UBUNG", " ｕｂｕｎｇ "):
        assert find_jobs(text) == {composed, decomposed}
    for text in ("STRASSE", "σοφός", "données.csv", other, other[:10].upper(), "csv  σοφ straße"):
        assert find_jobs(text) == {other}
    assert find_jobs("zwei übung") == {decomposed}
    assert find_jobs("zwei straße") == set()


def test_an_estimate_is_unlisted_and_removed_after_its_api_process_was_killed(store, monkeypatch):
    job_id, estimate_id = submit_job(store), submit_job(store, is_estimate=True)
    assert [job.id for job in store.jobs.list_page(9).jobs] == [job_id]
    for seconds, is_kept in ((MAX_ESTIMATE_SECONDS, True), (3 * MAX_ESTIMATE_SECONDS, False)):
        set_clock(monkeypatch, time.time() + seconds)
        store.remove_expired()
        assert (store.jobs.is_active(job_id), store.jobs.is_active(estimate_id)) == (True, is_kept)


def test_an_embedded_runs_job_is_cancelled_after_its_exit_and_not_while_it_is_suspended(store):
    with store.schedulers.lock_queue("suspended"):
        job_ids = [submit_job(store, queue=queue) for queue in ("gone", "suspended", SHARED_QUEUE)]
        store.schedulers.delete_stale()
        assert [store.jobs.get(job).status for job in job_ids] == ["cancelled", "queued", "queued"]
    store.schedulers.delete_stale()
    assert store.jobs.get(job_ids[1]).status == "cancelled"


def test_an_existing_home_is_made_private(tmp_path):
    def list_shared_files():
        paths = [*tmp_path.glob("kenian.db*"), *tmp_path.glob("artifacts")]
        return [p.name for p in paths if p.stat().st_mode & 0o077 and p.suffix != ".lock"]

    first = Store(ServiceSettings(home=tmp_path, database_url=None))
    submit_job(first)
    with first.artifacts.upload():
        assert (tmp_path / "kenian.db-wal").exists()
    assert list_shared_files() == []
    for path in tmp_path.iterdir():
        path.chmod(0o755)
    Store(ServiceSettings(home=tmp_path, database_url=None))
    assert list_shared_files() == []
