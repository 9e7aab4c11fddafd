"""The store on PostgreSQL, for workers on several machines."""

import math
import re
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

from .._base.fork import PerProcess, importing
from .._base.threads import LockBusyError, holding
from ._sql import READ_VERSION, TABLES, TOUCH, Rows, SQLStore, check_version, checked_timeout
from .store import StoreError

if TYPE_CHECKING:
    import psycopg

_NOW = "date_part('epoch', clock_timestamp())"
_ONE_MAKER_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('yiemagent_format'))"


@cache
def _in_dialect(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement).replace("$now", _NOW)


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connection: psycopg.Connection[Any] | None = None


class PostgresStore(SQLStore):
    """Conversations in three `yiemagent_` tables, which it makes on first use, over one connection in each process.

    `timeout` bounds connecting and each statement.
    """

    _APPEND = (
        f"""WITH held AS ({TOUCH} RETURNING id),
        added AS (INSERT INTO yiemagent_records SELECT id, :position, :record FROM held ON CONFLICT DO NOTHING)
        SELECT id FROM held""",
    )

    def __init__(self, dsn: str, *, timeout: float = 10) -> None:
        try:
            with importing():
                import psycopg
        except ImportError as error:
            raise ImportError("PostgresStore needs psycopg 3: install yiemagent with its postgres extra") from error
        try:
            self._options: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(dsn)
        except psycopg.Error:  # its message quotes the string, password and all
            raise ValueError("dsn is not a connection string such as postgresql://user:password@host/name") from None
        self._timeout = checked_timeout(timeout)
        self._connections = PerProcess(_Connection)

    def __repr__(self) -> str:
        where = [f"{key}={self._options[key]!r}" for key in ("host", "port", "dbname") if key in self._options]
        return f"PostgresStore({', '.join(where)})"

    def close(self) -> None:
        if own := self._connections.peek():
            with own.lock:
                if own.connection is not None:
                    own.connection.close()

    def _execute(self, *statements: str, **values: Any) -> tuple[int, Rows]:
        import psycopg

        (statement,) = statements
        own = self._connections.get()

        def execute() -> tuple[int, Rows]:
            if own.connection is not None and not own.connection.closed:
                try:
                    return _run(own.connection, statement, values)
                except psycopg.OperationalError:
                    # The server may have dropped an idle connection. Every statement here is safe to repeat.
                    if not own.connection.closed:
                        raise
            own.connection = self._connect()
            return _run(own.connection, statement, values)

        try:
            return holding(own.lock, self._timeout, execute)
        except LockBusyError:
            busy = f"{self!r} stayed busy for {self._timeout} s. Check the server, or give a longer timeout."
            raise StoreError(busy) from None
        except psycopg.Error as error:
            raise StoreError(f"{self!r} failed: {str(error).strip()}") from error

    def _connect(self) -> "psycopg.Connection[Any]":
        import psycopg

        seconds, milliseconds = math.ceil(self._timeout), math.ceil(self._timeout * 1000)
        options = {"connect_timeout": seconds, "keepalives_idle": seconds, "tcp_user_timeout": milliseconds}
        dsn = psycopg.conninfo.make_conninfo("", **(options | self._options))
        # No prepared statements, which a pooler in transaction mode would lose.
        connection = psycopg.connect(dsn, autocommit=True, prepare_threshold=None)
        try:
            connection.execute("SELECT set_config('statement_timeout', %s, false)", [str(milliseconds)])
            if connection.execute("SELECT to_regclass('yiemagent_format')").fetchall() == [(None,)]:
                connection.execute(";".join((_ONE_MAKER_AT_A_TIME, *TABLES)))
            check_version(connection.execute(READ_VERSION).fetchall()[0][0], repr(self))
        except BaseException:
            connection.close()
            raise
        return connection


def _run(connection: "psycopg.Connection[Any]", statement: str, values: dict[str, Any]) -> tuple[int, Rows]:
    import psycopg

    try:
        cursor = connection.execute(_in_dialect(statement), values)
    except psycopg.Error:
        raise
    except BaseException:  # an interrupt or a gevent timeout leaves the statement's reply unread
        connection.close()
        raise
    return cursor.rowcount, cursor.fetchall() if cursor.description else []
