"""A store such as a user would write: from the public names and the protocols' docstrings alone, with no SQL."""

import threading
import time
from dataclasses import dataclass, field
from functools import wraps

from yiemagent.sessions import Listed, Loaded, Status, StoredJob

LANES = ["decision", "input", "follow-up"]


@dataclass
class Chat:
    updated: float = field(default_factory=time.time)
    holder: str | None = None
    held_until: float = 0
    abort_requested: bool = False
    pending: bool = False
    records: list = field(default_factory=list)
    derived: dict = field(default_factory=dict)  # name: (records covered, text)
    jobs: dict = field(default_factory=dict)  # name: the fields of a StoredJob
    events: dict = field(default_factory=dict)
    last_ended: int = 0

    @property
    def is_held(self):
        return self.held_until > time.time()

    def jobs_in(self, *states):
        return [job for job in self.jobs.values() if job["state"] in states]

    def work(self):
        can_start = [job for job in self.jobs_in("waiting") if job["lane"] == "decision" or not self.pending]
        return self.jobs_in("running") + sorted(can_start, key=lambda job: LANES.index(job["lane"]))


def atomic(cls):
    def locked(method):
        @wraps(method)
        def call(self, *given, **named):
            with self._lock:
                return method(self, *given, **named)

        return call

    for name, method in list(vars(cls).items()):
        if not name.startswith("_"):
            setattr(cls, name, locked(method))
    return cls


@atomic
class OwnStore:
    def __init__(self):
        self._chats, self._lock = {}, threading.RLock()

    def _chat(self, session_id):
        return self._chats.get(session_id) or Chat()

    def acquire(self, session_id, holder, lease):
        chat = self._chats.setdefault(session_id, Chat())
        if chat.is_held and chat.holder != holder:
            return False
        chat.holder, chat.abort_requested = holder, False
        return self.renew(session_id, holder, lease)

    def renew(self, session_id, holder, lease):
        if is_holder := (chat := self._chat(session_id)).holder == holder:
            chat.held_until = time.time() + lease
        return is_holder

    def release(self, session_id, holder):
        if (chat := self._chat(session_id)).holder == holder:
            chat.holder, chat.held_until = None, 0
            if not chat.records and not chat.jobs:
                del self._chats[session_id]

    def append(self, session_id, holder, lease, index, record, pending):
        if is_holder := self.renew(session_id, holder, lease):
            chat = self._chats[session_id]
            chat.records += [record] if index == len(chat.records) else []
            chat.pending, chat.updated = pending, time.time()
        return is_holder

    def read(self, session_id):
        return list(self._chat(session_id).records)

    def pending_ids(self):
        return [row.session_id for row in reversed(self.list_page(None, len(self._chats), None)) if row.pending]

    def request_abort(self, session_id):
        if is_held := (chat := self._chat(session_id)).is_held:
            chat.abort_requested = True
        return is_held

    def take_abort(self, session_id, holder):
        if is_asked := (chat := self._chat(session_id)).holder == holder and chat.abort_requested:
            chat.abort_requested = False
        return is_asked

    def delete(self, session_id, holder):
        if self._chat(session_id).holder == holder:
            del self._chats[session_id]

    def expire(self, older_than):
        return self.expire_prefix(None, older_than)

    def why_not_extended(self):
        return None

    def load(self, session_id):
        covered, snapshot = self._chat(session_id).derived.get("snapshot", (1, None))
        return Loaded(snapshot=snapshot, records=self.read(session_id)[covered - 1 :])

    def acquire_and_load(self, session_id, holder, lease):
        return self.load(session_id) if self.acquire(session_id, holder, lease) else None

    def read_last(self, session_id, count):
        first = max(len(records := self.read(session_id)) - count, 0)
        return first, records[first:]

    def read_derived(self, session_id, names):
        return {name: text for name, (_, text) in self._chat(session_id).derived.items() if name in names}

    def save_and_release(self, session_id, holder, derived):
        chat = self._chat(session_id)
        covered = derived and derived.records_covered
        fits = derived and chat.records[covered - 1 : covered] == [derived.last_record]
        if fits and (not derived.needs_snapshot or "snapshot" in chat.derived):
            for name, text in derived.values.items():
                if chat.derived.get(name, (0,))[0] <= covered:
                    chat.derived[name] = covered, text
        self.release(session_id, holder)
        return bool(chat.work())

    def list_page(self, prefix, limit, before):
        places = [(chat.updated, name) for name, chat in self._chats.items() if name.startswith(prefix or "")]
        page = sorted((place for place in places if before is None or place < before), reverse=True)[:limit]
        return [self._listed(name, self._chats[name]) for _, name in page]

    def _listed(self, name, chat):
        covered, info = chat.derived.get("info", (0, None))
        return Listed(
            session_id=name,
            updated=chat.updated,
            pending=chat.pending,
            record_count=len(chat.records),
            has_jobs=bool(chat.jobs),
            info=info if covered == len(chat.records) else None,
        )

    def expire_prefix(self, prefix, older_than):
        rows = self.list_page(prefix, len(self._chats), None)
        old = [row.session_id for row in rows if row.updated <= time.time() - older_than]
        idle = [name for name in old if not self._chats[name].is_held and not self._chats[name].work()]
        return len([self._chats.pop(name) for name in idle])

    def renew_all(self, holders, lease):
        return {holder for name, holder in holders.items() if self.renew(name, holder, lease)}

    def poll(self, session_ids):
        return {
            name: Status(
                holder=chat.holder,
                is_held=chat.is_held,
                abort_requested=chat.abort_requested,
                has_work=bool(chat.work()),
                last_event=max(chat.events, default=0),
                now=time.time(),
            )
            for name, chat in zip(session_ids, map(self._chat, session_ids), strict=True)
        }

    def add_job(self, session_id, job, slots, record_count):
        chat = self._chats.setdefault(session_id, Chat())
        chat.updated = time.time()
        if job.lane == "decision":
            lanes = [each["lane"] for each in chat.jobs_in("waiting", "running")]
            has_room = "decision" not in lanes and len(chat.records) == record_count
        else:
            has_room = [each["lane"] for each in chat.jobs_in("waiting")].count(job.lane) < slots
        if has_room:
            fields = {name: getattr(job, name) for name in ("name", "lane", "body", "note", "state")}
            chat.jobs.setdefault(job.name, fields | {"after_event": chat.last_ended})
        return next(iter(self.read_jobs(session_id, name=job.name)), None)

    def read_jobs(self, session_id, *, name=None, done=False):
        jobs = [StoredJob(**each) for each in self._chat(session_id).jobs.values()]
        return [job for job in jobs if (job.name == name if name else done or job.state != "done")]

    def write_run(self, session_id, holder, events, jobs):
        if (chat := self._chat(session_id)).holder != holder:
            return False
        chat.events = dict(events) | chat.events
        for job in jobs:
            chat.jobs[job.name].update(state=job.state, note=job.note, body=job.body)
        if any(job.state == "done" for job in jobs):
            chat.last_ended = max(chat.events, default=0)
        return True

    def read_events(self, session_id, start):
        """It stops as early as it may."""
        return sorted(each for each in self._chat(session_id).events.items() if each[0] >= start)[:1]

    def last_ended_event(self, session_id):
        return self._chat(session_id).last_ended

    def abort_job(self, session_id, *, every=False):
        chat, is_held = self._chat(session_id), self.request_abort(session_id)
        marked = chat.jobs_in("running") or ([] if is_held else chat.work()[:1])
        marked = chat.jobs_in("waiting", "running") if every else marked
        for job in marked:
            job["is_aborted"] = True
        return is_held or bool(marked)

    def ids_with_work(self):
        return [name for name, chat in self._chats.items() if chat.work() and not chat.is_held]
