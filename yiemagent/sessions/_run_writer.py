"""A worker's writes, which outlast a store that fails for a while.

Each write takes the run's new steps, its events and its moved rows, and brings back the conversation's status. One
that fails is tried again for as long as the lease can hold. So a payment's receipt is not lost to a short outage, and
the outage costs the run no takeover.

The run's own thread writes at each step. While the model streams, a thread of this writer's sends the text. `_writing`
keeps their batches of events in order, and is taken before the lease's lock.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._base.fork import this_process
from .._base.logs import log
from .._base.threads import Event, guarded, start_thread
from ..errors import AgentError
from ..limits import backoff
from ._event_log import EventLog
from ._lease import Lease
from .store import Change, StoreError, WriteRefusedError

T = TypeVar("T")

_FLUSH_EVERY = 0.1  # seconds
_LONGEST_PAUSE = 0.5  # seconds between two tries
_REFUSAL_PATIENCE = 5  # seconds for which a write must fail, before the write itself is suspected
_LEASES_TO_LINGER = 10


class RunWriter:
    """`on_refusal` is called when a write keeps failing although the store answers. It may raise, to end the tries."""

    def __init__(self, lease: Lease, event_log: EventLog, on_refusal: Callable[[StoreError], None]) -> None:
        self.has_given_up = False  # on a store that stayed away
        self._lease = lease
        self._log = event_log
        self._on_refusal = on_refusal
        self._writing = threading.RLock()
        self._is_flushing = False
        self._stopped = Event()

    def one_write(self) -> "threading.RLock":
        """Hold this while you tell the lease of things that must be stored together."""
        return self._writing

    def write(self, *, durable: bool = True) -> None:
        with self._writing:
            self.patiently(lambda: self._write_once(durable=durable))

    def let_go(self, *, ends_run: bool, after_lingering: Callable[[], None]) -> None:
        """The last write, which releases the lease.

        If the store stays away, the lease *lingers*: a thread goes on trying for a while. Only in that case is
        `after_lingering` called, once the write has landed or has been given up.
        """
        self._stopped.set()

        def write() -> None:
            self._write_once(release=True, ends_events=ends_run, durable=ends_run)

        def stop_lingering() -> None:
            self._lease.close()
            after_lingering()

        with self._writing:
            if not self._lease.may_hold or self._lease.is_lingering:
                return
            try:
                self.patiently(write)
            except StoreError:
                if self._lease.may_hold:
                    try:
                        self._lease.is_lingering = True
                        start_thread("lease", lambda: guarded(partial(self._linger, write), stop_lingering))
                    except BaseException:  # an interrupt, or the process is out of threads
                        stop_lingering()
                        raise
                raise

    def patiently(self, use_store: Callable[[], T]) -> T:
        """Call it until it succeeds, or until the lease may have lapsed."""
        failures, began, refused_since = 0, time.monotonic(), None
        while True:
            has_reached_the_store = self._lease.renewed > began  # so a failure from here on is no outage
            try:
                return use_store()
            except StoreError as error:
                if not self._lease.can_hold:
                    self.has_given_up = True
                    raise
                if not failures:
                    log.warning("The store failed in a run of %r, which tries again: %s", self._lease.session_id, error)
                if isinstance(error, WriteRefusedError) or has_reached_the_store:
                    refused_since = refused_since or time.monotonic()
                    if time.monotonic() - refused_since > _REFUSAL_PATIENCE:
                        self._on_refusal(error)
            failures += 1
            self._pause(failures)

    def _pause(self, failures: int) -> None:
        process = this_process()
        time.sleep(backoff(failures, min(_LONGEST_PAUSE, self._lease.seconds / 4), first=0.02))
        process.park_if_forked()

    def _write_once(self, *, durable: bool, release: bool = False, ends_events: bool = False) -> None:
        with self._writing:
            events = self._log.unwritten()
            self._lease.write(Change(events=events, ends_events=ends_events, release=release, durable=durable))
            self._log.mark_written()

    def _linger(self, write: Callable[[], None]) -> None:
        """The store checks the holder of each write, so it is safe to go on after the lease has lapsed."""
        deadline = time.monotonic() + _LEASES_TO_LINGER * self._lease.seconds
        while self._lease.may_hold and time.monotonic() < deadline:
            self._pause(failures=10)
            with suppress(AgentError):
                write()

    def flush_if_due(self) -> None:
        """For the keeper. A run whose steps come quickly needs no thread for its events."""
        since = self._log.waiting_since
        if since is not None and not self._is_flushing and time.monotonic() - since > _FLUSH_EVERY / 2:
            start_thread("events", self._flush_now_and_then)
            self._is_flushing = True

    def _flush_now_and_then(self) -> None:
        process = this_process()
        while self._lease.may_hold and process.is_current:
            try:
                with self._writing:
                    if self._log.waiting_since is not None and not self._stopped.is_set():
                        self._write_once(durable=False)
            except AgentError as error:  # the events are kept, and the run's next step will tell
                log.debug("Could not store a run's events: %s", error)
            if self._stopped.wait(_FLUSH_EVERY):
                return
