"""The tables of the SQL stores, as far as SQLite and PostgreSQL agree. A `$word` is filled in for each.

The first three are release 0.9's, and must stay as they are: during a rolling deploy its workers still use them, and
they refuse a database whose `yiemagent_format` is not 1. So newer tables are only ever added beside them. Each refers
to `yiemagent_sessions`, so that a delete by either release takes their rows along.

The first migration of `yiemagent.django` runs these statements. So whatever is added needs a tuple of its own here, and
a new migration there.
"""

from collections.abc import Callable

from .store import StoreError

LAYOUT_VERSION = 1
READ_VERSION = "SELECT max(version) FROM yiemagent_format"
# `$prefix` in each database. Queries use the index on it only if they spell it the same.
OWNER_PREFIX = {"sqlite": "substr(id, 1, instr(id, '/'))", "postgresql": "substr(id, 1, strpos(id, '/'))"}

# A database calls this on connecting, with the reason why the added tables cannot be used, or else None.
SetUp = Callable[[object], None]

FIRST_TABLES = (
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

ADDED_TABLE_NAMES = ("yiemagent_derived", "yiemagent_jobs", "yiemagent_events")
ADDED_TABLES = (
    "CREATE INDEX IF NOT EXISTS yiemagent_sessions_updated ON yiemagent_sessions (updated, id)",
    "CREATE INDEX IF NOT EXISTS yiemagent_sessions_owner ON yiemagent_sessions ($prefix, updated, id)",
    # What speeds up loading and listing. It may be emptied at any time, and is then rebuilt from the records.
    """CREATE TABLE IF NOT EXISTS yiemagent_derived (
        session_id TEXT NOT NULL REFERENCES yiemagent_sessions (id) ON DELETE CASCADE,
        name TEXT NOT NULL,
        covered INTEGER NOT NULL,
        value TEXT NOT NULL,
        PRIMARY KEY (session_id, name)
    )""",
    # `anchor` repeats `session_id`, but is NULL for a job that waits in a conversation with no records. A 0.9 worker
    # removes such a conversation's row whenever it has opened and closed it, and that must not take the job along.
    """CREATE TABLE IF NOT EXISTS yiemagent_jobs (
        session_id TEXT NOT NULL,
        name TEXT NOT NULL,
        anchor TEXT REFERENCES yiemagent_sessions (id) ON DELETE CASCADE,
        number BIGINT NOT NULL,
        lane TEXT NOT NULL,
        state TEXT NOT NULL,
        aborted INTEGER NOT NULL,
        after_event BIGINT NOT NULL,
        note TEXT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (session_id, name)
    )""",
    "CREATE INDEX IF NOT EXISTS yiemagent_jobs_anchor ON yiemagent_jobs (anchor)",
    "CREATE INDEX IF NOT EXISTS yiemagent_jobs_open ON yiemagent_jobs (session_id, number) WHERE state <> 'done'",
    """CREATE TABLE IF NOT EXISTS yiemagent_events (
        session_id TEXT NOT NULL REFERENCES yiemagent_sessions (id) ON DELETE CASCADE,
        number BIGINT NOT NULL,
        expires DOUBLE PRECISION,
        events TEXT NOT NULL,
        PRIMARY KEY (session_id, number)
    )""",
    "CREATE INDEX IF NOT EXISTS yiemagent_events_expires ON yiemagent_events (expires) WHERE expires IS NOT NULL",
)


def check_version(version: object, where: str) -> None:
    if version != LAYOUT_VERSION:
        newer = isinstance(version, int) and version > LAYOUT_VERSION
        advice = "a newer yiemagent wrote it, so upgrade" if newer else "it is damaged, so restore it from a backup"
        raise StoreError(f"{where} has format version {version!r}, and this release reads {LAYOUT_VERSION}: {advice}.")
