"""Waiting on a stored run from any process: for its events, or for its outcome.

Neither holds a lease or a thread. Both sleep until the process's keeper has news of the conversation, and both wake a
worker when they find work that has none, which is how a crashed run goes on without any daemon.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

from attrs import field, frozen

from .._base.cancel import CancelScope
from .._base.watched import Heartbeats
from .._run.answers import Answers
from .._run.inputs import RunInput
from .._run.state import Outcome
from ..agent import scheduler_of
from ..errors import AgentError, AgentTimeoutError, ConflictError
from ..events import Event, cursor_of
from ..results import Response
from ..run import AbortSignal
from . import _keeper
from ._event_codec import load
from ._event_log import is_stored, read_events
from ._jobs import Note, note_of
from ._loading import Loader, name_of
from ._worker import Worker
from .extended import Status, StoredJob

# Seconds, for a message behind a pending decision. If its conversation is deleted, the status may stay the same.
_LOOK_AGAIN_AFTER = 2.0


def _next_status(worker: Worker, stored_id: str, seen: Status | None, scope: CancelScope) -> Status:
    """The conversation's status: now, or with `seen`, once it has changed or the deadline has come."""
    backend = worker.setup.backend
    if seen is not None and seen.has_work and not seen.is_held:
        worker.wake_again(stored_id)
    news = _keeper.wait_for_news(backend, stored_id, seen, scope) if seen is not None else None
    return news or backend.require("Watching").poll([stored_id])[stored_id]


@frozen
class StoredTicket:
    """What a `Ticket` for a stored run asks. Two for the same message are equal."""

    worker: Worker = field(repr=False)
    ids: tuple[str, str]
    request_id: str

    def job(self) -> StoredJob:
        store = self.worker.setup.backend.require("A ticket")
        if jobs := store.read_jobs(self.ids[0], name=name_of(self.request_id)):
            return jobs[0]
        raise ConflictError(
            f"Conversation {self.ids[1]!r} has no ticket with the request_id {self.request_id!r}. "
            "Check both ids, and that the conversation was not deleted."
        )

    def is_done(self) -> bool:
        try:
            return self.job().state == "done"
        except ConflictError:
            return True

    def take(self, timeout: float | None) -> Outcome:
        scope = CancelScope(timeout)
        # The status comes first each time, so that any change after the look at the job is news.
        status = _next_status(self.worker, self.ids[0], None, scope)
        while (job := self.job()).state != "done":
            if scope.expired:
                why = "The run goes on: wait again." if status.has_work else "It waits behind a pending decision."
                raise AgentTimeoutError(f"No response came in {timeout} s. {why}")
            seen, wait = status, scope if status.has_work else scope.within(_LOOK_AGAIN_AFTER)
            while (status.last_event, status.has_work) == (seen.last_event, seen.has_work) and not wait.expired:
                status = _next_status(self.worker, self.ids[0], status, wait)
        note = note_of(job)
        error: AgentError | None = note.error and load(note.error, self.ids[1])
        return error or self._response(note)

    def _response(self, note: Note) -> Response:
        """From the records, which hold it anyway."""
        setup = self.worker.setup
        loader = Loader(setup.backend, *self.ids)
        history = loader.load()
        loader.recall(history, self.request_id)
        if (response := history.first_response(self.request_id)) is None:
            raise ConflictError(f"Conversation {self.ids[1]!r} was deleted, and the response with it.")
        response.replayed = False
        if note.is_typed and response.stop_reason != "aborted":
            scheduler = scheduler_of(setup.factory(**note.kw))
            scheduler.conversation.state = history
            with suppress(ConflictError):
                output = RunInput(None).output_for(scheduler.conversation, scheduler.settings.output)
                Answers(output, AbortSignal()).read_again(response)
        return response


class Watch(Iterator[Event], AbstractContextManager["Watch"], Heartbeats):
    """A conversation's events, from a place that is fixed when this is made.

    Users may iterate over it, `close` it, and use it in a `with` block. The class itself is private.
    """

    def __init__(self, worker: Worker, ids: tuple[str, str], after: object, timeout: float | None) -> None:
        self._worker = worker
        self._ids = ids
        self._store = worker.setup.backend.require("watch")
        self._scope = CancelScope(timeout)
        self._after = after.job().after_event if isinstance(after, StoredTicket) else self._place_of(after)
        self._unread: Iterator[Event] = iter(())
        self._status: Status | None = None
        self._is_closed = False

    def _place_of(self, cursor: object) -> int:
        """A cursor may come from a browser, so one that makes no sense only counts as gone."""
        text = str(cursor)
        if text.isascii() and text.isdigit() and len(text) < 19 and is_stored(self._store, self._ids[0], int(text)):
            return int(text)
        return self._store.last_ended_event(self._ids[0])

    def __next__(self) -> Event:
        while (event := self.next_within(None)) is None:
            pass
        return event

    def next_within(self, seconds: float | None) -> Event | None:
        """For the library's own `web` package, and no part of the public API."""
        scope = self._scope.within(seconds)
        while not self._is_closed:
            if event := next(self._unread, None):
                return event
            if self._status is not None and (not self._status.has_work or self._scope.expired):
                break
            if self._status is not None and scope.expired:
                return None
            self._status = _next_status(self._worker, self._ids[0], self._status, scope)
            self._unread = self._read(self._status.last_event)
        raise StopIteration

    def _read(self, upto: int) -> Iterator[Event]:
        for event in read_events(self._store, self._ids, self._after, upto):
            self._after = int(cursor_of(event) or 0)
            yield event

    def close(self) -> None:
        self._is_closed = True

    def __exit__(self, *exc_info: object) -> None:
        self.close()
