"""The `Store` protocol in SQL, and what a database must supply to run it.

Each method is one round trip, and uses the database's clock: so no frozen worker holds a lock on a server, and no skew
between machines matters. A method of several statements begins by writing its conversation's row, whose lock then keeps
other writers out until it ends.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from .._base.cancel import check_timeout
from .._base.logs import log

_EXPIRE_BATCH = 200

MINE = "id = :id AND holder = :holder"
IS_MINE = f"EXISTS (SELECT 1 FROM yiemagent_sessions WHERE {MINE})"
ACQUIRE = """
    INSERT INTO yiemagent_sessions AS s (id, holder, held_until, updated) VALUES (:id, :holder, $now + :lease, $now)
    ON CONFLICT (id) DO UPDATE SET holder = :holder, held_until = $now + :lease, abort_requested = 0
    WHERE s.held_until <= $now OR s.holder = :holder"""
REQUEST_ABORT = "UPDATE yiemagent_sessions SET abort_requested = 1 WHERE id = :id AND held_until > $now"
# Of a row `j` of yiemagent_jobs. While calls wait for approval, messages wait behind them.
CAN_RUN = """j.state <> 'done' AND (j.state = 'running' OR j.lane = 'decision'
    OR NOT EXISTS (SELECT 1 FROM yiemagent_sessions AS p WHERE p.id = j.session_id AND p.pending = 1))"""


def has_work(session_id: str) -> str:
    return f"EXISTS (SELECT 1 FROM yiemagent_jobs AS j WHERE j.session_id = {session_id} AND {CAN_RUN})"


class Result(NamedTuple):
    changed: int  # how many rows the statement wrote
    rows: list[tuple[Any, ...]]


def fill_in(statement: str, dialect: Mapping[str, str]) -> str:
    return re.sub(r"\$(\w+)", lambda word: dialect[word[1]], statement)


def is_query(statement: str) -> bool:
    return statement.lstrip().startswith("SELECT")


class SQLStore(ABC):
    def __init__(self, timeout: float) -> None:
        if not check_timeout(timeout) or timeout > 86_400:
            raise ValueError(f"a store's timeout is more than 0 seconds and at most a day, not {timeout!r}")
        self._timeout = timeout
        self._why_not_extended: str | None = None
        self._is_set_up = False

    @abstractmethod
    def _execute(self, *statements: str, durable: bool = True, **values: Any) -> list[Result]:
        """Run the statements as one transaction, and return a result for each. Queries may follow a "COMMIT".

        That word has no result. Unless `durable`, a power cut may undo the transaction, but only together with all that
        was written after it. On connecting, this makes any tables that are missing, and calls `_tables_are_set_up`.
        """

    @abstractmethod
    def close(self) -> None:
        """Close this process's connections. The next use opens others."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _tables_are_set_up(self, problem: object = None) -> None:
        why = None
        if problem is not None:
            why = (
                f"{self!r} cannot use the tables that 0.10 adds: {str(problem).strip()}. Have the database's owner run "
                'the SQL under "Upgrading a database" in the manual, and then restart.'
            )
            log.warning("%s Until then, only the features of 0.9 work.", why)
        self._why_not_extended, self._is_set_up = why, True

    def why_not_extended(self) -> str | None:
        if not self._is_set_up:
            self._execute("SELECT 1")
        return self._why_not_extended

    def _changes(self, *statements: str, **values: Any) -> bool:
        return self._execute(*statements, **values)[0].changed > 0

    def _rows(self, statement: str, **values: Any) -> list[tuple[Any, ...]]:
        return self._execute(statement, **values)[0].rows

    def acquire(self, session_id: str, holder: str, lease: float) -> bool:
        # A lease that a power cut undoes is only lost, which its holder learns at its next write.
        return self._changes(ACQUIRE, durable=False, id=session_id, holder=holder, lease=lease)

    def renew(self, session_id: str, holder: str, lease: float) -> bool:
        statement = f"UPDATE yiemagent_sessions SET held_until = $now + :lease WHERE {MINE}"
        return self._changes(statement, durable=False, id=session_id, holder=holder, lease=lease)

    def release(self, session_id: str, holder: str) -> None:
        self._execute(*self._release(), durable=False, id=session_id, holder=holder)

    def _release(self) -> tuple[str, str]:
        """A conversation in which nothing happened leaves no row."""
        is_empty = "NOT EXISTS (SELECT 1 FROM yiemagent_records WHERE session_id = :id)"
        if not self.why_not_extended():
            is_empty += " AND NOT EXISTS (SELECT 1 FROM yiemagent_jobs WHERE session_id = :id)"
        return (
            f"UPDATE yiemagent_sessions SET holder = NULL, held_until = 0 WHERE {MINE}",
            f"DELETE FROM yiemagent_sessions WHERE id = :id AND holder IS NULL AND {is_empty}",
        )

    def append(self, session_id: str, holder: str, lease: float, index: int, record: str, pending: bool) -> bool:
        statements = [
            f"UPDATE yiemagent_sessions SET held_until = $now + :lease, updated = $now, pending = :wait WHERE {MINE}",
            f"INSERT INTO yiemagent_records SELECT :id, :position, :record WHERE {IS_MINE} ON CONFLICT DO NOTHING",
        ]
        if index == 0 and not self.why_not_extended():  # from now on its jobs go with the conversation: see `_tables`
            statements.append(f"UPDATE yiemagent_jobs SET anchor = :id WHERE session_id = :id AND {IS_MINE}")
        return self._changes(
            *statements, id=session_id, holder=holder, lease=lease, position=index, record=record, wait=int(pending)
        )

    def read(self, session_id: str) -> list[str]:
        statement = "SELECT record FROM yiemagent_records WHERE session_id = :id ORDER BY position"
        return [record for (record,) in self._rows(statement, id=session_id)]

    def pending_ids(self) -> list[str]:
        statement = "SELECT id FROM yiemagent_sessions WHERE pending = 1 ORDER BY updated, id"
        return [session_id for (session_id,) in self._rows(statement)]

    def request_abort(self, session_id: str) -> bool:
        return self._changes(REQUEST_ABORT, id=session_id)

    def take_abort(self, session_id: str, holder: str) -> bool:
        where = f"WHERE {MINE} AND abort_requested = 1"
        if not self._rows(f"SELECT 1 FROM yiemagent_sessions {where}", id=session_id, holder=holder):
            return False  # the usual case takes no write lock
        return self._changes(f"UPDATE yiemagent_sessions SET abort_requested = 0 {where}", id=session_id, holder=holder)

    def delete(self, session_id: str, holder: str) -> None:
        statements = [f"DELETE FROM yiemagent_sessions WHERE {MINE}"]
        if not self.why_not_extended():  # jobs with no anchor do not go by themselves
            jobs = f"DELETE FROM yiemagent_jobs WHERE session_id = :id AND {IS_MINE}"
            statements = [f"UPDATE yiemagent_sessions SET holder = holder WHERE {MINE}", jobs, *statements]
        self._execute(*statements, id=session_id, holder=holder)

    def expire(self, older_than: float) -> int:
        return self.expire_prefix(None, older_than)

    def expire_prefix(self, prefix: str | None, older_than: float) -> int:
        """In small transactions with pauses between them, so that other conversations go on meanwhile."""
        ((now,),) = self._rows("SELECT $now")
        is_old = "updated <= :cutoff AND held_until <= $now" + (" AND $prefix = :prefix" if prefix else "")
        if not self.why_not_extended():
            is_old += f" AND NOT {has_work('id')}"
        batch = f"SELECT id FROM yiemagent_sessions WHERE {is_old} LIMIT {_EXPIRE_BATCH} $skip_locked"
        statement, removed = f"DELETE FROM yiemagent_sessions WHERE id IN ({batch})", 0
        while True:
            began = time.monotonic()
            count = self._execute(statement, cutoff=max(now - older_than, -1), prefix=prefix)[0].changed
            removed += count
            if count < _EXPIRE_BATCH:
                return removed
            time.sleep(time.monotonic() - began)
