"""The store on PostgreSQL, for workers on several machines."""

import math
import re
from functools import cache
from typing import TYPE_CHECKING, Any

from .._base.fork import importing
from ._sql import READ_VERSION, TABLES, TOUCH, Connection, Rows, SQLStore, check_version
from .store import StoreError

if TYPE_CHECKING:
    import psycopg

_NOW = "date_part('epoch', clock_timestamp())"
_ONE_MAKER_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('yiemagent_format'))"


@cache
def _in_dialect(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement).replace("$now", _NOW)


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
        super().__init__(timeout)

    def __repr__(self) -> str:
        where = [f"{key}={self._options[key]!r}" for key in ("host", "port", "dbname") if key in self._options]
        return f"PostgresStore({', '.join(where)})"

    def _execute_on(self, connection: Connection, statements: tuple[str, ...], values: Any) -> tuple[int, Rows]:
        import psycopg

        (statement,) = statements
        try:
            if connection.opened is not None and not connection.opened.closed:
                try:
                    return _run(connection.opened, statement, values)
                except psycopg.OperationalError:
                    # The server may have dropped an idle connection. Every statement here is safe to repeat.
                    if not connection.opened.closed:
                        raise
            connection.opened = self._connect()
            return _run(connection.opened, statement, values)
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
