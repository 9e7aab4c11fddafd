"""New, empty databases for the benchmarks of stores."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tests.support.postgres import PostgresServer
from yiemagent.sessions import PostgresStore, SQLiteStore

NO_POSTGRES = "not measured, as PostgreSQL is not installed"


def is_postgres(address: str) -> bool:
    return address.startswith("postgresql:")


def store_at(address: str) -> SQLiteStore | PostgresStore:
    return PostgresStore(address) if is_postgres(address) else SQLiteStore(address)


@contextmanager
def postgres_server() -> Iterator[PostgresServer | None]:
    """A server of our own on loopback, or None if none is installed. It does not wait for the disk."""
    initdb = max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None) or shutil.which("initdb")
    if initdb is None:
        yield None
        return
    with closing(PostgresServer(os.path.dirname(os.path.realpath(initdb)))) as server:
        yield server


@contextmanager
def databases(count: int) -> Iterator[dict[str, list[str]]]:
    """The addresses of `count` databases of each kind that is installed."""
    with tempfile.TemporaryDirectory() as folder, postgres_server() as server:
        found = {"SQLite": [os.path.join(folder, f"{number}.db") for number in range(count)]}
        if server is None:
            print(f"| PostgreSQL | {NO_POSTGRES} |")
        else:
            found["PostgreSQL"] = [server.new_database() for _ in range(count)]
        yield found
