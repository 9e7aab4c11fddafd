"""Running the store's SQL on SQLite, over one connection in each process."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

from .._base.cancel import CancelScope
from .._base.fork import PerProcess
from .._base.threads import LockBusyError, holding
from ._sql import Result, fill_in, is_query
from ._tables import ADDED_TABLE_NAMES, ADDED_TABLES, FIRST_TABLES, OWNER_PREFIX, READ_VERSION, SetUp, check_version
from .store import StoreError

_DIALECT = {
    "now": "((julianday('now') - 2440587.5) * 86400.0)",
    "prefix": OWNER_PREFIX["sqlite"],
    "names": "SELECT value FROM json_each(:names)",
    "pairs": "json_each(:pairs)",
    "skip_locked": "",
}


class _Connection:
    """One process's connection, opened on first use. SQLite has one writer at a time, so more would only wait."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.opened: sqlite3.Connection | None = None

    def close(self) -> None:
        with self.lock:
            if self.opened is not None:
                self.opened.close()
                self.opened = None


class _SelfClosing(sqlite3.Connection):
    """A store may just be dropped. In a cycle this can be collected before its owner, and Python would then warn."""

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # it never opened
            self.close()


# SQLite tracks its file locks in memory that a child would inherit without the locks, and that can corrupt the file.
# So no connection to a file is open across a fork.
_file_connections: WeakSet[_Connection] = WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.connections = list(_file_connections)
    for connection in sorted(_forking.connections, key=id):
        connection.lock.acquire()
        connection.close()


def _after_fork_in_parent() -> None:
    for connection in vars(_forking).pop("connections", ()):
        connection.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_file_connections.clear
    )


class Database:
    """A file, given by its absolute path or a `file:` URI, or else ":memory:". Errors call it `name`.

    It makes its own tables, unless `if_no_tables` is given. That is then the advice in the error when any is missing.
    """

    def __init__(self, path: str, timeout: float, name: str, *, if_no_tables: str | None = None) -> None:
        self._path, self._timeout, self._name, self._if_no_tables = path, timeout, name, if_no_tables
        self._connections = PerProcess(_Connection)

    def close(self) -> None:
        self._connections.get().close()

    def copy_to(self, other: "Database") -> None:
        """For two in memory, of which the other has not been used."""
        source = self._connections.get()
        with source.lock:
            if source.opened is not None:
                target = other._connections.get().opened = other._connect(lambda problem: None)
                source.opened.backup(target)

    def execute(
        self, statements: Sequence[str], values: Mapping[str, Any], durable: bool, set_up: SetUp
    ) -> list[Result]:
        connection = self._connections.get()

        def execute() -> list[Result]:
            if connection.opened is None:
                if self._path != ":memory:":
                    _file_connections.add(connection)
                connection.opened = self._connect(set_up)
            return _transaction(connection.opened, statements, values, durable)

        try:
            return holding(connection.lock, self._timeout, execute)
        except LockBusyError:
            raise StoreError(f"{self._name} stayed busy for {self._timeout} s. Give it a longer timeout.") from None
        except sqlite3.Error as error:
            advice = "Check the file, its folder and their permissions."
            if _is_busy(error):
                advice = "Another process kept the write lock: look for a frozen worker, or a long transaction."
            raise StoreError(f"{self._name} failed: {error}. {advice}") from error

    def _connect(self, set_up: SetUp) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path,
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
            factory=_SelfClosing,
        )
        try:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master").fetchall()}
            if "yiemagent_format" in tables:
                check_version(connection.execute(READ_VERSION).fetchall()[0][0], self._path)
            if self._if_no_tables and not tables.issuperset(["yiemagent_format", *ADDED_TABLE_NAMES]):
                raise StoreError(f"{self._name} does not find its tables. {self._if_no_tables}")
            self._use_write_ahead_log(connection)
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON").fetchall()  # what is erased must not linger in the file
            if "yiemagent_format" not in tables:
                _transaction(connection, FIRST_TABLES, {}, durable=True)
            set_up(None if tables.issuperset(ADDED_TABLE_NAMES) else _add_tables(connection))
        except BaseException:
            connection.close()
            raise
        return connection

    def _use_write_ahead_log(self, connection: sqlite3.Connection) -> None:
        scope = CancelScope(self._timeout)
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:  # this one statement ignores the busy timeout
                if not _is_busy(error) or scope.expired:
                    raise
                scope.sleep(0.01)


def _is_busy(error: sqlite3.Error) -> bool:
    return bool(getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY)


def _add_tables(connection: sqlite3.Connection) -> Exception | None:
    """Returns the reason, if the file is read-only."""
    try:
        _transaction(connection, ADDED_TABLES, {}, durable=True)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY:
            raise
        return error
    return None


@cache
def _in_dialect(statement: str) -> str:
    return fill_in(statement, _DIALECT)


def _transaction(connection: sqlite3.Connection, statements: Iterable[str], values: Any, durable: bool) -> list[Result]:
    statements, results = [_in_dialect(each) for each in statements], []
    if not is_query(statements[0]):
        connection.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
    with connection:
        if len(statements) > 1:
            connection.execute("BEGIN IMMEDIATE")
        for statement in statements:
            cursor = connection.execute(statement, values)
            if statement != "COMMIT":
                results.append(Result(cursor.rowcount, cursor.fetchall()))
    return results
