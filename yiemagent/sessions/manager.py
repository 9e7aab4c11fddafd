"""Conversations that any worker can open, and runs that any worker can go on with."""

import builtins
import math
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from copy import copy
from datetime import timedelta
from itertools import islice
from typing import Any, Self

from attrs import evolve

from .._base.callbacks import refuse_async
from .._base.cancel import CancelScope, check_timeout
from .._base.logs import log
from .._base.threads import Event as Flag
from .._base.threads import guarded, guarded_generator
from .._run.inputs import RunInput
from ..agent import YiemAgent, scheduler_of
from ..api import Prompt, Ticket, source_of, stream_run
from ..approvals import DecisionLike
from ..events import Event, RunEndEvent
from ..history import to_user_message
from ..messages import Message, UserMessage
from ..results import PendingCall
from ..run import raise_if_aborted
from ._backend import Backend
from ._export import export
from ._ids import Owner, prefix_of, stored_id
from ._jobs import body_of, in_order, note_of
from ._loading import Loader
from ._records import UnreadableError
from ._sending import send, send_decision
from ._stored_run import Setup
from ._watching import StoredTicket, Watch
from ._worker import Worker
from .listing import SessionInfo, all_rows, describe_row, position_of
from .store import Store

_LONGEST_PAGE = 1000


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
    """Conversations in a store, which any process can go on with. Build one at import, and share it among threads.

    There are two ways to answer a message. `open` and `stream` run on the caller's thread. `prompt` makes a *stored
    run*: the message waits in the store, any worker answers it, and anyone can `watch`. Either way, the one who runs
    holds the conversation's *lease*, which keeps all others out.

    - `factory(**kw)` builds a new `YiemAgent` for each `open`, `stream` and stored run, on the thread that will run it.
      What it raises goes to the caller, or fails the stored run.
    - `store` is a `SQLiteStore`, a `PostgresStore` or any other `Store`.
    - `lease` is for how many seconds, at most, a process that has crashed keeps a conversation from the others.
    - `load_deps(deps)` turns the JSON `deps` of a stored run, unless they are None, into the run's own object. It is
      called on the worker, and if it raises, the run fails.
    - `wake(id)` must see to it that some process soon calls `work(id)`. It is called on any thread, and what it raises
      is logged. By default, up to 64 threads of this process do the work.

    An `id` is a string of 1 to 256 characters, and one that is new names an empty conversation. Whoever has an id can
    reach its conversation, so use `of` for any id from a browser. A method raises `StoreError` if the store fails, or
    if it needs an `ExtendedStore` and the store is none.
    """

    def __init__(
        self,
        factory: Callable[..., YiemAgent],
        store: Store,
        *,
        lease: float = 30,
        load_deps: Callable[[Any], Any] | None = None,
        wake: Callable[[str], object] | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError("factory must be a function that builds a YiemAgent, such as lambda: YiemAgent(llm)")
        if not hasattr(store, "acquire"):
            raise TypeError(f"store must be a store such as SQLiteStore(path), not {type(store).__name__}")
        if not check_timeout(lease, "lease"):
            raise ValueError(f"lease must be a number of seconds above zero, not {lease!r}")
        for name, function in (("load_deps", load_deps), ("wake", wake)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
            refuse_async(function, name)
        self._factory = factory
        self._store = store
        self._backend = Backend(store)
        self._worker = Worker(Setup(self._backend, factory, load_deps, lease, Flag()), wake)
        self._prefix: str | None = None

    def of(self, owner: Owner) -> Self:
        """Return the same sessions, narrowed to one owner's conversations. No id then reaches anyone else's.

        Ids in the results are the owner's own. The owners `7` and `"7"` are the same one.
        """
        if self._prefix is not None:
            raise ValueError("these sessions are already one owner's; call `of` on the whole")
        narrowed = copy(self)
        narrowed._prefix = prefix_of(owner)
        return narrowed

    def _ids(self, id: str) -> tuple[str, str]:
        """The id as the store has it, and as the caller knows it."""
        return stored_id(id, self._prefix), id

    # Running on the caller's thread

    @contextmanager
    def open(self, id: str, *, timeout: float | None = 30, **kw: Any) -> Iterator[YiemAgent]:
        """Take the lease for a `with` block, and give the conversation's agent, which saves each step as it goes.

        `kw` goes to the factory. Raises `AgentBusyError` if another holds the conversation for all of `timeout`
        seconds. At the end of the block the agent is stopped.
        """
        lease = self._worker.new_lease(self._ids(id))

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
        """Do `open` and `stream_agent` in one, for a view whose body is read after the view has returned.

        It takes the lease now, and raises `AgentBusyError` if that takes more than `wait` seconds. It also raises now
        if the conversation cannot take the message. `timeout` is one deadline for that wait and the run.

        Returns an iterator of events, which has `close()` and works in a `with` block. Closing or dropping it aborts
        the run, and gives up the lease.
        """
        given = RunInput(to_user_message(message), deps, output_type, request_id, options)
        scope = CancelScope(check_timeout(timeout))
        lease = self._worker.new_lease(self._ids(id), scope)

        def run() -> Generator[Event | None, None, None]:
            lease.acquire(scope.within(check_timeout(wait, "wait")).timeout)
            agent = lease.attach(self._factory(**kw))
            if request_id is not None:
                lease.recall(request_id)
            given.check_message(scheduler_of(agent).conversation.state)
            yield None
            raise_if_aborted(scope.signal)
            with closing(stream_run(agent, given, scope.time_left())) as events:
                for event in events:
                    if isinstance(event, RunEndEvent):  # a client that sees it may send its next message at once
                        lease.close()
                    yield evolve(event, session_id=id) if self._prefix else event

        events = guarded_generator(run(), lease.close)
        next(events)  # up to the `yield None`: the lease is taken, and the generator now answers for it
        return EventStream(events)

    # Stored runs

    def prompt(
        self,
        id: str,
        message: Prompt,
        *,
        request_id: str | None = None,
        deps: Any = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **kw: Any,
    ) -> Ticket:
        """Store a message for any worker to answer, and return a `Ticket` for `take_response` or `watch`.

        - `request_id` makes a repeat safe, as it gets the same ticket. Without one, an id is made.
        - `deps` (for `load_deps`), `options` (for the model) and `kw` (for the factory) must be JSON values. If they
          equal those of the run under way, the message may join that run after its current tool calls.
        - `timeout` bounds the run, in seconds from when a worker has built its agent.

        It never waits for a run. While calls wait for a decision, the message waits behind them. Raises
        `AgentBusyError` if 16 prompts are waiting, and `ConflictError` if the `request_id` was used for something else.
        """
        given = RunInput(to_user_message(message), deps, None, _or_new(request_id), options)
        return Ticket(send(self._worker, self._ids(id), given, "input", check_timeout(timeout), kw))

    def follow_up(
        self,
        id: str,
        message: Prompt,
        *,
        request_id: str | None = None,
        deps: Any = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **kw: Any,
    ) -> Ticket:
        """Do as `prompt`, but give the message a run of its own, after all prompts. Up to 32 can wait."""
        given = RunInput(to_user_message(message), deps, None, _or_new(request_id), options)
        return Ticket(send(self._worker, self._ids(id), given, "follow-up", check_timeout(timeout), kw))

    def decide(
        self,
        id: str,
        decisions: Mapping[str, DecisionLike],
        *,
        deps: Any = None,
        request_id: str | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **kw: Any,
    ) -> Ticket:
        """Store a decision on each pending call, for any worker to go on with the run, and return a `Ticket`.

        `decisions` is as for `resume_agent`. The other arguments are as for `prompt`, and those of the paused run are
        not kept. To check edited arguments, it calls the factory and `load_deps` on this thread.

        Raises `ConflictError`, and stores nothing, if the ids are not exactly the pending ones, if edited arguments are
        invalid, or if someone else has just decided.
        """
        given = RunInput(None, deps, None, _or_new(request_id), options, decisions)
        return Ticket(send_decision(self._worker, self._ids(id), given, check_timeout(timeout), kw))

    def ticket(self, id: str, request_id: str) -> Ticket:
        """Get a stored run's `Ticket` again, in any process. Raises `ConflictError` if there is none."""
        if not isinstance(request_id, str):
            raise TypeError(f"request_id is a string, such as ticket.request_id, not {type(request_id).__name__}")
        source = StoredTicket(self._worker, self._ids(id), request_id)
        source.job()
        return Ticket(source)

    def watch(self, id: str, *, after: str | Ticket | None = None, timeout: float | None = None) -> Watch:
        """Follow the events of the conversation's stored runs, from any process. `after` says where they begin:

        - With None, at the start of the run under way.
        - With a `Ticket`, at the start of the run that was under way, or next, when its message was sent. Use this
          after `prompt`, as a quick run may be over before you watch.
        - With an event's `cursor`, after that event. A cursor that is gone or malformed counts as None.

        Returns an iterator of events, which has `close()` and works in a `with` block. It ends, with no error, when
        nothing runs or can run, or after `timeout` seconds. Closing it leaves the run alone. A run that fails raises
        nothing here: its `RunEndEvent` has the `error`.
        """
        place = source_of(after) if isinstance(after, Ticket) else after
        if isinstance(after, Ticket) and not (isinstance(place, StoredTicket) and place.ids[0] == self._ids(id)[0]):
            raise ValueError(f"after is a ticket, but not one for a stored run of conversation {id!r}")
        return Watch(self._worker, self._ids(id), place, check_timeout(timeout))

    def waiting(self, id: str) -> builtins.list[UserMessage]:
        """The accepted messages that are not yet in the history, in the order in which they will be answered."""
        jobs = in_order(self._backend.require("waiting").read_jobs(self._ids(id)[0]))
        if jobs and jobs[0].state == "running":  # a worker marks a job before it builds the agent and saves the message
            saved = Loader(self._backend, *self._ids(id)).load()
            jobs = [job for job in jobs if job.state == "waiting" or not saved.request(note_of(job).request_id)]
        return [message for job in jobs if (message := body_of(job).message)]

    def abort(self, id: str) -> bool:
        """Abort the conversation's active run, in whichever process it is.

        A stored run is stopped also if its worker is dead, or has yet to come. It keeps the question and the text so
        far, as a response with `stop_reason="aborted"`. Queued messages go on.

        Returns False if nobody holds the conversation and no stored run is due. True says only that the request was
        left: the run may finish first, and an `open` block may have no run at all.
        """
        extended = self._backend.extended()
        if extended is None or not extended.poll([stored := self._ids(id)[0]])[stored].has_work:
            return self._store.request_abort(self._ids(id)[0])
        found = extended.abort_job(stored)
        self._worker.wake(stored)  # if its worker is dead, another has to record the end
        return found

    def work(self, id: str) -> bool:
        """Answer the messages that wait in this conversation, on this thread. This is what `wake` has a worker call.

        It is safe to call twice, late or for nothing. Returns False if another holds the conversation, or after
        `close`. A run's own error goes to its ticket and to the log. Only what leaves the run unfinished is raised
        here, such as a `StoreError`, and another worker then takes it over.
        """
        return self._worker.work(self._ids(id)[0])

    def recover(self) -> int:
        """Call `wake` for each conversation that has work and no live worker, and return how many there are.

        Call it now and then, so that a crashed run goes on even if nobody watches it or waits for its response.
        """
        due = [each for each in self._backend.require("recover").ids_with_work() if each.startswith(self._prefix or "")]
        for each in due:
            self._worker.wake(each)
        return len(due)

    def close(self, timeout: float | None = 30) -> None:
        """Before this process exits, let each of its stored runs finish its step, and leave the rest to other workers.

        It waits for up to `timeout` seconds. Afterwards these sessions still store messages and watch, but do no stored
        run. The store stays open.
        """
        self._worker.close(check_timeout(timeout))

    # Reading. None of these takes the lease.

    def history(self, id: str, last: int | None = None) -> tuple[Message, ...]:
        """The messages saved so far, oldest first, or only the `last` so many. It does not wait for the lease."""
        loader = Loader(self._backend, *self._ids(id))
        if last is None:
            return loader.whole().messages
        if type(last) is not int or last < 0:
            raise ValueError(f"last must be a whole number of messages, 0 or more, not {last!r}")
        if extended := self._backend.extended():
            return loader.last_messages(extended, last)
        return loader.whole().messages[-last:] if last else ()

    def pending(self, id: str | None = None) -> builtins.list[PendingCall]:
        """The calls that wait for a decision, in one conversation or in all."""
        if id is not None:
            return list(Loader(self._backend, *self._ids(id)).load().pending)
        found, prefix = list[PendingCall](), self._prefix or ""
        for each in self._store.pending_ids():
            try:
                if each.startswith(prefix):
                    found += Loader(self._backend, each, each.removeprefix(prefix)).load().pending
            except UnreadableError as error:  # one unreadable conversation must not hide all the others
                log.error("Left out of the pending calls: %s", error)
        return found

    def list(self, limit: int = 50, before: SessionInfo | None = None) -> builtins.list[SessionInfo]:
        """A page of up to `limit` conversations, the last changed first. `limit` is at most 1,000.

        For the next page, give the last `SessionInfo` of this one as `before`.
        """
        if type(limit) is not int or not 1 <= limit <= _LONGEST_PAGE:
            raise ValueError(f"limit must be a whole number from 1 to {_LONGEST_PAGE}, not {limit!r}")
        position = None if before is None else position_of(before, self._prefix)
        rows = all_rows(self._backend.require("list"), self._prefix, limit, position)
        used = (row for row in rows if row.record_count or row.has_jobs)  # the others are only open, and still empty
        return [describe_row(self._backend, row, self._prefix) for row in islice(used, limit)]

    def export(self, id: str) -> dict[str, Any]:
        """All that is stored of a conversation, as a dict for `json.dumps`.

        It has the `id`, `owner`, `usage` and `cost`, the `messages` of the history, the `records` (which hold rewound
        messages too), and the `jobs` of stored runs (which hold the messages that still wait).
        """
        return export(self._backend, self._ids(id))

    # Erasing

    def delete(self, id: str, *, timeout: float | None = 30) -> None:
        """Remove a conversation for good, with any messages that wait in it.

        It waits for the run under way, but not for the stored runs that are queued behind it. Raises `AgentBusyError`
        if another holds the conversation for all of `timeout` seconds.
        """
        lease = self._worker.new_lease(self._ids(id))

        def delete() -> None:
            lease.acquire_to_delete(check_timeout(timeout))
            self._store.delete(lease.session_id, lease.holder)

        guarded(delete, lease.close)

    def delete_all(self, *, timeout: float | None = 30) -> int:
        """Remove all of one owner's conversations, and return how many. Call it on `sessions.of(owner)`.

        It aborts their runs, and waits for each conversation as `delete` does. If that raises `AgentBusyError`, some
        are left, so call it again. A message that is sent meanwhile may begin a new conversation, which stays. On the
        whole sessions it raises `ValueError`.
        """
        if self._prefix is None:
            raise ValueError("delete_all erases one owner's conversations: call sessions.of(owner).delete_all()")
        store = self._backend.require("delete_all")
        check_timeout(timeout)
        idle_count, in_use = store.expire_prefix(self._prefix, 0), set[str]()
        while found := {row.session_id for row in all_rows(store, self._prefix, _LONGEST_PAGE, None)} - in_use:
            for each in found:  # all are told first, so that they stop side by side
                store.abort_job(each, every=True)
            for each in found:
                self.delete(each.removeprefix(self._prefix), timeout=timeout)
            in_use |= found
        return idle_count + len(in_use)

    def expire(self, older_than: float | timedelta) -> int:
        """Remove the conversations that have not changed for that many seconds, or for a `timedelta`. Returns how many.

        It leaves those that are held, or have a stored run that can go on.
        """
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if seconds is None:
            raise TypeError("older_than must be a number of seconds or a timedelta")
        age = math.inf if check_timeout(seconds, "older_than") is None else seconds
        if self._prefix is None:
            return self._store.expire(age)
        return self._backend.require("An owner's expire").expire_prefix(self._prefix, age)


def _or_new(request_id: str | None) -> str:
    return secrets.token_hex(16) if request_id is None else request_id
