"""Conversations that any worker can open."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import timedelta
from typing import Any

from .._base.cancel import CancelScope, check_timeout
from .._base.logs import log
from .._base.threads import guarded, guarded_generator
from .._run.conversation import ConversationState
from .._run.inputs import RunInput
from ..agent import YiemAgent, scheduler_of
from ..api import Prompt, stream_run
from ..events import Event, RunEndEvent
from ..history import to_user_message
from ..messages import Message
from ..results import PendingCall
from ..run import raise_if_aborted
from ._lease import Lease
from ._records import replay
from .store import Store, StoreError

_LONGEST_ID = 256


def _checked(session_id: str) -> str:
    if not isinstance(session_id, str):
        raise TypeError(f"a session id is a string, not {type(session_id).__name__}")
    if not 0 < len(session_id) <= _LONGEST_ID:
        raise ValueError(f"a session id has 1 to {_LONGEST_ID} characters, and this one has {len(session_id)}")
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in session_id):
        raise ValueError(f"a session id cannot hold NUL or a lone surrogate, as {session_id!r} does")
    return session_id


class EventStream(Iterator[Event], AbstractContextManager["EventStream"]):
    """A run's events. It holds the lease until the run ends, or until it is closed or dropped, read or not."""

    def __init__(self, events: Generator[Any, None, None]) -> None:
        self._events: Generator[Event, None, None] = events

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        self._events.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Sessions:
    """Stored conversations. `factory(**kw)` builds a new agent for each `open`.

    A holder that crashes keeps its conversation for at most `lease` seconds.
    """

    def __init__(self, factory: Callable[..., YiemAgent], store: Store, *, lease: float = 30) -> None:
        if not callable(factory):
            raise TypeError("factory must be a function that builds a YiemAgent, such as lambda: YiemAgent(llm)")
        if not hasattr(store, "acquire"):
            raise TypeError(f"store must be a store such as SQLiteStore(path), not {type(store).__name__}")
        if not check_timeout(lease, "lease"):
            raise ValueError(f"lease must be a number of seconds above zero, not {lease!r}")
        self._factory = factory
        self._store = store
        self._lease = lease

    @contextmanager
    def open(self, id: str, *, timeout: float | None = 30, **kw: Any) -> Iterator[YiemAgent]:
        """The conversation's agent, for a `with` block. Raises `AgentBusyError` if another holds it past `timeout`."""
        lease = Lease(self._store, _checked(id), self._lease)

        def hold() -> Generator[YiemAgent, None, None]:
            lease.acquire(check_timeout(timeout))
            yield lease.attach(self._factory(**kw))

        yield from guarded_generator(hold(), lease.close)

    def stream(
        self,
        id: str,
        message: Prompt,
        *,
        timeout: float | None = None,
        wait: float | None = 5,
        deps: Any = None,
        output_type: Any = None,
        request_id: str | None = None,
        options: Mapping[str, Any] | None = None,
        **kw: Any,
    ) -> EventStream:
        """`stream_agent` for a view whose body runs after it returns.

        It takes the lease now, waiting up to `wait`, and raises now if the conversation cannot take the message.
        `timeout` is one deadline for that wait and the run.
        """
        given = RunInput(to_user_message(message), deps, output_type, request_id, options)
        scope = CancelScope(check_timeout(timeout))
        lease = Lease(self._store, _checked(id), self._lease, stream=scope)

        def run() -> Generator[Event | None, None, None]:
            lease.acquire(scope.within(check_timeout(wait, "wait")).timeout)
            agent = lease.attach(self._factory(**kw))
            given.check_message(scheduler_of(agent).conversation.state)
            yield None
            raise_if_aborted(scope.signal)
            with closing(stream_run(agent, given, scope.time_left())) as events:
                for event in events:
                    if isinstance(event, RunEndEvent):  # a client that sees it may send its next message at once
                        lease.close()
                    yield event

        events = guarded_generator(run(), lease.close)
        next(events)  # up to the `yield None`: the lease is taken, and the generator now answers for it
        return EventStream(events)

    def _read(self, session_id: str) -> ConversationState:
        return replay(ConversationState(session_id), self._store.read(_checked(session_id)), whole=True)

    def history(self, id: str) -> tuple[Message, ...]:
        """All the messages saved so far. It takes no lease."""
        return self._read(id).messages

    def pending(self, id: str | None = None) -> list[PendingCall]:
        """The calls that wait for a decision, in one conversation or in all."""
        if id is not None:
            return list(self._read(id).pending)
        found: list[PendingCall] = []
        for session_id in self._store.pending_ids():
            records = self._store.read(session_id)
            try:
                found += replay(ConversationState(session_id), records).pending
            except StoreError as error:  # one unreadable conversation must not hide all the others
                log.error("Left out of the pending calls: %s", error)
        return found

    def abort(self, id: str) -> bool:
        """Abort the conversation's active run, in whichever process. False if nobody holds it."""
        return self._store.request_abort(_checked(id))

    def delete(self, id: str, *, timeout: float | None = 30) -> None:
        """Remove a conversation for good. It waits for the lease, as `open` does."""
        lease = Lease(self._store, _checked(id), self._lease)

        def delete() -> None:
            lease.acquire(check_timeout(timeout))
            self._store.delete(id, lease.holder)

        guarded(delete, lease.close)

    def expire(self, older_than: float | timedelta) -> int:
        """Remove conversations unchanged for that long (in seconds), but for held ones. Returns how many."""
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if seconds is None:
            raise TypeError("older_than must be a number of seconds or a timedelta")
        age = check_timeout(seconds, "older_than")
        return self._store.expire(math.inf if age is None else age)
