"""The store in SQL, as far as SQLite and PostgreSQL agree."""

import threading
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from .._base.cancel import check_timeout
from .._base.fork import PerProcess
from .._base.threads import LockBusyError, holding
from .store import StoreError

LAYOUT_VERSION = 1
TABLES = (
    """CREATE TABLE IF NOT EXISTS yiemagent_sessions (
        id TEXT PRIMARY KEY,
        holder TEXT,
        held_until DOUBLE PRECISION NOT NULL,
        abort_requested INTEGER NOT NULL DEFAULT 0,
        pending INTEGER NOT NULL DEFAULT 0,
        updated DOUBLE PRECISION NOT NULL
    )""",
    """CREATE TABLE IF NOT EXISTS yiemagent_records (
        session_id TEXT NOT NULL REFERENCES yiemagent_sessions (id) ON DELETE CASCADE,
        position INTEGER NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (session_id, position)
    )""",
    "CREATE INDEX IF NOT EXISTS yiemagent_sessions_pending ON yiemagent_sessions (pending) WHERE pending = 1",
    "CREATE TABLE IF NOT EXISTS yiemagent_format (version INTEGER PRIMARY KEY)",
    f"INSERT INTO yiemagent_format VALUES ({LAYOUT_VERSION}) ON CONFLICT DO NOTHING",
)
READ_VERSION = "SELECT max(version) FROM yiemagent_format"

_MINE = "id = :id AND holder = :holder"
TOUCH = f"UPDATE yiemagent_sessions SET held_until = $now + :lease, updated = $now, pending = :pending WHERE {_MINE}"

Rows = list[tuple[Any, ...]]


def check_version(version: object, where: str) -> None:
    if version != LAYOUT_VERSION:
        newer = isinstance(version, int) and version > LAYOUT_VERSION
        advice = "a newer yiemagent wrote it, so upgrade" if newer else "it is damaged, so restore it from a backup"
        raise StoreError(f"{where} has format version {version!r}, and this release reads {LAYOUT_VERSION}: {advice}.")


class Connection:
    """One process's connection to a database, which is opened on first use, and the lock that its threads share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.opened: Any = None

    def close(self) -> None:
        with self.lock:
            if self.opened is not None:
                self.opened.close()
                self.opened = None


class SQLStore(ABC):
    """Each method is one statement on the database's clock: no frozen worker holds a lock, and no skew matters."""

    _APPEND: ClassVar[tuple[str, ...]]

    def __init__(self, timeout: float) -> None:
        if not check_timeout(timeout) or timeout > 86_400:
            raise ValueError(f"a store's timeout is more than 0 seconds and at most a day, not {timeout!r}")
        self._timeout = timeout
        self._connections = PerProcess(Connection)

    @abstractmethod
    def _execute_on(self, connection: Connection, statements: tuple[str, ...], values: Any) -> tuple[int, Rows]:
        """As `_execute`, with the connection's lock held. It opens the connection if need be."""

    def _execute(self, *statements: str, **values: Any) -> tuple[int, Rows]:
        """Run them as one transaction. Returns the first one's count of changed rows, and its rows."""
        connection = self._connections.get()
        try:
            return holding(connection.lock, self._timeout, lambda: self._execute_on(connection, statements, values))
        except LockBusyError:
            raise StoreError(f"{self!r} stayed busy for {self._timeout} s. Give it a longer timeout.") from None

    def close(self) -> None:
        """Close this process's connection. The next use opens another."""
        self._connections.get().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _changes(self, *statements: str, **values: Any) -> bool:
        return self._execute(*statements, **values)[0] > 0

    def acquire(self, session_id: str, holder: str, lease: float) -> bool:
        statement = """
            INSERT INTO yiemagent_sessions AS s (id, holder, held_until, updated)
            VALUES (:id, :holder, $now + :lease, $now)
            ON CONFLICT (id) DO UPDATE SET holder = :holder, held_until = $now + :lease, abort_requested = 0
            WHERE s.held_until <= $now OR s.holder = :holder"""
        return self._changes(statement, id=session_id, holder=holder, lease=lease)

    def renew(self, session_id: str, holder: str, lease: float) -> bool:
        statement = f"UPDATE yiemagent_sessions SET held_until = $now + :lease WHERE {_MINE}"
        return self._changes(statement, id=session_id, holder=holder, lease=lease)

    def release(self, session_id: str, holder: str) -> None:
        empty = "NOT EXISTS (SELECT 1 FROM yiemagent_records WHERE session_id = :id)"
        free = f"UPDATE yiemagent_sessions SET holder = NULL, held_until = 0 WHERE {_MINE} AND NOT {empty}"
        if not self._changes(free, id=session_id, holder=holder):
            self._execute(f"DELETE FROM yiemagent_sessions WHERE {_MINE} AND {empty}", id=session_id, holder=holder)

    def append(self, session_id: str, holder: str, lease: float, index: int, record: str, pending: bool) -> bool:
        return self._changes(
            *self._APPEND,
            id=session_id,
            holder=holder,
            lease=lease,
            position=index,
            record=record,
            pending=int(pending),
        )

    def read(self, session_id: str) -> list[str]:
        statement = "SELECT record FROM yiemagent_records WHERE session_id = :id ORDER BY position"
        return [record for (record,) in self._execute(statement, id=session_id)[1]]

    def pending_ids(self) -> list[str]:
        statement = "SELECT id FROM yiemagent_sessions WHERE pending = 1 ORDER BY updated, id"
        return [session_id for (session_id,) in self._execute(statement)[1]]

    def request_abort(self, session_id: str) -> bool:
        statement = "UPDATE yiemagent_sessions SET abort_requested = 1 WHERE id = :id AND held_until > $now"
        return self._changes(statement, id=session_id)

    def take_abort(self, session_id: str, holder: str) -> bool:
        where = f"WHERE {_MINE} AND abort_requested = 1"
        if not self._execute(f"SELECT 1 FROM yiemagent_sessions {where}", id=session_id, holder=holder)[1]:
            return False  # the usual case takes no write lock
        return self._changes(f"UPDATE yiemagent_sessions SET abort_requested = 0 {where}", id=session_id, holder=holder)

    def delete(self, session_id: str, holder: str) -> None:
        self._execute(f"DELETE FROM yiemagent_sessions WHERE {_MINE}", id=session_id, holder=holder)

    def expire(self, older_than: float) -> int:
        statement = "DELETE FROM yiemagent_sessions WHERE updated <= $now - :age AND held_until <= $now"
        return self._execute(statement, age=older_than)[0]
