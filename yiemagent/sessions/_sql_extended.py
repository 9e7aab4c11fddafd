"""The `ExtendedStore` protocol in SQL. A list goes into a statement as one JSON value, so its length changes no SQL."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from attrs import asdict

from .._base.jsonable import to_compact_json
from ._sql import ACQUIRE, CAN_RUN, IS_MINE, MINE, REQUEST_ABORT, SQLStore, has_work
from .extended import Derived, Listed, Loaded, Status, StoredJob

EVENTS_KEPT = 300  # seconds after the end of their run

_SNAPSHOT = "FROM yiemagent_derived WHERE session_id = :id AND name = 'snapshot'"
_LAST_ENDED_EVENT = """coalesce((SELECT number FROM yiemagent_events WHERE session_id = :id AND expires IS NOT NULL
    ORDER BY number DESC LIMIT 1), 0)"""
_JOBS = "SELECT name, lane, body, note, state, aborted, after_event FROM yiemagent_jobs WHERE session_id = :id"
_OPEN_JOBS = "FROM yiemagent_jobs WHERE session_id = :id AND state <> 'done'"
_PRUNE_EVENTS = """DELETE FROM yiemagent_events WHERE (session_id, number) IN
    (SELECT session_id, number FROM yiemagent_events WHERE expires < $now LIMIT 2000 $skip_locked)"""


def _load(condition: str) -> str:
    return f"""SELECT -1, value {_SNAPSHOT} AND {condition}
        UNION ALL SELECT position, record FROM yiemagent_records
        WHERE session_id = :id AND position >= coalesce((SELECT covered - 1 {_SNAPSHOT}), 0) AND {condition}
        ORDER BY 1"""


def _record_count(session_id: str) -> str:
    return f"coalesce((SELECT max(position) + 1 FROM yiemagent_records WHERE session_id = {session_id}), 0)"


def _loaded(rows: list[tuple[Any, ...]]) -> Loaded:
    snapshot = rows.pop(0)[1] if rows and rows[0][0] < 0 else None
    return Loaded(snapshot, [record for _, record in rows])


def _job(row: tuple[Any, ...]) -> StoredJob:
    name, lane, body, note, state, aborted, after_event = row
    return StoredJob(name, lane, body, note, state, bool(aborted), after_event)


def _list(items: Iterable[str]) -> str:
    return to_compact_json(list(items))


class ExtendedSQLStore(SQLStore):
    def load(self, session_id: str) -> Loaded:
        return _loaded(self._rows(_load("1 = 1"), id=session_id))

    def acquire_and_load(self, session_id: str, holder: str, lease: float) -> Loaded | None:
        statements = (ACQUIRE, "COMMIT", _load(IS_MINE))
        taken, loaded = self._execute(*statements, durable=False, id=session_id, holder=holder, lease=lease)
        return _loaded(loaded.rows) if taken.changed else None

    def read_last(self, session_id: str, count: int) -> tuple[int, list[str]]:
        statement = "SELECT position, record FROM yiemagent_records WHERE session_id = :id ORDER BY 1 DESC LIMIT :count"
        rows = self._rows(statement, id=session_id, count=count)[::-1]
        return rows[0][0] if rows else 0, [record for _, record in rows]

    def read_derived(self, session_id: str, names: Collection[str]) -> dict[str, str]:
        statement = "SELECT name, value FROM yiemagent_derived WHERE session_id = :id AND name IN ($names)"
        return dict(self._rows(statement, id=session_id, names=_list(names)))

    def save_and_release(self, session_id: str, holder: str, derived: Derived | None) -> bool:
        statements, values = list(self._release()), dict[str, Any](id=session_id, holder=holder)
        if derived is not None:
            statements.append(f"""
                INSERT INTO yiemagent_derived AS d (session_id, name, covered, value)
                SELECT :id, key, :covered, value FROM $pairs
                WHERE EXISTS (SELECT 1 FROM yiemagent_records
                    WHERE session_id = :id AND position = :covered - 1 AND record = :last)
                {f"AND EXISTS (SELECT 1 {_SNAPSHOT})" if derived.needs_snapshot else ""}
                ON CONFLICT (session_id, name) DO UPDATE SET covered = excluded.covered, value = excluded.value
                WHERE d.covered <= excluded.covered OR excluded.covered = {_record_count(":id")}""")
            pairs = to_compact_json(derived.values)
            values |= {"covered": derived.records_covered, "last": derived.last_record, "pairs": pairs}
        return bool(self._execute(*statements, f"SELECT {has_work(':id')}", durable=False, **values)[-1].rows[0][0])

    def list_page(self, prefix: str | None, limit: int, before: tuple[float, str] | None) -> list[Listed]:
        updated, last_id = before or (0, "")
        statement = f"""
            SELECT id, updated, pending, {_record_count("id")},
                EXISTS (SELECT 1 FROM yiemagent_jobs WHERE session_id = id),
                (SELECT value FROM yiemagent_derived
                    WHERE session_id = id AND name = 'info' AND covered = {_record_count("id")})
            FROM yiemagent_sessions
            WHERE {"$prefix = :prefix" if prefix else "1 = 1"}
            {"AND (updated, id) < (CAST(:updated AS DOUBLE PRECISION), :id)" if before else ""}
            ORDER BY updated DESC, id DESC LIMIT :count"""
        rows = self._rows(statement, prefix=prefix, updated=updated, id=last_id, count=limit)
        return [Listed(name, at, bool(waits), count, bool(jobs), info) for name, at, waits, count, jobs, info in rows]

    def renew_all(self, holders: Mapping[str, str], lease: float) -> set[str]:
        ours = "id IN ($names) AND holder IN (SELECT value FROM $pairs)"
        renew = f"UPDATE yiemagent_sessions SET held_until = $now + :lease WHERE {ours}"
        values = {"names": _list(holders), "pairs": to_compact_json(holders), "lease": lease}
        _, held = self._execute(renew, f"SELECT holder FROM yiemagent_sessions WHERE {ours}", durable=False, **values)
        return {holder for (holder,) in held.rows}

    def poll(self, session_ids: Collection[str]) -> dict[str, Status]:
        statement = f"""
            SELECT wanted.value, holder, held_until > $now, abort_requested, {has_work("wanted.value")},
                (SELECT max(number) FROM yiemagent_events WHERE session_id = wanted.value), $now
            FROM ($names) AS wanted LEFT JOIN yiemagent_sessions ON id = wanted.value"""
        return {
            name: Status(holder, bool(is_held), bool(abort), bool(work), last_event or 0, now)
            for name, holder, is_held, abort, work, last_event, now in self._rows(statement, names=_list(session_ids))
        }

    def add_job(self, session_id: str, job: StoredJob, slots: int, record_count: int | None) -> StoredJob | None:
        has_room = f"(SELECT count(*) {_OPEN_JOBS} AND lane = :lane AND state = 'waiting') < :slots"
        if job.lane == "decision":
            has_room = f"NOT EXISTS (SELECT 1 {_OPEN_JOBS} AND lane = :lane) AND {_record_count(':id')} = :records"
        *_, found = self._execute(
            """INSERT INTO yiemagent_sessions (id, held_until, updated) VALUES (:id, 0, $now)
                ON CONFLICT (id) DO UPDATE SET updated = $now""",
            f"""INSERT INTO yiemagent_jobs
                SELECT :id, :name, (SELECT session_id FROM yiemagent_records WHERE session_id = :id AND position = 0),
                    (SELECT coalesce(max(number), 0) + 1 {_OPEN_JOBS}), :lane, 'waiting', 0, {_LAST_ENDED_EVENT},
                    :note, :body
                WHERE {has_room} ON CONFLICT DO NOTHING""",
            "COMMIT",
            f"{_JOBS} AND name = :name",
            id=session_id,
            slots=slots,
            records=record_count,
            **asdict(job),
        )
        return _job(found.rows[0]) if found.rows else None

    def read_jobs(self, session_id: str, *, name: str | None = None, done: bool = False) -> list[StoredJob]:
        which = "AND name = :name" if name else "" if done else "AND state <> 'done'"
        return [_job(row) for row in self._rows(f"{_JOBS} {which} ORDER BY number", id=session_id, name=name)]

    def write_run(
        self, session_id: str, holder: str, events: Sequence[tuple[int, str]], jobs: Sequence[StoredJob]
    ) -> bool:
        statements = [f"UPDATE yiemagent_sessions SET holder = holder WHERE {MINE}"]
        values: dict[str, Any] = {"id": session_id, "holder": holder, "pairs": to_compact_json(dict(events))}
        if events:
            statements.append(f"""INSERT INTO yiemagent_events (session_id, number, events)
                SELECT :id, CAST(key AS BIGINT), value FROM $pairs WHERE {IS_MINE} ON CONFLICT DO NOTHING""")
        for at, job in enumerate(jobs):
            statements.append(f"""UPDATE yiemagent_jobs SET state = :state{at}, note = :note{at}, body = :body{at}
                WHERE session_id = :id AND name = :name{at} AND {IS_MINE}""")
            values |= {f"{field}{at}": value for field, value in asdict(job).items()}
        if ends_run := any(job.state == "done" for job in jobs):
            statements.append(f"""UPDATE yiemagent_events SET expires = $now + {EVENTS_KEPT}
                WHERE session_id = :id AND expires IS NULL AND {IS_MINE}""")
            statements.append(_PRUNE_EVENTS)
        if jobs:  # from now on the conversation has records, or has jobs that are done
            names = ", ".join(f":name{at}" for at in range(len(jobs)))
            statements.append(f"""UPDATE yiemagent_jobs SET anchor = :id WHERE session_id = :id AND {IS_MINE}
                AND (name IN ({names}) AND state = 'done' OR state <> 'done' AND {_record_count(":id")} > 0)""")
        return self._changes(*statements, durable=ends_run, **values)

    def read_events(self, session_id: str, start: int) -> list[tuple[int, str]]:
        statement = """SELECT number, events FROM yiemagent_events
            WHERE session_id = :id AND number >= :start ORDER BY number LIMIT 500"""
        return self._rows(statement, id=session_id, start=start)

    def last_ended_event(self, session_id: str) -> int:
        return int(self._rows(f"SELECT {_LAST_ENDED_EVENT}", id=session_id)[0][0])

    def abort_job(self, session_id: str, *, every: bool = False) -> bool:
        is_held = "EXISTS (SELECT 1 FROM yiemagent_sessions WHERE id = :id AND held_until > $now)"
        next_job = f"""SELECT name FROM yiemagent_jobs AS j WHERE session_id = :id AND {CAN_RUN}
            ORDER BY state = 'waiting', lane <> 'decision', lane <> 'input', number LIMIT 1"""
        _, *marked = self._execute(
            "UPDATE yiemagent_sessions SET holder = holder WHERE id = :id",
            REQUEST_ABORT,
            f"""UPDATE yiemagent_jobs SET aborted = 1 WHERE session_id = :id AND state <> 'done'
                AND (:every = 1 OR state = 'running' OR NOT {is_held} AND name = ({next_job}))""",
            id=session_id,
            every=int(every),
        )
        return any(each.changed for each in marked)

    def ids_with_work(self) -> list[str]:
        """It also prunes old events, which otherwise only the end of a run does."""
        self._execute(_PRUNE_EVENTS, durable=False)
        statement = f"""SELECT DISTINCT session_id FROM yiemagent_jobs AS j WHERE {CAN_RUN}
            AND NOT EXISTS (SELECT 1 FROM yiemagent_sessions WHERE id = j.session_id AND held_until > $now)"""
        return [session_id for (session_id,) in self._rows(statement)]
