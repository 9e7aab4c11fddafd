"""The one thread in a process that looks after all that is held or watched in a store.

It renews the leases that are due, passes on abort requests, and tells watchers when their conversation has changed.
With the second protocol that takes one statement for each of those jobs, however many conversations there are. The
thread starts on demand, and ends when there is nothing left to look after.

Everything depends on this thread, so it waits for nothing but the store. Whatever may call user code is given a thread
of its own. One lock guards the keepers and their sets, and nothing else is done under it.
"""

import threading
import time
from collections import defaultdict
from typing import Protocol

from attrs import define, field

from .._base.cancel import CancelScope
from .._base.fork import PerProcess, this_process
from .._base.logs import log
from .._base.threads import Event, guarded, start_thread
from ._backend import Backend
from .extended import Status

_TICK = 0.025
_POLL_FOR_HOLDERS = 0.25
_POLL_FOR_WATCHERS = 0.08


class Held(Protocol):
    """A lease, as its keeper sees it. The three methods may wait for nothing but the store."""

    session_id: str
    holder: str
    seconds: float
    renewed: float  # on the monotonic clock

    def on_lost(self) -> None: ...
    def pass_on_abort(self) -> None: ...
    def on_poll(self) -> None: ...


@define(eq=False)
class _Watcher:
    session_id: str
    seen: Status
    news: Status | None = None
    woken: Event = field(factory=Event)


@define
class _Keepers:
    lock: "threading.RLock" = field(factory=lambda: threading.RLock())  # looked up late, as gevent may replace it
    by_store: dict[int, "_Keeper"] = field(factory=dict)


_keepers = PerProcess(_Keepers)


def keep(backend: Backend, lease: Held) -> None:
    _add(backend, lease)


def drop(backend: Backend, member: Held | _Watcher) -> None:
    keepers = _keepers.get()
    with keepers.lock:
        if keeper := keepers.by_store.get(id(backend.store)):
            keeper.members.pop(member, None)


def _add(backend: Backend, member: Held | _Watcher) -> None:
    keepers = _keepers.get()
    with keepers.lock:
        keeper = keepers.by_store.get(id(backend.store)) or _Keeper(backend)
        keepers.by_store[id(backend.store)] = keeper
        keeper.members[member] = None
        is_running = keeper.is_running
    if not is_running:
        start_thread("keeper", keeper.serve)


def wait_for_news(backend: Backend, session_id: str, seen: Status, scope: CancelScope) -> Status | None:
    """Wait until the conversation may differ from `seen`, or needs a worker. None if the caller is to look itself."""
    watcher = _Watcher(session_id, seen)

    def wait() -> Status | None:
        _add(backend, watcher)
        return watcher.news if watcher.woken.wait(scope.time_left()) else seen

    return guarded(wait, lambda: drop(backend, watcher))


def announce(backend: Backend, session_id: str) -> None:
    """This process has written to the conversation, so its own watchers need not wait for the next poll."""
    keepers = _keepers.get()
    with keepers.lock:
        keeper = keepers.by_store.get(id(backend.store))
        members = list(keeper.members) if keeper else []
    for member in members:
        if isinstance(member, _Watcher) and member.session_id == session_id:
            member.woken.set()


class _Keeper:
    def __init__(self, backend: Backend) -> None:
        self.members: dict[Held | _Watcher, None] = {}
        self.is_running = False
        self._backend = backend
        self._polled = time.monotonic()

    def serve(self) -> None:
        keepers, process, is_failing = _keepers.get(), this_process(), False
        with keepers.lock:
            if self.is_running:  # racing callers may each have started a thread
                return
            self.is_running = True
        while True:
            time.sleep(_TICK)
            process.park_if_forked()
            with keepers.lock:
                if not (members := list(self.members)):
                    del keepers.by_store[id(self._backend.store)]
                    return
            try:
                leases = [each for each in members if not isinstance(each, _Watcher)]
                self._renew(leases)
                self._poll(leases, [each for each in members if isinstance(each, _Watcher)])
                is_failing = False
            except Exception as error:  # the store checks the holder of each write, so going on is safe
                if not is_failing:
                    log.warning("Could not renew or watch the open conversations: %s", error)
                is_failing = True
                time.sleep(_POLL_FOR_HOLDERS)

    def _renew(self, leases: list[Held]) -> None:
        now = time.monotonic()
        if all(now - lease.renewed < lease.seconds / 4 for lease in leases):
            return
        # Those that are half way to being due go along, so that leases fall into step and share their statements.
        by_length: dict[float, list[Held]] = defaultdict(list)
        for lease in leases:
            if now - lease.renewed >= lease.seconds / 8:
                by_length[lease.seconds].append(lease)
        for seconds, due in by_length.items():
            if store := self._backend.for_leases():
                held = store.renew_all({lease.session_id: lease.holder for lease in due}, seconds)
            else:
                held = {each.holder for each in due if self._backend.store.renew(each.session_id, each.holder, seconds)}
            for lease in due:
                lease.renewed = now
                if lease.holder not in held:
                    lease.on_lost()

    def _poll(self, leases: list[Held], watchers: list[_Watcher]) -> None:
        if time.monotonic() - self._polled < (_POLL_FOR_WATCHERS if watchers else _POLL_FOR_HOLDERS) - _TICK / 2:
            return
        self._polled = time.monotonic()
        statuses = {}
        if store := self._backend.extended() if watchers else self._backend.for_leases():
            statuses = store.poll({each.session_id for each in leases} | {each.session_id for each in watchers})
        for lease in leases:
            status = statuses.get(lease.session_id)
            if status is not None and status.holder != lease.holder:
                lease.on_lost()
                continue
            if status is None or status.abort_requested:
                lease.pass_on_abort()
            lease.on_poll()
        for watcher in watchers:
            news, seen = statuses[watcher.session_id], watcher.seen
            needs_worker = news.has_work and not news.is_held
            if needs_worker or (news.last_event, news.has_work) != (seen.last_event, seen.has_work):
                watcher.news = news
                watcher.woken.set()
