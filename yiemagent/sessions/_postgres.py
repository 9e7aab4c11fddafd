"""Running the store's SQL on PostgreSQL, through psycopg's pool.

Theory of operation

Each process has at most one pool, made on first use. A call borrows a connection, and sends its whole transaction as
one message, with the values quoted into it by psycopg. So it costs one round trip, the server never waits for a worker
while it holds a lock, and nothing is prepared or set for the session, which a pooler such as PgBouncer would pass on.

When all connections are busy, the calls that wait share one message and one transaction (`_groups.py`). So a crowd
costs fewer round trips and fewer waits for the server's disk, while each call still returns only after its commit. Such
a transaction waits for no lock for more than a moment: it is rolled back instead, and each of its calls goes alone.

When anything goes wrong with a connection (a lost or frozen server, one that has become read-only, an interrupt that
left a reply unread), the whole pool is retired, as its other connections are then suspect too. Calls that are using it
finish, and the next call makes a new one. That begins with a connection of our own, which sets up the tables, and
which fails at once with the real cause, where the pool would only try again in the background.
"""

import math
import re
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from .._base.cancel import CancelScope
from .._base.fork import PerProcess, this_process
from .._base.jsonable import to_compact_json
from .._base.logs import log
from .._base.threads import LockBusyError, holding
from ._groups import Call, Group, Groups
from ._sql import Result, fill_in, is_query
from ._tables import ADDED_TABLE_NAMES, ADDED_TABLES, FIRST_TABLES, OWNER_PREFIX, READ_VERSION, SetUp, check_version
from .store import StoreError

DIALECT = {
    # Unlike `clock_timestamp`, the planner knows that this does not change, and so can use it with an index.
    "now": "date_part('epoch', statement_timestamp())",
    "prefix": OWNER_PREFIX["postgresql"],
    "names": "SELECT value FROM json_array_elements_text(CAST(:names AS json))",
    "pairs": "json_each_text(CAST(:pairs AS json))",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
}
_ONE_MAKER_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('yiemagent_format'))"
_USABLE_TABLES = """SELECT count(*)
    FROM ($names) AS tables, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS use
    WHERE has_table_privilege(to_regclass(value), use)"""
_IDLE_SECONDS = 60
_GROUP_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '50ms'"


@cache
def _in_dialect(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", fill_in(statement, DIALECT))


class _Connection(psycopg.Connection[Any]):
    """A connection that waits for the server only until `scope`'s deadline."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.scope = CancelScope()
        self._process = this_process()

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._until_deadline(gen), *args, **options)

    def _until_deadline(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes an exchange whenever the socket is ready, and also ten times a second when it is not.

        Before 3.2.11 its C code called the socket ready in both cases, which is why no older version will do.
        """
        ready = None
        while True:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value
            ready = yield wanted
            self._process.park_if_forked()
            if not ready and self.scope.expired:
                raise TimeoutError

    def close(self) -> None:
        # Under gevent the pool's workers live on in a forked child, where they would hang up for the parent.
        if self._process.is_current:
            super().close()


class _Pools:
    """One process's pool, if it has one."""

    def __init__(self) -> None:
        self.making = threading.RLock()
        self.groups = Groups()
        self.current: ConnectionPool[_Connection] | None = None

    def retire(self, pool: ConnectionPool[_Connection] | None, patience: float = 0) -> None:
        if pool is not None:
            if self.current is pool:
                self.current = None
            pool.close(patience)


def parse_dsn(dsn: str) -> dict[str, Any]:
    try:
        return psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.Error:  # its message quotes the string, password and all
        raise ValueError("dsn is not a connection string such as postgresql://user:password@host/name") from None


class Database:
    """A database that libpq reaches with the `given` keywords. Errors call it `name`. Statements run as `role`, if any.

    It makes its own tables, unless `if_no_tables` is given. That is then the advice in the error when any is missing.
    """

    def __init__(
        self,
        given: dict[str, Any],
        timeout: float,
        max_connections: int,
        name: str,
        *,
        role: str | None = None,
        if_no_tables: str | None = None,
    ) -> None:
        self.name, self._role, self._if_no_tables = name, role, if_no_tables
        self._timeout, self._max_connections = timeout, max_connections
        seconds = math.ceil(timeout)
        self._dsn = psycopg.conninfo.make_conninfo(
            "", **{"connect_timeout": seconds, "keepalives_idle": seconds} | given
        )
        self._options = {"autocommit": True, "prepare_threshold": None, "cursor_factory": psycopg.ClientCursor}
        self._pools = PerProcess(_Pools)
        weakref.finalize(self, _close, self._pools)

    def close(self) -> None:
        _close(self._pools)

    def execute(
        self, statements: Sequence[str], values: Mapping[str, Any], durable: bool, set_up: SetUp
    ) -> list[Result]:
        scope, call, may_share = CancelScope(self._timeout), Call(statements, values, durable), True

        def lead(group: Group) -> None:
            self._borrow(scope, set_up, lambda lent: self._try_together(lent, group.close()))

        try:
            while call.results is None:
                pools = self._pools.get()
                was_open = pools.current is not None
                try:
                    if may_share and was_open:
                        may_share = False
                        pools.groups.take_part(call, scope, lead)
                    else:
                        self._borrow(scope, set_up, lambda lent: self._run(lent, [call]))
                except psycopg.OperationalError as error:
                    # The server may have dropped a connection while it lay idle. Every statement is safe to repeat.
                    is_stale = isinstance(error, PoolClosed) or (was_open and _is_lost(error))
                    if not is_stale or scope.expired:
                        raise
            return call.results
        except (TimeoutError, LockBusyError, PoolTimeout):
            advice = "Check the server, or give a longer timeout or more max_connections."
            raise StoreError(f"{self.name} got no answer in {self._timeout} s. {advice}") from None
        except psycopg.Error as error:
            raise StoreError(f"{self.name} failed: {str(error).strip()}") from error

    def _borrow(self, scope: CancelScope, set_up: SetUp, use: Callable[[_Connection], object]) -> None:
        pools, connection = self._pools.get(), None
        pool = pools.current or holding(pools.making, scope.time_left(), lambda: self._open_pool(scope, set_up))
        try:
            connection = pool.getconn(scope.time_left())
            connection.scope = scope
            use(connection)
            lent, connection = connection, None
            pool.putconn(lent)
        except PoolTimeout:  # all of its connections are busy, and nothing is wrong with them
            raise
        except BaseException:
            if connection is not None:
                connection.close()
            pools.retire(pool)
            raise

    def _open_pool(self, scope: CancelScope, set_up: SetUp) -> ConnectionPool[_Connection]:
        pools = self._pools.get()
        if (pool := pools.current) is None:
            with closing(_Connection.connect(self._dsn, **self._options)) as connection:  # type: ignore[arg-type]
                connection.scope = scope
                set_up(self._make_tables(connection))
            sizes: dict[str, Any] = {"min_size": 1, "max_size": self._max_connections, "max_idle": _IDLE_SECONDS}
            pool = ConnectionPool(self._dsn, connection_class=_Connection, kwargs=self._options, open=True, **sizes)
            pools.current = pool
        return pool

    def _make_tables(self, connection: _Connection) -> object:
        """Returns the reason, if the tables that 0.10 adds cannot be used."""

        def run(*statements: str) -> Any:
            (results,) = self._run(connection, [Call(statements, {"names": to_compact_json(ADDED_TABLE_NAMES)}, True)])
            return next(iter(results[-1].rows), (None,))[0]

        if self._if_no_tables and run(_USABLE_TABLES) < 4 * len(ADDED_TABLE_NAMES):
            raise StoreError(f"{self.name} does not find its tables, or may not use them. {self._if_no_tables}")
        if run("SELECT to_regclass('yiemagent_format')") is None:
            run(_ONE_MAKER_AT_A_TIME, *FIRST_TABLES)
        check_version(run(READ_VERSION), self.name)
        if run(_USABLE_TABLES) < 4 * len(ADDED_TABLE_NAMES):
            try:
                if run(_ONE_MAKER_AT_A_TIME, *ADDED_TABLES, _USABLE_TABLES) < 4 * len(ADDED_TABLE_NAMES):
                    return "this role may not read and write them"
            except psycopg.Error as error:
                if _is_lost(error):
                    raise
                return error
        return None

    def _try_together(self, connection: _Connection, calls: list[Call]) -> None:
        try:
            self._run(connection, calls)
        except psycopg.Error as error:
            if len(calls) == 1 or connection.broken:
                raise
            log.debug("Calls that shared a transaction will go alone, after: %s", error)
            connection.rollback()

    def _run(self, connection: _Connection, calls: list[Call]) -> list[list[Result]]:
        """Send the calls as one message, and give each its results."""
        cursor: Any = connection.cursor()
        # The server gives up a little before we do, so that it leaves nothing running and can say what held it up.
        opening = ["BEGIN", f"SET LOCAL statement_timeout = {math.ceil((connection.scope.time_left() or 0) * 900) + 1}"]
        if len(calls) > 1:
            opening.append(_GROUP_LOCK_TIMEOUT)
        if not any(call.durable for call in calls):
            opening.append("SET LOCAL synchronous_commit = off")
        if self._role:  # as SET LOCAL, but it takes a quoted value
            opening.append(cursor.mogrify("SELECT set_config('role', %s, true)", [self._role]))

        sent: list[str] = []
        owners: list[list[Result] | None] = []  # for each statement that is sent, where its result belongs
        results: list[list[Result]] = [[] for _ in calls]
        for parts in zip(*(_writes_and_reads(call.statements) for call in calls), strict=True):
            if any(parts):
                sent += opening
                owners += [None] * len(opening)
                for call, statements, own in zip(calls, parts, results, strict=True):
                    if statements:
                        sent.append(cursor.mogrify(";".join(map(_in_dialect, statements)), call.values))
                        owners += [own] * len(statements)
                sent.append("COMMIT")
                owners.append(None)

        cursor.execute(";".join(sent))
        for owner in owners:
            if owner is not None:
                owner.append(Result(cursor.rowcount, cursor.fetchall() if cursor.rownumber is not None else []))
            cursor.nextset()
        for call, own in zip(calls, results, strict=True):
            call.results = own
        return results


def _writes_and_reads(statements: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The statements of a call's transaction, and those that only read once that has let go of its locks."""
    if "COMMIT" in statements:
        at = statements.index("COMMIT")
        return statements[:at], statements[at + 1 :]
    return ((), statements) if len(statements) == 1 and is_query(statements[0]) else (statements, ())


def _is_lost(error: psycopg.Error) -> bool:
    """Whether the connection is gone: the error did not come from the server, or says that it is shutting down."""
    return error.sqlstate is None or error.sqlstate.startswith(("08", "57P"))


def _close(pools: PerProcess[_Pools]) -> None:
    with suppress(RuntimeError):  # a collection may call this on one of the pool's own threads, which cannot be joined
        pools.get().retire(pools.get().current, patience=1)
