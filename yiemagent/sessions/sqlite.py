"""Stores on SQLite: in a file for the workers of one machine, and in memory for tests."""

import os
from typing import Any

from ._sql import Result
from ._sql_extended import ExtendedSQLStore
from ._sqlite import Database


class SQLiteStore(ExtendedSQLStore):
    """A store for the workers of one machine, in a file of its own on a local disk, which it makes on first use.

    `timeout` bounds each wait for another writer, in seconds. Past it, the call raises `StoreError`.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10) -> None:
        super().__init__(timeout)
        path = os.fspath(path)
        self._path = path if path == ":memory:" else os.path.abspath(path)  # a later chdir must not move it
        self._database = Database(self._path, timeout, SQLiteStore.__repr__(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._path!r})"

    def close(self) -> None:
        self._database.close()

    def _execute(self, *statements: str, durable: bool = True, **values: Any) -> list[Result]:
        return self._database.execute(statements, values, durable, self._tables_are_set_up)


class MemoryStore(SQLiteStore):
    """A store for tests. Its conversations last as long as this object, and a forked child starts with none."""

    def __init__(self) -> None:
        super().__init__(":memory:")

    def __repr__(self) -> str:
        return "MemoryStore()"

    def close(self) -> None:
        """There is no connection to give back, and the conversations stay."""
