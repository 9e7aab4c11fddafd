"""Getting stored runs to workers: `wake`, `work`, the sweep for runs that have none, and closing.

All that matters is in the store, so nothing here needs to be exact. A wake that is lost is made good by the next
watcher or sweep, and one too many finds the conversation held, or with nothing to do.
"""

import atexit
import math
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from .._base.cancel import CancelScope
from .._base.fork import PerProcess
from .._base.logs import log
from .._base.threads import Condition, guarded, start_thread
from .._run.inputs import RunInput
from .._run.waiting import expired
from . import _receipts as receipts
from . import _runs as runs
from ._pool import Pool
from ._setup import Setup
from ._stored_run import StoredRun
from .store import Claim, StoreError, WaitRow

_FIRST_PAUSE = 0.5  # seconds before a conversation that somebody waits on, and that has no worker, is woken again
_PRUNE_EVERY = 60  # seconds
_CLOSE_AT_EXIT = 30  # seconds

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_engines_lock = PerProcess(threading.Lock)


class _Woken(NamedTuple):
    at: float
    pause: float  # until it may be woken again


class _Local:
    """This process's part of an engine. `changed` guards it."""

    def __init__(self) -> None:
        self.changed = Condition()
        self.working: set[object] = set()  # a token for each run in progress
        self.woken: dict[str, _Woken] = {}  # by id, oldest first
        self.waking: set[str] = set()  # ids for which `wake_again` has a call under way
        self.turned_away: dict[str, None] = {}  # ids whose runs could not have this process to themselves, as they came
        self.pool = Pool()
        self.next_prune = 0.0


class Engine:
    """What all the views of one `Sessions` share."""

    def __init__(self, setup: Setup, wake: Callable[[str], object] | None) -> None:
        self.setup = setup
        self._own_wake = wake
        self._local = PerProcess(_Local)
        self._has_warned_of_twin = False
        with _engines_lock.get():
            _engines.add(self)

    # Doing runs

    def work(self, stored_id: str) -> bool:
        """Do the conversation's runs on this thread, one after another."""
        token = object()
        return guarded(partial(self._work_until_done, stored_id, token), partial(self._end_work, token))

    def _work_until_done(self, stored_id: str, token: object) -> bool:
        had_lease = False
        while not self.setup.closing.is_set():
            run = self._run_next(stored_id, token, lambda: None)
            if run is None:
                return had_lease
            had_lease = True
            if not run.has_left_work:
                return True
        if had_lease:
            self.wake(stored_id)
        return had_lease

    def _work_in_pool(self, stored_id: str, free_place: Callable[[], None]) -> None:
        def work() -> None:
            run = self._run_next(stored_id, token, free_place)
            if run is not None and run.has_left_work:
                self.wake(stored_id)

        token = object()
        if not self.setup.closing.is_set():
            guarded(work, partial(self._end_work, token))

    def _run_next(self, stored_id: str, token: object, free_place: Callable[[], None]) -> StoredRun | None:
        """Returns None if another holds the conversation.

        `close` waits until the caller ends the `token`. So what `wake` uses is still open when a run is handed over.
        """

        def leave_behind() -> None:
            free_place()
            if run.has_left_work:
                self.wake(stored_id)
            self._end_work(token)

        local = self._local.get()
        with local.changed:
            local.working.add(token)
        run = StoredRun(self.setup, stored_id, leave_behind)
        _closes_at_exit.get()
        if not run.work():
            return None
        self._keep_the_line_moving(stored_id, run)
        self._prune_if_due()
        return run

    def _keep_the_line_moving(self, stored_id: str, run: StoredRun) -> None:
        """Each run that was alone leaves a place in the line (`_room.py`) for one that was turned away."""
        local = self._local.get()
        with local.changed:
            if run.was_turned_away:
                local.turned_away[stored_id] = None
                return
            local.turned_away.pop(stored_id, None)
            if not run.was_alone or not local.turned_away:
                return
            next_id = next(iter(local.turned_away))
            del local.turned_away[next_id]
        self.wake(next_id)

    def _end_work(self, token: object) -> None:
        local = self._local.get()
        with local.changed:
            local.working.discard(token)
            local.changed.notify_all()

    # Waking

    def wake(self, stored_id: str, pause: float | None = None) -> None:
        """`pause` is how long those who wait are to give this wake, before they try again."""
        local, now = self._local.get(), time.monotonic()
        with local.changed:
            local.woken.pop(stored_id, None)
            local.woken[stored_id] = _Woken(now, pause or _FIRST_PAUSE)
            for oldest in list(islice(local.woken, 2)):  # more than one, so that the dict shrinks
                if now - local.woken[oldest].at > 2 * self.setup.lease_seconds:
                    del local.woken[oldest]
        try:
            (self._own_wake or self.work_in_background)(stored_id)
        except Exception:
            log.exception("wake raised. The message is stored, and a watcher or sessions.recover() will try again")

    def wake_again(self, stored_id: str) -> None:
        """For those who wait on work that has no worker. The pauses double, up to a lease.

        There may be many who wait, and they have deadlines, so `wake` is called on another thread.
        """
        local = self._local.get()

        def is_due() -> bool:
            last = local.woken.get(stored_id)
            has_paused = last is None or time.monotonic() - last.at > last.pause
            return has_paused and stored_id not in local.waking

        def wake() -> None:
            with local.changed:
                if not is_due():  # racing callers may each have started a thread
                    return
                local.waking.add(stored_id)
                last = local.woken.get(stored_id)
            pause = _FIRST_PAUSE if last is None else min(2 * last.pause, self.setup.lease_seconds)
            guarded(partial(self.wake, stored_id, pause), partial(local.waking.discard, stored_id))

        if is_due():
            with suppress(RuntimeError):  # the process is out of threads, and the caller will ask again
                start_thread("wake", wake)

    def work_in_background(self, stored_id: str) -> None:
        if not self.setup.closing.is_set():
            _closes_at_exit.get()  # now, as the process may begin to exit before the worker's thread gets to that
            self._local.get().pool.add(stored_id, self._work_in_pool)

    # Finding runs that have no worker

    def recover(self, prefix: str | None) -> int:
        self.setup.store.prune()
        receipts.tidy_if_possible(self.setup)
        while self._apply_times() == 0 and not self.setup.closing.is_set():  # there may be more than one batch
            pass
        return self._wake_due(prefix)

    def _apply_times(self) -> float:
        """Queue the messages whose time has come, and a run for the waits that have expired.

        Returns the seconds until this is next needed.
        """
        due = self.setup.store.come_due(self.setup.name)
        by_conversation: dict[str, list[WaitRow]] = defaultdict(list)
        for wait in due.waits:
            by_conversation[wait.session_id].append(wait)
        for stored_id, waits in by_conversation.items():
            self._expire(stored_id, waits)
        return math.inf if due.next_in is None else due.next_in

    def _expire(self, stored_id: str, waits: Sequence[WaitRow]) -> None:
        """Like any answer it claims its waits, so of it and a person's, or of two sweeps', exactly one is stored."""
        decisions = {wait.key: expired() for wait in waits}
        given = RunInput(None, request_id=f"deadline-{os.urandom(12).hex()}", decisions=decisions)
        texts = self.setup.texts(stored_id)
        row = runs.queued(texts, stored_id, self.setup.name, given, "decision", None, {})
        self.setup.store.add_run(stored_id, row, texts.new_parts, None, Claim(keys=list(decisions), may_be_late=True))

    def _wake_due(self, prefix: str | None) -> int:
        due = [each for each in self.setup.store.ids_with_work(self.setup.name) if each.startswith(prefix or "")]
        for stored_id in due:
            self.wake(stored_id)
        return len(due)

    def _prune_if_due(self) -> None:
        local = self._local.get()
        if time.monotonic() >= local.next_prune:
            local.next_prune = time.monotonic() + _PRUNE_EVERY
            with suppress(StoreError):  # it is only tidying
                self.setup.store.prune()
                receipts.tidy_if_possible(self.setup)

    def note_use(self) -> None:
        """The sweeps begin with a process's first use, as a thread from import time would be lost in a fork."""
        sweeper = self.setup.sweepers.get()
        if not sweeper.is_running and self._own_wake is None and not self.setup.closing.is_set():
            weakref.finalize(self, sweeper.stop).atexit = False
            sweeper.start(weakref.WeakMethod(self._sweep), self.setup.lease_seconds)

    def _sweep(self) -> float:
        if not any(map(self._is_twin, all_engines())):
            try:
                next_in = self._apply_times()
            finally:  # a deadline that cannot be stored must not keep crashed runs from their workers
                self._wake_due(None)
            self._prune_if_due()
            return next_in
        if not self._has_warned_of_twin:
            self._has_warned_of_twin = True
            log.warning(
                "Two Sessions on %r have different factories and the same name, so neither can tell which crashed runs "
                "and deadlines are its own, and neither looks for them. "
                "Give each a name of its own: Sessions(..., name=...).",
                self.setup.store,
            )
        return math.inf

    def _is_twin(self, other: "Engine") -> bool:
        mine, theirs = self.setup, other.setup
        is_a_worker = other._own_wake is None and not theirs.closing.is_set()
        return (
            is_a_worker and theirs.name == mine.name and theirs.factory != mine.factory and theirs.store == mine.store
        )

    def stop_sweeping(self) -> None:
        """Until the next use."""
        self.setup.sweepers.get().stop()

    # Closing

    def close(self, scope: CancelScope) -> None:
        self.setup.closing.set()
        self.stop_sweeping()
        local = self._local.get()
        if not scope.wait_until(local.changed, lambda: not local.working):
            late = "Some runs did not finish their step in %s s. If the process exits now, they count as crashed"
            log.warning(late, scope.timeout)


def all_engines() -> list[Engine]:
    with _engines_lock.get():
        return list(_engines)


def _close_all() -> None:
    engines, scope = all_engines(), CancelScope(_CLOSE_AT_EXIT)
    for engine in engines:  # all are told first, so that they stop side by side
        engine.setup.closing.set()
    for engine in engines:
        engine.close(scope)


# Handlers run last to first. This one is added at the first run, and so runs before that of the store which it used.
_closes_at_exit = PerProcess(lambda: atexit.register(_close_all))
