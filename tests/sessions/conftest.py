import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.support.agents import no_thread_is_left  # noqa: F401
from yiemagent.sessions import MemoryStore, PostgresStore, SQLiteStore


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    with MemoryStore() if request.param == "memory" else Database(request, tmp_path).store() as made:
        yield made


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """One that several processes can share."""
    made = Database(request, tmp_path)
    yield made
    for store in made.stores:
        store.close()


class Database:
    def __init__(self, request, tmp_path):
        self.is_file = request.param == "sqlite"
        self.address = str(tmp_path / "chat.db") if self.is_file else request.getfixturevalue("postgres").new_database()
        self.stores = []

    def store(self):
        self.stores.append((SQLiteStore if self.is_file else PostgresStore)(self.address))
        return self.stores[-1]

    def sql(self, statement):
        with closing((sqlite3 if self.is_file else psycopg).connect(self.address)) as connection:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows
