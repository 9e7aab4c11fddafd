"""A stored run's events on their way into the store, where any process can watch them.

Events wait in memory, and go out in batches: every tenth of a second, and before each record. So whatever the records
hold, the events have shown. After a crash they may have shown more, and `take_over` puts that right.

An event's number is its cursor. Numbers go up by one, from no less than the store's clock in microseconds, so none
comes again even after the old events or the whole conversation were removed.

The run's threads add events, and a thread of the log's own flushes them. `_lock` guards the events in memory.
`_writing` keeps batches in order, and is taken first.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from attrs import evolve

from .. import events
from .._base.fork import this_process
from .._base.jsonable import from_json
from .._base.logs import log
from .._base.threads import Event, start_thread
from ..messages import Message
from ..results import AgentToolResult
from . import _keeper
from ._backend import Backend
from ._event_codec import dump, load_event
from ._lease import Lease
from ._records import to_stored_json
from .extended import ExtendedStore, Status, StoredJob
from .store import StoreError

_FLUSH_EVERY = 0.1
_DELTAS = (events.TextDeltaEvent, events.ReasoningDeltaEvent)


def read_events(store: ExtendedStore, ids: tuple[str, str], after: int, upto: int) -> Iterator[events.Event]:
    """The events with numbers above `after`, at least as far as `upto` if they are still there."""
    while after < upto and (batches := store.read_events(ids[0], after + 1)):
        for last, text in batches:
            batch = from_json(text)
            for number, dumped in enumerate(batch, last - len(batch) + 1):
                if number > after:
                    yield load_event(dumped, ids[1], number)
        after = batches[-1][0]


def is_stored(store: ExtendedStore, stored_id: str, number: int) -> bool:
    batches = store.read_events(stored_id, number)
    return bool(batches) and batches[0][0] - len(from_json(batches[0][1])) < number


class EventLog:
    def __init__(self, backend: Backend, lease: Lease, status: Status, run_id: str) -> None:
        self.turn: events.TurnStartEvent | None = None  # the latest
        self._backend = backend
        self._store = backend.require("A stored run")
        self._lease = lease
        self._run_id = run_id
        self._last_stored = status.last_event
        self._number = max(status.last_event, int(status.now * 1e6))
        self._waiting: list[events.Event] = []
        self._unwritten: list[tuple[int, str]] = []  # batches, until the store has them
        self._text: list[str] = []
        self._has_started = self._is_in_turn = False
        self._open_calls: dict[str, events.ToolExecStartEvent] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._stopped = Event()

    @property
    def turn_text(self) -> str:
        """What watchers have been shown of the latest turn."""
        with self._lock:
            return "".join(self._text)

    def add(self, event: events.Event) -> None:
        if type(event) is events.RunStartEvent and self._has_started:  # to a watcher, a takeover is the same run
            return
        event = evolve(event, run_id=self._run_id) if event.run_id != self._run_id else event
        with self._lock:
            self._follow(event)
            self._waiting.append(event)

    def _follow(self, event: events.Event) -> None:
        match event:
            case events.RunStartEvent():
                self._has_started = True
            case events.TurnStartEvent():
                self.turn, self._text, self._is_in_turn = event, [], True
            case events.TurnResetEvent():
                self._text = []
            case events.TextDeltaEvent():
                self._text.append(event.text)
            case events.TurnEndEvent():
                self._is_in_turn = False
            case events.ToolExecStartEvent():
                self._open_calls[event.tool_call_id] = event
            case events.ToolExecEndEvent():
                self._open_calls.pop(event.tool_call_id, None)

    def read_back(self) -> None:
        """Learn what the worker before this one has shown."""
        after = self._store.last_ended_event(self._lease.session_id)
        for event in read_events(self._store, (self._lease.session_id, ""), after, self._last_stored):
            self._follow(event)

    def take_over(self, saved: Sequence[Message], text_to_keep: str) -> None:
        """End what that worker left open, and take back text that was never saved. `saved` are the run's messages."""
        self.add(events.RunStartEvent())
        if self.turn_text != text_to_keep or (self._is_in_turn and not text_to_keep):
            if self.turn is not None:
                self.add(events.TurnResetEvent())
            if text_to_keep:
                self.add(events.TextDeltaEvent(text_to_keep))
        if self.turn is not None and self._is_in_turn:
            self.add(events.TurnEndEvent(self.turn.turn, self.turn.model, stop_reason="error"))
        results = {each.tool_call_id: each for each in saved if each.role == "tool"}
        for call_id, start in list(self._open_calls.items()):
            found = results.get(call_id)
            result = (
                AgentToolResult(found.content, is_error=found.is_error) if found else AgentToolResult(is_error=True)
            )
            self.add(events.ToolExecEndEvent(call_id, start.tool_name, result, bool(result.is_error)))

    def start(self) -> None:
        process = this_process()

        def flush_now_and_then() -> None:
            while not self._stopped.wait(_FLUSH_EVERY) and process.is_current:
                try:
                    self.flush()
                except StoreError as error:  # the events are kept, and the run's next record will tell
                    log.debug("Could not store a run's events: %s", error)

        start_thread("events", flush_now_and_then)

    def stop(self) -> None:
        self._stopped.set()

    def flush(self, jobs: Sequence[StoredJob] = (), last: Sequence[events.Event] = ()) -> bool:
        """Write what waits, in one transaction with `jobs` and the `last` events. False if the lease is lost."""
        with self._writing:
            for event in last:
                self.add(event)
            with self._lock:
                waiting, self._waiting = self._waiting, []
            if batch := [dump(event) for event in _joined(waiting)]:
                self._number += len(batch)
                self._unwritten.append((self._number, to_stored_json(batch)))
            if not self._unwritten and not jobs:
                return True
            if last:  # if this write fails, the run has not ended, and a later flush must not say that it has
                unwritten, self._unwritten = self._unwritten, []
            is_held = self._store.write_run(
                self._lease.session_id, self._lease.holder, unwritten if last else self._unwritten, jobs
            )
            self._unwritten = []
        _keeper.announce(self._backend, self._lease.session_id)
        return is_held


def _joined(waiting: list[events.Event]) -> Iterator[events.Event]:
    """The events, with neighbouring deltas of one kind as one."""
    for kind, group in groupby(waiting, type):
        if kind in _DELTAS:
            deltas: list[Any] = list(group)
            yield evolve(deltas[0], text="".join(each.text for each in deltas))
        else:
            yield from group
