"""Stores on SQLite: in a file for the workers of one machine, and in memory for tests."""

import os
import sqlite3
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from .._base.cancel import CancelScope
from ._sql import READ_VERSION, TABLES, TOUCH, Connection, Rows, SQLStore, check_version
from .store import StoreError

_NOW = "((julianday('now') - 2440587.5) * 86400.0)"


# SQLite tracks its file locks in memory that a child would inherit without the locks, and that can corrupt the file.
# So no connection to a file is open across a fork.
_file_connections: WeakSet[Connection] = WeakSet()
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


class _SelfClosing(sqlite3.Connection):
    """A store need not be closed, and Python 3.13 would warn of a connection that is dropped open."""

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # it could not be opened
            self.close()


class SQLiteStore(SQLStore):
    """Conversations in one file, which it makes on first use. `timeout` bounds each wait for another writer."""

    _APPEND = (
        TOUCH,
        "INSERT OR IGNORE INTO yiemagent_records SELECT id, :position, :record FROM yiemagent_sessions"
        " WHERE id = :id AND holder = :holder",
    )

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10) -> None:
        path = os.fspath(path)
        self._path = path if path == ":memory:" else os.path.abspath(path)  # a later chdir must not move it
        super().__init__(timeout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._path!r})"

    def _execute_on(self, connection: Connection, statements: tuple[str, ...], values: Any) -> tuple[int, Rows]:
        try:
            if connection.opened is None:
                if self._path != ":memory:":
                    _file_connections.add(connection)
                connection.opened = self._connect()
            return _transaction(connection.opened, statements, values)
        except sqlite3.Error as error:
            raise StoreError(f"{self!r} failed: {error}. Check the file, its folder and their permissions.") from error

    def _connect(self) -> sqlite3.Connection:
        connection = _SelfClosing(self._path, timeout=self._timeout, isolation_level=None, check_same_thread=False)
        try:
            made = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'yiemagent_format'").fetchall()
            if made:
                check_version(connection.execute(READ_VERSION).fetchall()[0][0], self._path)
            self._use_write_ahead_log(connection)
            connection.execute("PRAGMA synchronous = FULL")  # the record of a call must outlast a power cut
            connection.execute("PRAGMA foreign_keys = ON")
            if not made:
                _transaction(connection, TABLES, {})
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
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or scope.expired:
                    raise
                scope.sleep(0.01)


def _transaction(connection: sqlite3.Connection, statements: tuple[str, ...], values: Any) -> tuple[int, Rows]:
    with connection:
        if len(statements) > 1:
            connection.execute("BEGIN IMMEDIATE")
        first, *_ = [connection.execute(statement.replace("$now", _NOW), values) for statement in statements]
        return first.rowcount, first.fetchall()


class MemoryStore(SQLiteStore):
    """Conversations that last as long as this object, in this process alone."""

    def __init__(self) -> None:
        super().__init__(":memory:")

    def __repr__(self) -> str:
        return "MemoryStore()"

    def close(self) -> None:
        """There is no connection to give back, and the conversations stay."""
