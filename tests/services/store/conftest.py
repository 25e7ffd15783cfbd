import shutil

import pytest

from kenian_services.settings import ServiceSettings
from kenian_services.store import Store, tables


@pytest.fixture(scope="session")
def shared_postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="session")
def migrated_sqlite_path(tmp_path_factory):
    home = tmp_path_factory.mktemp("migrated")
    Store(ServiceSettings(home=home, database_url=None)).database.close()
    return home / "kenian.db"


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.server)])
def open_store(request, tmp_path, migrated_sqlite_path):
    """Yield a factory of stores, each with its own connections, as another process would have.

    To skip the migrations, tests copy one SQLite file, and share one PostgreSQL database.
    """
    is_postgres, stores = request.param == "postgresql", []
    url = request.getfixturevalue("shared_postgres_url") if is_postgres else None
    shutil.copy(migrated_sqlite_path, tmp_path)

    def open_new_store(**settings):
        stores.append(Store(ServiceSettings(home=tmp_path, database_url=url, **settings)))
        return stores[-1]

    yield open_new_store
    with stores[0].database.write() as connection:
        for table in reversed(tables.metadata.sorted_tables):
            connection.execute(table.delete())
    for store in stores:
        store.database.close()


@pytest.fixture
def store(open_store):
    return open_store(retries=1)
